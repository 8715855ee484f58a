"""What the tests of faults share."""

import contextlib
import os
import textwrap
import threading
import time

import numpy as np
import pytest
from oracle import run_python, write

from h5fast import _core

EXAMPLES = int(os.environ.get("H5FAST_FUZZ_EXAMPLES", "300"))
VALUES = np.arange(256 * 4096, dtype="i4").reshape(256, 4096) // 7
LAYOUTS = {
    "compressed": {"chunks": (8, 4096), "compression": "lzf", "shuffle": True},
    "raw chunks": {"chunks": (8, 1024)},
    "contiguous": {},
}

unsanitized = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="the sanitizers themselves need memory, threads and descriptors",
)

_PRELUDE = """
import ctypes, os, resource, sys
import h5fast, numpy as np
from h5fast import _core

def limit_memory(mebibytes):
    "As `ulimit -v` does, at this much more than is in use."
    used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + mebibytes * 2**20, resource.RLIM_INFINITY))

def forbid_threads():
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2**60))
    assert libc.pthread_setattr_default_np(attributes) == 0

def outcome(read):
    try:
        return repr(read().tolist())
    except (MemoryError, OSError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
"""


def in_new_process(script, *arguments, **options):
    """What the script prints. It can use what `_PRELUDE` defines."""
    return run_python(_PRELUDE + textwrap.dedent(script), *arguments, **options)


def write_values(path, layout="compressed", values=VALUES):
    return write(path, values, **LAYOUTS[layout])


@contextlib.contextmanager
def injected(**faults):
    _core.clear_cache()
    _core.inject_faults(**faults)
    try:
        yield
    finally:
        _core.inject_faults()


@contextlib.contextmanager
def during_a_read(action):
    """Runs `action` once the block's read has begun, and holds that read up until then."""
    jobs = _core.counters()["jobs"]
    over = threading.Event()

    def interfere():
        try:
            while _core.counters()["jobs"] == jobs and not over.is_set():
                time.sleep(0.001)
            action()
        finally:
            _core.inject_faults()

    thread = threading.Thread(target=interfere)
    with injected(delay_us=5000, most_bytes=16):
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

"""What `pread` can do besides its job, and a system that has nothing left to give."""

import errno

import numpy as np
import pytest
from oracle import assert_same, counting
from troubles import (
    LAYOUTS,
    VALUES,
    in_new_process,
    injected,
    unsanitized,
    write_values,
)

import h5fast

KEYS = [..., 5, np.s_[[200, 3, 77], 100:3000:7]]


@pytest.fixture(scope="module", params=LAYOUTS)
def path(request, tmp_path_factory):
    return write_values(tmp_path_factory.mktemp("storage") / "a.h5", request.param)


@pytest.mark.parametrize(
    "faults",
    [
        {"most_bytes": 999},
        {"error_number": errno.EINTR, "error_every": 2},
        {"error_number": errno.EINTR, "error_every": 3, "most_bytes": 4097},
        {"delay_us": 2000},
    ],
    ids=str,
)
@pytest.mark.parametrize("key", KEYS, ids=str)
def test_short_interrupted_and_slow_reads_give_the_values(path, faults, key):
    array = h5fast.open(path)["x"]
    with injected(**faults), counting() as spent:
        assert_same(array.read(key, threads=3), VALUES[key])
    assert spent["bytes_read"]


@pytest.mark.parametrize("key", KEYS, ids=str)
@pytest.mark.parametrize("every", [1, 4])
def test_an_io_error_names_the_file_and_leaves_the_handle_usable(path, key, every):
    array = h5fast.open(path)["x"]
    with (
        injected(error_number=errno.EIO, error_every=every, most_bytes=32),
        pytest.raises(OSError, match="'/x'") as raised,
    ):
        array.read(key, threads=3)
    assert type(raised.value) is OSError
    assert (raised.value.errno, raised.value.filename) == (errno.EIO, str(path))
    assert_same(array[key], VALUES[key])


@unsanitized
def test_no_descriptors_left(path):
    printed = in_new_process(
        """
        array = h5fast.open(sys.argv[1])["x"]
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        taken = []
        try:
            while True:
                taken.append(os.dup(1))
        except OSError:
            print(outcome(lambda: array[7, :1]))
            print(outcome(lambda: h5fast.read(sys.argv[1], "x", np.s_[7, :1])).replace("\\n", ""))
        os.close(taken.pop())
        print(array.read(threads=4).sum())
        """,
        path,
    )
    by_handle, by_path, total = printed.splitlines()
    for refusal in by_handle, by_path:
        assert refusal.startswith("OSError") and "Too many open files" in refusal
    assert int(total) == VALUES.sum()


@unsanitized
def test_more_files_than_descriptors(tmp_path):
    for number in range(100):
        write_values(tmp_path / f"{number}.h5", values=VALUES[:8] + number)
    printed = in_new_process(
        """
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
        array = h5fast.open(sys.argv[1])["x"]
        for _ in range(3):
            _core.inject_faults(delay_us=3000)  # slow storage, on which many reads are in flight
            _core.clear_cache()
            print(outcome(lambda: array.read(np.s_[::8, 0], threads=4)))
        """,
        tmp_path / "*.h5",
    )
    assert printed.splitlines() == [str(list(range(100)))] * 3


@unsanitized
@pytest.mark.linux("pthread_setattr_default_np")
def test_no_threads_left(path):
    printed = in_new_process(
        """
        forbid_threads()
        threads = len(os.listdir("/proc/self/task"))
        print(h5fast.read(sys.argv[1], "x", threads=8).sum())
        assert len(os.listdir("/proc/self/task")) == threads
        """,
        path,
    )
    assert int(printed) == VALUES.sum()


@unsanitized
@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.linux("a limit on the address space")
def test_no_memory_left(path, threads):
    """At each limit a read is right or raises `MemoryError`, and later reads are unharmed."""
    printed = in_new_process(
        """
        array = h5fast.open(sys.argv[1])["x"]
        for mebibytes in [*range(0, 40, 2), 4096]:
            limit_memory(mebibytes)
            print(outcome(lambda: array.read(np.s_[:, ::-1], threads=int(sys.argv[2])).sum()))
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
        """,
        path,
        threads,
    )
    outcomes = [line.partition(":")[0] for line in printed.splitlines()]
    assert set(outcomes) == {"MemoryError", str(VALUES.sum())}
    assert outcomes[-1] == str(VALUES.sum())

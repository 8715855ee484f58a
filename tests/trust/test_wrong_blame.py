"""A signal handler's error and a lack of memory are not the file's fault."""

import functools
import os
import pickle
import signal
import sys

import h5py
import numpy as np
import pytest
from oracle import assert_same, write
from troubles import in_new_process, unsanitized

import h5fast
from h5fast._base.errors import is_interruption

VALUES = np.arange(3000).reshape(300, 10)


@pytest.fixture
def path(tmp_path):
    """With a gap in its chunks, a link, a virtual dataset, and strings."""
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        x = file.create_dataset("g/x", VALUES.shape, "i8", chunks=(2, 10), compression="gzip")
        x[:-2] = VALUES[:-2]
        x.attrs["units"] = "m"
        layout = h5py.VirtualLayout(x.shape, x.dtype)
        layout[:] = h5py.VirtualSource(x)
        file.create_virtual_dataset("virtual", layout)
        file["h"] = h5py.SoftLink("g")
        file["text"] = ["a", "b"]
    return path


def interrupted_everywhere(call, kind):
    """Runs `call` again and again, with a handler's error at a later one of its function calls."""
    seen, at, thrown = 0, 0, None

    def handler(frame, event, _):
        nonlocal seen, thrown
        # Python itself drops an error that is raised in a finalizer.
        if event == "call" and frame.f_globals["__name__"].startswith("h5"):
            seen += 1
            if seen == at and frame.f_code.co_name != "__del__":
                thrown = kind("deadline")
                raise thrown

    while seen >= at:
        seen, at, thrown = 0, at + 1 + at // 16, None
        sys.setprofile(handler)
        try:
            result = call()
        except kind as error:
            result = error
        finally:
            sys.setprofile(None)
        if thrown:
            # h5py has handlers of its own, as in `get`, and those may swallow it unharmed.
            yield result is thrown, result


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, MemoryError])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_verify_reports_no_fault(path, kind):
    outcomes = list(interrupted_everywhere(lambda: h5fast.verify(path, threads=1), kind))
    assert sum(came_out for came_out, _ in outcomes) > 50
    assert all(isinstance(result, kind) or result.ok for _, result in outcomes)


@pytest.mark.parametrize("name", ["g/x", "virtual", "*/x"])
@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_handle_stays_native(path, kind, name):
    fresh, files = pickle.dumps(h5fast.open(path)), []

    def first_read():
        return files[-1][name][...]

    expected = h5fast.read(path, name)
    files.append(pickle.loads(fresh))
    for came_out, result in interrupted_everywhere(first_read, kind):
        assert came_out or np.array_equal(result, expected)
        assert files[-1][name]._store.reason() is None
        assert_same(first_read(), expected)
        files.append(pickle.loads(fresh))
    assert len(files) > 50


@unsanitized
@pytest.mark.parametrize("options", [{}, {"scaleoffset": 0}], ids=["native", "by h5py"])
@pytest.mark.parametrize("spare", [40, 100])
@pytest.mark.linux("a limit on the address space")
def test_verify_short_of_memory(tmp_path, options, spare):
    values = np.ones(2**26, "u1")
    path = write(tmp_path / "a.h5", values, chunks=values.shape, compression="lzf", **options)
    printed = in_new_process(
        """
        limit_memory(int(sys.argv[2]))
        print(outcome(lambda: np.array(h5fast.verify(sys.argv[1], threads=1).ok)))
        """,
        path,
        spare,
    )
    is_named = printed.startswith("MemoryError") and "a.h5" in printed
    assert is_named or (spare > 64 and printed == "True")


@unsanitized
@pytest.mark.linux("a limit on the address space")
def test_a_damaged_length_is_no_lack_of_memory(tmp_path):
    record = np.dtype([(f"m{i}", "f8") for i in range(64)])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (1,), h5py.vlen_dtype(record))[0] = np.zeros(2, record)
        offset = file["x"].id.get_offset()
    with open(tmp_path / "a.h5", "r+b") as file:
        file.seek(offset + 3)
        file.write(b"\x80")
    printed = in_new_process(
        """
        limit_memory(1000)
        print(len(h5fast.verify(sys.argv[1]).faults))
        """,
        tmp_path / "a.h5",
    )
    assert printed == "1"


@unsanitized
@pytest.mark.parametrize("options", [{"compression": 1}, {"scaleoffset": 0}])
@pytest.mark.linux("a limit on the address space")
def test_a_loader_short_of_memory_raises_or_works(tmp_path, options):
    values = np.random.default_rng(0).integers(50, size=(400, 1500), dtype="i2")
    printed = in_new_process(
        """
        dataset = h5fast.Dataset(sys.argv[1], "x")
        # Uses up what is free in the heap, so that the lowest limits always bite.
        ballast = [bytes(2**15) for _ in range(1000)]
        for spare in [*range(12), *range(14, 130, 6)]:
            if not os.fork():
                loader = h5fast.Loader(dataset, 64, shuffle="chunks", threads=8)
                limit_memory(spare)
                try:
                    os._exit(0 if sum(int(b.sum()) for b in loader) == int(sys.argv[2]) else 1)
                except (MemoryError, RuntimeError):
                    os._exit(2)
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        """,
        write(tmp_path / "a.h5", values, chunks=(8, 1500), **options),
        values.sum(),
    )
    assert set(printed.split()) == {"0", "2"}


def test_a_missing_name_is_told_from_a_link_that_leads_nowhere(path):
    with h5py.File(path, "a") as file:
        file["broken"] = h5py.ExternalLink("gone.h5", "x")
        file.attrs["PYTABLES_FORMAT_VERSION"] = "2.1"
    with pytest.raises(KeyError, match=r"no object '/y'; for the columns .* use h5fast\.Frame"):
        h5fast.read(path, "y")
    with pytest.raises(KeyError, match=r"no object '/broken': .*can't open"):
        h5fast.read(path, "broken")


def test_error_through_third_party_wrapper_is_blamed_on_file(tmp_path, monkeypatch):
    original = h5py.File.__init__
    monkeypatch.setattr(h5py.File, "__init__", lambda *args, **kwargs: original(*args, **kwargs))
    (tmp_path / "a.h5").write_bytes(b"x" * 5000)
    assert len(h5fast.verify(tmp_path / "a.h5").faults) == 1


def raise_and_uninstall(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise OSError("timeout")


class CallableHandler:
    def __call__(self, number, frame):
        del number, frame
        raise OSError("timeout")


@pytest.mark.parametrize(
    "handler",
    [raise_and_uninstall, CallableHandler(), functools.partial(CallableHandler().__call__)],
)
def test_is_interruption_detects_signal_handler(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(OSError, match="timeout") as from_handler:
            signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(FileNotFoundError) as from_file:
            os.stat("/no such file")
        assert is_interruption(from_handler.value)
        assert not is_interruption(from_file.value)
    finally:
        signal.signal(signal.SIGUSR1, previous)

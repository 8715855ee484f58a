"""What lies around a file, or around the program, must not change a value or hang a read."""

import os
import pickle
import shutil

import h5py
import numpy as np
import pytest
from oracle import assert_same, write
from troubles import in_new_process, unsanitized

import h5fast

VALUES = np.arange(4000)


@pytest.fixture
def parquet(tmp_path):
    pytest.importorskip("pyarrow")
    pd = pytest.importorskip("pandas")
    pd.DataFrame({"x": VALUES}).to_parquet(tmp_path / "a.parquet", row_group_size=500)
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("prefix", ["virtual_prefix", "efile_prefix"])
def test_a_dataset_that_was_opened_with_a_prefix(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    for folder, values in ((tmp_path, VALUES), (tmp_path / "other", -VALUES)):
        folder.mkdir(exist_ok=True)
        write(folder / "source.h5", values)
        values.tofile(folder / "source.raw")
    with h5py.File("a.h5", "w") as file:
        layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
        layout[:] = h5py.VirtualSource("source.h5", "x", VALUES.shape)
        file.create_virtual_dataset("virtual_prefix", layout)
        file.create_dataset("efile_prefix", VALUES.shape, VALUES.dtype, external="source.raw")
    with h5py.File("a.h5") as file:
        options = {prefix: str(tmp_path / "other")}
        array = h5fast.Array(file.require_dataset(prefix, VALUES.shape, VALUES.dtype, **options))
        assert_same(array[...], -VALUES)
        with pytest.raises(TypeError, match="cannot pickle"):
            pickle.dumps(array)
    with pytest.raises((RuntimeError, ValueError), match="identifier"):
        array[...]


@pytest.mark.parametrize("options", [{}, {"chunks": (10,)}, {"scaleoffset": 0}])
def test_a_link_to_a_file_that_was_overwritten_under_another_handle(tmp_path, options):
    target, new = write(tmp_path / "target.h5", VALUES, **options), tmp_path / "new.h5"
    write(write(new, -VALUES, "before"), VALUES + 50, **options)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink("target.h5", "x")
    with h5py.File(target) as stale:
        stale["x"][...]
        shutil.copyfile(new, target)
        array = h5fast.open(tmp_path / "link.h5")["x"]
        assert_same(array[...], VALUES + 50)
    assert_same(array[...], VALUES + 50)


@pytest.mark.parametrize("options", [{}, {"scaleoffset": 0}])
def test_a_pipe_in_the_place_of_the_file(tmp_path, options):
    printed = in_new_process(
        """
        array = h5fast.open(sys.argv[1])["x"]
        os.remove(sys.argv[1])
        os.mkfifo(sys.argv[1])
        print(outcome(lambda: array[:]))
        """,
        write(tmp_path / "a.h5", VALUES, **options),
    )
    assert printed.startswith("FileChangedError")


def test_a_folder_that_cannot_be_written(tmp_path):
    write(tmp_path / "a.h5", VALUES, compression="gzip").chmod(0o444)
    tmp_path.chmod(0o555)
    printed = in_new_process(
        """
        if os.getuid() == 0:  # root may write anywhere, so give up all its capabilities
            header = (ctypes.c_uint32 * 2)(0x20080522, 0)
            assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()) == 0
        os.chdir(sys.argv[1])
        print(outcome(lambda: open("new", "w")).partition(":")[0])
        print(h5fast.read("a.h5", "x").sum(), h5fast.open("a.h5", index="index")["x"][:].sum())
        """,
        tmp_path,
    )
    assert printed.split() == ["PermissionError", *[str(VALUES.sum())] * 2]
    assert os.listdir(tmp_path) == ["a.h5"]


@unsanitized
@pytest.mark.linux("pthread_setattr_default_np")
def test_parquet_with_no_threads_left(parquet):
    printed = in_new_process(
        """
        import pandas, pyarrow
        forbid_threads()
        print(h5fast.read_frame(sys.argv[1], threads=4)["x"].sum())
        """,
        parquet,
    )
    assert int(printed) == VALUES.sum()


def test_a_thread_goes_on_loading_after_the_main_one_has_returned(tmp_path, parquet):
    printed = in_new_process(
        """
        import threading
        datasets = [h5fast.Dataset(path, "x") for path in sys.argv[1:]]

        def train():
            threading.main_thread().join()
            for dataset in datasets:
                print(sum(batch.sum() for batch in h5fast.Loader(dataset, 900, threads=2)))

        threading.Thread(target=train).start()
        """,
        parquet,
        write(tmp_path / "a.h5", VALUES, scaleoffset=0),
    )
    assert printed.split() == [str(VALUES.sum())] * 2


def test_a_loader_goes_on_after_ctrl_c(tmp_path):
    printed = in_new_process(
        """
        import signal
        loader = h5fast.Loader(h5fast.Dataset(sys.argv[1], "x"), 1000)
        _core.inject_faults(delay_us=5000, most_bytes=64)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            next(iter(loader))
        except KeyboardInterrupt:
            _core.inject_faults()
            print(sum(batch.sum() for batch in loader))
        """,
        write(tmp_path / "a.h5", VALUES, chunks=(1000,)),
    )
    assert int(printed) == VALUES.sum()

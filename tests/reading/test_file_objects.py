"""File objects, given to h5fast or to h5py."""

import gc
import gzip
import io
import multiprocessing
import pickle
import tempfile
import threading
import weakref
import zipfile

import h5py
import hdf5plugin  # noqa: F401 (the oracle needs its filters)
import numpy as np
import pytest
from oracle import accelerated_eagerly, assert_same, counting, run_python, through_pickle
from remote_files import ROWS, write_rows, write_shards

import h5fast


class Wrapped:
    """The least that h5py asks of a file object."""

    def __init__(self, content):
        self._inner, self.error = io.BytesIO(content), None

    def seek(self, *place):
        return self._inner.seek(*place)

    def tell(self):
        return self._inner.tell()

    def read(self, size=-1):
        if self.error:
            raise self.error
        return self._inner.read(size)


def unlinked(path):
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(path.read_bytes())
    return file


def zipped(path):
    with zipfile.ZipFile(path.with_suffix(".zip"), "w") as archive:
        archive.write(path, "inside.h5")
    return zipfile.ZipFile(path.with_suffix(".zip")).open("inside.h5")


def gzipped(path):
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    return gzip.open(path.with_suffix(".gz"))


KINDS = {
    "BytesIO": lambda path: io.BytesIO(path.read_bytes()),
    "wrapped": lambda path: Wrapped(path.read_bytes()),
    "open": lambda path: path.open("rb"),
    "unlinked": unlinked,
    "zipped": zipped,
    "gzipped": gzipped,
}


@pytest.fixture
def path(tmp_path):
    return write_rows(tmp_path / "a.h5")


@pytest.fixture(params=KINDS)
def given(request, path):
    return KINDS[request.param](path)


def test_they_are_decoded_natively(given):
    file = h5fast.open(given)
    with counting() as spent:
        assert_same(file["x"][...], ROWS)
        assert_same(h5fast.read(given, "raw", [7, 3]), ROWS[[7, 3]])
        assert file["text"][5] == f"row {ROWS[5, 0]}".encode()
    assert spent["chunks_decoded"] == 100
    assert spent["collections_read"] == 1
    assert file["x"].attrs["units"] == "K"
    assert h5fast.verify(given, against_h5py=True).ok
    assert h5fast.explain(given, "x").native
    assert_same(h5fast.Dataset(given, "x")[9], ROWS[9])


def test_a_dataset_that_h5py_opened_on_one(given):
    with h5py.File(given, "r") as file:
        with counting() as spent:
            assert_same(h5fast.Array(file["x"])[...], ROWS)
        assert spent["chunks_decoded"] == 100
        h5fast._core.clear_cache()
        with accelerated_eagerly(), counting() as spent:
            assert_same(file["x"][...], ROWS)
        assert spent["chunks_decoded"] == 100


def test_one_that_h5py_writes_is_left_to_it():
    with h5py.File(io.BytesIO(), "w") as file, accelerated_eagerly(), counting() as spent:
        dataset = file.create_dataset("x", data=ROWS, compression="gzip")
        array = h5fast.Array(dataset)
        dataset[0] = 5
        assert (array[0] == 5).all()
        assert (dataset[...][0] == 5).all()
    assert not spent["jobs"]


def test_a_read_while_this_thread_holds_the_lock_of_h5py(path):
    found = []
    with h5py.File(Wrapped(path.read_bytes()), "r") as file:
        file.visititems(
            lambda name, at: found.append(h5fast.Array(at)[...]) if name == "x" else None
        )
    assert_same(found[0], ROWS)


def test_h5py_and_our_threads_share_one_position(path):
    wrong = []
    with h5py.File(Wrapped(path.read_bytes()), "r", rdcc_nbytes=0) as file:
        array = h5fast.Array(file["raw"])

        def read(source):
            wrong.extend(n for n in range(300) if not np.array_equal(source[n], ROWS[n]))

        threads = [threading.Thread(target=read, args=[each]) for each in (array, file["raw"])]
        for each in threads:
            each.start()
        for each in threads:
            each.join()
    assert not wrong


def test_a_list_of_them_is_joined(tmp_path):
    paths = write_shards(tmp_path)
    for kinds in (["BytesIO"] * 4, ["BytesIO", "wrapped", "wrapped", "BytesIO"]):
        objects = [KINDS[kind](path) for kind, path in zip(kinds, paths, strict=True)]
        assert_same(through_pickle(h5fast.open(objects)["x"])[...], ROWS)
    assert h5fast.open(objects)["x"].parts[3].path == "<BytesIO>#2"
    with pytest.raises(ValueError, match="local files cannot join"):
        h5fast.open([objects[0], paths[1]])
    with pytest.raises(ValueError, match="takes no saved index"):
        h5fast.open(objects, index=tmp_path / "index")


def test_each_opening_sees_the_bytes_of_its_time(path):
    given = io.BytesIO(path.read_bytes())
    before = h5fast.open(given)["x"]
    for _ in range(3):  # until it is cached
        assert_same(before[:2], ROWS[:2])
    with h5py.File(given, "r+") as file:
        file["x"][:4] = ROWS[3::-1]
    assert_same(h5fast.read(given, "x", np.s_[:4]), ROWS[3::-1])
    given.close()
    assert_same(before[...], ROWS)


def test_rows_of_a_bytes_io_are_cached(path):
    array = h5fast.open(io.BytesIO(path.read_bytes()))["x"]
    with counting() as spent:
        assert_same(np.stack([array[n] for n in range(40)]), ROWS[:40])
    assert spent["chunks_decoded"] == 10


def test_none_is_kept_alive(path):
    given = Wrapped(path.read_bytes())
    seen = weakref.ref(given)
    h5fast.read(given, "x")
    with accelerated_eagerly():
        with h5py.File(given, "r") as file:
            file["x"][...]
        del given, file
        for _ in range(100):  # the thread that read it last may not have let go yet
            gc.collect()
            if seen() is None:
                break
            threading.Event().wait(0.05)
        assert seen() is None


def read_or_tell(array, results):
    try:
        results.put(array[...])
    except OSError as error:
        results.put(str(error))


@pytest.mark.parametrize(
    ("kind", "travels"), [("BytesIO", True), ("wrapped", True), ("open", True), ("unlinked", False)]
)
def test_other_processes_read_it_or_say_why_not(path, kind, travels):
    array = h5fast.open(KINDS[kind](path))["x"]
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=read_or_tell, args=(array, results))
    child.start()
    found = results.get()
    child.join()
    if travels:
        assert_same(found, ROWS)
        assert_same(through_pickle(array)[...], ROWS)
    else:
        assert "another process cannot read from this file object" in found
        with pytest.raises(TypeError, match="pass a path, a URL or a BytesIO"):
            pickle.dumps(array)


class Reopening(Wrapped):
    def __init__(self, path):
        super().__init__(path.read_bytes())
        self.path = path

    def __reduce__(self):
        return Reopening, (self.path,)


def test_a_copy_that_opens_another_file(path):
    pickled = pickle.dumps(h5fast.open(Reopening(path))["raw"])
    assert_same(pickle.loads(pickled)[...], ROWS)
    write_rows(path, ROWS[::-1])
    with pytest.raises(h5fast.FileChangedError):
        pickle.loads(pickled)[...]


def test_a_read_after_the_main_thread_has_ended(path):
    script = """
        import gzip, sys, threading, h5fast

        def read():
            threading.main_thread().join()
            print(h5fast.read(gzip.open(sys.argv[1]), "x").sum())

        threading.Thread(target=read).start()
    """
    assert run_python(script, gzipped(path).name) == str(ROWS.sum())


def test_the_program_keeps_its_interrupts_and_its_frozen_objects(path):
    script = """
        import gc, gzip, sys, h5fast
        from h5py._objects import phil
        from h5fast._storage.remote import loop

        async def collect():
            gc.collect()

        h5fast.read(gzip.open(sys.argv[1]), "x")
        calls = []  # Python code in a collection would swallow what a signal handler raises
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename))
        gc.collect()
        sys.setprofile(None)
        assert not any("h5fast" in name for name in calls), calls
        gc.freeze()
        frozen = gc.get_freeze_count()
        with phil:
            loop.run(collect())
        assert gc.get_freeze_count() > frozen / 2
    """
    run_python(script, gzipped(path).name)


def test_it_is_read_as_h5py_would_and_in_short_reads(path):
    class Scrambled(io.BytesIO):
        def readinto(self, into):
            part = bytes(byte ^ 1 for byte in self.read(min(len(into), 30_000)))
            into[: len(part)] = part
            return len(part)

    assert_same(h5fast.read(Scrambled(bytes(b ^ 1 for b in path.read_bytes())), "x"), ROWS)


def test_its_errors_are_named_and_pass(path):
    given = Wrapped(path.read_bytes())
    file = h5fast.open(given)
    array = file["x"]
    array[0]
    given.error = RuntimeError("the tape is torn")
    for read in (lambda: array[100:], lambda: file["text"][...], lambda: h5fast.verify(given)):
        with pytest.raises(OSError, match="RuntimeError: the tape is torn"):
            read()
    given.error = None
    assert_same(array[...], ROWS)


def test_unfit_objects(path):
    with path.open() as text, pytest.raises(TypeError, match="binary mode"):
        h5fast.open(text)
    with pytest.raises(OSError, match=r"cannot open '<BytesIO>'.*signature"):
        h5fast.open(io.BytesIO(b"no HDF5" * 100))
    with pytest.raises(OSError, match="cannot open '<BytesIO>'"):
        h5fast.open(io.BytesIO())
    with pytest.raises(OSError, match="truncated"):
        h5fast.open(io.BytesIO(path.read_bytes()[:-100]))
    closed = io.BytesIO()
    closed.close()
    with pytest.raises(ValueError, match="closed"):
        h5fast.open(closed)


def test_no_link_leads_out_of_one(path, tmp_path):
    (tmp_path / "raw").write_bytes(b"private!")
    with h5py.File(given := io.BytesIO(), "w") as file:
        file["x"] = [1, 2]
        file["link"] = h5py.ExternalLink(str(path), "x")
        file.create_dataset("external", 8, "u1", external=str(tmp_path / "raw"))
    with pytest.raises(KeyError):
        h5fast.read(given, "link")
    with pytest.raises(FileNotFoundError, match="not beside it"):
        h5fast.read(given, "external")

"""The index that is kept between runs."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same, counting, write

import h5fast
from h5fast._catalog import lookup, saved

VALUES = np.arange(60 * 4, dtype="f4").reshape(60, 4)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_shard(path, rows):
    path.unlink(missing_ok=True)
    write(path, rows, chunks=(1, 4), maxshape=(None, 4), compression="gzip")
    return write(path, rows[:, 0].astype(">i2"), "label")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for i, rows in enumerate(np.split(VALUES, [20, 20, 45])):
        write_shard(folder / f"{i}.h5", rows)
    return folder


def opened(folder):
    return h5fast.open(folder / "*.h5", index=folder / "all.h5idx")


def forbid_indexing(monkeypatch):
    monkeypatch.setattr(
        lookup, "build_indexes", lambda *_: pytest.fail("the files were indexed again")
    )


def test_it_is_written_once_and_survives_a_move(folder, monkeypatch):
    opened(folder)
    moved = folder.rename(folder.with_name("elsewhere"))
    forbid_indexing(monkeypatch)
    file = opened(moved)
    with counting() as spent:
        assert_same(file["x"][...], VALUES)
    assert spent["chunks_decoded"] == 60
    assert_same(file["label"][...], VALUES[:, 0].astype("i2"))
    assert sorted(os.listdir(moved)) == ["0.h5", "1.h5", "2.h5", "3.h5", "all.h5idx"]


def test_a_roundabout_glob_that_matches_the_index_too(folder, monkeypatch):
    for name in ("first", "second"):
        folder = folder.rename(folder.with_name(name))
        monkeypatch.chdir(folder)
        assert_same(h5fast.open(f"./../{name}/*", index="i")["x"][...], VALUES)
        forbid_indexing(monkeypatch)


def test_one_file_keeps_its_byte_order(folder):
    file = h5fast.open(folder / "0.h5", index=folder / "one.h5idx")
    assert_same(file["label"][...], VALUES[:20, 0].astype(">i2"))


def test_a_pickle_carries_no_tables(folder):
    array = opened(folder)["x"]
    pickled = pickle.dumps(array)
    assert len(pickled) < 60 * 24 / 2
    assert_same(pickle.loads(pickled)[...], VALUES)
    write_shard(folder / "3.h5", VALUES[:3])
    h5fast.build_index(folder / "*.h5", folder / "all.h5idx")
    with pytest.raises(h5fast.FileChangedError, match="rebuilt"):
        pickle.loads(pickled)


def test_names_are_added_as_they_are_used(folder, monkeypatch):
    assert h5fast.build_index(folder / "*.h5", folder / "all.h5idx", "x") == {"/x": (60, 4)}
    assert len(opened(folder)["label"]) == 60
    forbid_indexing(monkeypatch)
    assert len(opened(folder)["x"]) == len(opened(folder)["label"])


def test_other_files_get_a_new_index(folder):
    opened(folder)
    write_shard(folder / "4.h5", VALUES[:5])
    assert_same(opened(folder)["x"][58:], np.concatenate([VALUES[58:], VALUES[:5]]))


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_changed_file_is_noticed_before_its_bytes_are_used(folder, keeps_time):
    opened(folder)
    before = (folder / "2.h5").stat()
    write_shard(folder / "2.h5", VALUES[20:45] + 0.1)
    if keeps_time:
        os.truncate(folder / "2.h5", before.st_size)
        os.utime(folder / "2.h5", ns=(before.st_atime_ns, before.st_mtime_ns))
    array = opened(folder)["x"]
    assert_same(array[:20], VALUES[:20])
    with pytest.raises(h5fast.FileChangedError, match=r"2\.h5"):
        array[30]


def test_an_empty_file_that_gained_rows_is_noticed(folder):
    opened(folder)
    write_shard(folder / "1.h5", VALUES)
    with pytest.raises(h5fast.FileChangedError, match=r"1\.h5"):
        opened(folder)["x"]


def test_another_file_is_never_overwritten(folder):
    before = (folder / "0.h5").read_bytes()
    for use in (h5fast.build_index, lambda paths, index: h5fast.open(paths, index=index)):
        with pytest.raises(ValueError, match="not an h5fast index"):
            use(folder / "*.h5", folder / "0.h5")
    assert (folder / "0.h5").read_bytes() == before


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder):
    with pytest.warns(UserWarning, match="cannot save"):
        assert_same(h5fast.open(folder / "*.h5", index="/proc/a.h5idx")["x"][...], VALUES)


def test_ranks_that_start_at_once_index_once(folder):
    script = """
import sys, h5fast, h5fast._catalog.lookup as lookup
build = lookup.build_indexes
lookup.build_indexes = lambda *arguments: print("indexing") or build(*arguments)
print(flush=True)
input()
assert h5fast.open(sys.argv[1] + "/*.h5", index=sys.argv[1] + "/i")["x"][59, 3] == 239
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", script, folder], **pipes) for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    printed = "".join(rank.communicate(timeout=60)[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0] * 4 and printed.count("indexing") == 1


def copy_of(fixture, tmp_path, monkeypatch):
    folder = Path(shutil.copytree(FIXTURES / fixture, tmp_path / "data"))
    # Git does not keep modification times.
    for name, mtime in json.loads((folder / "mtimes.json").read_text()).items():
        os.utime(folder / name, ns=(mtime, mtime))
    forbid_indexing(monkeypatch)
    return folder


@pytest.mark.parametrize("fixture", ["index_v1", "index_v2", "index_v3"])
def test_each_format_opens(tmp_path, monkeypatch, fixture):
    folder = copy_of(fixture, tmp_path, monkeypatch)
    assert_same(opened(folder)["x"][...], VALUES[:7])
    assert_same(opened(folder)["label"][...], VALUES[:7, 0].astype("i2"))


@pytest.mark.parametrize(
    ("fixture", "count", "is_native"), [("pickles_v1", 80, False), ("index_v2", 7, True)]
)
def test_strings_in_each_format(tmp_path, monkeypatch, fixture, count, is_native):
    folder = copy_of(fixture, tmp_path, monkeypatch)
    text = h5fast.open(folder / "[01].h5", index=folder / "all.h5idx")["text"]
    assert text[...].tolist() == [b"%d" % n for n in range(count)]
    assert (text._store.reason() is None) == is_native


def test_adding_name_appends_and_parses_one_segment(tmp_path, monkeypatch):
    path, index = tmp_path / "a.h5", tmp_path / "index"
    for number in range(8):
        write(path, VALUES + number, f"d{number}")
    h5fast.build_index(path, index, "d0")
    file, before, inode = h5fast.open(path, index=index), index.read_bytes(), index.stat().st_ino
    file["d1"]
    calls, read_header = [], saved._read_header
    monkeypatch.setattr(saved, "_read_header", lambda *args: calls.append(0) or read_header(*args))
    for number in range(2, 8):
        assert_same(file[f"d{number}"][...], VALUES + number)
    assert len(calls) == 6
    assert index.stat().st_ino == inode and index.read_bytes().startswith(before)


@pytest.mark.parametrize(("length", "zero_count"), [(10, 0), (100, 0), (-64, 0), (-320, 320)])
def test_incomplete_segment_is_replaced(folder, monkeypatch, length, zero_count):
    index = folder / "all.h5idx"
    h5fast.build_index(folder / "*.h5", index, "x")
    first_segment = index.read_bytes()
    opened(folder)["label"]
    torn = first_segment + index.read_bytes()[len(first_segment) :][:length]
    index.unlink()
    index.write_bytes(torn + bytes(zero_count))
    saved._directories.clear()
    opened(folder)["label"]
    forbid_indexing(monkeypatch)
    assert_same(opened(folder)["x"][...], VALUES)
    assert_same(opened(folder)["label"][...], VALUES[:, 0].astype("i2"))


@pytest.mark.parametrize("fixture", ["index_v1", "index_v2"])
def test_adding_name_migrates_older_format(tmp_path, monkeypatch, fixture):
    folder = copy_of(fixture, tmp_path, monkeypatch)
    pickled = pickle.dumps(opened(folder)["x"])
    monkeypatch.undo()
    opened(folder)["[x]"]
    assert (folder / "all.h5idx").read_bytes()[8] == 3
    forbid_indexing(monkeypatch)
    for array in opened(folder)["x"], opened(folder)["[x]"], pickle.loads(pickled):
        assert_same(array[...], VALUES[:7])

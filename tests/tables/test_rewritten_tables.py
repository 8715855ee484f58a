"""A table's file with a new ctime, but the same size, mtime and header."""

import os
import pickle
import shutil

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracle import change_ctime, rewrite

import h5fast

VALUES = np.arange(2000)


def write_table(path, names="ab", last_values=VALUES):
    frame = pd.DataFrame({"padding": VALUES, names[0]: VALUES, names[1]: last_values})
    if path.suffix == ".h5":
        frame.to_hdf(path, key="frame")
    else:
        frame.to_parquet(path, compression=None, use_dictionary=False)
    os.utime(path, (1e9, 1e9))
    return path


def test_parquet_survives_chmod_and_rejects_new_footer(tmp_path):
    path = write_table(tmp_path / "a.parquet")
    frame = h5fast.Frame(path)
    pickled = pickle.dumps(frame)
    change_ctime(path, lambda: path.chmod(0o600))
    for handle in frame, pickle.loads(pickled):
        pd.testing.assert_frame_equal(handle[5:10], pd.read_parquet(path)[5:10])
    change_ctime(path, lambda: shutil.copy2(write_table(tmp_path / "b.parquet", "ba"), path))
    for handle in frame, pickle.loads(pickled):
        with pytest.raises(h5fast.FileChangedError):
            handle[5:10]


def test_parquet_rewrite_of_values_only_is_not_served_from_cache(tmp_path):
    path = write_table(tmp_path / "a.parquet")
    frame = h5fast.Frame(path)
    assert frame[5:10]["b"].tolist() == VALUES[5:10].tolist()
    update = write_table(tmp_path / "b.parquet", last_values=VALUES[::-1])
    change_ctime(path, lambda: shutil.copy2(update, path))
    assert frame[5:10]["b"].tolist() == VALUES[::-1][5:10].tolist()


def test_parquet_categories_follow_rewrite(tmp_path):
    for name, categories in ("a", list("amnz")), ("b", list("apqz")):
        column = pd.Categorical.from_codes(VALUES % 4, categories)
        frame = pd.DataFrame({"padding": VALUES, "c": column})
        frame.to_parquet(tmp_path / name, compression=None)
    frame = h5fast.Frame(tmp_path / "a")
    assert frame[:]["c"][:4].tolist() == list("amnz")
    rewrite(tmp_path / "a", tmp_path / "b")
    pd.testing.assert_frame_equal(frame[:], pd.read_parquet(tmp_path / "a"))


def test_parquet_rewrite_repeats_rounding_check(tmp_path):
    for name, value in ("a", 1), ("b", 2**60 + 1):
        table = pa.table({"padding": VALUES, "id": [value] * 1999 + [None]})
        pq.write_table(table, tmp_path / name, compression=None, write_statistics=False)
    frame = h5fast.Frame(tmp_path / "a")
    assert frame[:1]["id"].tolist() == [1.0]
    rewrite(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ValueError, match=r"beyond 2\*\*53.*`columns=`"):
        frame[:1]


def write_store(path, table_format, label="left", text="old"):
    """The key lies beyond the header, and the file's size is fixed."""
    frame = pd.DataFrame({label: VALUES, "right": -VALUES, "text": text})
    if table_format == "table":
        frame["text"] = frame["text"].astype("category")
    h5py.File(path, "w", userblock_size=8192).close()
    frame.to_hdf(path, key="frame", format=table_format)
    os.truncate(path, 2**21)
    return frame


@pytest.mark.parametrize("table_format", ["fixed", "table"])
@pytest.mark.parametrize("change", [{"label": "else"}, {"text": "new"}])
def test_pandas_store_survives_chmod_and_rejects_new_labels(tmp_path, table_format, change):
    expected = write_store(path := tmp_path / "a.h5", table_format)
    frame = h5fast.Frame(path)
    dataset = h5fast.Dataset(frame, ["left"])
    frame[5:10]
    pickled = pickle.dumps(frame)
    change_ctime(path, lambda: path.chmod(0o600))
    for handle in frame, pickle.loads(pickled):
        pd.testing.assert_frame_equal(handle[5:10], expected[5:10])
    assert dataset[5]["left"] == 5
    write_store(tmp_path / "b.h5", table_format, **change)
    rewrite(path, tmp_path / "b.h5")
    for handle in frame, pickle.loads(pickled), dataset:
        with pytest.raises(h5fast.FileChangedError):
            handle[5] if handle is dataset else handle[5:10]


def test_empty_store_survives_chmod(tmp_path):
    path, empty = write_table(tmp_path / "a.h5"), tmp_path / "empty.h5"
    pd.read_hdf(path)[:0].to_hdf(empty, key="frame")
    frame = h5fast.Frame([path, empty])
    change_ctime(empty, lambda: empty.chmod(0o600))
    pd.testing.assert_frame_equal(frame[:], pd.read_hdf(path))

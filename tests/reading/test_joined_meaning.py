"""Datasets whose scale or units differ cannot be joined."""

import h5py
import numpy as np
import pytest
from oracle import through_pickle, write

import h5fast
from h5fast._catalog import lookup
from h5fast._hdf5 import meaning


def write_parts(folder, *attributes, rows=(2, 2, 2)):
    for n, (attrs, length) in enumerate(zip(attributes, rows, strict=False)):
        with h5py.File(folder / f"{n}.h5", "w") as file:
            file.create_dataset("t", data=np.arange(length)).attrs.update(attrs)
    return folder / "*.h5"


@pytest.mark.parametrize(
    ("name", "first", "other"),
    [
        ("scale_factor", 0.1, 0.01),
        ("add_offset", 273, None),
        ("units", "days since 2020-01-01", "days since 2021-01-01"),
        ("calendar", None, "noleap"),
        ("_FillValue", -9999, np.nan),
        ("_Unsigned", None, "true"),
        ("conversion", 1e-3, 1e-6),
        ("unit", "volts", "amperes"),
    ],
)
def test_join_raises_on_different_attribute(tmp_path, name, first, other):
    first, other = ({} if value is None else {name: value} for value in (first, other))
    paths, index = write_parts(tmp_path, first, first, other), tmp_path / "index"
    for join in (
        lambda: h5fast.read(paths, "t"),
        lambda: h5fast.read(paths, "t*"),
        lambda: h5fast.open(paths)["t"],
        lambda: h5fast.Dataset(paths, "t"),
        lambda: h5fast.build_index(paths, index, "t"),
        lambda: h5fast.open(paths, index=index)["t"],
        lambda: h5fast.Dataset(paths, "t", index=index),
        lambda: h5fast.repack(paths, tmp_path / "joined"),
    ):
        with pytest.raises(ValueError, match=rf"2\.h5.*attribute '{name}' is .*0\.h5"):
            join()


def test_offset_counts_only_with_conversion(tmp_path):
    paths = write_parts(tmp_path, {"offset": 0}, {"offset": 2})
    assert h5fast.read(paths, "t").tolist() == [0, 1, 0, 1]
    write_parts(tmp_path, {"conversion": 1.0}, {"conversion": 1.0, "offset": 2})
    with pytest.raises(ValueError, match="'offset' is 2, but absent"):
        h5fast.read(paths, "t")


def test_default_values_equal_absent_attributes(tmp_path):
    defaults = {"scale_factor": 1.0, "calendar": "standard", "conversion": 1.0, "offset": 0.0}
    paths = write_parts(tmp_path, {}, defaults)
    assert h5fast.read(paths, "t").tolist() == [0, 1, 0, 1]
    with pytest.warns(UserWarning, match="the sources differ in attribute"):
        joined_path = h5fast.repack(paths, tmp_path / "joined").path
    assert h5fast.read(joined_path, "t").tolist() == [0, 1, 0, 1]


def test_default_index_omits_names_that_cannot_join(tmp_path):
    paths = write_parts(tmp_path, {"units": "m"}, {"units": "s"})
    for path in tmp_path.iterdir():
        write(path, [1])
    assert h5fast.build_index(paths, tmp_path / "index") == {"/x": (2,)}


@pytest.mark.parametrize("unit", ["volts", "amperes"])
def test_older_index_without_attribute_is_checked_against_files(tmp_path, monkeypatch, unit):
    paths, index = write_parts(tmp_path, {"unit": "volts"}, {"unit": unit}), tmp_path / "index"
    with monkeypatch.context() as patch:
        patch.setattr(meaning, "_NAMES", meaning._CF_NAMES)
        h5fast.build_index(paths, index)
    if unit == "volts":
        with pytest.warns(UserWarning, match="rebuild it"):
            assert h5fast.open(paths, index=index)["t"][...].tolist() == [0, 1, 0, 1]
    else:
        with pytest.raises(ValueError, match="'unit' is 'amperes'"):
            h5fast.open(paths, index=index)["t"]


def test_older_pickle_reads_values_but_not_attrs(tmp_path, monkeypatch):
    paths = write_parts(tmp_path, {"units": "m"}, {"units": "s"})
    monkeypatch.setattr(lookup, "require_same_decoding", lambda _: None)
    array = through_pickle(h5fast.open(paths)["t"])
    assert array[...].tolist() == [0, 1, 0, 1]
    assert [part.attrs["units"] for part in array.parts] == ["m", "s"]
    with pytest.raises(ValueError, match="'units'"):
        dict(array.attrs)


def test_the_writers_types_and_empty_files_do_not_count(tmp_path):
    one = {"scale_factor": 0.1, "add_offset": 2.0, "units": "K", "_FillValue": np.nan, "day": 1}
    same = {
        "scale_factor": np.array([0.1], "f4"),
        "add_offset": 2,
        "units": np.bytes_("K"),
        "_FillValue": np.float32("nan"),
        "day": 2,
    }
    one["missing_value"] = np.array([1e7, 9.96921e36], "f4")
    same["missing_value"] = one["missing_value"].astype("f8")
    paths = write_parts(tmp_path, {"units": "m"}, one, same, rows=(0, 2, 2))
    assert h5fast.open(paths)["t"].attrs["units"] == "K"


@pytest.mark.parametrize(("dtype", "value"), [("i2", "false"), ("u2", "true")])
def test_redundant_unsigned_attribute_joins_with_absent_one(tmp_path, dtype, value):
    for name, attributes in ("a.h5", {}), ("b.h5", {"_Unsigned": value}):
        with h5py.File(tmp_path / name, "w") as file:
            file.create_dataset("x", data=[1], dtype=dtype).attrs.update(attributes)
    assert h5fast.read(tmp_path / "*.h5", "x").tolist() == [1, 1]

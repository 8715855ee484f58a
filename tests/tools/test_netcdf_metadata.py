"""The engine finds the dimensions, attributes and encodings that h5netcdf finds."""

import h5py
import hdf5plugin
import numpy as np
import pytest
from oracle import run_python, through_pickle

import h5fast

xarray = pytest.importorskip("xarray")
netCDF4 = pytest.importorskip("netCDF4")
engine = pytest.importorskip("h5fast.xarray")

ATTRIBUTES = {
    "text": "é",
    "texts": ["a", "bc"],
    "one text": ["a"],
    "no text": "",
    "fixed": np.bytes_("abc"),
    "fixed grid": np.array([[b"ab", b"c"], [b"", b"\xff"]]),
    "character": np.bytes_("c"),
    "characters": np.array([b"a", b"b"]),
    "missing_value": np.bytes_("m"),
    "empty": h5py.Empty("f4"),
    "empty text": h5py.Empty("S1"),
    "number": np.array(3, ">i2"),
    "one number": [1.5],
    "one in a grid": [[1]],
    "none": np.zeros(0),
    "flag": True,
    "record": np.ones(2, [(f"member{i}", "i2") for i in range(9)]),
}


def write_netcdf(path):
    with netCDF4.Dataset(path, "w") as file:
        file.title, file.numbers = "odd", [1, 2]
        for name, size in {"time": None, "x": 3, "letters": 2, "unused": 5}.items():
            file.createDimension(name, size)
        file.createVariable("time", "f8", "time")[:2] = [1, 2]
        file.createVariable("x", "S1", ("x", "letters"))[:] = np.full((3, 2), b"a")
        file.createVariable("letters", "i4", "x", zlib=True, fletcher32=True)[:] = 1
        file.createVariable("long", ">f4", ("time", "x"), endian="big")[:5] = 7
        file.createVariable("short", "f4", ("time", "x"), fill_value=-1)[:3] = np.eye(3)
        file.createVariable("name", str, "x")[:] = np.array(["a", "", "é"], object)
        file.createVariable("height", "f4").units = "m"
        sky = file.createEnumType("u1", "sky", {"clear": 0, "cloudy": 1})
        pair = file.createCompoundType(np.dtype([("a", "i4"), ("b", "S1", 4)]), "pair")
        inner = file.createGroup("z").createGroup("inner")
        inner.createDimension("x", 4)
        inner.createVariable("x", "i2", "x")[:] = range(4)
        inner.createVariable("sky", sky, ("letters", "x"), fill_value=0)[:] = 1
        inner.createVariable("pair", pair, "x")[:] = np.ones(4, pair.dtype_view)
        file.createGroup("a").createVariable("v", "i8", "time", chunksizes=[2])[:5] = range(5)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        for group in file, file.create_group("z", track_order=True), file.create_group("a/b"):
            group["square"], group["line"], group["block"] = np.eye(3), [1, 2], np.ones((2, 3, 4))
            group["scale"], group["other"], group["on scale"] = np.arange(12).reshape(3, 4)
            for name in "other", "scale":
                group[name].make_scale()
                group["on scale"].dims[0].attach_scale(group[name])
            group["link"] = h5py.SoftLink("/square")
            group.attrs.update(ATTRIBUTES)
        file["line"].attrs.update(ATTRIBUTES)
        file["line"].attrs.create("triples", np.ones((2, 3)), dtype="3f4")
        filters = [{"compression": "lzf"}, {"scaleoffset": 0}, hdf5plugin.Zstd(), hdf5plugin.LZ4()]
        for number, options in enumerate(filters):
            file.create_dataset(f"filtered{number}", data=np.arange(99), shuffle=True, **options)


def spelled(mapping):
    """With the order and the types, which `assert_identical` overlooks."""
    return [(name, type(value), repr(value)) for name, value in mapping.items()]


def without_compression(encoding):
    """These keys follow netCDF4, and have their own test."""
    excluded = ("blosc", "bzip2", "complevel", "compression", "compression_opts", "szip", "zstd")
    return {key: value for key, value in encoding.items() if key not in excluded}


def assert_like_h5netcdf(path, **options):
    options |= {"decode_cf": False}
    ours = xarray.load_dataset(path, engine="h5fast", **options)
    theirs = xarray.load_dataset(path, engine="h5netcdf", **{"phony_dims": "sort"} | options)
    assert list(ours.variables) == list(theirs.variables)
    assert spelled(ours.attrs) == spelled(theirs.attrs) and ours.encoding == theirs.encoding
    for name, their in theirs.variables.items():
        our = ours.variables[name]
        assert our.equals(their) and our.dtype == their.dtype
        assert spelled(our.attrs) == spelled(their.attrs)
        assert without_compression(our.encoding) == without_compression(their.encoding)
        metadata = [np.dtype(each.encoding["dtype"]).metadata or {} for each in (our, their)]
        assert {key: metadata[0][key] for key in metadata[1]} == metadata[1]


@pytest.mark.parametrize("group", [None, "z", "/z/inner/", "a"])
def test_netcdf_groups(tmp_path, group):
    write_netcdf(tmp_path / "a.nc")
    assert_like_h5netcdf(tmp_path / "a.nc", group=group)


@pytest.mark.parametrize("phony_dims", ["sort", "access"])
@pytest.mark.parametrize("group", [None, "z", "a/b"])
def test_plain_hdf5_groups(tmp_path, group, phony_dims):
    write_hdf5(tmp_path / "a.h5")
    assert_like_h5netcdf(tmp_path / "a.h5", group=group, phony_dims=phony_dims)


@pytest.mark.filterwarnings("ignore")
def test_public_files(corpus):
    paths = sorted(corpus.rglob("*.nc*"))
    assert paths
    for path in paths:
        assert_like_h5netcdf(path)


@pytest.mark.parametrize(
    "key", [np.s_[:], 1, -1, np.s_[1::3, 2], np.s_[3:], [4, 0, 2], np.s_[2, [0, 2]], []], ids=str
)
def test_what_is_shorter_than_its_dimension_is_padded(tmp_path, key):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("x", 3)
        file.createVariable("long", "i4", "time")[:5] = 1
        file.createVariable("number", "f4", ("time", "x"), fill_value=-1)[:3] = np.eye(3)
        file.createVariable("text", str, ("time", "x"))[:2] = np.full((2, 3), "é", object)
    expected = xarray.load_dataset(path, engine="netcdf4")
    for name in "number", "text":
        with xarray.open_dataset(path, engine="h5fast") as lazy:
            assert through_pickle(lazy[name])[key].equals(expected[name][key])


def test_padding_matches_netcdf4_for_each_type_and_fill_mode(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", "i4", "time")[:3] = range(3)
        enum = file.createEnumType("u1", "sky", {"clear": 0, "cloudy": 1})
        for index, dtype in enumerate([*np.typecodes["Integer"], *"BHILfd", "S1", enum]):
            for fill_value in False, None:
                name = f"v{index}{fill_value}"
                file.createVariable(name, dtype, "time", fill_value=fill_value)[0] = 1
    with h5py.File(path, "a") as file:
        for fill_value in None, 5:
            options = {"maxshape": (None,), "fillvalue": fill_value}
            dataset = file.create_dataset(f"h5py{fill_value}", data=[1], **options)
            dataset.dims[0].attach_scale(file["time"])
    actual, expected = (xarray.load_dataset(path, engine=name) for name in ("h5fast", "netcdf4"))
    xarray.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("key", [0, 1, 3, np.s_[:], np.s_[1::2], [3, 0]], ids=str)
@pytest.mark.parametrize("stored_count", [2, 4])
def test_numeric_vlen_matches_netcdf4(tmp_path, key, stored_count):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("time", "i4", "time")[:4] = range(4)
        variable = file.createVariable("ragged", file.createVLType("i2", "list"), "time")
        for index, length in enumerate([3, 1, 0, 2][:stored_count]):
            variable[index] = np.arange(length, dtype="i2")
    expected = xarray.load_dataset(path, engine="netcdf4").ragged[key].values
    with xarray.open_dataset(path, engine="h5fast") as lazy:
        actual = lazy.ragged[key].values
    assert actual.shape == expected.shape
    for actual_row, expected_row in zip(actual.flat, expected.flat, strict=True):
        np.testing.assert_array_equal(actual_row, expected_row, strict=True)


def test_compression_encoding_matches_netcdf4_and_can_be_saved(tmp_path):
    values, path = np.arange(999.0) % 3, tmp_path / "a.nc"
    cases = {
        "none": {},
        "zlib": {"compression": "zlib", "complevel": 2},
        "zstd": {"compression": "zstd", "complevel": 7},
        "fast_zstd": {"compression": "zstd", "complevel": -3},
        "bzip2": {"compression": "bzip2", "complevel": 3},
        "szip": {"compression": "szip", "szip_coding": "ec", "szip_pixels_per_block": 16},
    }
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("x", len(values))
        for name, options in (cases | {"blosc": {"compression": "blosc_lz4"}}).items():
            file.createVariable(name, "f8", "x", **options)[:] = values
    with h5py.File(path, "a") as file:
        for name, compression in {"lzf": "lzf", "lz4": hdf5plugin.LZ4()}.items():
            dataset = file.create_dataset(name, data=values, compression=compression)
            dataset.dims[0].attach_scale(file["x"])
    actual = xarray.load_dataset(path, engine="h5fast")
    with xarray.open_dataset(path, engine="netcdf4") as expected:
        for name in *cases, "lzf", "lz4":
            assert actual[name].encoding == expected[name].encoding
    actual.to_netcdf(tmp_path / "b.nc")
    saved = xarray.load_dataset(tmp_path / "b.nc", engine="netcdf4")
    xarray.testing.assert_identical(saved, actual)
    assert saved.zstd.encoding["zstd"] and saved.zstd.encoding["complevel"] == 7


def test_faults_of_the_data_model_are_named(tmp_path):
    write_hdf5(path := tmp_path / "a.h5")
    with pytest.raises(OSError, match="group not found: line"):
        xarray.open_dataset(path, engine="h5fast", group="a/b/line")
    with pytest.raises(ValueError, match="'sort' or 'access', not 'any'"):
        xarray.open_dataset(path, engine="h5fast", phony_dims="any")
    with h5py.File(path, "a") as file:
        file["block"].dims[2].attach_scale(file["scale"])
    with pytest.raises(ValueError, match=r"'/block' in .* scales on only some of its axes"):
        xarray.open_dataset(path, engine="h5fast")


def test_scales_in_another_group_or_file(tmp_path):
    write_hdf5(tmp_path / "a.h5")
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("a.h5", "z/on scale")
        file["aside/y"], file["v"] = [1, 2], [3, 4]
        file["v"].dims[0].attach_scale(file["aside/y"])
    with xarray.open_dataset(tmp_path / "b.h5", engine="h5fast") as lazy:
        assert (lazy.linked.dims, lazy.v.dims) == (("scale",), ("y",))
        assert lazy.linked.values.tolist() == [8, 9, 10, 11]


def test_only_what_is_read_is_indexed(tmp_path, monkeypatch):
    write_netcdf(path := tmp_path / "a.nc")
    indexed, real = [], engine.store_for
    monkeypatch.setattr(engine, "store_for", lambda each: indexed.append(each) or real(each))
    with xarray.open_dataset(path, engine="h5fast", concat_characters=False) as lazy:
        assert lazy.variables["long"][0, 0] == lazy.variables["long"][4, 2] == 7
        assert [each.name for each in indexed] == ["/long"]
        path.unlink()
        write_netcdf(path)
        with pytest.raises(h5fast.FileChangedError):
            lazy.variables["x"].load()


def test_h5netcdf_is_not_needed(tmp_path):
    write_netcdf(tmp_path / "a.nc")
    script = (
        "import sys; sys.modules['h5netcdf'] = None; import xarray\n"
        "print(xarray.load_dataset(sys.argv[1], engine='h5fast').name.values.tolist())"
    )
    assert run_python(script, tmp_path / "a.nc") == str(["a", "", "é"])

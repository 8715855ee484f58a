import os
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
from oracle import assert_same, change_ctime, counting, rewrite, through_pickle, write

import h5fast

xarray = pytest.importorskip("xarray")
netCDF4 = pytest.importorskip("netCDF4")
assert_identical = xarray.testing.assert_identical


def weather(first_day=0, latitudes=(10.0, 20, 30, 40)):
    values = np.random.default_rng(first_day).normal(280, 9, (6, 4, 5)).round(1)
    values[2, 1] = np.nan
    days = np.datetime64("2020-01-01", "ns") + (first_day + np.arange(6)) * np.timedelta64(1, "D")
    made = xarray.Dataset(
        {
            "t": (("time", "lat", "lon"), values, {"units": "K"}),
            "land": (("lat", "lon"), np.eye(4, 5, dtype=bool)),
            "station": ("lon", list("abcdé")),
            "height": 2.0,
        },
        {"time": days, "lat": list(latitudes)},
        {"title": "weather"},
    )
    made.t.encoding = {"dtype": "i2", "scale_factor": 0.1, "_FillValue": -1, "zlib": True}
    made.t.encoding["chunksizes"] = (2, 2, 5)
    made.time.encoding["units"] = "days since 2020-01-01"
    return made


def saved(path, dataset):
    dataset.to_netcdf(path, engine="netcdf4", unlimited_dims=["time"])
    return path


def expected(path, **options):
    return xarray.load_dataset(path, engine="netcdf4", **options)


def test_values_are_read_natively_and_only_when_needed(tmp_path):
    path = saved(tmp_path / "a.nc", weather())
    reference = expected(path)
    with xarray.open_dataset(path, engine="h5fast") as lazy:
        with counting() as spent:
            assert_identical(lazy.t[3, :2].load(), reference.t[3, :2])
        assert spent["chunks_decoded"] == 1
        for key in {"time": [5, 0, 0], "lon": [3, 1]}, {"lat": slice(None, None, -2)}, {"time": []}:
            assert_identical(lazy.isel(key), reference.isel(key))
        assert_identical(through_pickle(lazy).load(), reference)
    raw = xarray.load_dataset(path, engine="h5fast", decode_cf=False)
    assert_identical(raw, expected(path, decode_cf=False))


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"scaleoffset": 0}], ids=str)
def test_lists_on_several_axes_read_only_their_chunks(tmp_path, options):
    values = np.arange(60 * 70).reshape(60, 70)
    write(tmp_path / "a.h5", values, chunks=(10, 10), **options)
    with xarray.open_dataset(tmp_path / "a.h5", engine="h5fast") as lazy:
        with counting() as spent:
            assert_same(lazy.x[[59, 0], [0, 69, 0]].values, values[np.ix_([59, 0], [0, 69, 0])])
        assert spent["chunks_decoded"] == (4 if "compression" in options else 0)
        points = [xarray.DataArray(at, dims="point") for at in ([3, 50], [60, 2])]
        assert_same(lazy.x[tuple(points)].values, values[[3, 50], [60, 2]])
        assert lazy.x[-1, 4].item() == values[-1, 4]


def test_many_files(tmp_path):
    paths = [saved(tmp_path / f"{day}.nc", weather(day)) for day in (0, 6)]
    options = {"data_vars": "minimal", "compat": "equals"}
    with (
        xarray.open_mfdataset(paths, engine="h5fast", **options) as ours,
        xarray.open_mfdataset(paths, engine="netcdf4", **options) as theirs,
    ):
        assert ours.t.chunks == theirs.t.chunks
        assert_identical(ours.load(), theirs.load())


def test_groups_short_variables_and_shadowed_names(tmp_path):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        group = file.createGroup("g")
        group.createDimension("time", None)
        group.createDimension("x", 3)
        group.createVariable("long", ">f4", ("time",), endian="big")[:5] = np.arange(5)
        group.createVariable("short", "f4", ("time",), fill_value=-1)[:2] = [1, 2]
        group.createVariable("x", "i4", ("time", "x"))[:5] = np.arange(15).reshape(5, 3)
        group.createVariable("code", "S1", ("x",))[:] = list("abc")
    ours = xarray.load_dataset(path, engine="h5fast", group="g")
    assert_identical(ours, expected(path, group="g"))


def test_trees(tmp_path):
    path = saved(tmp_path / "a.nc", weather())
    weather().to_netcdf(path, "a", group="g/h", engine="netcdf4")
    for options in {}, {"group": "g", "decode_times": False}:
        with (
            xarray.open_datatree(path, engine="h5fast", lock=False, **options) as ours,
            xarray.open_datatree(path, engine="netcdf4", **options) as theirs,
        ):
            assert_identical(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"lock": False},
        {"lock": None, "format": "NETCDF4", "invalid_netcdf": True, "phony_dims": "access"},
        {"decode_vlen_strings": False},
        {"driver": "core", "driver_kwds": {"backing_store": False}},
        {"driver_kwds": {"locking": False}},
    ],
    ids=str,
)
def test_keywords_of_the_h5netcdf_engine(tmp_path, options):
    made = weather().assign(long=("n", np.arange(300)), station=("lon", list("abcde")))
    made.long.encoding["chunksizes"] = (1,)  # too many to be listed while the file is opened
    path = saved(tmp_path / "a.nc", made)
    reference = xarray.load_dataset(path, engine="h5netcdf", **options)
    assert_identical(xarray.load_dataset(path, engine="h5fast", **options), reference)
    with xarray.open_mfdataset([path], engine="h5fast", **options) as many:
        assert_identical(many.load(), reference)


def test_a_given_lock_guards_what_h5py_reads(tmp_path):
    lock = mock.MagicMock()
    path = saved(tmp_path / "a.nc", weather())
    with xarray.open_dataset(path, engine="h5fast", lock=lock) as lazy:
        lock.reset_mock()
        lazy.t.load()
        assert not lock.__enter__.called
        assert lazy.height.item() == 2 and lock.__enter__.called
    with pytest.raises(TypeError, match="lokc"):
        xarray.open_dataset(path, engine="h5fast", lokc=False)


@pytest.mark.parametrize("opener", ["open_dataset", "open_datatree"])
def test_other_files_fill_the_cache_while_one_is_opened(tmp_path, monkeypatch, opener):
    path, other = (saved(tmp_path / name, weather()) for name in ("a.nc", "b.nc"))
    from h5fast.xarray import _NetcdfReader

    reference, real, others = expected(path), _NetcdfReader._variable, []

    def after_another_thread(*arguments):
        others.append(xarray.open_dataset(other, engine="h5netcdf"))
        return real(*arguments)

    monkeypatch.setattr(_NetcdfReader, "_variable", after_another_thread)
    with xarray.set_options(file_cache_maxsize=1):
        with getattr(xarray, opener)(path, engine="h5fast") as lazy:
            assert len(others) == 6
            # Once it is open, it makes room like any other file, and comes back when needed.
            xarray.load_dataset(other, engine="h5netcdf")
            assert not is_open(path)
            assert_identical(lazy["height"].load(), reference.height)
            assert_identical(lazy["t"].load(), reference.t)
            assert is_open(path)
        assert not is_open(path)


def is_open(path):
    return any(file.name == bytes(path) for file in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE))


@pytest.mark.parametrize("group", ["/", "/g/h"])
@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("value", [h5py.Empty("f4"), 2.5], ids=["null", "scalar"])
def test_a_scale_without_an_axis_can_be_dropped(tmp_path, value, attached, group):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.require_group(group).create_dataset("x", data=[1, 2])
        x.parent["scale"] = value
        x.parent["scale"].make_scale()
        if attached:
            x.dims[0].attach_scale(x.parent["scale"])
    options = {"filename_or_obj": tmp_path / "a.h5", "engine": "h5fast", "group": group}
    rest = xarray.load_dataset(**options, drop_variables="scale")
    assert list(rest.variables) == ["x"] and rest.x.values.tolist() == [1, 2]
    assert (rest.x.dims == ("scale",)) == attached
    if value == 2.5 and not attached:
        assert xarray.load_dataset(**options).scale.item() == 2.5
    elif not attached:
        with pytest.raises(ValueError, match="drop_variables='scale'"):
            xarray.load_dataset(**options)


def test_a_dataset_without_values_is_named_and_can_be_dropped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["nothing"] = [1, 2], h5py.Empty("f4")
    with pytest.raises(ValueError, match="drop_variables='nothing'"):
        xarray.load_dataset(tmp_path / "a.h5", engine="h5fast")
    rest = xarray.load_dataset(tmp_path / "a.h5", engine="h5fast", drop_variables="nothing")
    assert rest.x.values.tolist() == [1, 2]


@pytest.mark.parametrize("convert", [bytes, memoryview])
def test_file_contents_in_memory(tmp_path, convert):
    path = saved(tmp_path / "a.nc", weather())
    contents = convert(path.read_bytes())
    with xarray.open_dataset(contents, engine="h5fast", chunks={}) as lazy, counting() as spent:
        assert_identical(lazy.load(), expected(path))
    assert spent["chunks_decoded"] >= 6
    with xarray.open_datatree(contents, engine="h5fast") as tree:
        assert_identical(tree.to_dataset(), expected(path))


def create_series(start=0, length=4, **extra):
    time = np.arange(start, start + length)
    return xarray.Dataset({"x": ("time", time / 2), "height": start + 0.5, **extra}, {"time": time})


def append_variable(path):
    xarray.Dataset({f"mean{path.stat().st_size}": 1.0}).to_netcdf(path, "a")


def append_group(path):
    xarray.Dataset({"mean": 1.0}).to_netcdf(path, "a", group=f"g{path.stat().st_size}")


def append_record(path):
    with netCDF4.Dataset(path, "a") as file:
        index = len(file["time"])
        file["time"][index] = file["x"][index] = file["short"][index] = index


@pytest.mark.parametrize("append", [append_variable, append_group, append_record])
@pytest.mark.parametrize("read_first", [False, True])
def test_lazy_variables_survive_appends(tmp_path, append, read_first):
    path = saved(tmp_path / "a.nc", create_series())
    with netCDF4.Dataset(path, "a") as file:
        file.createVariable("short", "f4", "time", fill_value=-1)[:2] = [1, 2]
    reference = expected(path)
    with xarray.open_dataset(path, engine="h5fast", cache=False) as lazy:
        close = lazy._close  # Dataset.close() acts only once, but each read reopens the file.
        if read_first:
            assert_identical(lazy.compute(), reference)
    for _ in range(2):
        append(path)
        for dataset in through_pickle(lazy), lazy:
            assert_identical(dataset.compute(), reference)
            assert_identical(dataset.isel(time=-1).compute(), reference.isel(time=-1))
        close()


@pytest.mark.parametrize(
    "replacement",
    [
        create_series() + 1,
        create_series(start=4, length=5),
        create_series(length=3, extra=("y", np.arange(9))),
        create_series(extra=1).assign_coords(time=("time", np.arange(4.0))),
    ],
    ids=["same structure", "other coordinates", "shorter", "other dtype"],
)
def test_lazy_variables_raise_after_rewrite(tmp_path, replacement):
    path = saved(tmp_path / "a.nc", create_series())
    os.utime(path, (1, 1))
    lazy = xarray.open_dataset(path, engine="h5fast")
    lazy.close()
    saved(path, replacement)
    with lazy:
        for name in "x", "height":
            with pytest.raises(h5fast.FileChangedError):
                lazy[name].load()


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize(("length", "encoding"), [(5000, {}), (4, {"zlib": True})])
def test_new_coordinates_are_not_an_append(tmp_path, length, encoding, is_replaced):
    options = {"unlimited_dims": ["time"], "encoding": {"time": encoding}}
    create_series(0, length).to_netcdf(path := tmp_path / "a.nc", **options)
    lazy = xarray.open_dataset(path, engine="h5fast")
    lazy.close()
    # A replaced file must be rejected even with the same coordinates.
    update = tmp_path / "b.nc" if is_replaced else path
    create_series(0 if is_replaced else 100, length + 1).to_netcdf(update, **options)
    update.replace(path)
    with lazy:
        for name in "x", "height":
            with pytest.raises(h5fast.FileChangedError):
                lazy[name].load()


def test_new_attribute_is_not_an_append(tmp_path):
    lazy = xarray.open_dataset(saved(tmp_path / "a.nc", create_series()), engine="h5fast")
    lazy.close()
    saved(tmp_path / "a.nc", (create_series() + 1).assign_attrs(history="regenerated"))
    with lazy, pytest.raises(h5fast.FileChangedError):
        lazy.x.load()


def test_lazy_variable_survives_chmod_and_rejects_new_scale_factor(tmp_path):
    for name, scale_factor in ("a.h5", 1.0), ("b.h5", 0.5):
        with h5py.File(tmp_path / name, "w", userblock_size=8192) as file:
            file["x"] = np.full(9, 10 / scale_factor, "i2")
            file["x"].attrs["scale_factor"] = scale_factor
    with xarray.open_dataset(path := tmp_path / "a.h5", engine="h5fast", cache=False) as lazy:
        change_ctime(path, lambda: path.chmod(0o600))
        assert lazy.x.values[0] == 10
        rewrite(path, tmp_path / "b.h5")
        with pytest.raises(h5fast.FileChangedError):
            lazy.x.load()


def test_netcdf3_is_refused_by_name(tmp_path):
    netCDF4.Dataset(tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC").close()
    with pytest.raises(ValueError, match="netCDF-3"):
        xarray.open_dataset(tmp_path / "a.nc", engine="h5fast")


@pytest.mark.filterwarnings("ignore")
def test_public_files_are_identical_and_stay_so_when_repacked(corpus, tmp_path):
    paths = sorted(corpus.rglob("*.nc*"))
    assert paths
    for path in paths:
        reference = expected(path)
        assert_identical(xarray.load_dataset(path, engine="h5fast"), reference)
        copy = h5fast.repack(path, tmp_path / path.name).path
        assert_identical(expected(copy), reference)


def test_netcdf_files_join_along_time(tmp_path):
    paths = [saved(tmp_path / f"{day}.nc", weather(day)) for day in (0, 6)]
    h5fast.repack(paths, tmp_path / "all.nc")
    whole = xarray.concat(map(expected, paths), "time", data_vars="minimal", compat="equals")
    for engine in "netcdf4", "h5fast":
        assert_identical(xarray.load_dataset(tmp_path / "all.nc", engine=engine), whole)
    moved = saved(tmp_path / "moved.nc", weather(12, (1.0, 2, 3, 4)))
    with pytest.raises(ValueError, match="cannot join '/lat'"):
        h5fast.repack([*paths, moved], tmp_path / "wrong.nc")


@pytest.mark.linux
def test_closing_leaves_no_descriptor(tmp_path):
    path = tmp_path / "a.h5"
    write(path, np.arange(600).reshape(20, 30), compression="gzip")
    with xarray.open_dataset(path, engine="h5fast", cache=False) as dataset:
        assert dataset["x"].values.sum() == np.arange(600).sum()
    assert path.resolve() not in [each.resolve() for each in Path("/proc/self/fd").iterdir()]


def test_large_chunk_is_not_decoded_for_each_step(tmp_path):
    values = np.zeros((40, 1 << 20), "u1")
    encoding = {"t": {"zlib": True, "complevel": 1, "chunksizes": values.shape}}
    xarray.Dataset({"t": (("time", "x"), values)}).to_netcdf(tmp_path / "a.nc", encoding=encoding)
    with xarray.open_dataset(tmp_path / "a.nc", engine="h5fast") as dataset, counting() as counts:
        assert not any(dataset.t[step].values.any() for step in range(6))
    assert 1 <= counts["chunks_decoded"] <= 3

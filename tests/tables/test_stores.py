"""pandas stores, with pandas.read_hdf as the oracle."""

import datetime as dt
import shutil
import subprocess
import sys
import zoneinfo
from itertools import product

import dateutil.tz
import h5py
import numpy as np
import pandas as pd
import pytest
import tables
from table_oracle import assert_reads_like, assert_same

import h5fast
from h5fast import _core
from h5fast._engine.work import Work
from h5fast.tables._hdfstore.unpickle import unpickle

pytestmark = pytest.mark.filterwarnings(
    "ignore::pandas.errors.PerformanceWarning", "ignore:.*track_times"
)

# Each key that is refused, and what its message must name.
REFUSED = {
    "/objects": "column 'o'.*decimal.Decimal",
    "/series_name": "'name'.*decimal.Decimal",
    "/index_object": "index.*fractions.Fraction",
    "/table_index_name": "'info'.*decimal.Decimal",
}


def keys_of(path):
    with pd.HDFStore(path, "r") as store:
        return store.keys()


@pytest.mark.parametrize("name", ["fixed.h5", "table.h5", "compressed.h5", "pickled.h5"])
def test_every_layout_equals_pandas(table_files, name):
    path = table_files / name
    keys = [key for key in keys_of(path) if name != "pickled.h5" or key not in REFUSED]
    assert len(keys) > 3
    for key in keys + (["generic"] if name == "table.h5" else []):
        try:
            assert_reads_like(pd.read_hdf(path, key), path, key)
        except Exception as error:
            error.add_note(f"key: {key}")
            raise


@pytest.mark.parametrize(("key", "message"), REFUSED.items())
def test_other_objects_are_refused_with_a_way_out(table_files, key, message):
    with pytest.raises(ValueError, match=f"{message}.*re-save"):
        h5fast.read_frame(table_files / "pickled.h5", key)


def test_columns_beside_a_refused_one_stay_readable(table_files):
    path = table_files / "pickled.h5"
    expected = pd.read_hdf(path, "objects")
    pd.testing.assert_series_equal(h5fast.Frame(path, "objects").dtypes, expected.dtypes)
    assert_same(h5fast.read_frame(path, "objects", columns=["b", "z"]), expected[["b", "z"]])


def with_text_attributes(path, copy):
    """pandas no longer reads Python 2's stores because their text is typed as bytes."""
    shutil.copyfile(path, copy)
    with tables.open_file(copy, "a") as file, h5py.File(path) as original:
        for node in file.walk_nodes():
            for name in node._v_attrs._v_attrnamesuser:
                value = original[node._v_pathname].attrs[name]
                if isinstance(value, bytes) and not value.endswith(b"."):
                    node._v_attrs[name] = value.decode()
                elif name == "info" and b"_reconstructor" in value:
                    # Nor can it load their frequencies, which test_unpickle.py covers.
                    node._v_attrs[name] = unpickle(bytes(value))
    return copy


@pytest.mark.filterwarnings("ignore")
def test_corpus_stores_equal_pandas(corpus, tmp_path):
    compared = 0
    for folder in ("nilmtk", "vivarium", "urbansim", "dlc2nwb"):
        for path in [*(corpus / folder).glob("*.h5"), *(corpus / folder).glob("*.hdf")]:
            with pd.HDFStore(with_text_attributes(path, tmp_path / path.name), "r") as store:
                for key in store.keys():  # noqa: SIM118
                    assert_reads_like(store[key], path, key)
                    compared += 1
    assert compared >= 22


def test_corpus_tables_of_pytables_equal_pandas(corpus):
    keys = {
        "out_of_order_types.h5": "group",
        "bug-idx.h5": "table",
        "ex-noattr.h5": "detector/table",
        "indexes_2_1.h5": "table1",
    }
    for name, key in keys.items():
        path = corpus / "pytables" / name
        assert_reads_like(pd.read_hdf(path, key), path, key)


@pytest.mark.parametrize("key", ["zlib", "fixed_zlib", "blosc_lz4", "blosc2", "zlib_fletcher32"])
def test_each_chunk_is_decoded_natively_and_once(table_files, key):
    path = table_files / "compressed.h5"
    frame = h5fast.Frame(path, key)
    with h5py.File(path) as file:
        names = [name for name in file[key] if name in ("table", "axis1") or "values" in name]
        chunks = sum(file[key][name].id.get_num_chunks() for name in names)
    _core.clear_cache()
    before = _core.counters()
    frame[:]
    after = _core.counters()
    assert after["jobs"] - before["jobs"] == 1
    assert after["chunks_decoded"] - before["chunks_decoded"] == chunks


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_a_whole_block_is_one_request_that_the_frame_does_not_copy(tmp_path, monkeypatch, layout):
    expected = pd.DataFrame(np.eye(9, 5), columns=list("abcde"))
    expected.to_hdf(tmp_path / "a.h5", key="a", format=layout)
    frame = h5fast.Frame(tmp_path / "a.h5")
    outs, real = [], Work.add

    def spy(work, request, *replan):
        outs.append(request.out)
        real(work, request, *replan)

    monkeypatch.setattr(Work, "add", spy)
    got = frame[:]
    assert_same(got, expected)
    _index, block = outs
    assert np.shares_memory(block, got["c"].to_numpy())


@pytest.mark.parametrize("order", ["little", "big"])
def test_a_table_with_hdf5s_time_type(tmp_path, order):
    columns = {"long": tables.Time64Col(), "short": tables.Time32Col(), "z": tables.ComplexCol(16)}
    columns |= {"text": tables.StringCol(3), "flag": tables.BoolCol()}
    with tables.open_file(tmp_path / "a.h5", "w") as file:
        table = file.create_table("/", "a", columns, byteorder=order)
        table.append([(n % 2, 1.5 + n, n, b"ab", 1j * n) for n in range(9)])
    assert_reads_like(pd.read_hdf(tmp_path / "a.h5", "a"), tmp_path / "a.h5", "a")


def test_reading_needs_neither_pytables_nor_plugins(tmp_path):
    frame = pd.DataFrame({"s": ["a", "bc"] * 50, "x": np.arange(100)})
    cases = product(["fixed", "table"], ["zlib", "blosc:lz4"])
    for key, (layout, complib) in zip("abcd", cases, strict=True):
        frame.to_hdf(tmp_path / "a.h5", key=key, format=layout, complib=complib, complevel=5)
    script = (
        "import sys; sys.modules.update(tables=None, hdf5plugin=None); import h5fast\n"
        "assert not {'pandas', 'pyarrow'} & set(sys.modules)\n"
        "for key in 'abcd': print(h5fast.read_frame('a.h5', key).iloc[-1].tolist()[0])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"bc"] * 4, done.stderr.decode()


def _objects():
    values = {
        "long_strings": ["x" * 300, "é" * 70_000, None],
        "mixed": [1, "a", 2.5],
        "bytes": [b"", b"a\0", b"\xff"],
        "dates": [dt.date(2020, 1, 1), None, dt.date(1999, 12, 31)],
        "datetimes": [dt.datetime(2020, 1, 1), pd.Timestamp("2021-01-01"), pd.NaT],
        "containers": [[1, "a"], {"k": (1, 2)}, ()],
        "numpy_scalars": [np.float32(1.5), np.str_("é"), np.int8(3)],
        "flags": [True, None, pd.NA],
    }
    return pd.DataFrame({name: pd.Series(column, dtype=object) for name, column in values.items()})


def _with_freq(freq, tz=None):
    return pd.DataFrame({"x": range(40)}, pd.date_range("2024-03-20", periods=40, freq=freq, tz=tz))


FREQUENCIES = ["W-WED", "ME", "QS-FEB", "bh", "SME", pd.offsets.CDay(holidays=["2024-04-01"])]
ZONES = {
    "dateutil_utc": dateutil.tz.tzutc(),
    "dateutil_offset": dateutil.tz.tzoffset("east", 5400),
    "dateutil_local": dateutil.tz.tzlocal(),
    "dateutil_named": dateutil.tz.gettz("Europe/London"),
    "offset": dt.timezone(dt.timedelta(hours=-3)),
    "zoneinfo": zoneinfo.ZoneInfo("Europe/Paris"),
}
MORE_CASES = {
    **{
        f"zone_{name}": _with_freq("h", "UTC").tz_convert(zone).assign(t=lambda frame: frame.index)
        for name, zone in ZONES.items()
    },
    "days_of_utc_in_a_zone": _with_freq("D", "UTC").tz_convert("Europe/Paris"),
    "days_without_a_change_of_clocks": _with_freq("D", "Asia/Tokyo"),
    "months_in_a_zone": _with_freq("MS", "Europe/Paris"),
    **{f"freq_{freq}": _with_freq(freq) for freq in FREQUENCIES},
    **{
        f"freq_{freq}_{tz}": _with_freq(freq, tz)
        for freq in ("h", "D", "B")
        for tz in ("UTC", "Europe/Paris")
    },
    "nul_in_strings": pd.DataFrame({"s": ["a\0b", "c"], "t": ["\0d", ""]}, ["e\0f", "e\0g"]),
    "bool_index": pd.DataFrame({"x": [1, 2]}, [True, False]),
    "tuple_name": pd.DataFrame({"x": [1.5, 2]}, pd.Index([3, 4], name=("b", 2))),
    "multi_missing": pd.DataFrame(
        {"x": [1, 2, 3]}, pd.MultiIndex.from_arrays([["a", None, "b"], [1.5, 2, np.nan]])
    ),
    "columns_mixed_blocks": pd.DataFrame({0: [1, 2], 1: [0.5, 1], 2: ["a", "b"], 3: [3, 4]}),
    "two_zoned_columns": pd.DataFrame(
        {name: pd.date_range("2024", periods=3, tz="Asia/Tokyo") for name in "ab"}
    ),
}


@pytest.mark.parametrize("layout", ["fixed", "table"])
@pytest.mark.parametrize("case", MORE_CASES)
def test_more_frames_equal_pandas(tmp_path, layout, case):
    path = tmp_path / "a.h5"
    MORE_CASES[case].to_hdf(path, key="a", format=layout)
    assert_reads_like(pd.read_hdf(path), path)


@pytest.mark.parametrize("layout", ["fixed", "table"])
@pytest.mark.parametrize("options", [{"months": 2, "days": 1}, {"n": 2, "hours": 5}, {}])
def test_a_general_date_offset_is_kept(tmp_path, layout, options):
    path, freq = tmp_path / "a.h5", pd.DateOffset(**options)
    _with_freq(freq).to_hdf(path, key="a", format=layout)
    assert_same(h5fast.read_frame(path), pd.read_hdf(path))
    assert h5fast.read_frame(path, rows=slice(3, 9)).index.freq == freq


@pytest.mark.parametrize("options", [{}, {"complevel": 1}])
def test_a_series_of_fixed_bytes(tmp_path, options):
    path, values = tmp_path / "a.h5", np.array([b"x", b"", b"\xff\0z", b"nan"])
    pd.Series(values, name="b").to_hdf(path, key="a", **options)
    assert_reads_like(pd.read_hdf(path), path)
    assert h5fast.Dataset(h5fast.Frame(path), "b")[[2, 0]].tolist() == [b"\xff\0z", b"x"]


def test_columns_of_fixed_bytes(tmp_path):
    frame = pd.DataFrame({"a": [b"x", b"yz"], "n": 1, "b": [b"", b"q"]})
    frame.astype({"a": "S2", "b": "S2"}).to_hdf(tmp_path / "a.h5", key="a")
    assert_reads_like(pd.read_hdf(tmp_path / "a.h5"), tmp_path / "a.h5")


@pytest.mark.parametrize(
    "options", [{}, {"complib": "bzip2", "complevel": 1}, {"user_block_size": 1024}]
)
def test_plain_objects_are_loaded(tmp_path, options):
    with pd.HDFStore(tmp_path / "a.h5", "w", **options) as store:
        store.put("a", _objects().assign(short="a", other="b"))
    assert_reads_like(pd.read_hdf(tmp_path / "a.h5"), tmp_path / "a.h5")


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_frames_with_no_rows_keep_their_types(tmp_path, layout):
    frame = _with_freq("h", "UTC").assign(s="a", flag=True, t=pd.Timestamp("2020")).rename_axis("i")
    with pd.HDFStore(tmp_path / "a.h5") as store:
        store.put("a", frame if layout == "table" else frame.iloc[:0], format=layout)
        if layout == "table":
            store.remove("a", start=0, stop=len(frame))
    got = h5fast.read_frame(tmp_path / "a.h5")
    assert len(got) == 0
    assert got.dtypes.equals(frame.dtypes)
    assert got.index.dtype == frame.index.dtype


def test_repeated_labels_in_a_table(tmp_path):
    frame = pd.DataFrame([[1, 0.5, 2]], columns=["a", "b", "a"])
    frame.to_hdf(tmp_path / "a.h5", key="a", format="table")
    expected = pd.read_hdf(tmp_path / "a.h5")
    assert_same(h5fast.read_frame(tmp_path / "a.h5"), expected)
    assert_same(h5fast.read_frame(tmp_path / "a.h5", columns=["a"]), expected[["a"]])


def test_a_gap_between_appends_ends_the_frequency(tmp_path):
    frame = _with_freq("h")
    with pd.HDFStore(tmp_path / "a.h5") as store:
        store.append("a", frame.iloc[:10])
        store.append("a", frame.iloc[20:])
    for start, stop in ((0, 30), (2, 8), (5, 15)):
        expected = pd.read_hdf(tmp_path / "a.h5", start=start, stop=stop)
        assert_same(h5fast.read_frame(tmp_path / "a.h5", rows=slice(start, stop)), expected)


def test_the_only_key_is_found_beside_its_categories(tmp_path):
    frame = pd.DataFrame({"c": pd.Categorical(["x", "y"])})
    frame.to_hdf(tmp_path / "a.h5", key="deep/a", format="table")
    assert_same(h5fast.read_frame(tmp_path / "a.h5"), frame)


def test_attributes_that_users_added_are_not_loaded(tmp_path):
    frame = pd.DataFrame({"x": [1, 2]})
    with pd.HDFStore(tmp_path / "a.h5") as store:
        store.put("a", frame, format="table")
        store.get_storer("a").attrs.metadata = {"made_by": print, "grid": np.eye(2)}
        store.get_storer("a").attrs.grid = np.eye(2)
    assert_same(h5fast.read_frame(tmp_path / "a.h5"), frame)


def test_a_wrong_key_lists_the_choices(table_files, tmp_path):
    with pytest.raises(ValueError, match=r"needs a `key`.*'/objects'"):
        h5fast.Frame(table_files / "pickled.h5")
    with pytest.raises(KeyError, match=r"'nothing'.*'/objects'"):
        h5fast.Frame(table_files / "pickled.h5", "nothing")
    with pytest.raises(KeyError, match="'nested'"):
        h5fast.Frame(table_files / "fixed.h5", "nested")
    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file["x"] = [1, 2]
    with pytest.raises(ValueError, match="not a pandas store"):
        h5fast.Frame(tmp_path / "plain.h5")

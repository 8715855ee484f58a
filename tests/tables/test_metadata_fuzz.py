"""Damaged pandas metadata gives a clear error or a result, in little time and memory.

Set H5FAST_FUZZ_EXAMPLES for a longer run.
"""

import faulthandler
import json
import os
import sys
import tracemalloc
from contextlib import contextmanager

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import h5fast
from h5fast.tables._hdfstore import nodes
from h5fast.tables._hdfstore.unpickle import unpickle

EXAMPLES = int(os.environ.get("H5FAST_FUZZ_EXAMPLES", "150"))
MOST_BYTES = 64 << 20
MOST_SECONDS = 60
STORES = ("fixed.h5", "table.h5", "pickled.h5")
# If any pickle reached this global, the test would see the call.
TRAP = f"c{__name__}\nspring\n(tR".encode()
sprung = []

pytestmark = pytest.mark.filterwarnings("ignore")


def spring():
    sprung.append(True)


SPLINTERS = st.one_of(
    st.binary(max_size=4),
    st.sampled_from(
        [
            *(TRAP, b"N", b"(", b"t", b"R", b"b", b"a", b"s", b"(l", b"(d", b"g1\n", b"\x85"),
            *(b"I-1\n", b"L99999999999999L\n", b"p999999999\n", b"\xff\xff\xff\x7f", b"9" * 12),
        ]
    ),
)
ODD_VALUES = st.sampled_from(
    [
        *(0, 1, -1, 2**40, 1.5, np.arange(3), "", "multi", "category", "string", "date", "object"),
        *("datetime64[D]", "period[x]", "V999999999", "utf-16", "hex", "series", "frame_table"),
        *map(np.bytes_, (b"N.", b"(l.", b"(I0\nL99999999999L\nt.", b"(lp0\n(dp1\na.", TRAP + b".")),
    ]
)


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data[start : start + draw(st.integers(0, 4))] = draw(SPLINTERS)
    return bytes(data)


@contextmanager
def harmless():
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True, file=sys.__stderr__)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()
        faulthandler.cancel_dump_traceback_later()
    assert not sprung


@pytest.fixture
def survivors():
    """Of all a test's examples, those that were read. Refusing every one is no way to pass."""
    found = []
    yield found
    assert len(found) >= 5


def attributes_of(item):
    """All but the booleans, which h5py cannot read as PyTables 3.12 writes them."""
    kinds = {name: item.attrs.get_id(name).get_type().get_class() for name in item.attrs}
    return {name: item.attrs[name] for name, kind in kinds.items() if kind != h5py.h5t.BITFIELD}


@pytest.fixture(scope="module")
def originals(table_files):
    """Each group of pandas in the generated stores, and every pickle in them."""
    keys, pickles = [], set()

    def note(name, item):
        if "pandas_type" in item.attrs and "meta" not in name:
            keys.append((item.file.filename, name))
        if item.attrs.get("PSEUDOATOM") == b"object":
            pickles.add(item[0].tobytes())
        for attribute, value in attributes_of(item).items():
            if not attribute.startswith("FIELD") and isinstance(value, bytes):
                pickles.add(bytes(value))

    for store in STORES:
        with h5py.File(table_files / store) as file:
            file.visititems(note)
    return keys, sorted(data for data in pickles if data.endswith(b"."))


@settings(max_examples=5 * EXAMPLES)
@given(st.data())
def test_damaged_pickles(originals, survivors, data):
    pickled = data.draw(damaged(data.draw(st.sampled_from(originals[1]))))
    with harmless():
        try:
            survivors.append(unpickle(pickled))
        except ValueError as error:
            assert str(error)


def _damage(data, group):
    items = [group]
    group.visititems(lambda name, item: None if "_i_table" in name else items.append(item))
    item = data.draw(st.sampled_from([group, *items]))
    names = [name for name in item.attrs if name.islower() or name[0].islower()]
    action = data.draw(st.sampled_from(["edit", "edit", "edit", "set", "set", "delete", "values"]))
    if action == "values" and isinstance(item, h5py.Dataset):
        if item.attrs.get("PSEUDOATOM") == b"object":
            item[0] = np.frombuffer(data.draw(damaged(item[0].tobytes())), np.uint8)
            return
        attributes, name = attributes_of(item), item.name
        del group[name]
        shape = data.draw(st.sampled_from([(), (0,), (3,), (60,), (60, 1), (60, 2, 2), (2**40,)]))
        dtype = data.draw(st.sampled_from(["i1", "i8", "f8", "S3", "i8,f8"]))
        chunks = (1,) * len(shape) if shape and all(shape) else None
        group.create_dataset(name, shape, dtype, chunks=chunks).attrs.update(attributes)
    elif names:
        name = data.draw(st.sampled_from(names))
        old = attributes_of(item).get(name)
        if action == "delete":
            del item.attrs[name]
        elif action == "edit" and isinstance(old, bytes):
            item.attrs[name] = np.bytes_(data.draw(damaged(old)))
        else:
            item.attrs[name] = data.draw(ODD_VALUES)


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_damaged_stores(originals, tmp_path_factory, survivors, data):
    source, key = data.draw(st.sampled_from(originals[0]))
    path = tmp_path_factory.getbasetemp() / "damaged.h5"
    path.unlink(missing_ok=True)
    with h5py.File(source) as original, h5py.File(path, "w") as file:
        original.copy(key, file, "key")
        for _ in range(data.draw(st.integers(1, 2))):
            _damage(data, file["key"])
    with harmless():
        try:
            frame = h5fast.Frame(path, "key")
            assert len(frame.dtypes) == len(frame.columns)
            result = frame[:100]
        except (ValueError, KeyError) as error:
            assert "damaged.h5" in str(error)
        else:
            assert len(result) == len(result.index) == min(len(frame), 100)
            survivors.append(repr(result.iloc[:2]))


def test_limits_are_named(tmp_path, monkeypatch):
    path = tmp_path / "a.h5"
    pd.DataFrame({"x": [1]}, pd.MultiIndex.from_tuples([(1, 2)])).to_hdf(path, key="a")
    for name in ("axis1_level0", "axis0"):
        with h5py.File(path, "a") as file:
            attributes = attributes_of(file["a"][name])
            dtype = file["a"].pop(name).dtype
            file["a"].create_dataset(name, (2**40,), dtype, chunks=(8,)).attrs.update(attributes)
        with harmless(), pytest.raises(ValueError, match="over the limit"):
            h5fast.Frame(path)
    pd.DataFrame({"x": [1]}).to_hdf(path, key="b", format="table")
    monkeypatch.setattr(nodes, "MAX_ATTRIBUTE_BYTES", 10)
    with pytest.raises(ValueError, match="over the limit of 10 bytes"):
        h5fast.Frame(path, "b")


def _places(item):
    """Each container of a JSON document with each of its keys."""
    for key in item if isinstance(item, dict) else range(len(item)):
        yield item, key
        if isinstance(item[key], dict | list):
            yield from _places(item[key])


JSON_VALUES = [None, 0, -1, 2**70, "", "n", "c", "range", "Int8", "category", "V999999999", [], {}]
SMALL = pd.DataFrame(
    {"n": [1, 2], "c": pd.Categorical(["a", "b"]), "t": pd.date_range("2024", periods=2, tz="UTC")}
)
PARQUET_FRAMES = [
    SMALL,
    SMALL.set_index(["c", "t"]),
    SMALL.set_axis(pd.MultiIndex.from_product([["a"], [1, 2, 3]]), axis=1),
]


@settings(max_examples=EXAMPLES)
@given(st.data())
def test_damaged_parquet_metadata(tmp_path_factory, survivors, data):
    table = pa.Table.from_pandas(PARQUET_FRAMES[data.draw(st.integers(0, 2))])
    metadata = table.schema.pandas_metadata
    places = list(_places(metadata))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    if data.draw(st.booleans()):
        holder[key] = data.draw(st.sampled_from(JSON_VALUES))
    else:
        del holder[key]
    text = json.dumps(metadata).encode()
    text = data.draw(st.one_of(st.just(text), damaged(text)))
    path = tmp_path_factory.getbasetemp() / "damaged.parquet"
    pq.write_table(table.replace_schema_metadata({"pandas": text}), path)
    with harmless():
        try:
            result = h5fast.read_frame(path, rows=[1, 1, 0])
        except (ValueError, h5fast.CorruptDataError) as error:
            assert "damaged.parquet" in str(error)
        else:
            assert len(result) == 3
            survivors.append(text)

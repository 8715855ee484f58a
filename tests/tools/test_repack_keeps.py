"""What a copy keeps besides its values, and that the check notices each loss."""

import ctypes
import os

import h5py
import numpy as np
import pytest
from h5py import h5a, h5d, h5p, h5s, h5t
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, counting, h5py_read, write
from same_files import assert_same_files

import h5fast
from h5fast.tools import _repack

HDF5 = ctypes.CDLL(h5p.__file__)
HDF5.H5Pcreate.restype = HDF5.H5Acreate2.restype = ctypes.c_int64
TEXT = h5py.string_dtype()


def call(name, *arguments):
    """For what h5py cannot write."""
    given = (ctypes.c_int64(each.id) if hasattr(each, "id") else each for each in arguments)
    result = getattr(HDF5, name)(*given)
    assert result >= 0
    return result


def utf8_attribute(holder, name):
    family = ctypes.c_int64.in_dll(HDF5, "H5P_CLS_ATTRIBUTE_CREATE_ID_g")
    naming = h5p.PropInstanceID(call("H5Pcreate", family))
    call("H5Pset_char_encoding", naming, h5t.CSET_UTF8)
    arguments = h5t.STD_I8LE, h5s.create(h5s.SCALAR), naming, ctypes.c_int64(0)
    h5a.AttrID(call("H5Acreate2", holder.id, name.encode(), *arguments))


def ordered_type(file, name):
    properties, kind = file["typed"].id.get_create_plist(), h5t.STD_I32BE.copy()
    properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)
    default = ctypes.c_int64(0)
    call("H5Tcommit2", file.id, name.encode(), kind, default, properties, default)
    return file[name]


def rich(path, lost=None):
    """A file with everything that is promised, or all but one thing."""

    def kept(what, value, otherwise=None):
        return otherwise if what == lost else value

    with h5py.File(path, "w", userblock_size=kept("user block size", 512, 1024)) as file:
        x = file.create_dataset(
            "x",
            data=np.arange(kept("shape", 12, 8), dtype=kept("type", "<i4", "<u4")).reshape(-1, 4),
            chunks=(1, 4),
            maxshape=(kept("maxshape", None, 3), 4),
            fillvalue=kept("fill value", 7),
            fill_time=kept("fill time", "never", "ifset"),
            compression=kept("checksum", "gzip"),
        )
        file.create_dataset("scalar", data=kept("scalar", 1, 2), fillvalue=kept("scalar fill", 5))
        file["null"] = kept("null", h5py.Empty("i1"), np.int8(0))
        texts = file.create_dataset(
            "texts", (9,), TEXT, chunks=(2,), fillvalue=kept("text fill", "?")
        )
        texts[0] = kept("text", "a", "b")
        sparse = file.create_dataset("sparse", (9,), "i1", chunks=(2,))
        sparse[0] = 1
        unwritten = file.create_dataset("unwritten", (9,), "i1")
        for what, dataset in ("text gap", texts), ("gap", sparse), ("no values", unwritten):
            if what == lost:
                dataset[8] = dataset.fillvalue
        file["typed"] = np.dtype(kept("stored type", "<i2", "<u2"))
        file["shared"] = np.dtype("f4")
        file.create_dataset("user", (2,), kept("named type", file["shared"], "f4"))
        file.attrs.create("user", 1, dtype=kept("attribute's named type", file["shared"], "f4"))
        group = file.create_group("ordered", track_order=True)
        file.create_group("empty", track_order=kept("tracking", True, False))
        for name in kept("link order", "za", "az"):
            group.create_group(name)
        for holder, what in (group, "attribute order"), (ordered_type(file, "t"), "type's order"):
            for name in kept(what, "za", "az"):
                holder.attrs[name] = 1
        file.attrs["value"] = kept("attribute value", 1, 2)
        file.attrs["type"] = kept("attribute type", np.int8(1), np.uint8(1))
        file.attrs["shape"] = kept("attribute shape", h5py.Empty("i1"), np.zeros(0, "i1"))
        file.attrs["text"] = kept("text encoding", "a", b"a")
        file.attrs[kept("attribute", "here", "there")] = 1
        if lost == "no more attributes":
            file.attrs["more"] = 1
        if lost == "name encoding":
            file.attrs["é"] = np.int8(0)
        else:
            utf8_attribute(file, "é")
        for name in ".", "x", "scalar", "ordered", "typed":
            file.id.set_comment(name.encode(), kept(f"comment of {name}", b"caf\xe9 " * 99, b""))
        file["alias"] = kept("alias", x, sparse)
        file["soft"] = h5py.SoftLink(kept("soft link", "x", "sparse"))
        file["outside"] = h5py.ExternalLink(kept("external link", "other.h5", "another.h5"), "x")
        file["broken"] = h5py.ExternalLink(kept("broken link", "no.h5", "none.h5"), "x")
        file[kept("link encoding", "é", "é".encode())] = h5py.SoftLink("x")
        file.attrs["to"] = kept("reference", x, group).ref
        file["refs"] = np.array([kept("references", x, group).ref], h5py.ref_dtype)
        rows = kept("region", [[0, 0], [1, 1], [2, 3]], [[0, 0], [1, 2], [2, 3]])
        region = x.id.get_space()
        region.select_elements(np.minimum(rows, np.array(x.shape) - 1))
        file.attrs["region"] = h5py.h5r.create(x.id, b".", h5py.h5r.DATASET_REGION, region)
        file["scale"] = np.arange(4)
        file["scale"].make_scale()
        x.dims[kept("scale", 1, 0)].attach_scale(file["scale"])
    with open(path, "r+b") as file:
        file.write(kept("user block", b"mine", b"MINE"))
    return path


LOSSES = {
    "user block": "user block", "user block size": "user block", "type": "type",
    "shape": "region|shape", "maxshape": "shape", "fill value": "fill value",
    "fill time": "fill value", "scalar fill": "fill value", "text fill": "fill value",
    "checksum": "checksum", "scalar": "value", "null": "value", "text": "values",
    "text gap": "unwritten", "gap": "unwritten", "no values": "unwritten", "stored type": "type",
    "named type": "named type", "attribute's named type": "named type", "tracking": "order of",
    "link order": "link", "attribute order": "order of attributes",
    "type's order": "order of attributes", "attribute value": "attribute 'value'",
    "attribute type": "attribute 'type'", "attribute shape": "attribute 'shape'",
    "text encoding": "attribute 'text'", "attribute": "attribute 'here'",
    "no more attributes": "attribute 'more'", "name encoding": "name encoding",
    "comment of .": "comment", "comment of x": "comment", "comment of scalar": "comment",
    "comment of ordered": "comment", "comment of typed": "comment", "alias": "link",
    "soft link": "link", "external link": "link", "broken link": "link", "link encoding": "link",
    "reference": "attribute 'to'", "references": "values", "region": "attribute 'region'",
    "scale": "_LIST",
}  # fmt: skip


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("lost", [None, *LOSSES])
def test_the_check_notices_each_loss(monkeypatch, lost):
    rich("a.h5"), write("other.h5", [1]), write("another.h5", [1])
    monkeypatch.setattr(_repack, "write", lambda _, path, *__: rich(path, lost))
    if lost is None:
        assert h5fast.repack("a.h5", "b.h5").datasets == 9
        return
    with pytest.raises(OSError, match=f"differs from its source in its .*({LOSSES[lost]})"):
        h5fast.repack("a.h5", "b.h5")
    assert sorted(os.listdir()) == ["a.h5", "another.h5", "other.h5"]


@pytest.mark.filterwarnings("ignore:the sources differ")
@pytest.mark.parametrize(
    ("name", "value", "what"),
    [("names", "z", "names"), ("rows/x", 1, "rows of each"), ("own/1/site", 5, "value")],
)
def test_the_check_notices_a_wrong_record_of_sources(monkeypatch, name, value, what):
    paths = [write(write(f"{n}.h5", [1, 2]), n, "site") for n in range(2)]
    right = _repack.write

    def wrong(plan, path, *rest):
        right(plan, path, *rest)
        with h5py.File(path, "a") as file:
            file["h5fast_sources"][name][...] = value

    monkeypatch.setattr(_repack, "write", wrong)
    with pytest.raises(OSError, match=f"differs from its source in its {what}"):
        h5fast.repack(paths, "b.h5")


@pytest.mark.filterwarnings("error")
def test_comments_encodings_and_orders_are_kept():
    h5fast.repack(rich("a.h5"), "b.h5")
    assert_same_files("b.h5", "a.h5")
    with h5py.File("b.h5") as file:
        for name in b".", b"x", b"scalar", b"ordered", b"typed":
            assert file.id.get_comment(name) == b"caf\xe9 " * 99
        assert h5a.get_info(file.id, "é".encode()).cset == h5t.CSET_UTF8
        assert h5a.get_info(file.id, b"value").cset == h5t.CSET_ASCII
        assert list(file["t"].attrs) == ["z", "a"]
        assert (file["texts"].fillvalue, file["scalar"].fillvalue) == (b"?", 5)


@pytest.mark.parametrize("shape", [(), (3,), (0,)])
@pytest.mark.parametrize("storage", ["external", "virtual"])
def test_a_dataset_that_is_brought_in_keeps_its_properties(storage, shape):
    np.arange(3).tofile("raw")
    space = h5s.create_simple(shape, (h5s.UNLIMITED,) * len(shape))
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_fill_value(np.array(-99))
    properties.set_attr_creation_order(h5p.CRT_ORDER_TRACKED)
    if storage == "external":
        properties.set_external(b"raw", 0, h5py.h5f.UNLIMITED)
    else:
        write("source.h5", np.ones(shape, "i8"))
        properties.set_virtual(space, b"source.h5", b"x", space)
    with h5py.File("a.h5", "w") as file:
        h5d.create(file.id, b"x", h5t.STD_I64LE, space, properties)
        file["x"].attrs.update(z=1, a=2)
    h5fast.repack("a.h5", "b.h5", "keep", "none")
    assert_same_files("b.h5", "a.h5")
    with h5py.File("b.h5") as file:
        assert (file["x"].fillvalue, list(file["x"].attrs)) == (-99, ["z", "a"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", ["/", "/a", "/z", "/z/later"])
def test_a_fill_value_that_is_a_reference_leads_to_the_copy(target):
    """MATLAB's cell arrays have such fill values."""
    with h5py.File("a.h5", "w") as file:
        file["a"], file["z/later"] = np.zeros(999), [1]
        address = ctypes.c_uint64(h5py.h5o.get_info(file[target].id).addr)
        properties = h5p.create(h5p.DATASET_CREATE)
        properties.set_chunk((1,))
        call("H5Pset_fill_value", properties, h5t.STD_REF_OBJ, ctypes.byref(address))
        h5d.create(file.id, b"x", h5t.STD_REF_OBJ, h5s.create_simple((2,)), properties)
    h5fast.repack("a.h5", "b.h5")
    assert not stored_corners("b.h5")
    with h5py.File("b.h5") as file:
        assert [file[each].name for each in file["x"]] == [target] * 2


def test_a_shared_type_without_a_name_is_announced():
    with h5py.File("a.h5", "w") as file:
        file["t"] = np.dtype("i2")
        file.create_dataset("x", data=[1], dtype=file["t"])
        del file["t"]
    with pytest.warns(UserWarning, match="shares a type that has no name"):
        h5fast.repack("a.h5", "b.h5")
    assert_same_files("b.h5", "a.h5")


@pytest.mark.parametrize("dtype", ["i4", h5py.vlen_dtype("i4")])
def test_a_join_announces_what_it_keeps_of_the_first_source_only(dtype):
    for n in range(2):
        with h5py.File(f"{n}.h5", "w", userblock_size=512 * n) as file:
            file.create_dataset("x", (4,), "i4", chunks=(1,), fillvalue=n + 5)[0] = 1
            file.create_dataset("y", (4,), dtype, chunks=(1,))
            file.id.set_comment(b"y", b"run %d" % n)
    lost = "the fill value of '/x', the comment of '/y', the user block. Only"
    with pytest.warns(UserWarning, match=lost):
        h5fast.repack(["0.h5", "1.h5"], "b.h5", "keep")
    assert h5py_read("b.h5", "x").tolist() == [1, 5, 5, 5, 1, 6, 6, 6]
    assert not stored_corners("b.h5", "y")


def stored_corners(path, name="x"):
    with h5py.File(path) as file:
        x = file[name].id
        return {x.get_chunk_info(i).chunk_offset for i in range(x.get_num_chunks())}


@pytest.mark.parametrize("sources", [1, 2])
@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({"dtype": TEXT}, b"one"),
        ({"dtype": TEXT, "fillvalue": "none"}, b"one"),
        ({"dtype": "i1", "fill_time": "never"}, 1),
    ],
)
def test_a_vast_sparse_dataset_costs_what_was_written(options, value, sources):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (10**11, 1000), chunks=(10, 10), **options)[10**9, 35] = value
    with counting() as spent:
        h5fast.repack(["a.h5"] * sources, "b.h5", "keep")
    assert spent["chunks_decoded"] <= 4 * sources
    assert stored_corners("b.h5") == {(10**9 + n * 10**11, 30) for n in range(sources)}
    assert h5py_read("b.h5", "x", np.s_[10**9, 35]) == value


@settings(max_examples=40)
@given(st.data())
def test_only_chunks_that_meet_a_written_one_are_stored(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("gaps")
    shape = data.draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))
    sides = st.tuples(*(st.integers(1, length) for length in shape))
    places = st.lists(st.tuples(*(st.integers(0, length - 1) for length in shape)), max_size=4)
    options = data.draw(st.sampled_from([{"dtype": TEXT}, {"dtype": "S1", "fill_time": "never"}]))
    paths, expected = [folder / f"{n}" for n in range(data.draw(st.integers(1, 2)))], set()
    new = data.draw(sides)
    for n, path in enumerate(paths):
        old = data.draw(sides)
        with h5py.File(path, "w") as file:
            x = file.create_dataset("x", shape, chunks=old, **options)
            for place in data.draw(places):
                x[place] = b"a"
        stored = stored_corners(path)
        for place in map(np.array, np.ndindex(*shape)):
            if tuple(place // old * old) in stored:
                place[0] += n * shape[0]
                expected.add(tuple(place // new * new))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("h5fast.tools._repack.reader.BOX_BYTES", 16)
        h5fast.repack(paths, folder / "b", new)
    assert stored_corners(folder / "b") == expected
    joined = np.concatenate([h5py_read(path, "x") for path in paths])
    assert_same(h5py_read(folder / "b", "x").tolist(), joined.tolist())

"""What people do with h5py's files, groups, datasets and attributes gives the same with ours."""

import ast
import io
import pickle
from unittest import mock

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, private_names, through_pickle, write

import h5fast

RECORD = np.dtype([("t", ">f8"), ("n", "i2"), ("v", "f4", (2,)), ("s", "S3")])
NUMBERS = np.array([-1e300, -300.7, -1.5, 0, 0.1, 2.5, 255.9, 7e4, 3.4028235e38, 2.0**63, 1e300])
ATTRIBUTES = {
    "z": 3, "big": np.array(3, ">u2"), "half": np.float16(1.5), "text": "é心", "bytes": b"raw",
    "fixed": np.bytes_("ab"), "flag": True, "list": np.arange(3), "texts": ["a", "é"], "é": 1j,
    "long": np.arange(999), "none": h5py.Empty("f4"), "record": np.ones((), RECORD), "one": [4],
}  # fmt: skip


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("habits")
    with h5py.File(folder / "other.h5", "w") as f:
        f["pad"], f["g/far"] = np.zeros(99), np.arange(4)
        f["g"].attrs["ref"] = f["g/far"].attrs["ref"] = f["pad"].ref
    with h5py.File(folder / "a.h5", "w", userblock_size=512) as f:
        x = f.create_dataset(
            "x", data=np.arange(-300, 300).reshape(20, 5, 6), chunks=(7, 2, 6), compression=3,
            shuffle=True, fletcher32=True, maxshape=(None, 5, 6), fillvalue=-9,
        )  # fmt: skip
        f["floats"], f["swapped"], f["scalar"] = NUMBERS, NUMBERS.astype(">f8"), 300.5
        f["flags"], f["null"], f["empty"] = [True, False], h5py.Empty("i2"), np.zeros((0, 3))
        f["records"] = np.array([(i, -i, (i, 2), b"ab") for i in range(6)], RECORD)
        f["record"], f["type"] = f["records"][1], np.dtype("i2")
        f["texts"], f["text"], f["fixed"] = (
            [["a", "é心"], ["", "long"]],
            "é",
            np.array([b"a", b"bc"]),
        )
        f.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2, 300]
        f.create_dataset("vectors", (4,), "(3,)i4")[...] = np.arange(12).reshape(4, 3)
        f.create_dataset("scaled", data=np.arange(50), scaleoffset=0, compression="lzf")
        f.create_dataset("outside", data=np.arange(4), external=[(folder / "raw", 0, 32)])
        layout = h5py.VirtualLayout((11,), "f8")
        layout[:] = h5py.VirtualSource(f["floats"])
        f.create_virtual_dataset("virtual", layout)
        ordered = f.create_group("g/ordered", track_order=True)
        for name in "zam":
            ordered[name] = np.arange(2)
        for owner in (f, x, ordered):
            owner.attrs.update(ATTRIBUTES)
        f["floats"].attrs["only"] = "one"
        f["hard"], f["soft"], f["lost"] = x, h5py.SoftLink("/x"), h5py.SoftLink("/gone")
        f["linked"] = h5py.ExternalLink("other.h5", "/g")
        for name, values in (
            ("time", np.arange(20)),
            ("g/place", np.ones(5)),
            ("step", np.ones(20)),
        ):
            f[name] = values
            f[name].make_scale(name.upper())
            x.dims[len(values) == 5].attach_scale(f[name])
        x.dims[0].label = "é"
        f["refs"] = np.array(
            [f["floats"].ref, ordered.ref, f.ref, h5py.Reference()], h5py.ref_dtype
        )
        f.attrs["region"] = x.regionref[2:4, 1]
    return folder / "a.h5"


def into(f, name, shape, dtype, *selections):
    dest = np.ones(shape, dtype)
    assert f[name].read_direct(dest, *selections) is None
    return dest


def visited(walk):
    calls = []
    walk(lambda *each: calls.append(each))
    return calls


def copied(f, source, *name):
    with h5py.File(io.BytesIO(), "w") as dest:
        f.copy(source, dest, *name)
        return visited(dest.visit), [each[()] for each in dest.values() if hasattr(each, "shape")]


S = np.s_
DATASETS = "x floats scalar null empty records texts ragged vectors scaled outside virtual time"
PROPERTIES = """name shape dtype size ndim nbytes chunks compression compression_opts shuffle
    fletcher32 scaleoffset maxshape external is_virtual is_scale filter_ids filter_names parent
    file len() iter_chunks() dims[0].label"""
HABITS = [
    *(f"f[{name!r}].{each}" for name in DATASETS.split() for each in PROPERTIES.split()),
    *(f"f[{name!r}].fillvalue" for name in ("x", "floats", "records", "virtual")),
    *(
        f"f[{name!r}].astype({dtype!r})[{key}]"
        for name, key in [("x", "1::3, 2"), ("x", "0, 0, 0"), ("x", ":0"), ("floats", ":"),
                          ("swapped", "..."), ("scalar", "()"), ("scalar", "..."), ("flags", ":")]
        for dtype in ("u1", "i1", ">i2", "f2", "f4", "f8", "i8", "u8")
    ),
    *(
        f"f[{owner!r}].attrs[{key!r}]"
        for owner in ("/", "x", "g/ordered") for key in (*ATTRIBUTES, "absent", b"z")
    ),
    *(
        habit.replace("A", f"f[{owner!r}].attrs")
        for owner in ("/", "g", "g/ordered", "floats", "linked")
        for habit in ("list(A)", "len(A)", "repr(A.keys())", "'z' in A", "A.get('absent', 5)")
    ),
    *"""
    f.mode, f.swmr_mode, f.driver, f.libver, f.userblock_size, f.name, f.filename, f.flush()
    f.parent, f.file, f['g/ordered'].parent, f['g'].file.filename, bool(f['g']), f['x'].refresh()
    list(f), list(f['g/ordered']), list(reversed(f['g/ordered'])), len(f), repr(f.keys())
    list(f['g'].items()), list(f['g'].values()), list(reversed(f.keys())), 'g/place' in f.keys()
    [name in f for name in ('x', b'x', '/', '.', 'g/', 'lost', 'x/y', 'no/x', 'linked/far', '')]
    f['g']['/x'], f['g/./ordered//z'], f[b'x'], f.get('absent'), f.get('lost', 3)
    f['absent']
    f['lost']
    f[3]
    [f.get(name, getlink=True) for name in ('x', 'soft', 'lost', 'linked', 'absent')]
    [f.get(name, getclass=True) for name in ('x', 'g', 'type', 'absent')]
    f.get('soft', getclass=True, getlink=True), f['g'].get('place', getlink=True)
    visited(f.visit), visited(f['g'].visititems)
    f.visit(lambda name: name if 'o' in name else None)
    visited(f.visit_links), visited(f.visititems_links)
    f.require_group('g')
    f.require_group('x')
    f['x'] == f['hard'] == f['soft'], f['x'] != f['floats'], f == f['/'], f == f['g'], f['x'] == 3
    len({f['x'], f['hard'], f['floats'], f['g'], f['g/ordered'].parent, f, f['x'].file})
    f['linked/far'] == f['linked']['far'], f['linked'].file == f, f['virtual'] == f['virtual']
    f[f['x'].ref] == f['x'], f[f['g'].ref], [f[ref] for ref in f['refs'][:3]]
    f[f['refs'][3]]
    f['linked'][f['linked'].attrs['ref']], f['linked/far'].file[f['linked/far'].attrs['ref']]
    f['linked'].file.filename, f['linked/far'].file.filename
    f[f.attrs['region']][f.attrs['region']], f['x'].regionref.selection(f.attrs['region'])
    f['x'].regionref.shape(f.attrs['region'])
    [(dim.label, len(dim), dim.keys(), dim.values(), dim.items(), list(dim)) for dim in f['x'].dims]
    len(f['x'].dims), f['x'].dims[0][1][...], f['x'].dims[1]['G/PLACE'], len(f['scalar'].dims)
    f['x'].dims[0] == f['x'].dims[0], f['x'].dims[0] == f['x'].dims[1]
    f['x'].dims[0]['absent']
    f['x'].dims[3]
    [source[1:3] for source in f['virtual'].virtual_sources()]
    f['x'].virtual_sources()
    f['x'].iter_chunks(S[3:9, 1:4, 0:2]), f['scaled'].iter_chunks(S[3:9])
    f['texts'].asstr()[:], f['texts'].asstr()[0, 1], f['text'].asstr()[()], f['text'].asstr()[...]
    f['fixed'].asstr()[:], f['fixed'].asstr()[1], f['texts'].asstr('ascii', 'replace')[0]
    np.asarray(f['texts'].asstr()), list(f['fixed'].asstr()), f['texts'].asstr()[:0]
    [(v.shape, v.dtype, v.ndim, v.size, len(v)) for v in (f['texts'].asstr(), f['x'].astype('f4'))]
    f['texts'].asstr('ascii')[:]
    f['x'].asstr()
    f['texts'].astype('S3')[:], f['fixed'].astype('S1')[:], f['text'].astype('S9')[()]
    f['texts'].astype(object)[0], f['x'].astype(f['x'].dtype), f['null'].astype('f4')[()]
    f['texts'].astype('T')[:].tolist(), f['fixed'].astype('T')[:].tolist()
    f['text'].astype('T')[()]
    f['x'].astype('T')
    f['texts'].astype('f4')[:]
    f['records'].astype([('n', 'u1'), ('t', 'f4'), ('new', 'i4')])[1:]
    f['vectors'].astype('(3,)f4')[:], f['vectors'].astype('(3,)f4')[1]
    f['ragged'].astype(h5py.vlen_dtype('u1'))[0], f['ragged'].astype(h5py.vlen_dtype('f4'))[:1]
    np.asarray(f['floats'], 'u1'), np.asarray(f['floats'].astype('i2')), np.array(f['scalar'])
    np.asarray(f['x'].astype('u1'), 'f4')
    [f['records'].fields(n)[k] for n in ('t', 'v', ['s'], ['v'], ('n', 't')) for k in (S[1:], 2)]
    [f['record'].fields(names)[()] for names in ('t', ['s'], ('n', 't'))]
    np.asarray(f['records'].fields(['n', 't'])), f['records'].fields('v').dtype
    len(f['records'].fields('t'))
    f['records'].fields('absent')
    f['x'].fields('t')[:]
    into(f, 'x', (20, 5, 6), 'i8'), into(f, 'x', (20, 5, 6), 'u1'), into(f, 'scalar', (), 'u1')
    into(f, 'x', (9, 6), 'i8', S[2:5, 1], S[::3])
    into(f, 'x', (9, 6), 'f4', S[[2, 5], 1], S[[1, 7]])
    into(f, 'x', (6,), 'i8', S[:1, :1])
    into(f, 'x', (4,), 'i8', S[1, 1, 1], 2), into(f, 'x', (4, 6), 'i8', S[1, 1], S[2])
    into(f, 'floats', (3,), 'f8', S[:2], np.array([True, False, True]))
    into(f, 'records', (6,), RECORD), into(f, 'records', (6,), [('new', 'i2'), ('n', 'f4')])
    into(f, 'texts', (2, 2), object), into(f, 'fixed', (2,), 'S5'), into(f, 'empty', (0, 3), 'f8')
    into(f, 'x', (4,), 'i8')
    into(f, 'x', (4, 6), 'i8', S[1, 1], S[9])
    into(f, 'null', (), 'i2')
    copied(f, 'x'), copied(f, f['g'], 'h'), copied(f['g'], 'place')
    """.strip().split("\n    "),
]  # fmt: skip


def outcome(habit, f):
    try:
        return plain(eval(habit, globals() | {"f": f}))
    except Exception as error:
        return error


def plain(value):
    """With each handle, link and iterator turned into something that can be compared."""
    if isinstance(value, h5py.Dataset | h5fast.Array):
        return ["dataset", value.name, value.shape]
    if isinstance(value, h5py.Group | h5fast.File):
        return ["group", value.name, len(value)]
    if isinstance(value, h5py.HardLink | h5py.SoftLink | h5py.ExternalLink):
        return [type(value), vars(value)]
    if isinstance(value, list | tuple) or hasattr(value, "__next__"):
        return [plain(each) for each in value]
    return value


def assert_alike(ours, theirs):
    if isinstance(theirs, Exception):
        assert isinstance(ours, type(theirs))
    elif isinstance(theirs, list):
        assert isinstance(ours, list) and len(ours) == len(theirs), ours
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(theirs, np.ndarray | np.generic):
        assert_same(ours, theirs)
    else:
        assert (type(ours), ours) == (type(theirs), theirs)


def one_by_one(line):
    """Or an error in one would hide the others."""
    tree = ast.parse(line, mode="eval").body
    return map(ast.unparse, tree.elts if isinstance(tree, ast.Tuple) else [tree])


@pytest.mark.parametrize("habit", [each for line in HABITS for each in one_by_one(line)])
def test_a_habit(path, habit):
    with h5py.File(path) as file:
        expected = outcome(habit, file)
    assert not isinstance(expected, Exception if habit[0] == "[" else NameError | AttributeError)
    file = h5fast.open(path)
    # The second time, some answers are remembered.
    for handle in (file, file, through_pickle(file)):
        assert_alike(outcome(habit, handle), expected)


def test_conversions_and_read_direct_are_native(path):
    x, dest = h5fast.open(path)["x"], np.zeros((3, 5, 6), "i8")
    for read in (lambda: x.astype("u1")[[9, 2]], lambda: x.read_direct(dest, S[[9, 2, 2]])):
        with counting() as spent:
            read()
        assert spent["jobs"] == 1
    assert_same(dest, x[[9, 2, 2]])


@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
@pytest.mark.parametrize(
    "wanted", ["S1", "S4", "S40", h5py.string_dtype("utf-8", 4), h5py.string_dtype("ascii", 4)]
)
def test_strings_are_cut_and_padded_as_by_h5py(tmp_path, encoding, wanted):
    texts = [b"", b"four", b"longer than that", "é心".encode(), b" a  b", b"\xff\xfe"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2, 6), h5py.string_dtype(encoding))[0] = texts
    with h5py.File(tmp_path / "a.h5") as theirs:
        ours = h5fast.open(tmp_path / "a.h5")
        assert_same(into(ours, "x", (2, 6), wanted), into(theirs, "x", (2, 6), wanted))
        for key in (..., S[0, 3], S[0, 0], S[1, 1], S[:, 1::2], S[:0]):
            expected = theirs["x"].astype(wanted)[key]
            with mock.patch.object(h5py.Group, "create_dataset", side_effect=AssertionError):
                found = ours["x"].astype(wanted)[key]
            assert_same(found, expected)
            assert found.dtype.metadata == expected.dtype.metadata


def test_a_missing_name_in_a_pandas_store_points_to_frame(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_group("table")
        file.attrs["PYTABLES_FORMAT_VERSION"] = "2.1"
    with pytest.raises(KeyError, match=r"use h5fast\.Frame"):
        h5fast.open(tmp_path / "a.h5")["table"]["column"]


def test_read_direct_broadcasts(path):
    """As h5py says that it does. It fills only the first row."""
    file = h5fast.open(path)
    assert_same(into(file, "x", (2, 6), "i8", S[1, 1]), file["x"][[1, 1], 1])


def test_options_that_change_no_value_are_accepted(path):
    options = {"rdcc_nbytes": 2**24, "libver": "latest", "swmr": True, "locking": False}
    for opener in (h5fast.open, h5fast.File):
        assert opener(path, "r", driver="core", **options)["scalar"][()] == 300.5
    with pytest.raises(ValueError, match="family"):
        h5fast.open(path, driver="family")
    with pytest.raises(TypeError, match="rdcc_nbites"):
        h5fast.open(path, rdcc_nbites=1)


@pytest.mark.parametrize(
    "write",
    [
        *(f"h5fast.open(f.filename, {mode!r})" for mode in ("w", "r+", "a", "x", "w-")),
        "f['y'] = 1", "del f['x']", "f['x'][0] = 1", "f.attrs['a'] = 1", "f['x'].resize(3, 0)",
        "f.create_dataset('y', data=1)", "f.create_group('h')", "f.require_group('h')",
        "f.copy('x', 'y')", "f['x'].attrs.create('a', 1)",
    ],
)  # fmt: skip
def test_writing_says_that_h5fast_only_reads(path, write):
    before = path.read_bytes()
    with pytest.raises(io.UnsupportedOperation, match="h5fast only reads"):
        exec(write, {"h5fast": h5fast, "f": h5fast.open(path)})
    assert path.read_bytes() == before


def test_handles_from_everywhere_are_equal_and_have_a_file(path, tmp_path):
    (tmp_path / "link.h5").symlink_to(path)
    x = h5fast.open(path)["x"]
    with h5py.File(path) as file:
        others = [h5fast.Array(file["hard"]), h5fast.open(tmp_path / "link.h5")["x"]]
    for other in (*others, through_pickle(x)):
        assert other == x and hash(other) == hash(x) and other.file == x.parent
        assert other.compression == "gzip" and other.dims[0][0] == x.file["time"]
    assert x != h5fast.open(write(tmp_path / "b.h5", x[...]))["x"]


def test_an_array_in_memory_has_its_storage_properties():
    with h5py.File(io.BytesIO(), "w") as file:
        x = h5fast.Array(file.create_dataset("x", data=[1, 2], compression="lzf"))
        assert x.compression == "lzf" and x == h5fast.Array(file["x"])
        with pytest.raises(ValueError, match="no path"):
            _ = x.file


def test_views_pickle(path):
    file = h5fast.open(path)
    for view in (file["x"].astype("u1"), file["texts"].asstr(), file["records"].fields(["n"])):
        assert not private_names(pickle.dumps(view))
        assert_same(through_pickle(view)[:], view[:])


def test_joined_files(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.h5", "w") as f:
            x = f.create_dataset("a/x", data=np.full((3, 2), 300 * number), compression="lzf")
            f["b/x"], f["time"], f["place"] = x[...], np.arange(3) + 3 * number, [5, 6]
            for axis, name in enumerate(("time", "place")):
                f[name].make_scale()
                x.dims[axis].attach_scale(f[name])
    file = h5fast.open(tmp_path / "?.h5")
    for x in (file["a/x"], through_pickle(file["a/x"])):
        assert (x.compression, x.maxshape, x.file, x.parent) == ("lzf", (6, 2), file, file["a"])
        assert x.astype("u1")[[5, 0], 0].tolist() == [255, 0]
        assert [dim[0][:].tolist() for dim in x.dims] == [[0, 1, 2, 3, 4, 5], [5, 6]]
        assert x == h5fast.open(tmp_path / "?.h5")["a/x"] != h5fast.open(tmp_path / "0.h5")["a/x"]
        with pytest.raises(TypeError, match="one file"):
            _ = x.ref
    with pytest.raises(ValueError, match="3 values for 6 rows"):
        h5fast.open(tmp_path / "0.h5")["*/x"].dims[0][0]


def test_members_are_looked_up_as_a_loop_reaches_them(path):
    file = h5fast.open(path)
    with mock.patch.object(h5fast.File, "get", autospec=True, side_effect=h5fast.File.get) as get:
        assert len(file.items()) == len(file.values()) == len(file)
        name, member = next(iter(file.items()))
        assert next(iter(file.values())) == member == file[name]
    assert get.call_count == 2
    assert file["x"] in file.values()
    assert ("x", file["x"]) in file.items()

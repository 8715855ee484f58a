"""`force` replaces no file that a source reads from. h5py tells which those are."""

import fcntl
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import h5d, h5p, h5s, h5t
from oracle import h5py_read, run_python, write

import h5fast

VALUES = [1, 2, 3, 4]


def data(path, name="x", values=VALUES):
    Path(path).parent.mkdir(exist_ok=True)
    write(path, values, name)


def link(path, file, target="x", name="x"):
    with h5py.File(path, "a") as made:
        made[name] = h5py.ExternalLink(file, target) if file else h5py.SoftLink(target)


def virtual(path, file, target="x", name="x"):
    """A pattern takes two values from each source."""
    space, source = h5s.create_simple((4,)), h5s.create_simple((4,))
    if "%b" in file + target:
        space, source = h5s.create_simple((0,), (h5s.UNLIMITED,)), h5s.create_simple((2,))
        space.select_hyperslab((0,), (h5s.UNLIMITED,), (2,), (2,))
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_virtual(space, file.encode(), target.encode(), source)
    with h5py.File(path, "a") as made:
        h5d.create(made.id, name.encode(), h5t.NATIVE_INT64, space, properties)


def external(path, file):
    with h5py.File(path, "a") as made:
        made.create_dataset("x", (4,), "i8", external=[(file, 0, 32)])


def raw(path):
    Path(path).parent.mkdir(exist_ok=True)
    np.array(VALUES).tofile(path)


TOP = "in/top.h5"
# Each is a list of steps. All the files that they make are needed, but for "spare" outside "in".
CHAINS = {
    "links": [(data, "in/c"), (link, "in/b", "c"), (link, "in/a", "b"), (link, TOP, "a")],
    "virtuals": [(data, "in/b"), (virtual, "in/a", "b"), (virtual, TOP, "a")],
    "link to virtual": [(data, "in/b"), (virtual, "in/a", "b"), (link, TOP, "a")],
    "virtual of links": [
        (data, "in/c"), (link, "in/b", "c"), (link, "in/a", "b"), (virtual, TOP, "a"),
    ],
    "virtual of its own file": [
        (data, "in/b"), (link, "in/a", "b", "x", "y"), (virtual, "in/a", ".", "y"),
        (link, TOP, "a"),
    ],
    "moved link": [(data, "in/a"), (link, TOP, "/no/such/folder/a")],
    "moved virtual": [(data, "in/b"), (virtual, "in/a", "/no/such/folder/b"), (link, TOP, "a")],
    "link in the working folder": [(data, "a"), (link, TOP, "a")],
    "virtual in the working folder": [(data, "a"), (virtual, TOP, "a")],
    "link beside first": [(data, "in/spare"), (data, "spare"), (link, TOP, "spare")],
    "virtual beside first": [(data, "in/spare"), (data, "spare"), (virtual, TOP, "spare")],
    "beside the middle file": [(data, "far/b"), (link, "far/a", "b"), (link, TOP, "../far/a")],
    "linked group": [
        (data, "in/b"), (link, "in/a", "b", "x", "g/h/x"), (link, TOP, "a", "g", "g"),
        (link, TOP, None, "g/h/x"),
    ],
    "soft link in the middle": [
        (data, "in/c", "g/x"), (link, "in/b", "c", "g", "g"), (link, "in/a", "b", "/", "root"),
        (link, "in/a", None, "root/g/x"), (link, TOP, "a"),
    ],
    "unrelated link in the middle": [
        (data, "in/a"), (data, "spare"), (link, "in/a", "spare", "x", "y"), (link, TOP, "a"),
    ],
    "cycles": [
        (data, "in/b"), (link, "in/a", "b"), (link, "in/a", "top.h5", "/", "up"),
        (link, "in/a", "top.h5", "loop", "loop"), (link, TOP, "a", "loop", "loop"),
        (link, TOP, "a", "/", "down"), (link, TOP, None, "down/x"),
        (virtual, "in/a", "b", "v", "v"), (virtual, "in/b", "a", "v", "v"),
    ],
    "raw": [(raw, "a"), (external, TOP, "a")],
    "linked raw": [(raw, "b"), (external, "in/a", "b"), (link, TOP, "a")],
    "pattern": [
        (data, "in/p%0", "x", [1, 2]), (data, "in/p%1", "x", [3, 4]), (virtual, TOP, "p%%%b"),
    ],
    "pattern of links": [
        (data, "in/b", "x", [3, 4]), (data, "in/a", "x0", [1, 2]), (link, "in/a", "b", "x", "x1"),
        (virtual, TOP, "a", "x%b"),
    ],
    "symbolic link": [(data, "far/a"), (os.symlink, "../far/a", "in/a"), (link, TOP, "a")],
    "hard link": [(data, "far/a"), (os.link, "far/a", "in/a"), (virtual, TOP, "a")],
    "beside the real file": [
        (data, "far/b"), (link, "far/a", "b"), (os.symlink, "../far/a", TOP),
    ],
}  # fmt: skip


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("chain", CHAINS)
def test_no_file_on_the_way_is_replaced(chain):
    for step, *arguments in CHAINS[chain]:
        step(*arguments)
    data("spare", "old")
    assert h5py_read(TOP, "x").tolist() == VALUES
    before = contents()
    for path in before.keys() - {"spare"}:
        with pytest.raises(ValueError, match=r"is a source|a source needs it"):
            h5fast.repack(TOP, path, force=True)
    assert contents() == before
    h5fast.repack(TOP, "spare", force=True)
    assert h5py_read("spare", "x").tolist() == h5py_read(TOP, "x").tolist() == VALUES


@pytest.mark.parametrize(
    ("variable", "value", "source", "refer"),
    [
        ("HDF5_EXT_PREFIX", "nowhere:far", data, link),
        ("HDF5_VDS_PREFIX", "nowhere:far", data, virtual),
        ("HDF5_VDS_PREFIX", "${ORIGIN}/../far", data, virtual),
        ("HDF5_EXTFILE_PREFIX", "${ORIGIN}/../far", raw, external),
    ],
)
def test_the_environment_decides_which_file_is_needed(variable, value, source, refer):
    source("far/a"), data("in/a", values=[0] * 4), refer(TOP, "a")
    script = """
        import h5py, h5fast
        with h5py.File("in/top.h5") as file:
            print(file["x"][...].tolist())
        for target in "far/a", "in/a":
            try:
                print(h5fast.repack("in/top.h5", target, force=True).sources)
            except ValueError as error:
                print("a source needs it" in str(error))
    """
    assert run_python(script, **{variable: value}).splitlines() == [str(VALUES), "True", "1"]


@pytest.mark.parametrize("refer", [link, virtual])
def test_a_file_that_lacks_the_object_is_kept_too(refer):
    data("in/a", "other"), refer(TOP, "a")
    with pytest.raises(ValueError, match="a source needs it"):
        h5fast.repack(TOP, "in/a", force=True)


def test_a_later_source_of_a_join_counts():
    data("one/a"), data("in/a"), link("one/top.h5", "a"), link(TOP, "a")
    with pytest.raises(ValueError, match="a source needs it"):
        h5fast.repack(["one/top.h5", TOP], "in/a", force=True)
    with pytest.raises(ValueError, match=r"'/x' in .*external link to .*in/a, but to .*one/a"):
        h5fast.repack(["one/top.h5", TOP], "both")


@pytest.mark.parametrize("trouble", ["locked", "cut"])
def test_a_middle_file_that_cannot_be_read_may_lead_anywhere(trouble):
    data("in/b"), link("in/a", "b"), link(TOP, "a")
    with open("in/a", "r+b") as middle:
        fcntl.flock(middle, fcntl.LOCK_EX) if trouble == "locked" else middle.truncate(200)
        with pytest.raises(ValueError, match=r"cannot tell whether.*in/a"):
            h5fast.repack(TOP, "in/b", force=True)
    assert h5py_read("in/b", "x").tolist() == VALUES


@pytest.mark.parametrize("neighbour", ["out/a", "out/other"])
@pytest.mark.parametrize("name", ["a", "/no/such/folder/a"])
def test_a_link_leads_to_the_same_file_from_the_new_folder(monkeypatch, name, neighbour):
    data("in/a"), data(neighbour, values=[0]), link(TOP, name)
    monkeypatch.chdir("in")
    copy = h5fast.repack("top.h5", "../out/top.h5").path
    monkeypatch.chdir("/")
    assert h5py_read(copy, "x").tolist() == VALUES

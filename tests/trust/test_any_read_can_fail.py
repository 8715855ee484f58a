"""Each read that HDF5 makes through our driver fails in turn. HDF5 overlooks many such failures.

The call must raise that very error or give the right answer, and the handle must work afterwards.
"""

import io
import itertools

import h5py
import numpy as np
import pytest
from oracle import assert_same

import h5fast
from h5fast import _core
from h5fast._base.errors import from_storage
from h5fast._hdf5.opening import Opening

DATA = np.arange(4000).reshape(1000, 4)


@pytest.fixture(scope="module", params=["earliest", "latest"])
def content(request):
    with h5py.File(made := io.BytesIO(), "w", libver=request.param) as file:
        for name, rows in (("few", 500), ("some", 10), ("many", 2)):
            file.create_dataset(f"group/{name}", data=DATA, chunks=(rows, 4), compression="gzip")
        file.create_dataset("sparse", (1000, 4), "i8", chunks=(5, 4), fillvalue=7)[3] = 1
        file.create_dataset("scaled", data=DATA, scaleoffset=0, chunks=(250, 4))
        file["text"], file["soft"] = ["a", "bc"], h5py.SoftLink("group/few")
        file["scale"] = np.arange(1000)
        file["scale"].make_scale("rows")
        file["group/line"] = np.arange(1000)
        file["group/line"].dims[0].attach_scale(file["scale"])
        file["group"].attrs.update({f"a{n}": n for n in range(10)} | {"s": "text"})
        file.attrs["ref"] = file["text"].ref
        for name, kind in (("virtual", "i8"), ("converted", "f8")):
            layout = h5py.VirtualLayout(DATA.shape, kind)
            layout[:] = h5py.VirtualSource(".", "group/few", DATA.shape)
            file.create_virtual_dataset(name, layout, fillvalue=-1)
    return made.getvalue()


def names_in(file):
    names = []
    file.visit(names.append)
    return names


def through_xarray(file):
    xarray = pytest.importorskip("xarray")
    with xarray.open_dataset(
        io.BytesIO(file._paths[0].key.contents), engine="h5fast", group="group"
    ) as cube:
        return [cube.attrs, cube["line"].dims, cube["few"].values]


CALLS = {
    **{name: lambda f, name=name: f[name][...] for name in ("sparse", "scaled", "text", "soft")},
    **{name: lambda f, name=name: f[name][...] for name in ("virtual", "converted", "group/some")},
    "one row": lambda f: f["group/many"][700],
    "walk": lambda f: f["group/many"][...],
    "pattern": lambda f: f["group/[fms]*"][999:1002],
    "lists": lambda f: [list(f["group"]), len(f), "soft" in f, "group/few" in f, "group/z*" in f],
    "get": lambda f: [f.get("text").shape, f.get("absent"), [each.name for each in f.values()]],
    "visit": names_in,
    "attributes": lambda f: [
        f["group"].attrs.get("a7"),
        "s" in f["group"].attrs,
        dict(f["group"].attrs),
    ],
    "traits": lambda f: [f["scaled"].scaleoffset, f["group/many"].chunks, f["sparse"].fillvalue],
    "scales": lambda f: f["group/line"].dims[0][0][:5],
    "reference": lambda f: f[f.attrs["ref"]].name,
    "equality": lambda f: [f["soft"] == f["group/few"], f["soft"].file.filename],
    "explain": lambda f: [h5fast.explain(f._paths, "virtual").native, f["sparse"]._repr_html_()],
    "verify": lambda f: repr(h5fast.verify(f._paths)),
    "xarray": through_xarray,
}


@pytest.mark.parametrize("call", CALLS)
def test_each_read_fails_in_turn(content, monkeypatch, call):
    def answer(file):
        found = CALLS[call](file)
        return found if isinstance(found, np.ndarray) else repr(found)

    expected, read, countdown = answer(h5fast.open(io.BytesIO(content))), Opening.read, [-1]

    def failing(*arguments):
        countdown[0] -= 1
        if countdown[0] == -1:
            raise from_storage(66, "the injected failure", "")
        return read(*arguments)

    # Otherwise this module would be taken for a signal handler's.
    failing = type(failing)(
        failing.__code__, globals() | {"__name__": "h5fast"}, closure=failing.__closure__
    )
    monkeypatch.setattr(Opening, "read", failing)
    for earlier in itertools.count():
        countdown[0] = -1
        file = h5fast.open(io.BytesIO(content))
        countdown[0] = earlier
        try:
            assert_same(answer(file), expected)
        except OSError as error:
            assert "the injected failure" in str(error)
        assert _core.take_trouble() is None
        has_failed, countdown[0] = countdown[0] < 0, -1
        assert_same(answer(file), expected)
        if not has_failed:
            break
    assert earlier > 1

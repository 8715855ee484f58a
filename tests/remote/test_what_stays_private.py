"""A remote file reaches only its own store, and credentials reach no text."""

import json
import pickle
import traceback
from multiprocessing.reduction import ForkingPickler

import h5py
import numpy as np
import pytest
from object_server import Served
from oracle import assert_same, counting
from remote_files import ROWS, write_rows, write_shards

import h5fast
from h5fast.cli import main

SECRET = "s3cr3t-t0ken"


def write_pointers(path, target):
    """A link to a file, virtual datasets of it, and external storage in it."""
    with h5py.File(path, "w") as file:
        file["link"] = h5py.ExternalLink(target, "x")
        for name, kind in (("virtual", "i4"), ("converted", "i8")):  # HDF5 reads the second
            layout = h5py.VirtualLayout(ROWS.shape, kind)
            layout[:] = h5py.VirtualSource(target.replace("%", "%%"), "x", ROWS.shape)
            file.create_virtual_dataset(name, layout, fillvalue=-1)
        file.create_dataset("external", (4, 5), ">u2", external=[(target, 1, 10), (target, 0, 99)])
    return path


@pytest.mark.parametrize("target", ["b.h5", "sub/b c#?%.h5", "../above.h5", "/gone/b.h5"])
def test_they_resolve_beside_the_file(server, tmp_path, target):
    folder = tmp_path / "data"
    (folder / "sub").mkdir(parents=True)
    stored = write_rows(folder / target.removeprefix("/gone/")).read_bytes()
    server.set(needs=SECRET)
    file = h5fast.open(f"{server.url(write_pointers(folder / 'a.h5', target))}?sig={SECRET}")
    with counting() as spent:
        assert_same(pickle.loads(ForkingPickler.dumps(file["link"]))[...], ROWS)
    assert spent["chunks_decoded"] == 100
    assert file["link"].file["raw"].shape == ROWS.shape
    assert_same(file["virtual"][...], ROWS)
    assert file["virtual"]._store.reason() is None
    assert_same(file["converted"][5:], ROWS[5:].astype("i8"))
    external = np.frombuffer(stored[1:11] + stored[:30], ">u2").reshape(4, 5)
    assert_same(file["external"][...], external)
    assert_same(file["external"][2], external[2])


@pytest.mark.filterwarnings("ignore:virtual dataset")
@pytest.mark.parametrize("way", ["absolute", "working folder", "prefix", "upwards", "other host"])
def test_they_reach_nothing_else(tmp_path, monkeypatch, way):
    (served := tmp_path / "served").mkdir()
    private = write_rows(tmp_path / "private.h5")
    monkeypatch.chdir(tmp_path if way == "working folder" else served)
    for variable in ("HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX") if way == "prefix" else ():
        monkeypatch.setenv(variable, str(tmp_path))
    with Served(served) as server, Served(tmp_path) as other:
        targets = {
            "absolute": str(private),
            "upwards": "../private.h5",
            "other host": other.url(private),
        }
        url = server.url(write_pointers(served / "a.h5", targets.get(way, private.name)))
        file = h5fast.open(url)
        with pytest.raises(KeyError):
            file["link"]
        assert (file["virtual"][...] == -1).all()
        assert (file["converted"][...] == -1).all()
        for read in (
            lambda: file["external"][...],
            lambda: file["external"][0],
            lambda: h5fast.verify(url),
            lambda: h5fast.tools.compare_speed(url, "external"),
        ):
            with pytest.raises(FileNotFoundError, match="is not beside it"):
                read()
        with pytest.raises(OSError, match="virtual sources are missing"):
            h5fast.repack(url, tmp_path / "copy.h5")
        assert not other.requests()


def test_external_storage_behind_other_things(server, tmp_path):
    import xarray

    (private := tmp_path / "private").write_bytes(bytes(range(8)))
    (folder := tmp_path / "served").mkdir()
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("t", 8, "u1", external=str(private)).make_scale()
    with h5py.File(folder / "b.h5", "w") as file:
        for name, source in (("inner", ("a.h5", "t")), ("outer", (".", "inner"))):
            layout = h5py.VirtualLayout(8, "u1")
            layout[:] = h5py.VirtualSource(*source, 8)
            file.create_virtual_dataset(name, layout)
    with pytest.raises(OSError, match="in external storage as its source"):
        h5fast.read(server.url(folder / "b.h5"), "outer")
    with pytest.raises(FileNotFoundError, match="is not beside it"):
        xarray.open_dataset(server.url(folder / "a.h5"), engine="h5fast")


def test_a_saved_index_notices_a_link_that_changed(server, tmp_path):
    paths = write_shards(tmp_path / "data", 2)
    links = [
        write_pointers(tmp_path / f"{n}.h5", f"data/{path.name}") for n, path in enumerate(paths)
    ]
    urls, index = list(map(server.url, links)), tmp_path / "index"
    assert_same(h5fast.open(urls, index=index)["link"][...], ROWS)
    write_pointers(links[1], f"data/{paths[0].name}")
    with pytest.raises(h5fast.FileChangedError):
        h5fast.open(urls, index=index)["link"]


def test_files_that_only_their_queries_tell_apart(server, tmp_path):
    paths = write_shards(tmp_path)
    urls = [f"{server.root}/download?file={path.relative_to(server.folder)}" for path in paths]
    arrays = [h5fast.open(url)["x"] for url in urls]
    assert_same(np.concatenate([array[...] for array in arrays]), ROWS)
    assert arrays[0] != arrays[1]
    joined = h5fast.open(urls)["x"]
    assert_same(joined[...], ROWS)
    assert joined.parts[1].path == f"{server.root}/download#2"
    assert_same(joined.to_dask(50).compute(), ROWS)


@pytest.mark.parametrize("place", ["query", "login", "options"])
def test_no_text_holds_a_secret(server, hurried, tmp_path, capsys, place):
    import xarray

    paths = [write_rows(tmp_path / f"{n}.h5", chunk=400) for n in range(2)]
    urls, options = list(map(server.url, paths)), {}
    if place == "query":
        urls = [f"{url}?expires=1&signature={SECRET}{n}" for n, url in enumerate(urls)]
    elif place == "login":
        urls = [url.replace("//", f"//me:{SECRET}@") for url in urls]
    else:
        options = {"headers": {"Authorization": f"Bearer {SECRET}"}}
    server.set(needs="Basic" if place == "login" else SECRET)
    given = {"storage_options": options}
    file = h5fast.open(urls, index=tmp_path / "index", **given)
    array, dataset = file["x"], h5fast.Dataset(urls, "x", index=tmp_path / "index", **given)
    loader = h5fast.Loader(dataset, 8)
    next(iter(loader))
    cube = xarray.open_dataset(urls[0], engine="h5fast", **given)
    kept = [
        file.filename, array.parts[0].path, dataset.locate(0)[0].path, loader.state_dict(),
        h5fast.explain(urls[0], "x", **given), h5fast.verify(urls, **given), cube.encoding,
        cube["x"].encoding, h5fast.repack(urls, tmp_path / "copy.h5", **given),
    ]  # fmt: skip
    shown = [file, array, array._repr_html_(), array.parts, dataset, loader, array.to_dask(), *kept]
    texts = [repr(shown).encode(), pickle.dumps([*shown, cube])]
    texts += [(tmp_path / name).read_bytes() for name in ("index", "copy.h5")]
    for command in ("explain", "verify", "bench"):
        assert main([command, urls[0], "--json", "--storage-options", json.dumps(options)]) == 0
    for settings in ({"needs": "another"}, {"faults": ["reset"]}, {"faults": ["cut"]}):
        server.set(**settings)
        for read in (lambda: file["raw"][300:], lambda: h5fast.open(urls[0], **given)):
            with pytest.raises(OSError, match=r"127\.0\.0\.1") as caught:
                read()
            texts.append("".join(traceback.format_exception(caught.value)).encode())
        assert main(["verify", urls[0], "--storage-options", json.dumps(options)])
    texts.append("".join(capsys.readouterr()).encode())
    assert [text for text in texts if SECRET.encode() in text] == []

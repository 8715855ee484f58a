"""Each kind of store, and each function that reads a path."""

import json
import multiprocessing
import os
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
import xarray
from object_server import AZURE_ACCOUNT, FAULTS
from oracle import accelerated_eagerly, assert_same, counting, h5py_read, run_python, through_pickle
from pandas.testing import assert_frame_equal
from remote_files import ROWS, write_rows, write_shards

import h5fast
from h5fast.cli import main


class Place:
    """`url` gives a file's or a folder's URL, with what is there now; `options` go with it."""

    def __init__(self, kind, request):
        self.kind = kind
        if kind == "s3":
            self._bucket = request.getfixturevalue("bucket")
            self.options = self._bucket.options
            return
        self._server = request.getfixturevalue("server")
        root = self._server.root
        azure = (
            f"AccountName={AZURE_ACCOUNT};AccountKey=ZHVtbXk=;BlobEndpoint={root}/{AZURE_ACCOUNT}"
        )
        self.options = {
            "http": {},
            "gs": {"token": "anon", "project": "dummy", "endpoint_url": root},
            "az": {"connection_string": azure},
        }[kind]

    def url(self, path):
        if self.kind == "s3":
            return self._bucket.put(path)
        url = self._server.url(path)
        return (
            url if self.kind == "http" else url.replace(f"{self._server.root}/", f"{self.kind}://")
        )


@pytest.fixture(params=["http", "s3", "gs", "az"])
def any_place(request):
    return Place(request.param, request)


@pytest.fixture(params=["http", "s3"])
def place(request):
    return Place(request.param, request)


def test_read_and_glob(any_place, tmp_path):
    first, *_ = write_shards(tmp_path / "deep")
    folder, given = any_place.url(tmp_path), {"storage_options": any_place.options}
    with counting() as spent:
        assert_same(h5fast.read(f"{folder}/deep/{first.name}", "x", **given), ROWS[:100])
    assert spent["chunks_decoded"] == 25
    for glob in ("deep/*", "*/part-*", "**/*.h5"):
        file = h5fast.open(f"{folder}/{glob}", **given)
        assert_same(through_pickle(file)["raw"][...], ROWS)
    assert file.filename == f"{folder}/deep/{first.name}"
    assert file["text"][399] == f"row {ROWS[399, 0]}".encode()


def test_errors(any_place, tmp_path):
    path, given = write_rows(tmp_path / "a.h5"), {"storage_options": any_place.options}
    array = h5fast.open(url := any_place.url(path), **given)["raw"]
    for missing in (f"{url}x", f"{url}*x"):
        with pytest.raises(FileNotFoundError):
            h5fast.open(missing, **given)
    with h5py.File(path, "r+") as file:
        file["raw"][...] = 0
    any_place.url(path)
    with pytest.raises(h5fast.FileChangedError):
        array[...]
    assert not h5fast.read(url, "raw", **given).any()
    path.write_bytes(b"")
    with pytest.raises(OSError, match="cannot open"):
        h5fast.open(any_place.url(path), **given)


@pytest.mark.parametrize("kind", ["gs", "az"])
def test_refusals_and_failures(request, server, hurried, tmp_path, kind):
    place = Place(kind, request)
    url = place.url(write_rows(tmp_path / "a.h5"))
    server.set(faults=FAULTS, share=0.3)
    array = h5fast.open(url, storage_options=place.options)["raw"]
    for row in range(0, 400, 20):
        assert_same(array[row], ROWS[row])
    assert any(each["fault"] for each in server.requests())
    server.set(needs="a password")
    with pytest.raises(PermissionError):
        h5fast.open(url, storage_options=place.options)


def test_s3_refuses_and_signs(bucket, tmp_path):
    url = bucket.put(path := write_rows(tmp_path / "a [1].h5"))
    assert_same(h5fast.read(url, "x", storage_options=bucket.options), ROWS)
    nobody = {"endpoint_url": bucket.options["endpoint_url"], "anon": True}
    with pytest.raises(PermissionError):
        h5fast.read(url, "x", storage_options=nobody)
    signed = bucket.client.generate_presigned_url(
        "get_object", {"Bucket": "data", "Key": str(path)[1:]}
    )
    assert_same(h5fast.read(signed, "x"), ROWS)


def test_s3_through_failures(server, hurried, tmp_path):
    """A GET of S3 is one of HTTP, so our own server can fail it."""
    url = server.url(write_rows(tmp_path / "a.h5")).replace(f"{server.root}/", "s3://")
    options = {"endpoint_url": server.root, "key": "dummy", "secret": "dummy"}
    array = h5fast.open(url, storage_options=options)["raw"]
    server.set(faults=FAULTS, share=0.3)
    for row in range(0, 400, 20):
        assert_same(array[row], ROWS[row])
    assert any(each["fault"] for each in server.requests())


def test_an_index_in_the_bucket(bucket, tmp_path):
    write_shards(tmp_path)
    folder, given = bucket.put(tmp_path), {"storage_options": bucket.options}
    for _ in range(2):  # the second time, the glob matches the index too
        file = h5fast.open(f"{folder}/*", index=f"{folder}/index", **given)
        assert_same(through_pickle(file["x"])[...], ROWS)
    assert bucket.client.head_object(Bucket="data", Key=f"{str(tmp_path)[1:]}/index")
    with pytest.raises(ValueError, match="is not an h5fast index"):
        h5fast.build_index(f"{folder}/*.h5", f"{folder}/part-8.h5", **given)


def test_an_index_that_cannot_be_saved(server, tmp_path):
    write_shards(tmp_path)
    with pytest.warns(UserWarning, match="cannot save the index"):
        file = h5fast.open(server.url(tmp_path / "*.h5"), index=server.url(tmp_path / "index"))
        assert_same(file["x"][...], ROWS)


def test_the_command_line(place, tmp_path, capsys):
    write_shards(tmp_path / "data")
    glob = place.url(tmp_path / "data") + "/*.h5"

    def run(*words):
        code = main([*map(str, words), "--json", "--storage-options", json.dumps(place.options)])
        return code, json.loads(capsys.readouterr().out)

    assert run("explain", glob, "x")[1]["native"]
    assert len(run("explain", glob)[1]["datasets"]) == 3
    assert run("verify", glob, "--against-h5py")[1]["ok"]
    assert run("bench", glob.replace("*", "part-8"))[1]["equal"]
    assert run("index", glob, "-o", tmp_path / "index")[1]["shapes"]["/x"] == [400, 500]
    assert run("repack", glob, tmp_path / "copy.h5")[0] == 0
    assert_same(h5py_read(tmp_path / "copy.h5", "x"), ROWS)
    assert "writes a local file" in run("repack", glob, glob.replace("*", "copy"))[1]["error"]
    assert run("verify", glob.replace("*", "missing"))[0] == 2


def test_verify_finds_a_bad_chunk(server, tmp_path):
    with h5py.File(path := write_rows(tmp_path / "a.h5")) as file:
        offset = file["x"].id.get_chunk_info(50).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 100)
        file.write(b"wrong")
    assert [each.chunk for each in h5fast.verify(server.url(path)).faults] == [(200, 0)]
    with pytest.raises(h5fast.CorruptDataError, match=server.url(path)):
        h5fast.read(server.url(path), "x")


def test_tables(any_place, tmp_path):
    frame = pd.DataFrame(
        {"a": np.arange(30_000), "b": np.arange(30_000) / 7, "k": [1, 2, 3] * 10_000}
    )
    frame.to_parquet(tmp_path / "hive", partition_cols=["k"], row_group_size=1000)
    (tmp_path / "hive" / "_SUCCESS").write_text("done")
    frame.to_parquet(tmp_path / "one.parquet", row_group_size=1000)
    frame.to_hdf(tmp_path / "store.h5", key="frame", format="table", complevel=1)
    folder, given = any_place.url(tmp_path), {"storage_options": any_place.options}
    assert_frame_equal(h5fast.read_frame(f"{folder}/store.h5", **given), frame)
    hive = h5fast.read_frame(f"{folder}/hive" + "/" * (any_place.kind == "http"), **given)
    assert_frame_equal(hive, pd.read_parquet(tmp_path / "hive"))
    table = through_pickle(h5fast.Frame(f"{folder}/*.parquet", columns=["b"], **given))
    assert_frame_equal(table[[29_000, 5]], frame.loc[[29_000, 5], ["b"]])
    assert h5fast.Dataset(f"{folder}/one.parquet", "a", **given)[12_345] == 12_345
    frame[::-1].to_parquet(tmp_path / "one.parquet", row_group_size=1000)
    any_place.url(tmp_path)
    with pytest.raises(h5fast.FileChangedError):
        table[15_000:15_001]


def test_xarray(place, tmp_path):
    cube = xarray.Dataset({"t": (("y", "x"), ROWS / 2, {"units": "K"}), "name": ("y", ["a"] * 400)})
    cube = cube.assign_coords(y=np.arange(400))
    cube.to_netcdf(path := tmp_path / "a.nc", engine="h5netcdf", encoding={"t": {"zlib": True}})
    given = {"engine": "h5fast", "storage_options": place.options}
    with xarray.open_dataset(place.url(path), **given) as opened, counting() as spent:
        xarray.testing.assert_identical(through_pickle(opened).load(), cube)
    assert spent["chunks_decoded"]
    with xarray.open_mfdataset([place.url(path)], **given) as opened:
        xarray.testing.assert_identical(opened.load(), cube)
    with fsspec.open(place.url(path), **place.options) as file:
        xarray.testing.assert_identical(xarray.load_dataset(file, engine="h5fast"), cube)


def test_a_dask_cluster(bucket, tmp_path):
    import distributed

    write_shards(tmp_path)
    array = h5fast.open(bucket.put(tmp_path) + "/*.h5", storage_options=bucket.options)["x"]
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        assert_same(array.to_dask(60).compute(), ROWS)
        counters = client.run(lambda: h5fast._core.counters()).values()
    assert sum(each["chunks_decoded"] for each in counters) == 100


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_other_processes(place, tmp_path, method):
    array = h5fast.open(place.url(write_rows(tmp_path / "a.h5")), storage_options=place.options)[
        "x"
    ]
    array[0]
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert_same(np.stack(pool.map(array.read, range(8, 400, 40))), ROWS[8::40])
    assert_same(array[...], ROWS)


def test_a_child_that_exits_leaves_the_connections_of_its_parent_alone(any_place, tmp_path):
    script = """
        import json, os, sys, h5fast
        dataset = h5fast.Dataset(sys.argv[1], "raw", storage_options=json.loads(sys.argv[2]))
        batches = iter(h5fast.Loader(dataset, 20))
        total = next(batches).sum()  # and more are on their way
        child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0
        print(int(total + sum(batch.sum() for batch in batches)))
    """
    arguments = any_place.url(write_rows(tmp_path / "a.h5")), json.dumps(any_place.options)
    printed = run_python(script, *arguments, H5FAST_STALL_SECONDS="1000")
    assert printed.split() == [str(ROWS.sum())] * 2


def test_a_state_moves_from_local_files_to_their_copies(place, tmp_path):
    write_shards(tmp_path)
    sources = os.path.join(tmp_path, "*.h5"), place.url(tmp_path) + "/*.h5"
    here, there = (
        h5fast.Loader(h5fast.Dataset(source, "x", storage_options=place.options), 50, shuffle=True)
        for source in sources
    )
    batches = iter(here)
    next(batches)
    there.load_state_dict(here.state_dict())
    assert_same(np.concatenate(list(there)), np.concatenate(list(batches)))


def test_files_of_fsspec(any_place, tmp_path):
    url = any_place.url(write_rows(tmp_path / "a.h5"))
    fs = fsspec.filesystem(any_place.kind, **any_place.options) if any_place.kind != "gs" else None
    if fs is None:  # its default class would ask Google about the bucket
        from gcsfs.core import GCSFileSystem

        fs = GCSFileSystem(**any_place.options)
    with fs.open(url) as given, h5py.File(given) as file:
        assert h5fast.open(given).filename == url
        for read in (lambda: h5fast.Array(file["x"])[...], lambda: file["x"][...]):
            h5fast._core.clear_cache()
            with accelerated_eagerly(), counting() as spent:
                assert_same(read(), ROWS)
            # An HTTP file records no version, so h5py reads its datasets.
            assert spent["chunks_decoded"] == (0 if any_place.kind == "http" else 100)


def test_what_h5py_opened_over_http_is_not_mixed_with_a_newer_file(server, tmp_path):
    path = write_rows(tmp_path / "a.h5")
    with fsspec.open(server.url(path)) as given, h5py.File(given) as file:
        with h5py.File(path, "r+") as writable:
            writable["raw"][...] = 0
            writable["x"].attrs.modify("units", "C")
        assert_same(h5fast.Array(file["raw"])[...], ROWS)


def test_unopened_files_of_fsspec_and_paths_that_were_urls(server, tmp_path):
    urls = list(map(server.url, write_shards(tmp_path)))
    assert_same(h5fast.read(fsspec.open_files(urls), "x"), ROWS)
    assert_same(h5fast.read(fsspec.open(tmp_path / "part-8.h5"), "x"), ROWS[:100])
    with pytest.raises(ValueError, match="a Path cannot hold a URL"):
        h5fast.open(Path(urls[0]))


def test_a_glob_goes_by_plain_names(any_place, tmp_path):
    for n, name in enumerate(["run 1", "run 2", "run 10", "run1", "Zoe", "Émile", "a%20b"]):
        write_rows(tmp_path / f"{name}.h5", ROWS[: 4 + n] * 0)
    folder, given = any_place.url(tmp_path), {"storage_options": any_place.options}
    for glob in ("*.h5", "*2*.h5", "run [12]*.h5", "É*"):
        here, there = (h5fast.Dataset(f"{at}/{glob}", "x", **given) for at in (tmp_path, folder))
        assert [there.locate(n)[1] for n in range(len(there))] == [
            here.locate(n)[1] for n in range(len(here))
        ]
        h5fast.Loader(there, 2).load_state_dict(h5fast.Loader(here, 2).state_dict())


def test_options_that_pandas_takes_for_headers(server, tmp_path):
    url = server.url(write_rows(tmp_path / "a.h5"))
    server.set(needs="dummy")
    assert_same(h5fast.read(url, "x", storage_options={"Authorization": "dummy"}), ROWS)


def test_new_options_each_time_leave_no_connections(place, tmp_path):
    url, before = place.url(write_rows(tmp_path / "a.h5")), psutil.Process().num_fds()
    for number in range(40 if place.kind == "http" else 24):
        own = (
            {"default_block_size": 2**23 + number} if place.kind == "s3" else {"X-Try": str(number)}
        )
        h5fast.open(url, storage_options=place.options | own)
    assert psutil.Process().num_fds() < before + 20


def test_a_wrapper_around_a_file_of_fsspec(server, tmp_path):
    class Window:
        def __init__(self, inner, start):
            self._inner, self._start = inner, start

        def __getattr__(self, name):
            return getattr(self._inner, name)

        def seek(self, offset, whence=0):
            self._inner.seek(offset + self._start * (whence == 0), whence)

        def tell(self):
            return self._inner.tell() - self._start

    first, second = (path.read_bytes() for path in write_shards(tmp_path, 2))
    (both := tmp_path / "both").write_bytes(first + second)
    given = Window(fsspec.open(server.url(both)).open(), len(first))
    assert_same(h5fast.read(given, "x"), ROWS[200:])


def test_files_of_fsspec_keep_their_own_credentials(server, tmp_path):
    urls = map(server.url, write_shards(tmp_path, 2))
    given = [fsspec.open(url, headers={"Authorization": url}).open() for url in urls]
    with pytest.raises(ValueError, match="options differ"):
        h5fast.open(given)


def test_another_async_file_system_is_read_side_by_side(server, tmp_path):
    class Own(fsspec.get_filesystem_class("http")):
        pass

    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["x"] = values = np.arange(2**21).reshape(32, -1)
    array = h5fast.open(Own().open(server.url(path)))["x"]
    server.set(delay=0.2)
    assert_same(array[:, :9], values[:, :9])
    assert max(each["active"] for each in server.requests()) > 8


def test_what_h5py_opened_is_not_mixed_with_a_newer_object(bucket, tmp_path):
    url, fs = (
        bucket.put(path := write_rows(tmp_path / "a.h5")),
        fsspec.filesystem("s3", **bucket.options),
    )
    with fs.open(url, cache_type="all") as given, h5py.File(given) as file:
        with h5py.File(path, "r+") as writable:
            writable["raw"][...] = 0
        bucket.put(path)
        assert_same(h5fast.Array(file["raw"])[...], ROWS)

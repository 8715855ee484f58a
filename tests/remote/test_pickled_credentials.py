"""A plain pickle holds no credential, and a transfer to another process holds all of them."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray
from fsspec.implementations.http import HTTPFileSystem
from object_server import AZURE_ACCOUNT
from oracle import assert_same, through_pickle
from remote_files import ROWS, write_rows

import h5fast
from h5fast._storage.credentials import filter_options

SECRET = "s3cr3t-t0ken"
VALUES = ROWS[:8, :4]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("credentials")
    for number in range(2):
        write_rows(directory / f"{number}.h5")
    pd.DataFrame({"a": VALUES[:, 0]}).to_parquet(directory / "a.parquet")
    # Strings are read through xarray's file manager, and numbers natively.
    cube = xarray.Dataset({"x": (("y", "z"), VALUES), "name": ("y", ["a"] * 8)})
    cube.to_netcdf(directory / "a.nc", engine="h5netcdf")
    return directory


@pytest.fixture(params=["query", "userinfo", "header", "file object"])
def locate(request, server, directory):
    """A function from a file's name to its source and keyword arguments."""
    server.set(needs="Basic" if request.param == "userinfo" else SECRET)
    headers = {"Authorization": f"Bearer {SECRET}"}

    def locate(name):
        url = server.url(directory / name)
        match request.param:
            case "query":
                return f"{url}?signature={SECRET}", {}
            case "userinfo":
                return url.replace("//", f"//user:{SECRET}@"), {}
            case "header":
                return url, {"storage_options": {"client_kwargs": {"headers": headers}}}
        return fsspec.open(url, headers=headers).open(), {}

    return locate


def create_handles(locate):
    """Return pairs of a handle and a function that reads `VALUES[:, 0]` from it."""
    (first, options), (second, _) = locate("0.h5"), locate("1.h5")
    file, joined = h5fast.open(first, **options), h5fast.open([first, second], **options)["x"]
    dataset, lazies = h5fast.Dataset(first, "x", **options), file["x"].lazy
    cube = xarray.open_dataset(locate("a.nc")[0], engine="h5fast", cache=False, **options)
    return [
        (file, lambda file: file["x"][:8, 0]),
        (file["x"], lambda array: array[:8, 0]),
        (joined, lambda array: array[400:408, 0]),
        (joined.lazy[:8, 0], h5fast.load),
        (joined.to_dask(), lambda array: array[:8, 0].compute(scheduler="sync")),
        (h5fast.Frame(locate("a.parquet")[0], **options), lambda frame: frame[:]["a"].to_numpy()),
        (dataset, lambda dataset: dataset[:8][:, 0]),
        (h5fast.Dataset.from_function(lambda index: lazies[index, 0], 8), lambda data: data[:]),
        (h5fast.Loader(dataset, 8, errors="skip"), lambda loader: next(iter(loader))[:, 0]),
        (cube, lambda cube: cube["x"].values[:, 0]),
        (cube.chunk(), lambda cube: cube["x"].compute(scheduler="sync").values[:, 0]),
    ]


def test_plain_pickle_loads_without_credentials_and_raises_on_read(locate):
    for handle, read_values in create_handles(locate):
        assert_same(read_values(handle), VALUES[:, 0])
        pickled = pickle.dumps(handle)
        assert SECRET.encode() not in pickled
        loaded = pickle.loads(pickled)
        with pytest.raises(PermissionError, match="loaded from a pickle"):
            read_values(loaded)


def test_transfer_keeps_credentials(locate):
    from distributed.protocol.pickle import dumps

    for handle, read_values in create_handles(locate):
        ForkingPickler(buffer := io.BytesIO()).dump(handle)
        copies = copy.deepcopy(handle), pickle.loads(buffer.getvalue()), pickle.loads(dumps(handle))
        for transferred in copies:
            assert_same(read_values(transferred), VALUES[:, 0])
            assert SECRET.encode() not in pickle.dumps(transferred)


def test_checkpoint_has_no_credentials(locate):
    import torch

    from h5fast.torch import Sampler

    source, options = locate("0.h5")
    dataset = h5fast.Dataset(source, "x", **options)
    torch.save([dataset, Sampler(dataset, 8)], buffer := io.BytesIO())
    assert SECRET.encode() not in buffer.getvalue()


def test_dask_process_scheduler_keeps_credentials_but_its_tasks_do_not(server, directory):
    from concurrent.futures import ThreadPoolExecutor

    import dask

    server.set(needs=SECRET)
    url = f"{server.url(directory / 'a.nc')}?signature={SECRET}"
    cube = xarray.open_dataset(url, engine="h5fast", chunks={})
    pickled = dask.delayed(pickle.dumps)(h5fast.open(url))
    # This scheduler pickles each task for any pool.
    with ThreadPoolExecutor(1) as pool:
        cube, pickled = dask.compute(cube, pickled, scheduler="processes", pool=pool)
    assert_same(cube["x"].values, VALUES)
    assert cube["name"].values.tolist() == ["a"] * 8
    assert SECRET.encode() not in pickled


def test_handle_in_batch_from_worker_keeps_credentials(server, directory):
    server.set(needs=SECRET)
    array = h5fast.open(f"{server.url(directory / '0.h5')}?signature={SECRET}")["x"]
    dataset = h5fast.Dataset.from_function(lambda _: array, 1)
    ((received,),) = h5fast.Loader(dataset, 1, workers=1, collate=list)
    assert_same(received[...], ROWS)


def test_safe_query_is_kept_and_other_query_blocks_requests(server, directory):
    url = server.url(directory / "0.h5")
    server.set(needs="versionId=7&download=1")
    assert_same(through_pickle(h5fast.open(f"{url}?versionId=7&download=1"))["x"][...], ROWS)
    server.set()
    other = (directory / "1.h5").relative_to(server.folder)
    loaded = through_pickle(h5fast.open(f"{url}?file={other}")["x"])
    server.requests()
    with pytest.raises(PermissionError, match=r"loaded from a pickle.*\(the URL's query\)"):
        loaded[...]
    assert not server.requests()


def test_pickle_with_remote_index_loads_without_requests(server, directory):
    paths, index = [directory / "0.h5", directory / "1.h5"], directory / "index"
    urls = [f"{server.url(path)}?signature={SECRET}" for path in paths]
    h5fast.open(urls, index=index)["x"]
    array = h5fast.open(urls, index=f"{server.url(index)}?signature={SECRET}")["x"]
    server.requests()
    assert through_pickle(array).shape == array.shape
    assert not server.requests()
    assert_same(copy.deepcopy(array)[400:408], ROWS[:8])


class CustomFileSystem(HTTPFileSystem):
    """Its files are read as file objects, not as URLs."""


@pytest.mark.parametrize("location", ["file system", "file", "query"])
def test_file_object_with_credentials_is_omitted(server, directory, location):
    options = {"headers": {"Authorization": SECRET}}
    url = server.url(directory / "0.h5") + f"?signature={SECRET}" * (location == "query")
    file_system = CustomFileSystem(**options if location == "file system" else {})
    array = h5fast.open(file_system.open(url, **options if location == "file" else {}))["x"]
    for transferred in (copy.deepcopy(array), pickle.loads(ForkingPickler.dumps(array))):
        assert_same(transferred[:8], ROWS[:8])
    assert SECRET.encode() not in pickle.dumps(array)
    loaded = through_pickle(through_pickle(array))
    with pytest.raises(PermissionError, match="omits a file object"):
        loaded[...]


def test_s3_pickle_keeps_endpoint_and_version_and_uses_environment(bucket, tmp_path, monkeypatch):
    bucket.client.create_bucket(Bucket="versions")
    bucket.client.put_bucket_versioning(
        Bucket="versions", VersioningConfiguration={"Status": "Enabled"}
    )
    version_ids = []
    for number in range(2):
        with h5py.File(buffer := io.BytesIO(), "w") as file:
            file["x"] = np.full(4, number)
        response = bucket.client.put_object(Bucket="versions", Key="a.h5", Body=buffer.getvalue())
        version_ids.append(response["VersionId"])
    file_system = fsspec.filesystem("s3", version_aware=True, **bucket.options)
    file = h5fast.open(file_system.open("versions/a.h5", version_id=version_ids[0]))
    assert bucket.options["secret"].encode() not in pickle.dumps(file)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", bucket.options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", bucket.options["secret"])
    assert_same(through_pickle(file)["x"][...], np.full(4, 0))


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_pickle_of_file_object_keeps_its_version(server, directory, scheme):
    url = server.url(directory / "0.h5").replace(f"{server.root}/", f"{scheme}://")
    if scheme == "gs":
        file_system = fsspec.filesystem("gs", token="anon", endpoint_url=server.root)
        file, parameter = file_system.open(url, generation="17"), "generation=17"
    else:
        connection_string = f"BlobEndpoint={server.root}/{AZURE_ACCOUNT}"
        file_system = fsspec.filesystem(
            "az", connection_string=connection_string, version_aware=True
        )
        file, parameter = file_system.open(url, version_id="17"), "versionid=17"
    server.set(needs=parameter)
    assert_same(through_pickle(h5fast.open(file))["x"][...], ROWS)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": SECRET, "secret": SECRET, "token": SECRET, "anon": False}, {"anon": False}),
        ({"token": "anon", "project": "p"}, {"token": "anon", "project": "p"}),
        ({"token": {"private_key": SECRET}, "session": object(), "new_option": SECRET}, {}),
        ({"X-Api-Key": SECRET, "User-Agent": "me"}, {"User-Agent": "me"}),
        ({"headers": [("Authorization", SECRET)], "params": {"sig": SECRET}}, {}),
        (
            {"client_kwargs": {"endpoint_url": f"http://u:{SECRET}@host:1", "auth": SECRET}},
            {"client_kwargs": {"endpoint_url": "http://host:1"}},
        ),
        (
            {"config_kwargs": {"proxies": {"https": f"u:{SECRET}@host"}, "region_name": "r"}},
            {"config_kwargs": {"proxies": {"https": "host"}, "region_name": "r"}},
        ),
        ({"account_name": "a", "sas_token": SECRET}, {"account_name": "a"}),
        (
            {"connection_string": f"AccountName=a;AccountKey={SECRET};EndpointSuffix=example"},
            {"account_name": "a", "account_host": "a.blob.example"},
        ),
        (
            {"connection_string": f"BlobEndpoint=http://host/a?sig={SECRET};AccountKey={SECRET}"},
            {"connection_string": "blobendpoint=http://host/a"},
        ),
    ],
)
def test_filter_options_keeps_only_known_options(options, expected):
    safe_options, omitted_names = filter_options(options)
    assert safe_options == expected
    assert bool(omitted_names) == (options != expected)
    assert filter_options(safe_options)[0] == safe_options


@pytest.mark.parametrize("signed_index", [0, 1])
def test_signed_url_does_not_block_public_urls(server, directory, signed_index):
    urls = [server.url(directory / f"{index}.h5") for index in range(2)]
    urls[signed_index] += f"?signature={SECRET}"
    array = through_pickle(h5fast.open(urls)["raw"])
    assert_same(array[400 * (1 - signed_index) + 300], ROWS[300])
    with pytest.raises(PermissionError, match=r"^\[Errno 13\] This handle [^:]*: '[^']*'$"):
        array[400 * signed_index + 300]


def test_login_page_names_omitted_credentials(server, directory):
    options = {"headers": {"Authorization": SECRET}}
    array = h5fast.open(server.url(directory / "0.h5"), storage_options=options)["raw"]
    server.set(responses=[{"status": 200, "headers": {"Content-Type": "text/html"}}])
    with pytest.raises(PermissionError, match=r"login form.*loaded from a pickle"):
        through_pickle(array)[300]

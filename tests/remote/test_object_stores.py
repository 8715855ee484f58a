"""Listings, pinned versions, error responses and credentials, on each kind of store."""

import contextlib
import gzip
import json
from types import SimpleNamespace

import h5py
import pandas as pd
import pytest
from fsspec import get_filesystem_class
from object_server import AZURE_ACCOUNT
from oracle import assert_same, through_pickle
from pandas.testing import assert_frame_equal
from remote_files import ROWS, write_rows

import h5fast
from h5fast._storage import expand

OBJECT_STORES = ["s3", "gs", "az"]


@pytest.fixture(params=["http", *OBJECT_STORES])
def store(request, server, tmp_path):
    """`tmp_path` as a bucket of the test server."""
    scheme, root = request.param, server.root
    azure = f"AccountName={AZURE_ACCOUNT};AccountKey=ZHVtbXk=;BlobEndpoint={root}/{AZURE_ACCOUNT}"
    options = {
        "http": {},
        "s3": {"endpoint_url": root, "key": "dummy", "secret": "dummy"},
        "gs": {"token": "anon", "project": "dummy", "endpoint_url": root},
        "az": {"connection_string": azure},
    }[scheme]
    url = server.url(tmp_path)
    if scheme != "http":
        url = url.replace(f"{root}/", f"{scheme}://")
    return SimpleNamespace(scheme=scheme, url=url, options=options)


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(name)


def format_s3_error(code, message):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


def test_glob_matches_as_local_glob(store, server, tmp_path):
    create_files(tmp_path, "fold[7]/a.h5", "fold[7]/b[1]/c.h5", "fold7/a.h5", "fold7/only.h5")
    create_files(tmp_path, "fold8/deep/a.h5", "fold10/a.h5", "fold10/a#1", "top.h5")
    server.set(page_size=2)
    for pattern in (
        "fold[7]/*.h5", "fold[7]/[a].h5", "fold[7]/b[1]/*", "fold[7]/b[1]/", "fold[78]/*.h5",
        "fold[78]", "*/a.h5", "*/deep/*", "**/a.h5", "f*/**/*.h5", "fold10/*", "*",
    ):  # fmt: skip
        expected = [path[len(str(tmp_path)) :] for path in expand(f"{tmp_path}/{pattern}")]
        matches = expand(f"{store.url}/{pattern}", store.options)
        assert [url.plain[len(store.url) :].removesuffix("/") for url in matches] == expected
    with pytest.raises(FileNotFoundError):
        h5fast.open(f"{store.url}/fold[7]/only.h5", storage_options=store.options)


@pytest.mark.parametrize(
    ("status", "expected_error"), [(500, OSError), (403, PermissionError), (404, FileNotFoundError)]
)
def test_failed_listing_raises(store, server, hurried, tmp_path, status, expected_error):
    create_files(tmp_path, "day0/a.h5", "day1/a.h5", "day2/a.h5")
    # A subdirectory's listing fails, or the second page of a recursive one.
    failure = {"match": "day1|pageToken=2|marker=2", "status": status}
    server.set(page_size=2, responses=[failure])
    for pattern in ("*/a.h5", "**/a.h5")[: 1 if store.scheme == "s3" else 2]:
        with pytest.raises(expected_error, match=rf"Cannot list.*{status}"):
            expand(f"{store.url}/{pattern}", store.options)
    server.set(page_size=2, responses=[failure | {"status": 503, "count": 2}])
    assert len(expand(f"{store.url}/*/a.h5", store.options)) == 3


@pytest.mark.parametrize("store", ["az"], indirect=True)
def test_directory_markers_are_not_files(store, tmp_path):
    frame = pd.DataFrame({"x": range(6), "key": [1, 2] * 3})
    frame.to_parquet(tmp_path / "table", partition_cols=["key"])
    (tmp_path / "table" / "empty").mkdir()
    expected = pd.read_parquet(tmp_path / "table")
    for name in ("table", "table/", "t*"):
        actual = h5fast.read_frame(f"{store.url}/{name}", storage_options=store.options)
        assert_frame_equal(actual, expected)


@pytest.mark.parametrize(
    ("store", "suffix", "parameter", "options"),
    [
        ("s3", "?versionId=17", "versionId=17", {}),
        ("s3", "?versionId=17", "versionId=17", {"version_aware": False}),
        ("gs", "#17", "generation=17", {}),
        ("gs", "?generation=17", "generation=17", {}),
        ("az", "?versionid=17", "versionid=17", {}),
    ],
    indirect=["store"],
)
def test_pinned_version_is_always_requested(store, server, tmp_path, suffix, parameter, options):
    write_rows(tmp_path / "a.h5")
    url, options = f"{store.url}/a.h5", store.options | options
    h5fast.open(url, storage_options=options)
    server.set()
    array = h5fast.open(url + suffix, storage_options=options)["x"]
    assert_same(array[:200], ROWS[:200])
    assert {parameter in request["target"] for request in server.requests()} == {True}
    assert through_pickle(array).parts[0].path == url + suffix


@pytest.mark.parametrize("store", OBJECT_STORES, indirect=True)
def test_listed_name_is_literal(store, tmp_path):
    write_rows(tmp_path / "run#1")
    assert_same(h5fast.read(f"{store.url}/*", "x", storage_options=store.options), ROWS)


def test_compressed_object_names_its_encoding(store, server, tmp_path):
    path = write_rows(tmp_path / "a.h5", ROWS[:4])
    server.set(headers={"Content-Encoding": "gzip"})
    if store.scheme == "s3":  # as in s3fs, an incorrect header does no harm
        assert_same(h5fast.read(f"{store.url}/a.h5", "x", storage_options=store.options), ROWS[:4])
        server.requests()
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(OSError, match="Content-Encoding: gzip"):
        h5fast.open(f"{store.url}/a.h5", storage_options=store.options)
    assert len(server.requests()) == 1


@pytest.mark.parametrize(
    ("store", "status", "body", "expected_error", "message", "request_count"),
    [
        ("s3", 400, format_s3_error("ExpiredToken", "old"), PermissionError, "ExpiredToken", 2),
        ("s3", 400, format_s3_error("InvalidToken", "bad"), PermissionError, "InvalidToken", 2),
        ("s3", 503, format_s3_error("SlowDown", "rate"), OSError, "503.*SlowDown: rate", 10),
        ("http", 400, format_s3_error("ExpiredToken", "old"), PermissionError, "ExpiredToken", 1),
        ("gs", 400, json.dumps({"error": {"message": "requester pays"}}), OSError, "pays", 1),
        ("gs", 403, "billing is disabled", PermissionError, "billing is disabled", 2),
        ("gs", 401, "Invalid Credentials", PermissionError, "Invalid Credentials", 5),
        ("az", 409, format_s3_error("BlobArchived", "archived"), OSError, "archived", 1),
    ],
    indirect=["store"],
)
def test_error_body_is_reported(
    store, server, hurried, monkeypatch, status, body, expected_error, message, request_count
):
    monkeypatch.delenv("H5FAST_STALL_SECONDS")
    headers = {"Content-Type": "application/xml"}
    server.set(responses=[{"status": status, "body": body, "headers": headers}])
    with pytest.raises(expected_error, match=message):
        h5fast.open(f"{store.url}/a.h5", storage_options=store.options)
    assert len(server.requests()) == request_count


@pytest.mark.parametrize("store", OBJECT_STORES, indirect=True)
def test_retry_after_is_read_from_each_client(store, server):
    server.set(responses=[{"status": 503, "headers": {"Retry-After": "86400"}}])
    with pytest.raises(OSError, match="Retry-After: 86400 s"):
        h5fast.open(f"{store.url}/a.h5", storage_options=store.options)


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_handle_uses_renewed_credentials(store, server, tmp_path, monkeypatch):
    write_rows(tmp_path / "a.h5")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-old")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    array = h5fast.open(f"{store.url}/a.h5", storage_options={"endpoint_url": server.root})["raw"]
    server.set(needs="dummy-new")
    with pytest.raises(PermissionError):
        array[300]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-new")
    assert_same(array[...], ROWS)


def test_glob_prefers_literal_names_and_skips_dotfiles(store, tmp_path):
    create_files(tmp_path, "r/fold[7]/a.h5", "r/fold7/a.h5", "s/fold7/a.h5", "r/.git/a.h5")
    create_files(tmp_path, "r/a[1]_x.h5", "r/a1_x.h5", "s/a1_x.h5", "r/._a.h5")
    expected_matches = {
        "*/fold[7]/*.h5": ["r/fold[7]/a.h5", "s/fold7/a.h5"],
        "**/fold[7]/a.h5": ["r/fold[7]/a.h5", "s/fold7/a.h5"],
        "*/a[1]_x.h5": ["r/a[1]_x.h5", "s/a1_x.h5"],
        "r/*.h5": ["r/a1_x.h5", "r/a[1]_x.h5"],
        "r/**/a.h5": ["r/fold7/a.h5", "r/fold[7]/a.h5"],
        "r/.*.h5": ["r/._a.h5"],
        "**/.git/*": ["r/.git/a.h5"],
    }
    if store.scheme == "http":
        expected_matches["r/a%5B1%5D_*.h5"] = ["r/a[1]_x.h5"]
    for pattern, expected in expected_matches.items():
        matches = expand(f"{store.url}/{pattern}", store.options)
        assert [url.plain[len(store.url) + 1 :] for url in matches] == expected


@pytest.fixture
def open_with_fsspec(store):
    from gcsfs.core import GCSFileSystem  # the default class would query Google about the bucket

    file_system_class = (
        GCSFileSystem if store.scheme == "gs" else get_filesystem_class(store.scheme)
    )

    def open_file(name):
        file_system = file_system_class(**store.options, skip_instance_cache=True)
        return stack.enter_context(file_system.open(f"{store.url}/{name}"))

    with contextlib.ExitStack() as stack:
        yield open_file


@pytest.mark.parametrize("store", OBJECT_STORES, indirect=True)
def test_fsspec_file_keeps_its_version(open_with_fsspec, tmp_path):
    paths = [write_rows(tmp_path / name) for name in ("a.h5", "b.h5")]
    first, second = (open_with_fsspec(path.name) for path in paths)
    joined = h5fast.open([first, second])
    assert_same(h5fast.read(second, "raw"), ROWS)
    with h5py.File(paths[1], "r+") as file:
        file["raw"][...] = 0
    current = open_with_fsspec("b.h5")
    assert_same(h5fast.read(current, "raw"), ROWS * 0)
    for source in (second, [first, second], [current, second]):
        with pytest.raises(h5fast.FileChangedError, match=r"b\.h5"):
            h5fast.read(source, "raw")
    with pytest.raises(h5fast.FileChangedError):
        joined["raw"][...]


@pytest.mark.parametrize("store", ["gs"], indirect=True)
def test_gcsfs_file_name_is_literal(open_with_fsspec, tmp_path):
    write_rows(tmp_path / "run", ROWS[:4])
    files = [open_with_fsspec(write_rows(tmp_path / name).name) for name in ("run#123", "a")]
    assert_same(h5fast.read(files[0], "x"), ROWS)
    assert_same(h5fast.read(files, "x", slice(400)), ROWS)

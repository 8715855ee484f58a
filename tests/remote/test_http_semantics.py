"""Range responses, validators, retries and redirects, as RFC 9110 defines them."""

import asyncio
import os
import time
from email.utils import formatdate

import aiohttp
import numpy as np
import pytest
from object_server import Served
from oracle import assert_same, through_pickle
from remote_files import ROWS, write_rows

import h5fast
from h5fast._storage import remote
from h5fast._storage.remote import responses, transport
from h5fast._storage.urls import parse

OLD_MTIME = 10**9
WEAK_ETAG = 'W/"constant"'
NGINX_ETAG = '"{mtime:x}-{size:x}"'


@pytest.fixture
def path(tmp_path):
    os.utime(write_rows(tmp_path / "a.h5"), (OLD_MTIME, OLD_MTIME))
    return tmp_path / "a.h5"


@pytest.fixture
def delays(monkeypatch):
    """Records each `asyncio.sleep`, and skips it."""
    recorded_delays, original_sleep = [], asyncio.sleep

    async def sleep(seconds):
        recorded_delays.extend([seconds] if seconds else [])
        await original_sleep(0)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    return recorded_delays


def overwrite_last_bytes(path, mtime):
    """Change the file, but not its size or its first 64 KiB."""
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\xff" * 4)
    os.utime(path, (mtime, mtime))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_range_bytes": 30_001},
        {"range_alignment": 2**17},
        {"rejects_range_past_end": True},
        {"omits_size": True},
        {"omits_size": True, "rejects_range_past_end": True, "max_range_bytes": 30_001},
        {"headers": {"Content-Encoding": "utf-8"}},
        {"responses": [{"status": 416, "count": 1}]},
    ],
    ids=str,
)
@pytest.mark.parametrize("row_count", [2, 400])
def test_valid_range_responses_are_read(server, tmp_path, settings, row_count):
    url = server.url(write_rows(tmp_path / "a.h5", ROWS[:row_count], chunk=2))
    server.set(**settings)
    for name in ("x", "raw"):
        assert_same(h5fast.read(url, name), ROWS[:row_count])


@pytest.mark.parametrize("mtime", [OLD_MTIME, None])
def test_strong_etag_needs_one_request(server, path, delays, mtime):
    os.utime(path, mtime and (mtime, mtime))
    assert remote.identify(parse(server.url(path), None))[1] == path.stat().st_size
    assert (len(server.requests()), delays) == (1, [])


def test_unknown_size_is_named(server, path):
    server.set(omits_size=True, responses=[{"match": "^HEAD", "status": 403}])
    with pytest.raises(OSError, match=r"size neither in Content-Range nor for HEAD \(status 403"):
        h5fast.open(server.url(path))


@pytest.mark.parametrize("status", [408, 501, 520])
def test_transient_status_is_retried(server, path, delays, status):
    server.set(responses=[{"status": status, "count": 3}])
    assert_same(h5fast.read(server.url(path), "x", 0), ROWS[0])
    assert len(delays) == 3


@pytest.mark.parametrize("retry_after", ["30", formatdate(OLD_MTIME + 30, usegmt=True)])
def test_retry_after_delays_the_retry(server, path, delays, retry_after):
    headers = {"Retry-After": retry_after, "Date": formatdate(OLD_MTIME, usegmt=True)}
    server.set(responses=[{"status": 429, "count": 1, "headers": headers}])
    assert_same(h5fast.read(server.url(path), "x", 0), ROWS[0])
    assert delays == [pytest.approx(30.1, abs=0.1)]


def test_excessive_retry_after_raises(server, path):
    server.set(responses=[{"status": 503, "headers": {"Retry-After": "86400"}}])
    with pytest.raises(OSError, match=r"503 Service Unavailable, with Retry-After: 86400 s"):
        h5fast.open(server.url(path))
    assert len(server.requests()) == 1


@pytest.mark.parametrize("settings", [{"validators": []}, {"validators": ["ETag"]}])
def test_missing_validator_is_rejected(server, path, monkeypatch, settings):
    server.set(etag_format=WEAK_ETAG, **settings)
    with pytest.raises(OSError, match="neither a strong ETag nor Last-Modified"):
        h5fast.open(server.url(path))
    monkeypatch.setenv("H5FAST_ASSUME_IMMUTABLE", "1")
    array = h5fast.open(server.url(path))["raw"]
    assert_same(array[:9], ROWS[:9])
    write_rows(path, ROWS[1:])
    with pytest.raises(h5fast.FileChangedError):
        array[100:200]


def test_weak_etag_is_combined_with_last_modified(server, path, tmp_path):
    server.set(etag_format=WEAK_ETAG)
    array = h5fast.open(url := server.url(path), index=tmp_path / "index")["raw"]
    assert_same(array[:9], ROWS[:9])
    overwrite_last_bytes(path, OLD_MTIME + 1)
    for read in (
        lambda: array[300:],
        lambda: through_pickle(array)[300:],
        lambda: h5fast.open(url, index=tmp_path / "index")["raw"],
    ):
        with pytest.raises(h5fast.FileChangedError):
            read()


def test_version_of_etag_alone_matches_weak_etag(server, path):
    """h5fast 0.1.0 stored that version in saved indexes and pickles."""
    server.set(etag_format=WEAK_ETAG)
    pin = path.stat().st_size, responses.version_of(WEAK_ETAG)
    url = parse(server.url(path), None)
    assert remote.open_bytes(url, pin).read() == path.read_bytes()
    assert remote.identify(url, pin)[1:3] == pin != remote.identify(url)[1:3]


@pytest.mark.parametrize(
    "settings",
    [{"validators": ["Last-Modified"]}, {"etag_format": WEAK_ETAG}, {"etag_format": NGINX_ETAG}],
    ids=str,
)
def test_open_waits_until_last_modified_is_strong(server, path, monkeypatch, settings):
    async def replace_file(seconds):
        """Stands for a write during the wait, within the second of Last-Modified."""
        recorded_delays.append(seconds)
        path.write_bytes(new_content)
        os.utime(path, (OLD_MTIME, OLD_MTIME))

    recorded_delays, new_content = [], path.read_bytes()[::-1]
    server.set(headers={"Date": formatdate(OLD_MTIME, usegmt=True)}, **settings)
    monkeypatch.setattr(asyncio, "sleep", replace_file)
    assert remote.open_bytes(parse(server.url(path), None)).read() == new_content
    assert recorded_delays == [2]


def test_changing_last_modified_is_rejected(server, path, monkeypatch):
    async def advance_mtime(_):
        os.utime(path, (0, path.stat().st_mtime + 2))

    os.utime(path, (0, time.time() + 100))
    server.set(validators=["Last-Modified"])
    monkeypatch.setattr(asyncio, "sleep", advance_mtime)
    with pytest.raises(OSError, match="Last-Modified keeps changing"):
        h5fast.open(server.url(path))


@pytest.mark.parametrize(
    ("query", "expected_query"),
    [("sig=a%2Fb%3A%7e", "sig=a%2Fb%3A%7e"), ("name=a b&sig=%2F", "name=a%20b&sig=%2F")],
)
def test_redirect_preserves_percent_encoding(server, path, query, expected_query):
    server.set(redirects={"/latest.h5": [f"{server.url(path)}?{query}"]}, needs=expected_query)
    assert_same(h5fast.read(f"{server.root}/latest.h5", "x"), ROWS)


def test_replacement_behind_redirect_raises(server, path):
    server.set(redirects={"/signed.h5": [f"{server.url(path)}?sig={n}" for n in range(9)]})
    array = h5fast.open(f"{server.root}/signed.h5")["raw"]
    overwrite_last_bytes(path, OLD_MTIME + 1)
    with pytest.raises(h5fast.FileChangedError, match="was replaced after"):
        array[300]


def test_new_read_follows_changed_redirect(server, tmp_path):
    for value in range(2):
        path = write_rows(tmp_path / f"{value}.h5", np.full((4, 4), value + 1))
        server.set(redirects={"/current.h5": [server.url(path)]})
        assert_same(h5fast.read(f"{server.root}/current.h5", "raw"), np.full((4, 4), value + 1))


def test_mirrors_with_different_etags_are_read(server, path, tmp_path):
    copies = [tmp_path / f"{index}.h5" for index in range(3)]
    for copy in copies:
        copy.write_bytes(path.read_bytes())
    url = f"{server.root}/mirrored.h5"
    options = {"X-Api-Key": "dummy-secret", "client_kwargs": {"headers": {"X-Id": "dummy-secret"}}}
    with Served(tmp_path) as mirrors:
        server.set(redirects={"/mirrored.h5": list(map(mirrors.url, copies))})
        array = h5fast.open(url, storage_options=options)["raw"]
        for row in range(0, 400, 40):
            assert_same(array[row], ROWS[row])
        transport._redirect_targets.clear()  # as in a spawned process
        assert_same(array[390:], ROWS[390:])
        mirror_requests = mirrors.requests()
        assert len(mirror_requests) > len(server.requests())  # some bypassed the redirect
        assert "dummy-secret" not in str(mirror_requests)
        for copy in copies:
            overwrite_last_bytes(copy, OLD_MTIME + 1)
        with pytest.raises(h5fast.FileChangedError, match="mirror"):
            array[20]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_basic_auth_in_client_kwargs_is_sent(server, path):
    server.set(needs="Basic")
    options = {"client_kwargs": {"auth": aiohttp.BasicAuth("user", "dummy")}}
    assert_same(h5fast.read(server.url(path.with_name("*.h5")), "x", storage_options=options), ROWS)


def test_listing_resolves_links(server, tmp_path):
    names = ["http.h5", "it's.h5", "a&b.h5", "dot.h5", "absolute.h5"]
    directory = server.url(tmp_path)
    links = [*names[:2], "a&amp;b.h5", "./dot.h5", f"{directory}/absolute.h5"]
    links += ["../up.h5", "/other.h5", "x.h5?sort", "#top.h5"]
    page = "".join(f'<a href="{link}">link</a>' for link in links)
    server.set(responses=[{"status": 200, "body": page, "headers": {"Content-Type": "text/html"}}])
    matches = remote.expand(parse(f"{directory}/*.h5", None))
    assert matches == [f"{directory}/{name}" for name in sorted(names)]


def test_saved_index_finds_its_mirror(server, path, tmp_path):
    (copy := tmp_path / "copy.h5").write_bytes(path.read_bytes())
    for mirrors in ([path], [copy, path]):
        transport._redirect_targets.clear()  # as in a new process
        server.set(redirects={"/indexed.h5": list(map(server.url, mirrors))})
        file = h5fast.open(f"{server.root}/indexed.h5", index=tmp_path / "index")
        assert_same(file["raw"][:9], ROWS[:9])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"validators": ["Last-Modified"]},
        {"etag_format": WEAK_ETAG},
        {"etag_format": NGINX_ETAG},
    ],
    ids=str,
)
def test_moved_redirect_does_not_mix_files(server, path, tmp_path, settings):
    (new_path := tmp_path / "new.h5").write_bytes(path.read_bytes()[:-30_000] + b"\xff" * 30_000)
    os.utime(new_path, (OLD_MTIME, OLD_MTIME))
    url = parse(f"{server.root}/{tmp_path.name}-latest.h5", None)
    redirect_path = url.removeprefix(server.root)
    server.set(redirects={redirect_path: [server.url(path)]}, **settings)
    old_pin = remote.identify(url)[1:3]
    server.set(redirects={redirect_path: [server.url(new_path)]}, **settings)
    new_identity = remote.identify(url)
    assert len(server.requests()) == 2
    assert remote.open_bytes(new_identity[0], new_identity[1:3]).read() == new_path.read_bytes()
    assert remote.open_bytes(url, old_pin).read() == path.read_bytes()
    transport._redirect_targets.clear()  # as in a spawned process
    with pytest.raises(h5fast.FileChangedError):
        remote.open_bytes(url.apart(), old_pin).read()


def test_version_without_redirect_target_matches(server, path):
    """h5fast 0.1.0 stored that version in saved indexes and pickles."""
    server.set(redirects={"/saved.h5": [server.url(path)]}, validators=["Last-Modified"])
    pin = path.stat().st_size, responses.version_of(formatdate(OLD_MTIME, usegmt=True))
    assert remote.identify(parse(f"{server.root}/saved.h5", None), pin)[1:3] == pin


def test_nginx_etag_does_not_share_cached_blocks(server, path):
    server.set(etag_format=NGINX_ETAG)
    url = parse(server.url(path), None)
    assert remote.open_bytes(url).read() == path.read_bytes()
    overwrite_last_bytes(path, OLD_MTIME)
    assert remote.open_bytes(url).read() == path.read_bytes()


@pytest.mark.parametrize(
    ("link", "headers"),
    [
        ('<a rel="nofollow Next" href="?page=2">next</a>', {}),
        ('<link rel="next" href="?page=2">', {}),
        ("", {"Link": '<?page=2>; rel="next"'}),
    ],
)
def test_paginated_listing_raises(server, link, headers):
    body, headers = f'<a href="0.h5">0</a>{link}', headers | {"Content-Type": "text/html"}
    server.set(responses=[{"status": 200, "body": body, "headers": headers}])
    with pytest.raises(OSError, match="has several pages"):
        remote.expand(parse(f"{server.root}/*.h5", None))

"""Plain h5py code, with `accelerate` and without."""

import functools

import everyday
import h5py
import numpy as np
import pytest
from oracle import assert_same


def reading(path, job):
    return lambda: everyday.with_a_file(path, job, h5py.File)


def same_nests(ours, theirs):
    if isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            same_nests(*pair)
    else:
        assert_same(ours, theirs)


@pytest.fixture(scope="module")
def folder(workload):
    return everyday.ensure(workload.folder / "everyday")


@pytest.mark.parametrize(
    ("name", "how", "job", "target"),
    [
        ("climate", "whole", lambda f: f["x"][...], 6),
        ("lzf", "whole", lambda f: f["x"][...], 6),
        ("climate", "`astype`", lambda f: f["x"].astype("f8")[...], 3),
        ("tiny_chunks", "iterated", lambda f: sum(row[0] for row in f["x"]), None),
    ],
    ids=["climate", "lzf", "astype", "iterated"],
)
def test_bulk(workload, race_accelerated, name, how, job, target):
    race_accelerated(f"`{name}`, {how}", reading(workload(name), job), target, rounds=3)


def test_single_images(workload, race_accelerated):
    def job(file):
        images = file["image"]
        return [images[i] for i in np.random.default_rng(0).permutation(len(images))[:256]]

    race_accelerated("`samples`, single images", reading(workload("samples"), job), 1.7)


@pytest.mark.parametrize(
    ("name", "what", "key"),
    [
        ("rows", "rows", lambda i: i),
        ("ecg", "values", lambda i: (i, 3)),
        ("ecg", "short slices", lambda i: slice(i, i + 8)),
        ("climate", "values of one chunk", lambda i: (3, i % 360, 5)),
        ("climate", "patches of one chunk", lambda i: np.s_[3, i % 300 : i % 300 + 4, 5:9]),
    ],
    ids=["rows", "values", "slices", "points", "patches"],
)
def test_small_reads(workload, race_accelerated, name, what, key):
    keys = [key(i) for i in range(5000)]
    job = reading(workload(name), lambda f: list(map(f["x"].__getitem__, keys)))
    race_accelerated(f"`{name}`, {what}", job, 0.85, warm=False, rounds=15)


@pytest.mark.parametrize("title", everyday.WITH_A_FILE)
def test_everyday(folder, race_accelerated, title):
    file, job = everyday.WITH_A_FILE[title]
    options = {"warm": False, "check": same_nests, "rounds": 11}
    race_accelerated(title, reading(folder / file, job), 0.85, **options)


@pytest.mark.parametrize("title", everyday.WITH_XARRAY)
def test_everyday_in_xarray(folder, race_accelerated, title):
    """Through h5netcdf, which is xarray's way to h5py."""
    file, job = everyday.WITH_XARRAY[title]
    run = functools.partial(everyday.with_an_engine, folder / file, job, "h5netcdf")
    race_accelerated(title, run, 0.85, warm=False, rounds=3 if "chunk" in title else 7)


def test_text(folder, race_accelerated):
    job = reading(folder / "vlen.h5", lambda f: f["strings"].asstr()[:])
    race_accelerated("strings whole, `asstr`", job, None)

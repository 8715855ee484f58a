"""What a Frame does whatever its format: arguments, paths, threads, forks and changed files."""

import inspect
import multiprocessing
import os
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import through_pickle
from table_oracle import assert_same

import h5fast
from h5fast import tables
from h5fast._model.rows import bounds_of, divide
from h5fast._model.selection import positions_of
from h5fast._stores import witnesses

pytestmark = pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")

DATA = pd.DataFrame({"n": np.arange(500), "x": np.arange(500) / 4, "s": ["a", "bc"] * 250})


@pytest.fixture(params=["fixed", "table", "parquet"])
def save(request):
    def write(path, data=DATA):
        if request.param == "parquet":
            data.to_parquet(path, row_group_size=64)
        else:
            data.to_hdf(path, key="a", mode="w", format=request.param, complevel=1)
        return path

    return write


@pytest.fixture
def frame(save, tmp_path):
    return h5fast.Frame(save(tmp_path / "a"))


def test_rows_in_all_their_forms(frame):
    mask = DATA["n"] % 7 == 0
    for rows in (mask, mask.tolist(), range(0, 500, 7), np.flatnonzero(mask).astype(np.uint16)):
        assert_same(frame[rows], DATA[mask])
    assert_same(frame[np.int8(-1)], DATA.iloc[[-1]])
    assert_same(frame[np.array([-1, 3], np.int8)], DATA.iloc[[-1, 3]])
    assert_same(frame[np.int32(490) : 10**30], DATA.iloc[490:])
    assert_same(frame[3 :: 10**30], DATA.iloc[[3]])
    assert_same(frame[...], DATA)


def test_masks_with_missing_values(frame):
    masked = np.ma.array(DATA["n"] % 2 == 0, mask=DATA["n"] % 3 == 0)
    nullable = pd.array([True, None, False, True] * 125)
    for rows in (masked, nullable):
        assert_same(frame[rows], DATA.iloc[rows])
    assert_same(frame[pd.Series(nullable)], DATA.iloc[nullable])


def test_torch_integers(frame):
    torch = pytest.importorskip("torch")
    assert_same(frame[torch.tensor([9, 2])], DATA.iloc[[9, 2]])
    assert_same(frame[[torch.tensor(9), torch.tensor(2)]], DATA.iloc[[9, 2]])
    assert_same(frame[torch.tensor(2) : torch.tensor(9)], DATA.iloc[2:9])


def test_bad_arguments_say_what_is_wrong(frame, tmp_path):
    for rows in (500, [0, -501], [10**30], np.array([2**64 - 1], np.uint64), [True, False]):
        with pytest.raises(IndexError, match="500 rows"):
            frame[rows]
    for rows in ("n", ["n"], [1.5], [[1]], (slice(None), "n")):
        with pytest.raises(TypeError, match="rows must be"):
            frame[rows]
    with pytest.raises(KeyError, match=r"'y'.*'n', 'x', 's'"):
        h5fast.Frame(tmp_path / "a", columns=["n", "y"])
    with pytest.raises(KeyError, match=r"'y'.*'n', 'x', 's'"):
        frame.field("y")
    with pytest.raises(ValueError, match="thread"):
        h5fast.read_frame(tmp_path / "a", threads=-1)
    with pytest.raises(FileNotFoundError, match="nothing"):
        h5fast.Frame(tmp_path / "nothing*")


def test_columns_in_all_their_forms(save, tmp_path):
    path = save(tmp_path / "a")
    assert_same(h5fast.read_frame(path, columns="x"), DATA[["x"]])
    assert_same(h5fast.read_frame(path, columns=np.array(["s", "n", "s"])), DATA[["s", "n"]])
    assert_same(h5fast.read_frame(path, columns=[], rows=slice(3, 9)), DATA.iloc[3:9, :0])


def test_the_index_may_be_named_among_the_columns(save, tmp_path):
    data = DATA.set_index("s")
    path = save(tmp_path / "a", data)
    assert_same(h5fast.read_frame(path, columns=["s", "x"]), data[["x"]])
    with pytest.raises(KeyError, match="'s' is the index"):
        h5fast.Dataset(h5fast.Frame(path), ["s", "x"])


def test_results_are_independent(frame):
    first = frame[:]
    first.iloc[0] = [-1, -1.0, "changed"]
    first.columns.name = first.index.name = "changed"
    assert_same(frame[:], DATA)


def test_odd_paths_and_a_change_of_folder(save, tmp_path, monkeypatch):
    folder = tmp_path / "données [1] 100%"
    folder.mkdir()
    save(tmp_path / "plain").rename(folder / "a b*.csv")
    (tmp_path / "link").symlink_to(folder / "a b*.csv")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    frames = [h5fast.Frame(path) for path in ("a b*.csv", "~/a b*.csv", "../link")]
    monkeypatch.chdir("/")
    for frame in frames:
        assert_same(frame[:], DATA)


def test_a_pickle_carries_no_values(frame):
    size = len(pickle.dumps(frame))
    frame[5:300]
    assert len(pickle.dumps(frame)) < size + 3000
    assert_same(through_pickle(frame)[5:300], DATA.iloc[5:300])


def _check(frame):
    assert_same(frame[100:400], DATA.iloc[100:400])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_frame_survives_a_fork(frame):
    frame[:]
    child = multiprocessing.get_context("fork").Process(target=_check, args=(frame,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_threads_share_a_frame(frame):
    choices = np.random.default_rng(0).integers(0, 500, (64, 20))
    with ThreadPoolExecutor(8) as pool:
        for rows, got in zip(choices, pool.map(frame.__getitem__, choices), strict=True):
            assert_same(got, DATA.iloc[rows])


def test_many_shards_need_few_descriptors(save, tmp_path):
    resource = pytest.importorskip("resource")
    data = save(tmp_path / "0", DATA[["n"]].iloc[:2]).read_bytes()
    for number in range(100):
        (tmp_path / str(number)).write_bytes(data)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        assert h5fast.read_frame(tmp_path / "*")["n"].tolist() == [0, 1] * 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("change", ["replace", "rewrite", "truncate", "delete"])
@pytest.mark.parametrize("column", ["n", "s"])
def test_a_changed_file_is_noticed_even_with_its_rows_cached(save, tmp_path, change, column):
    path = save(tmp_path / "a")
    frame = h5fast.Frame(path, columns=[column])
    frame[3:9]
    other = DATA.iloc[::-1].reset_index(drop=True)
    if change == "replace":
        save(tmp_path / "b", other).replace(path)
    elif change == "rewrite":
        path.write_bytes(save(tmp_path / "b", other).read_bytes())
    elif change == "truncate":
        os.truncate(path, 100)
    else:
        path.unlink()
    with pytest.raises(h5fast.FileChangedError, match=str(path)):
        frame[3:9]
    if change in ("replace", "rewrite"):
        assert_same(h5fast.read_frame(path), other)


def readers(paths):
    """Each has its own Frame."""
    frame, copied = h5fast.Frame(paths), through_pickle(h5fast.Frame(paths))
    dataset = h5fast.Dataset(h5fast.Frame(paths), "n")
    return [lambda: frame[3:9], lambda: copied[3:9], lambda: dataset[[3, 4]]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("empty", ["0", "2"])
def test_an_empty_shard_that_gains_rows_is_noticed(save, tmp_path, empty):
    save(tmp_path / "1")
    save(tmp_path / empty, DATA.iloc[:0])
    assert [len(read()) for read in readers(tmp_path / "*")] == [6, 6, 2]
    reads = readers(tmp_path / "*")
    save(tmp_path / empty)
    for read in reads:
        with pytest.raises(h5fast.FileChangedError, match=str(tmp_path / empty)):
            read()


def test_empty_shards_are_checked_every_second_but_not_for_every_row(monkeypatch):
    clock = SimpleNamespace(now=0, checks=0)

    def check():
        clock.now += 0.25
        clock.checks += 1

    monkeypatch.setattr(witnesses, "time", SimpleNamespace(monotonic=lambda: clock.now))
    files = witnesses.Witnesses([SimpleNamespace(check=check)])
    for clock.now, checks in [(0, 1), (1.2, 1), (1.25, 2), (2, 2)]:
        files.check()
        assert clock.checks == checks


def test_a_folder_swapped_by_rename_is_noticed(save, tmp_path):
    for name, data in (("data", DATA), ("new", DATA.iloc[::-1])):
        (tmp_path / name).mkdir()
        save(tmp_path / name / "a", data)
    reads = readers(tmp_path / "data" / "a")
    for read in reads:
        read()
    (tmp_path / "data").rename(tmp_path / "old")
    (tmp_path / "new").rename(tmp_path / "data")
    time.sleep(1.1)  # An open file's path is looked up again after a second.
    for read in reads:
        with pytest.raises(h5fast.FileChangedError, match="data/a"):
            read()


def test_a_pickle_follows_files_whose_times_were_cut_to_seconds(save, tmp_path):
    os.utime(save(tmp_path / "a"), ns=(0, 10**18 + 5))
    pickled = pickle.dumps(h5fast.Frame(tmp_path / "a"))
    os.utime(tmp_path / "a", ns=(0, 10**18))
    assert_same(pickle.loads(pickled)[:], DATA)


class Deadline(TimeoutError, ValueError):
    """Of every type that a damaged file raises."""


def test_what_a_signal_handler_raises_is_not_taken_for_damage(save, tmp_path):
    """As a handler would, raise on entering each function of `tables` in turn."""
    times = pd.date_range("2024", periods=3, tz="UTC")
    path = save(tmp_path / "a", DATA.iloc[:3].set_axis(times))
    folder, seen = os.path.dirname(tables.__file__), set()

    def interrupt(frame, event, _):
        code = frame.f_code
        is_generator = code.co_flags & inspect.CO_GENERATOR
        if code.co_filename.startswith(folder) and code not in seen and not is_generator:
            seen.add(code)
            raise Deadline

    interrupted = 0
    while True:
        sys.settrace(interrupt)
        try:
            h5fast.read_frame(path, threads=1)
            break
        except Deadline:
            interrupted += 1
        finally:
            sys.settrace(None)
    assert interrupted == len(seen) > 30


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.data())
def test_divided_runs_put_each_row_in_its_place(lengths, data):
    bounds = bounds_of(lengths)
    ends = st.integers(0, int(bounds[-1]))
    runs = np.sort(np.array(data.draw(st.lists(st.tuples(ends, ends))), np.int64).reshape(-1, 2))
    starts, counts = runs[:, 0], runs[:, 1] - runs[:, 0]
    out = np.full(counts.sum(), -1)
    for stretch, share in divide(bounds, starts, counts):
        out[share.target()] = np.arange(bounds[stretch], bounds[stretch + 1])[share.source()]
    expected = [row for start, stop in runs for row in range(start, stop)]
    assert out.tolist() == positions_of(starts, counts).tolist() == expected

"""The small pieces that every layer uses."""

import os
import threading

import pytest

from h5fast._base import pool, system
from h5fast._base.lru import Lru


def test_the_cache_forgets_what_was_used_longest_ago():
    cache = Lru(5)
    cache.put("a", 1, 2)
    cache.put("b", 2, 2)
    assert cache.get("a") == 1
    cache.put("c", 3, 2)
    assert (cache.get("b"), cache.values()) == (None, [1, 3])
    cache.put("too large", 4, 9)
    assert cache.values() == [4]


@pytest.mark.parametrize("has_room", [True, False])
def test_results_that_are_made_ahead_keep_their_order(monkeypatch, has_room):
    monkeypatch.setattr(pool._core, "has_room_for_thread", lambda: has_room)
    made = list(pool.map_ahead(lambda n: (n, threading.get_ident()), list(range(20)), 3))
    assert [n for n, _ in made] == list(range(20))
    assert all((thread != threading.get_ident()) == has_room for _, thread in made)


def test_nothing_runs_ahead_after_an_error():
    started, ended = [], []

    def step(n):
        started.append(n)
        threading.Event().wait(0.02 * n)
        ended.append(n)
        return 1 // n

    with pytest.raises(ZeroDivisionError):
        list(pool.map_ahead(step, list(range(20)), 3))
    assert sorted(ended) == sorted(started) and max(started) < 3


def test_reserving_space_keeps_what_a_file_holds(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"kept")
    with open(path, "r+b") as file:
        system.reserve(file.fileno(), 0, 3_000_000)
    assert path.read_bytes() == b"kept".ljust(3_000_000, b"\0")
    assert os.stat(path).st_blocks * 512 >= 3_000_000

"""A damaged saved index gives a clear error. Set H5FAST_FUZZ_EXAMPLES for a longer run."""

import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, write
from troubles import EXAMPLES

import h5fast
from h5fast._model.index import TABLES

VALUES = np.arange(16 * 10, dtype=">i4").reshape(16, 10)
PREFIX = struct.Struct("<8sIIQ")
KEYS = [np.s_[:16, :10], np.s_[[15, 0, 6], 1:9:3], np.s_[-1, :10]]
# What is raised when a lying index gives another name, path or shape.
LED_ELSEWHERE = {
    KeyError: "has no object",
    TypeError: "not a dataset",
    IsADirectoryError: "Is a directory",
    IndexError: "out of range for an axis",
}

numbers = st.integers(-3, 40) | st.sampled_from([-(2**63), 2**31, 2**32, 2**62, 2**63 - 1])
strangers = st.sampled_from([None, True, 0.5, "", "x", "virtual", [], [[]], [1, 1], {}, 2**64])


class Saved:
    def __init__(self, folder):
        layouts = [
            {"chunks": (3, 4), "compression": 1, "shuffle": True},
            {"chunks": (2, 10)},
            {},
            {"chunks": (4, 5), "compression": "szip"},
        ]
        self.paths = [
            write(folder / f"{number}.h5", rows, **options)
            for number, (rows, options) in enumerate(zip(np.split(VALUES, 4), layouts, strict=True))
        ]
        self.index = folder / "index"
        h5fast.build_index(self.paths, self.index)
        self.sound = self.index.read_bytes()

    def read_with(self, damaged):
        self.index.unlink()  # an earlier handle may still map it
        self.index.write_bytes(damaged)
        array = h5fast.open(self.paths, index=self.index)["x"]
        return [array[key] for key in KEYS]

    def taken_apart(self):
        length = PREFIX.unpack_from(self.sound)[3]
        header = json.loads(self.sound[PREFIX.size :][:length])
        return header, bytearray(self.sound[-(-(PREFIX.size + length) // 64) * 64 :])

    def put_together(self, header, tables):
        text = json.dumps(header).encode()
        start = PREFIX.pack(*PREFIX.unpack_from(self.sound)[:2], zlib.crc32(text), len(text)) + text
        return start + bytes(-len(start) % 64) + tables


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("index"))


def assert_right(results):
    for key, result in zip(KEYS, results, strict=True):
        assert_same(result, VALUES[key].astype("i4"))


def outcome_of(saved, damaged):
    """With its checksums made to match, an index can lie unnoticed; but it must do no harm."""
    try:
        saved.read_with(damaged)
    except (ValueError, h5fast.CorruptDataError, h5fast.FileChangedError) as error:
        return "refused" if f"{str(saved.index)!r} is damaged" in str(error) else "failed"
    except tuple(LED_ELSEWHERE) as error:
        assert LED_ELSEWHERE[type(error)] in str(error)
        return "failed"
    return "read"


def outcomes(attempt):
    """All that `attempt` returns on the examples."""
    found = set()

    @settings(max_examples=EXAMPLES)
    @given(st.data())
    def attempt_each(data):
        found.add(attempt(data))

    attempt_each()
    return found


def test_an_index_that_is_put_together_again_is_sound(saved):
    assert saved.put_together(*saved.taken_apart()) == saved.sound
    assert_right(saved.read_with(saved.sound))


def test_changed_or_missing_bytes_never_give_a_wrong_value(saved):
    def attempt(data):
        damaged = bytearray(saved.sound)
        at = data.draw(st.integers(0, len(damaged) - 1))
        if data.draw(st.booleans()):
            damaged[at] ^= data.draw(st.integers(1, 255))
        else:
            del damaged[at : at + data.draw(st.sampled_from([1, 64, len(damaged)]))]
        try:
            results = saved.read_with(damaged)
        except ValueError as error:
            assert str(saved.index) in str(error)
            return "refused"
        assert_right(results)
        return "read"

    assert outcomes(attempt) >= {"read", "refused"}


def test_tables_with_matching_checksums(saved):
    def attempt(data):
        header, tables = saved.taken_apart()
        entry = header["arrays"]["/x"]
        views = [
            np.frombuffer(tables, record, entry["tables"][name][1], entry["tables"][name][0])
            for name, record in TABLES.items()
        ]
        for _ in range(data.draw(st.integers(1, 2))):
            view = data.draw(st.sampled_from([view for view in views if len(view)]))
            words = view.view("i8") if view.dtype.names else view
            words[data.draw(st.integers(0, len(words) - 1))] = np.int64(data.draw(numbers)).astype(
                words.dtype
            )
        entry["checksum"] = zlib.crc32(b"".join(view.tobytes() for view in views))
        return outcome_of(saved, saved.put_together(header, tables))

    assert outcomes(attempt) >= {"read", "refused"}


def places_in(value):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def test_a_header_with_a_matching_checksum(saved):
    def attempt(data):
        header, tables = saved.taken_apart()
        places = list(places_in(header))
        container, key = places[data.draw(st.integers(0, len(places) - 1))]
        if data.draw(st.integers(0, 5)):
            container[key] = data.draw(numbers | strangers)
        else:
            del container[key]
        return outcome_of(saved, saved.put_together(header, tables))

    assert outcomes(attempt) >= {"read", "refused"}

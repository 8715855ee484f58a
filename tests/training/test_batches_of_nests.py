"""The reader behind `Dataset.from_function` stacks in place what collating h5py's values gives."""

import collections
import dataclasses

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, write

import h5fast
from h5fast._engine.work import Work
from h5fast._model.description import native_order
from h5fast.training._samples.collate import collate
from h5fast.training._samples.nests import plan_batch, plan_samples

Pair = collections.namedtuple("Pair", "left right")
VALUES = np.arange(600).reshape(20, 6, 5)
RECORD = np.dtype([("a", ">i2"), ("b", "f4", (2,))])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("nests") / "a.h5"
    with h5py.File(path, "w") as f:
        f.create_dataset("x", data=VALUES.astype("f4"), chunks=(5, 3, 5), compression="gzip")
        f["swapped"], f["wider"] = VALUES.astype(">f4"), VALUES.astype("f8")
        f.create_dataset("rare", data=VALUES, scaleoffset=0)
        f["records"] = np.array([(n, [n, -n]) for n in range(20)], RECORD)
        f.create_dataset("triples", (20,), np.dtype((">i2", (3,))))[...] = VALUES[:, 0, :3]
        f["text"], f["fixed"] = [f"t{n}" for n in range(20)], np.arange(20).astype("S2")
        f["scalar"] = np.array(2.5, ">f8")
        for name, length in (("ragged", lambda n: n), ("even", lambda n: 3)):
            sequences = f.create_dataset(name, (20,), h5py.vlen_dtype("i4"))
            for n in range(20):
                sequences[n] = np.arange(length(n)) + n
    return path


SAMPLES = {
    "rows": lambda read, i: read("x", i),
    "numbers": lambda read, i: read("swapped", (i, 1, 2)),
    "nested": lambda read, i: {
        "a": Pair(read("x", (i, [0, 4])), [read("swapped", np.s_[i : i + 2]), i]),
        "b": (f"name {i}", [i, 2], np.full(2, i), None),
    },
    "shapes differ": lambda read, i: {"a": read("x", np.s_[:i]), "b": read("swapped", i)},
    "all empty": lambda read, i: read("x", np.s_[i:i]),
    "orders differ": lambda read, i: read(("x", "swapped")[i % 2], i),
    "ranks differ": lambda read, i: read("x", (i, 0, 0)[: i % 4]),
    "types differ": lambda read, i: read(("x", "wider")[i % 2], i),
    "lengths differ": lambda read, i: [read("x", (n, 0)) for n in range(i)],
    "some are plain": lambda read, i: read("x", i) if i % 2 else np.zeros((6, 5), "f4"),
    "some are missing": lambda read, i: read("x", i) if i % 2 else None,
    "through h5py": lambda read, i: read("rare", i),
    "points": lambda read, i: read("swapped", i == VALUES % 20),
    "records": lambda read, i: [read("records", key) for key in (i, (i, "a"), (i, "b"))],
    "array types": lambda read, i: [read("triples", i), read("triples", np.s_[i : i + 2])],
    "strings": lambda read, i: [read("text", i), read("text", np.s_[i : i + 2]), read("fixed", i)],
    "scalars": lambda read, i: read("scalar", ()),
    "sequences": lambda read, i: [read("ragged", i), read("ragged", np.s_[i : i + 2])],
}
NUMBERS = [13, 0, 4, 13, 11]


def assert_same_nest(actual, expected):
    if not isinstance(expected, dict | list | tuple):
        return assert_same(actual, expected)
    assert (type(actual), len(actual)) == (type(expected), len(expected))
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        assert_same_nest(actual[key], expected[key])


def nests_of(path, sample):
    f = h5fast.open(path)
    return [sample(lambda name, key: f[name].lazy[key], i) for i in NUMBERS]


def done(plan, *arguments):
    work = Work()
    result = plan(work, *arguments)
    work.submit().wait()
    return result()


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_and_batches_agree_with_h5py(path, name):
    def read(name, key):
        values = f[name][key]
        is_array = isinstance(values, np.ndarray | np.void)
        return values.astype(native_order(values.dtype)) if is_array else values

    with h5py.File(path) as f:
        expected = [SAMPLES[name](read, i) for i in NUMBERS]
    nests = nests_of(path, SAMPLES[name])
    assert_same_nest(done(plan_samples, nests), expected)
    assert_same_nest(done(plan_batch, nests), collate(expected, set()))


def test_a_batch_is_one_job_that_decodes_into_the_given_memory(path):
    given = []

    def allocate(shape, dtype):
        given.append(np.empty(shape, dtype))
        return given[-1]

    nests = nests_of(path, SAMPLES["shapes differ"])
    with counting() as spent:
        batch = done(plan_batch, nests, allocate)
    assert spent["jobs"] == 1
    assert spent["chunks_decoded"] <= 6
    assert [each.base is given[0] for each in batch["a"]] == [True] * len(NUMBERS)
    assert batch["b"] is given[1]


def test_sequences_stay_a_list_when_their_lengths_agree(path):
    batch = done(plan_batch, nests_of(path, lambda read, i: read("even", i)))
    assert_same_nest(batch, [np.arange(i, i + 3, dtype="i4") for i in NUMBERS])


def test_samples_with_other_keys_form_no_batch(path):
    nests = nests_of(path, lambda read, i: {i % 2: read("x", i)})
    assert len(done(plan_samples, nests)) == len(NUMBERS)
    with pytest.raises(ValueError, match="one has the keys"):
        done(plan_batch, nests)


def test_joined_and_virtual_arrays(tmp_path):
    layout = h5py.VirtualLayout(VALUES.shape, ">f4")
    for n, kind in enumerate(["<f4", ">f4"]):
        part = VALUES[10 * n :][:10].astype(kind)
        path = write(tmp_path / f"{n}.h5", part, chunks=(3, 6, 5), compression="gzip")
        layout[10 * n : 10 * n + 10] = h5py.VirtualSource(str(path), "x", part.shape, kind)
    with h5py.File(tmp_path / "virtual.h5", "w") as f:
        f.create_virtual_dataset("x", layout)
    expected = np.stack([VALUES[i : i + 3, [4, 1]] for i in range(18)]).astype("f4")
    for name in ("?.h5", "virtual.h5"):
        x = h5fast.open(tmp_path / name)["x"]
        lazies = [x.lazy[i : i + 3, [4, 1]] for i in range(18)]
        assert_same(done(plan_batch, lazies), expected)
        assert_same_nest(done(plan_samples, lazies), list(expected))
        assert_same_nest(h5fast.load(lazies), list(expected.astype(x.dtype)))


def test_dataclass_attribute_outside_fields_is_collated():
    @dataclasses.dataclass
    class Sample:
        x: int

        def __post_init__(self):
            self.label = self.x % 2

    (batch,) = h5fast.Loader([Sample(x) for x in range(4)], 4)
    assert (batch.x.tolist(), batch.label.tolist()) == ([0, 1, 2, 3], [0, 1, 0, 1])

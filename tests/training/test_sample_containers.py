"""Dataclasses and mappings keep their types from sample to batch, with their lazy fields read."""

import collections
import dataclasses
from collections.abc import Mapping, MutableMapping

import h5py
import numpy as np
import pytest
from oracle import assert_same, counting, write

import h5fast
from h5fast._base.trees import map_tree

# A row is large enough for `EarlyRows` to copy it into the batch.
VALUES = np.arange(8 * 9000, dtype="f4").reshape(8, 9000)


@dataclasses.dataclass
class Sample:
    x: object
    index: object


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class FrozenSample:
    x: object
    index: object
    unset: object = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self):
        assert isinstance(self.index, int)

    def __reduce__(self):
        return create_frozen_sample, (self.x, self.index)


def create_frozen_sample(x, index):
    sample = FrozenSample(x=x, index=0)
    object.__setattr__(sample, "index", index)
    return sample


class BatchEncoding(collections.UserDict):
    """Like the class of transformers: items are attributes too, and there is other state."""

    def __init__(self, data, sequence_count=None):
        super().__init__(data)
        self.sequence_count = sequence_count

    def __getattr__(self, name):
        try:
            return vars(self)["data"][name]
        except KeyError:
            raise AttributeError(name) from None


class ImmutableMapping(Mapping):
    __slots__ = ("_items",)

    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class WrapperMapping(ImmutableMapping, MutableMapping):
    """`copy.copy` of it shares `_items` with the original."""

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


CONTAINERS = {
    "dataclass": lambda items: Sample(**items),
    "frozen dataclass": lambda items: FrozenSample(**items),
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda items: collections.defaultdict(list, items),
    "UserDict": collections.UserDict,
    "BatchEncoding": lambda items: BatchEncoding(items, sequence_count=2),
    "Mapping": ImmutableMapping,
    "MutableMapping": WrapperMapping,
}


@pytest.fixture(scope="module")
def array(tmp_path_factory):
    path = tmp_path_factory.mktemp("containers") / "a.h5"
    return h5fast.open(write(path, VALUES, chunks=(2, 9000), compression="lzf"))["x"]


@pytest.fixture(params=CONTAINERS)
def samples(request, array):
    create_sample = CONTAINERS[request.param]
    return [create_sample({"x": array.lazy[index], "index": index}) for index in range(8)]


def get_field(container, name):
    return container[name] if isinstance(container, Mapping) else getattr(container, name)


def assert_is_batch_of(batch, samples, array_type=np.ndarray):
    assert type(batch) is type(samples[0])
    for name, expected in (("x", VALUES), ("index", np.arange(8))):
        assert type(get_field(batch, name)) is array_type
        assert_same(np.asarray(get_field(batch, name)), expected)
    for name in ("default_factory", "sequence_count"):
        assert getattr(batch, name, None) == getattr(samples[0], name, None)
    assert all(isinstance(get_field(sample, "x"), h5fast.Lazy) for sample in samples)


def test_load_reads_lazy_fields_in_one_job(samples):
    with counting() as counters:
        loaded = h5fast.load({"samples": samples})["samples"]
    assert counters["jobs"] == 1
    assert list(map(type, loaded)) == list(map(type, samples))
    assert_same(np.stack([get_field(sample, "x") for sample in loaded]), VALUES)
    assert all(isinstance(get_field(sample, "x"), h5fast.Lazy) for sample in samples)


@pytest.mark.parametrize("transform", [None, lambda sample: sample])
def test_batch_keeps_container_type(samples, transform):
    dataset = h5fast.Dataset.from_function(samples.__getitem__, 8, transform)
    assert_same(get_field(dataset[3], "x"), VALUES[3])
    assert_is_batch_of(dataset[:], samples)
    for workers in (0, 1):
        (batch,) = h5fast.Loader(dataset, 8, workers=workers)
        assert_is_batch_of(batch, samples)


@pytest.mark.parametrize("workers", [0, 1])
def test_device_converts_arrays_in_container(samples, workers):
    torch = pytest.importorskip("torch")
    dataset = h5fast.Dataset.from_function(lambda index: (samples[index], "name"), 8)
    ((batch, _),) = h5fast.Loader(dataset, 8, workers=workers, device="cpu")
    assert_is_batch_of(batch, samples, torch.Tensor)


def test_dataclasses_of_different_types_are_not_merged(array):
    samples = [Sample(array.lazy[0], 0), FrozenSample(x=array.lazy[1], index=1), None]
    batch = h5fast.Dataset.from_function(samples.__getitem__, 3)[:]
    assert list(map(type, batch)) == list(map(type, samples))
    assert_same(batch[1].x, VALUES[1])


def test_handles_are_leaves(array):
    with h5py.File(array.file.filename) as file:
        for handle in (file, file["/"], array.file, array.parts[0]):
            assert map_tree(pytest.fail, handle, (str, h5py.Dataset, h5fast.Array)) is handle


def test_collating_attributes_does_not_write_to_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["number"] = 7
        file.flush()
        for attrs in (file.attrs, h5fast.open(tmp_path / "a.h5").attrs):
            batch = h5fast.Dataset.from_function([attrs, attrs].__getitem__, 2)[:]
            assert (type(batch), batch["number"].tolist()) == (dict, [7, 7])
        assert file.attrs["number"].shape == ()

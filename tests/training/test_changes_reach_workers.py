"""What the user changes between two epochs reaches the workers, as in torch's DataLoader."""

import multiprocessing
import os

import pytest
import shards
from shards import flat

from h5fast import Dataset, Loader


def test_next_epoch_sees_changed_list_item_and_environment(monkeypatch):
    monkeypatch.setenv("LABEL_OFFSET", "0")
    labels = [0] * 50_000
    dataset = Dataset.from_function(lambda i: labels[i] + int(os.environ["LABEL_OFFSET"]), 4)
    loader = Loader(dataset, 2, workers=2)
    assert flat(loader) == [0, 0, 0, 0]
    labels[1] = 1
    assert flat(loader) == [0, 1, 0, 0]
    monkeypatch.setenv("LABEL_OFFSET", "10")
    assert flat(loader) == [10, 11, 10, 10]


@pytest.mark.parametrize("shuffle", [False, True])
def test_persistent_workers_keep_their_copy_and_see_shared_values(tmp_path, shuffle):
    shared_offset, private_offsets = multiprocessing.RawValue("i", 0), [0]
    dataset = Dataset(shards.write(tmp_path, [12], chunk=1 if shuffle else 4), "id")
    dataset.transform = lambda value: value + shared_offset.value + private_offsets[0]
    loader = Loader(dataset, 2, shuffle=shuffle, workers=2, persistent_workers=True)
    for epoch in range(4):
        assert sorted(flat(loader)) == list(range(epoch, epoch + 12))
        shared_offset.value += 1
        private_offsets[0] = 1000


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, "chunks"])
def test_a_subclass_may_make_its_own_batches(tmp_path, workers, shuffle):
    class Negated(Dataset):
        def __getitems__(self, indices):
            return [-sample for sample in super().__getitems__(indices)]

    paths = shards.write(tmp_path, [40], chunk=4, width=3)
    plain = flat(Loader(Dataset(paths, "id"), 5, shuffle=shuffle))
    negated = flat(Loader(Negated(paths, "id"), 5, shuffle=shuffle, workers=workers))
    assert negated == [-number for number in plain]

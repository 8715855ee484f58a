"""Training forgives a bad sample in places, but never a signal handler's error or a shortage."""

import errno
import signal
from pathlib import Path

import pytest
import shards

import h5fast
from h5fast._stores.array_field import ArrayField
from h5fast.training._feed.prefetch import Prefetcher


class Preempted(Exception):
    pass


@pytest.fixture
def signalled():
    """Gives a function that has a signal's handler raise an error."""
    before = signal.getsignal(signal.SIGUSR1)

    def send(error):
        def handler(*_):
            raise error

        signal.signal(signal.SIGUSR1, handler)
        signal.raise_signal(signal.SIGUSR1)

    yield send
    signal.signal(signal.SIGUSR1, before)


def first_call(function, action):
    actions = [action]

    def replacement(*arguments, **options):
        if actions:
            actions.pop()()
        return function(*arguments, **options)

    return replacement


class Forgiving(h5fast.Dataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("error", "by_signal"),
    [(TimeoutError(), True), (Preempted(), True), (MemoryError(), False),
     (OSError(errno.EMFILE, "too many"), False)],
)  # fmt: skip
def test_while_the_transform_is_tried_on_the_extremes(tmp_path, signalled, error, by_signal):
    def transform(sample):
        if len(sample) == 9:
            if by_signal:
                signalled(error)
            raise error
        return sample

    paths = shards.write(tmp_path, [3, 4, 9])
    data = h5fast.Dataset(paths, "id", window="file", transform=transform)
    with pytest.raises(type(error)):
        data[[0, 1]]
    error, by_signal = ValueError("too long"), False
    assert [len(sample) for sample in data[[0, 1]]] == [3, 4]


@pytest.mark.parametrize(
    ("owner", "name", "read"),
    [
        (ArrayField, "gather", lambda data: data[[0, 1]]),
        (Prefetcher, "take", lambda data: list(h5fast.Loader(data, 2))),
        pytest.param(
            Path, "read_text", lambda data: h5fast.get_threads(), marks=pytest.mark.linux("cgroups")
        ),
    ],
)
def test_while_reading(tmp_path, monkeypatch, signalled, owner, name, read):
    data = Forgiving(shards.write(tmp_path, [4]), "id")
    interrupted = first_call(getattr(owner, name), lambda: signalled(TimeoutError()))
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(owner, name, interrupted)
        read(data)

"""Calls the user's code for each sample of a batch, with that sample's random generator."""

import contextlib
import functools
import hashlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar, Token
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5fast._base.errors import is_from_storage, is_interruption, raise_unless_from_file
from h5fast.training._samples.early_rows import EarlyRows

_current: ContextVar[Calls | None] = ContextVar("calls", default=None)


def rng() -> np.random.Generator:
    """The random generator of the sample that is being made, for `sample` and `transform`.

    In a `Loader` it is fixed by the seed, the epoch and the sample's place in the order, and
    `transform` continues where `sample` stopped. Elsewhere it is unseeded.
    """
    calls = _current.get()
    return _unseeded(os.getpid()) if calls is None else calls.generator()


@functools.lru_cache(1)
def _unseeded(pid: int) -> np.random.Generator:
    return np.random.default_rng()


class _Seed:
    """Hashes a key into a generator's state, in a tenth of the time of numpy's `SeedSequence`.

    A resumed run must draw what the first run would have, so this may never change.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._children = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(self._key).digest(size), dtype)

    def spawn(self, n_children: int) -> list[_Seed]:
        first, self._children = self._children, self._children + n_children
        return [_Seed(b"%b/%d" % (self._key, child)) for child in range(first, self._children)]


@functools.cache
def _numpy_random() -> Any:
    """Not imported with h5fast, since it takes long."""
    np.random.bit_generator.ISpawnableSeedSequence.register(_Seed)
    return np.random


def seed_global_generators(*key: int) -> None:
    """Seed the generators of `random`, numpy and torch's CPU, each differently."""
    words = _Seed(b"global " + b" ".join(b"%d" % part for part in key)).generate_state(8)
    random.seed(words[:2].tobytes())
    np.random.seed(words[2:6])
    if (torch := sys.modules.get("torch")) is not None:
        torch.default_generator.manual_seed(int(words[6:].view(np.int64)[0]))


@contextlib.contextmanager
def out_of_turn() -> Iterator[None]:
    """The user's code draws the same from the global generators in any process, and leaves them."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if (torch := sys.modules.get("torch")) is not None:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
        seed_global_generators()
        yield


class Failure(NamedTuple):
    place: int
    error: Exception


class Calls:
    """The samples of one batch, known by their places in the epoch's order.

    A sample's error is raised, or with `skips` is kept in `errors`, and that sample is not worked
    on any further. A `seed` of None leaves `rng()` as it is.
    """

    def __init__(
        self, seed: int | None, epoch: int, places: Iterable[int], skips: bool = False
    ) -> None:
        self.places = places.tolist() if isinstance(places, np.ndarray) else list(places)
        self.skips = skips
        self.errors: dict[int, Exception] = {}
        self._key = None if seed is None else f"{seed} {epoch}"
        self._generators: dict[int, np.random.Generator] = {}
        self._place: int | None = None  # None in a call for all the samples.

    @staticmethod
    def direct(samples: int) -> Calls:
        """For a dataset that is indexed by the user's code, or by torch's."""
        outer = _current.get()
        if outer is None or outer._place is not None or len(outer.places) != samples:
            return Calls(None, 0, range(samples))
        # A wrapper's `__getitems__` has passed its batch on.
        calls = outer.of(range(samples))
        calls.skips, calls.errors = False, {}
        return calls

    def of(self, slots: Iterable[int]) -> Calls:
        """Some of these samples, which keep their generators and their errors."""
        calls = copy(self)
        calls.places = [self.places[slot] for slot in slots]
        return calls

    def healthy(self) -> list[int]:
        """The slots of the samples that have not failed."""
        return [slot for slot, place in enumerate(self.places) if place not in self.errors]

    def generator(self) -> np.random.Generator:
        place = self.places[0] if self._place is None else self._place
        if (generator := self._generators.get(place)) is None:
            numpy_random = _numpy_random()
            seed = _Seed(f"{self._key} {place}".encode())
            generator = self._generators[place] = numpy_random.Generator(numpy_random.PCG64(seed))
        return generator

    def each(
        self, function: Callable[[Any], Any], values: Iterable[Any], early: EarlyRows | None = None
    ) -> list[Any]:
        """`function` of each sample's value; None for a sample that has failed.

        Give `early` where the results are the finished samples.
        """
        results: list[Any] = []
        errors, token = self.errors, self._make_current()
        try:
            for place, value in zip(self.places, values, strict=True):
                if errors and place in errors:
                    results.append(None)
                    continue
                self._place = place
                try:
                    results.append(function(value))
                except Exception as error:
                    self._raise_unless_skipped(error)
                    errors[place] = error
                    results.append(None)
                    continue
                if early is not None and early.wants_more:
                    results[-1] = early.keep(place, results[-1])
        finally:
            _current.reset(token)
        return results

    def together(self, function: Callable[[list[int]], Sequence[Any]], numbers: list[int]) -> Any:
        """As `each`, for a function that takes all the samples in one call."""
        drawn = {place: made.bit_generator.state for place, made in self._generators.items()}
        self._place, token = None, self._make_current()
        try:
            return function(numbers)
        except Exception as error:
            self._raise_unless_skipped(error)
        finally:
            _current.reset(token)
        # The healthy samples draw what they would have in a healthy batch.
        for place in list(self._generators):
            if place in drawn:
                self._generators[place].bit_generator.state = drawn[place]
            else:
                del self._generators[place]
        return self.each(lambda number: function([number])[0], numbers)

    def _make_current(self) -> Token[Calls | None]:
        return _current.set(_current.get() if self._key is None else self)

    def _raise_unless_skipped(self, error: Exception) -> None:
        if not self.skips:
            raise error
        raise_unless_from_sample(error)


def raise_if_from_signal(error: Exception) -> None:
    if is_interruption(error):
        raise error


def raise_unless_from_sample(error: Exception) -> None:
    """As `raise_unless_from_file`, where the user's code may reject a sample with any error."""
    raise_if_from_signal(error)
    if isinstance(error, MemoryError | TimeoutError) or is_from_storage(error):
        raise error
    if isinstance(error, OSError):
        raise_unless_from_file(error)

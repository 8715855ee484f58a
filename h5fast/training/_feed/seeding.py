"""Random state in a worker, which the fork has made identical to that of every other worker."""

import gc
import random
import sys
from collections.abc import Iterator
from itertools import compress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from h5fast.training._feed.tasks import Task
from h5fast.training._order.mixing import derive_key
from h5fast.training._order.shares import Pass
from h5fast.training._samples.calls import seed_global_generators

# The globals and classes of these packages hold no generator that samples draw from, except the
# global ones. Searching them would take longer than the fork.
_UNSEARCHED_PACKAGES = sys.stdlib_module_names | {
    "h5fast", "h5py", "numpy", "pandas", "pyarrow", "scipy", "torch",
}  # fmt: skip


def derive_base_seed(current: Pass, step: int) -> int:
    """Return the seed of worker 0, for workers that start at `step` of `current`.

    The position is included so that a resumed pass, or a replaced worker, repeats no earlier draw.
    """
    position = current.length, current.offset(step)
    return derive_key("worker", current.seed, current.epoch, current.rank, *position) >> 2


class WorkerSeeder:
    """Created before the fork, so that the search for generators copies no pages in the workers."""

    def __init__(self, dataset: Any, collate: Any, worker_count: int) -> None:
        self._dataset = dataset
        self._worker_count = worker_count
        self._generators = find_generators(dataset, collate)
        self._keys: list[int] = []
        self._seed: int | None = None

    def seed_batch(self, worker_id: int, base_seed: int, task: Task) -> None:
        """Seed held generators once for each `base_seed`, and global ones for each batch."""
        if (seed := base_seed + worker_id) != self._seed:
            self._seed = seed
            # Drawn once, so that no seed depends on how far an earlier pass has run.
            self._keys = self._keys or list(map(_draw_key, self._generators))
            for generator, key in zip(self._generators, self._keys, strict=True):
                _reseed_generator(generator, derive_key(seed, key))
        seed_global_generators(task.seed, task.epoch, task.places[0][0])
        if (torch := sys.modules.get("torch")) is None:
            return
        # The state starts with what `torch.initial_seed()` returns, which affects no draw.
        state = torch.get_rng_state()
        state.numpy()[:8].view(np.uint64)[0] = seed
        torch.set_rng_state(state)
        module = torch.utils.data._utils.worker
        module._worker_info = module.WorkerInfo(worker_id, self._worker_count, seed, self._dataset)
        # Given worker info, `default_collate` would allocate in /dev/shm, which may be small.
        torch.UntypedStorage._new_shared = torch.UntypedStorage


def find_generators(*roots: Any) -> list[Any]:
    """Return the generators that `roots` reach: by attributes, items, closures and globals."""
    generator_types: tuple[type, ...] = (
        np.random.BitGenerator,
        np.random.RandomState,
        np.random.SeedSequence,
        random.Random,
    )
    if (torch := sys.modules.get("torch")) is not None:
        generator_types += (torch.Generator,)
    generators: list[Any] = []
    visited: dict[int, Any] = {}
    level = list(roots)
    # Breadth first, so that the items of a long list are filtered without a loop in Python.
    while level:
        types = set(map(type, level))
        matching = {each for each in types if issubclass(each, generator_types)}
        # The collector does not track a `torch.Generator`, nor a tuple that holds only those.
        candidates = [*filter(gc.is_tracked, level), *_select_instances(level, matching | {tuple})]
        unvisited = {id(each): each for each in candidates if id(each) not in visited}
        visited |= unvisited
        level = list(unvisited.values())
        generators += _select_instances(level, matching)
        code_types = {each for each in types if issubclass(each, FunctionType | type | ModuleType)}
        code_objects = list(_select_instances(level, code_types))
        level = gc.get_referents(*_select_instances(level, types - code_types))
        for code_object in code_objects:
            level += _list_code_referents(code_object)
    return generators


def _select_instances(values: list[Any], types: set[type]) -> Iterator[Any]:
    return compress(values, map(types.__contains__, map(type, values)) if types else ())


def _list_code_referents(value: FunctionType | type | ModuleType) -> list[Any]:
    """Of a function's globals and their attributes, only those that it names are followed."""
    if isinstance(value, ModuleType):
        members = _get_searched_members(value).values()
        return [member for member in members if not issubclass(type(member), ModuleType)]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if _is_searched(value.__module__) else []
    referents = [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if _is_searched(value.__globals__.get("__name__")):
        referents += _look_up_names(_list_names(value.__code__), value.__globals__)
    return referents


def _look_up_names(names: list[str], global_namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the value of each name in `global_namespace`, and in the modules among those values."""
    # A function that imports a module names it too.
    namespaces = [global_namespace, sys.modules]
    for namespace in namespaces:
        for value in [namespace[name] for name in names if name in namespace]:
            if not issubclass(type(value), ModuleType):
                yield value
                continue
            members = _get_searched_members(value)
            if members and id(members) not in map(id, namespaces):
                namespaces.append(members)


def _get_searched_members(module: ModuleType) -> dict[str, Any]:
    # `vars` would trigger the import of a lazy module.
    members = object.__getattribute__(module, "__dict__")
    return members if _is_searched(members.get("__name__")) else {}


def _list_names(code: CodeType) -> list[str]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in nested for name in _list_names(each))]


def _is_searched(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] not in _UNSEARCHED_PACKAGES


def _draw_key(generator: Any) -> int:
    """The key depends on the state, so generators that were in step stay in step."""
    if isinstance(generator, np.random.BitGenerator):
        return int(generator.random_raw())
    if isinstance(generator, random.Random):
        return generator.getrandbits(64)
    if isinstance(generator, np.random.RandomState | np.random.SeedSequence):
        return 0
    if generator.device.type != "cpu":
        return 0
    return int(sys.modules["torch"].randint(2**62, (), generator=generator, device="cpu"))


def _reseed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        # This state includes the `SeedSequence`, from which `spawn` derives children.
        generator.__setstate__(type(generator)(seed).__getstate__())  # type: ignore[attr-defined]
    elif isinstance(generator, np.random.RandomState):
        # Its bit generator is reseeded separately. This discards a cached normal draw.
        generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
    elif isinstance(generator, np.random.SeedSequence):
        # Only `spawn` has state. The sequence's own values stay the same.
        generator.__init__(**{**generator.state, "n_children_spawned": seed >> 33})  # type: ignore[misc]
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif generator.device.type == "cpu":
        generator.manual_seed(seed)

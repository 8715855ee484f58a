"""`read`: one call, with no handle to keep."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from numpy.typing import NDArray

from h5fast._catalog.lookup import full_name
from h5fast._catalog.recent import current_stores
from h5fast._engine.work import Work
from h5fast._storage.paths import Paths
from h5fast._storage.urls import StorageOptions
from h5fast._stores.result import plan_read, read_one


def read(
    path: Paths,
    name: str | Sequence[str],
    sel: Any = ...,
    *,
    out: NDArray[Any] | Mapping[str, NDArray[Any]] | None = None,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """What `h5py.File(path)[name][sel]` returns, read on all cores from the file as it is now.

    `path` may be a list or a glob, and `name` a pattern such as `*/ecg`: the matches are joined on
    axis 0. A list of names gives a dict, and then `out` is a dict too. Index lists may be in any
    order, and steps negative. A path may be a file object, or a URL with its `storage_options`.
    """
    if isinstance(name, str | bytes):
        (store,) = current_stores(path, [full_name(name)], storage_options)
        try:
            return read_one(store, sel, cast(Any, out), threads, progress)
        finally:
            store.close()

    names = list(dict.fromkeys(name))
    outs = _outputs(out, names)
    stores = current_stores(path, [full_name(each) for each in names], storage_options)
    work = Work()
    try:
        results = [
            plan_read(work, store, sel, outs.get(each), alone=not progress)
            for each, store in zip(names, stores, strict=True)
        ]
        work.run(threads, progress)
    finally:
        for store in stores:
            store.close()
    return {each: result() for each, result in zip(names, results, strict=True)}


def _outputs(out: Any, names: list[str]) -> Mapping[str, Any]:
    if out is None:
        return {}
    if not isinstance(out, Mapping):
        raise TypeError("with a list of names, `out` must be a dict from name to array")
    if unknown := [key for key in out if key not in names]:
        raise ValueError(f"`out` has arrays for names that are not read: {unknown}")
    return out

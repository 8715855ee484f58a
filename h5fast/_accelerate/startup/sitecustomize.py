"""Accelerates h5py in each Python process of an `h5fast run`, which puts this folder on its path.

It imports nothing until the program itself imports h5py, so that a program can still set the
variables that numpy and HDF5 read as they load.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _Watcher:
    """Finds no module itself, but has those of h5py and h5fast report when they are complete."""

    def __init__(self) -> None:
        self._finding: set[str] = set()
        self._loading = 0

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in ("h5py", "h5fast") or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is None or spec.origin is None or spec.loader is None:
            return None
        spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def load(self, module: Any, loader: Any) -> None:
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        # Each of the two imports the other, so only the outer import finds both complete.
        if not self._loading and self in sys.meta_path:
            sys.meta_path.remove(self)
            _accelerate()


class _Loader:
    """Stands in for a module's loader until that module is run."""

    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.load(module, self._loader)


def _accelerate() -> None:
    try:
        import h5fast
        from h5fast._accelerate import tally
    except ImportError as error:
        # The program has started the Python of another environment.
        print(f"h5fast run: {sys.executable} is not accelerated: {error}", file=sys.stderr)
        return
    tally.folder = _FOLDER
    h5fast.accelerate()


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first module of this name."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_FOLDER = os.environ.get("H5FAST_RUN_TALLY")
sys.meta_path.insert(0, _Watcher())
_run_hidden_sitecustomize()

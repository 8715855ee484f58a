"""The training workloads, and the dataset over h5py that users write for them today."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py

# Fields, windows and batch size.
TRAINING: dict[str, tuple[list[str], dict[str, int], int]] = {
    "samples": (["image", "meta", "label"], {}, 64),
    "ecg": (["x"], {"window": 5000, "stride": 1000}, 64),
    "rows": (["x"], {}, 1024),
}


class OverH5py:
    """Each process opens the file at its first sample."""

    def __init__(
        self, path: Path, name: str, transform: Callable[[Any], Any] | None = None
    ) -> None:
        self.path, self.transform = path, transform
        self.fields, self.windows, _ = TRAINING[name]
        self.arrays: dict[str, h5py.Dataset] = {}

    def __len__(self) -> int:
        with h5py.File(self.path) as file:
            rows = len(file[self.fields[0]])
        return (rows - self.windows.get("window", 1)) // self.windows.get("stride", 1) + 1

    def __getitem__(self, index: Any) -> Any:
        if not self.arrays:
            file = h5py.File(self.path)
            self.arrays = {name: file[name] for name in self.fields}
        if self.windows:
            start = index * self.windows["stride"]
            index = slice(start, start + self.windows["window"])
        sample = {name: array[index] for name, array in self.arrays.items()}
        return self.transform(sample) if self.transform else sample

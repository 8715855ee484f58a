"""Write the files that the other examples read: `python make_data.py`.

Each sample is a noisy wave on two channels, slow for label 0 and fast for label 1.
"""

from pathlib import Path

import h5py
import numpy as np

rng = np.random.default_rng(0)
time = np.linspace(0, 2 * np.pi, 128, endpoint=False)

for folder, lengths in {"train": [400, 250, 351], "validation": [201]}.items():
    Path("data", folder).mkdir(parents=True, exist_ok=True)
    for number, length in enumerate(lengths):
        label = rng.integers(0, 2, length)
        cycles = np.where(label, 12, 4)[:, None, None]
        signal = np.sin(cycles * time) + rng.normal(0, 1, (length, 2, 128))
        with h5py.File(Path("data", folder, f"part-{number}.h5"), "w") as f:
            f.create_dataset("signal", data=signal, dtype="f4", chunks=(16, 2, 128), compression=4)
            f["label"] = label

"""Heavy Python work on each sample, in a `Pool`: `python pool.py`, after `make_data.py`."""

from multiprocessing import Pool

import numpy as np

import h5fast


def strongest_frequency(sample: dict[str, np.ndarray]) -> tuple[int, int]:
    spectrum = np.abs(np.fft.rfft(sample["signal"])).sum(axis=0)
    return int(sample["label"]), int(spectrum.argmax())


if __name__ == "__main__":
    dataset = h5fast.Dataset("data/train/*.h5", ["signal", "label"], transform=strongest_frequency)
    with Pool(2) as pool:
        # A worker gets the dataset and a range, and reads that range in one job.
        parts = [slice(start, start + 128) for start in range(0, len(dataset), 128)]
        labels, cycles = np.hstack(pool.map(dataset.__getitem__, parts))
    for label in (0, 1):
        print(f"class {label}: {np.median(cycles[labels == label]):.0f} cycles")

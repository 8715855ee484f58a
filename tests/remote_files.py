"""Small files for the tests of URLs and file objects."""

import h5py
import numpy as np

ROWS = np.random.default_rng(0).integers(0, 1000, (400, 500), "i4")


def write_rows(path, rows=ROWS, chunk=4):
    """Larger than what opening a remote file fetches."""
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=rows, chunks=(chunk, rows.shape[1]), compression="gzip")
        file["x"].attrs["units"] = "K"
        file["raw"] = rows
        file["text"] = [f"row {row[0]}" for row in rows]
    return path


def write_shards(folder, count=4):
    """Together they hold `ROWS`."""
    folder.mkdir(exist_ok=True)
    parts = enumerate(np.array_split(ROWS, count))
    return [write_rows(folder / f"part-{n + 8}.h5", rows) for n, rows in parts]

"""Many small files under `ulimit -n 256`, indexed and then reopened."""

import h5py
import numpy as np
from memory import measured

SCRIPT = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    start = time.perf_counter()
    dataset = h5fast.Dataset(sys.argv[1] + "/*.h5", "x", window="file", index=sys.argv[2])
    found["open"] = time.perf_counter() - start
    seen = []
    for batch in h5fast.Loader(dataset, 64, shuffle=True):
        assert (batch == batch[:, :1, :1] + np.arange(12)).all()
        seen += batch[:, 0, 0].tolist()
    assert sorted(seen) == list(range(int(sys.argv[3])))
    found["epoch"] = time.perf_counter() - start - found["open"]
"""


def small_files(workload, count):
    folder = workload.folder / f"files-{count}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(exist_ok=True)
        for i in range(count):
            with h5py.File(partial / f"{i}.h5", "w") as file:
                rows = np.tile(np.arange(i, i + 12, dtype="i2"), (100, 1))
                file.create_dataset("x", data=rows, chunks=rows.shape, compression="gzip")
        partial.rename(folder)
    return folder


def test_many_files(workload, figure, tmp_path):
    for count in (2000, 20_000):
        folder, index = small_files(workload, count), tmp_path / f"{count}.h5idx"
        first, again = (measured(SCRIPT, folder, index, count) for _ in range(2))
        figure(
            f"{count:,} files: indexing; reopening; an epoch",
            f"{first['open']:.2f} s; {again['open']:.3f} s "
            f"(1/{first['open'] / again['open']:.0f}); "
            f"{again['epoch']:.2f} s",
            "reopening under 1/20",
        )
        figure(
            f"{count:,} files: peak above the import; saved index",
            f"{first['mib']:.0f} MiB; {index.stat().st_size / count:.0f} bytes a file",
            "under 200 MiB",
        )

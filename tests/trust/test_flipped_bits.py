"""fuzz/bit_flips.py, at a small size."""

import subprocess
import sys
from pathlib import Path


def test_a_flipped_bit_gives_an_error_or_what_h5py_gives(monkeypatch):
    # Importing netCDF4, as other tests do, points this at filters built for another libhdf5.
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)
    command = [sys.executable, Path(__file__).parents[2] / "fuzz/bit_flips.py", "--count", "720"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    summary = done.stdout.splitlines()[-1]
    assert summary.startswith("720 flips")
    assert "CorruptDataError" in summary and "as h5py" in summary

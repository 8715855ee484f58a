"""Two real ranks under Lightning, over shards of unequal length."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

SHARD_ROWS = (9000, 2317, 0, 14_048, 4636)


@pytest.mark.linux("/proc/self/io")
def test_lightning_validates_and_stops_early(tmp_path):
    pytest.importorskip("lightning")
    shards, rows = tmp_path / "shards", sum(SHARD_ROWS)
    shards.mkdir()
    values = np.random.default_rng(0).random(64 * rows, np.float32)
    table = pa.table({"id": np.arange(rows), "x": pa.FixedSizeListArray.from_arrays(values, 64)})
    for number, stop in enumerate(np.cumsum(SHARD_ROWS)):
        part = table[stop - SHARD_ROWS[number] : stop]
        pq.write_table(part, shards / f"part-{number}.parquet", row_group_size=1000)

    script = Path(__file__).with_name("lightning_over_parquet.py")
    command = [sys.executable, script, shards, tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert [len(report["epochs"]) for report in reports] == [3, 3]
    for first, second in zip(reports[0]["epochs"], reports[1]["epochs"], strict=True):
        assert first["batches"] == second["batches"] == reports[0]["len"] == reports[1]["len"]
        for stage in ("train", "validation"):
            assert sorted(first[stage] + second[stage]) == list(range(rows))
    size = sum(path.stat().st_size for path in shards.iterdir())
    shares = [read / size for report in reports for read in report["bytes"]]
    assert all(0.4 < share <= 0.6 for share in shares), shares

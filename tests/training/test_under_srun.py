"""Which processes count as tasks of srun. The tests start them as srun and a shell would."""

import os
import pty
import subprocess
import sys

import pytest
import shards

REPORT = """
import os, sys, h5fast
from h5fast._base import system
os.sched_getaffinity, system._cgroup_quota = lambda _: range(8), lambda: 8
print(len(h5fast.Loader(h5fast.Dataset(sys.argv[1], "id"), 1)), h5fast.get_threads())
"""
STEP = {
    "SLURM_PROCID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_TASKS_PER_NODE": "4",
    "SLURM_CPUS_ON_NODE": "8",
    "SLURM_PTY_PORT": "1",
}
ALONE, ONE_OF_FOUR = "40 8", "10 2"
PYTHON = '"$0" -c "$1" "$2"'
TASK = "export SLURM_TASK_PID=$$;"


@pytest.mark.parametrize(
    ("terminal", "script", "expected"),
    [
        # `set -m` is the job control of a shell at a prompt. The last `:` keeps that shell alive.
        pytest.param(True, f"{TASK} set -m; {PYTHON} </dev/null; :", ALONE, id="typed"),
        pytest.param(True, f"{TASK} exec {PYTHON}", ONE_OF_FOUR, id="srun --pty python"),
        pytest.param(True, f"{TASK} {PYTHON}; :", ONE_OF_FOUR, id="srun --pty script"),
        pytest.param(False, f"{TASK} exec {PYTHON}", ONE_OF_FOUR, id="srun from the shell"),
        pytest.param(False, f"{TASK} set -m; {PYTHON}; :", ONE_OF_FOUR, id="and in a new group"),
        pytest.param(False, f"SLURM_PROCID=2 {PYTHON}", ONE_OF_FOUR, id="a later task"),
        pytest.param(False, f"SLURM_JOB_NAME=bash {PYTHON}", ALONE, id="hidden shell"),
        pytest.param(True, f"SLURM_JOB_NAME=mine {PYTHON}", ALONE, id="hidden, named shell"),
        pytest.param(False, f"SLURM_JOB_NAME=run.sh {PYTHON}", ONE_OF_FOUR, id="hidden first step"),
        pytest.param(
            False, f"SLURM_JOB_NAME=bash SLURM_STEP_ID=1 {PYTHON}", ONE_OF_FOUR, id="hidden task"
        ),
    ],
)
@pytest.mark.linux("Slurm")
def test_only_the_tasks_of_a_step_share_the_data_and_the_cores(
    tmp_path, terminal, script, expected
):
    (path,) = shards.write(tmp_path, [40])
    ours = ("SLURM_", "LOCAL_", "WORLD_", "H5FAST_")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    ends = pty.openpty() if terminal else os.pipe()[::-1]
    try:
        done = subprocess.run(
            ["bash", "-c", script, sys.executable, REPORT, path],
            stdin=ends[1],
            env=clean | STEP,
            capture_output=True,
            text=True,
            timeout=120,
            start_new_session=True,
        )
    finally:
        for end in ends:
            os.close(end)
    assert done.stdout.strip() == expected, done.stderr

"""Runs each example as its docstring says to."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = [
    "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1",
    "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0",
]  # fmt: skip


def run(folder, script, launcher=()):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher, EXAMPLES / script]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    run(folder, "make_data.py")
    return folder


@pytest.mark.parametrize(
    ("script", "package", "launcher"),
    [
        ("train.py", "torch", []),
        ("train_ddp.py", "torch", TORCHRUN),
        ("train_lightning.py", "lightning", []),
    ],
)
def test_a_training_example_learns(folder, script, package, launcher):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    accuracies = re.findall(r"accuracy (\d+)%", run(folder, script, launcher))
    assert int(accuracies[-1]) > 90


def test_the_pool_example_finds_both_rates(folder):
    assert run(folder, "pool.py").splitlines() == ["class 0: 4 cycles", "class 1: 12 cycles"]

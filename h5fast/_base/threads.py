"""How many threads a read uses."""

import contextlib
import operator
import os
import re
import sys
import time

from h5fast import _core
from h5fast._base.inherit import register_setting
from h5fast._base.system import reads_terminal, usable_cores

_RECOUNT_SECONDS = 1.0
_SHELLS = ("bash", "sh", "zsh", "fish", "tcsh", "csh", "ksh")

_chosen: int | None = None
_default = 1
_default_expires = 0.0


def set_threads(threads: int | None) -> None:
    """Set the thread count of this process and later children. `None` restores the default."""
    global _chosen, _default_expires
    _chosen = None if threads is None else _checked(threads, "threads")
    _default_expires = 0.0
    register_setting("threads", None if threads is None else lambda: (set_threads, (_chosen,)))


def get_threads() -> int:
    """The number of threads that a read uses unless it is told otherwise.

    That is the value given to `set_threads`; or `H5FAST_THREADS`; or the cores that this process
    may use, divided among DataLoader workers and the ranks on this machine.
    """
    global _default, _default_expires
    if _chosen is not None:
        return _chosen
    if (told := environment_number("H5FAST_THREADS")) is not None:
        _default = _checked(told, "H5FAST_THREADS")
    else:
        _default = min(max(1, _cores_of_rank() // _loader_workers()), _core.MOST_THREADS)
    _default_expires = time.monotonic() + _RECOUNT_SECONDS
    return _default


def resolve_threads(threads: int | None) -> int:
    if threads is not None:
        return _checked(threads, "threads")
    if _chosen is not None:
        return _chosen
    # Counting cores costs more than a small read.
    return _default if time.monotonic() < _default_expires else get_threads()


def threads_for_dask(tasks: int = 1) -> int:
    """For one of so many tasks. A distributed worker has given each of its cores a task already."""
    if get_worker := getattr(sys.modules.get("distributed"), "get_worker", None):
        with contextlib.suppress(ValueError):
            get_worker()
            return 1
    return max(resolve_threads(None) // tasks, 1)


def environment_number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None


def launcher_number(name: str) -> int | None:
    """Other programs' variables hold what they like, such as -1 for "not distributed"."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def in_srun_shell() -> bool:
    """Whether this process was started by hand in the terminal of `srun --pty`, and so is alone.

    Only task 0 has that terminal: the other tasks' shells exit at once. A step that is started
    from there inherits SLURM_PTY_PORT, so the variables cannot tell.
    """
    if "SLURM_PTY_PORT" not in os.environ or launcher_number("SLURM_PROCID"):
        return False
    task = launcher_number("SLURM_TASK_PID")
    try:
        has_terminal = reads_terminal(task)
        # A shell at a prompt gives each command a process group of its own. A script does not.
        by_hand = os.getpgid(task or 0) != os.getpgrp() or hasattr(sys, "ps1")
    except FileNotFoundError, PermissionError, ProcessLookupError:
        # A container can hide the task. srun names a job after its command.
        is_shell = os.environ.get("SLURM_JOB_NAME", "") in _SHELLS or os.isatty(0)
        return is_shell and not launcher_number("SLURM_STEP_ID")
    return has_terminal and by_hand


def _checked(threads: int, what: str) -> int:
    count = operator.index(threads)
    if not 1 <= count <= _core.MOST_THREADS:
        raise ValueError(f"{what} must be from 1 to {_core.MOST_THREADS}, not {count}")
    return count


def _cores_of_rank() -> int:
    cores = usable_cores()
    if ranks := launcher_number("LOCAL_WORLD_SIZE"):
        return cores // ranks
    if "SLURM_STEP_TASKS_PER_NODE" in os.environ and not in_srun_shell():
        # srun may have bound each task to its own cores already.
        return min(cores, (launcher_number("SLURM_CPUS_ON_NODE") or cores) // _slurm_tasks())
    if "LOCAL_RANK" in os.environ:
        # Lightning gives only the world's size. Few machines hold more than eight ranks.
        return cores // min(launcher_number("WORLD_SIZE") or 1, 8)
    return cores


def _slurm_tasks() -> int:
    """This node's entry in a list such as `2(x3),1`."""
    node = launcher_number("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(
        r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"]
    ):
        node -= int(nodes or 1)
        if node < 0:
            return max(int(tasks), 1)
    return 1


def _loader_workers() -> int:
    ask = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    worker = ask() if ask else None
    return worker.num_workers if worker else 1


os.register_at_fork(after_in_child=lambda: set_threads(_chosen))

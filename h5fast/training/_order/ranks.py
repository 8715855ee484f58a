"""Which rank this process is, and of how many."""

import sys

from h5fast._base.threads import in_srun_shell, launcher_number

_TORCHRUN = ("RANK", "WORLD_SIZE")
# SLURM_NTASKS would not do: a batch script of one process has it too.
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def _read_ranks(names: tuple[str, str]) -> tuple[int, int] | None:
    rank, world_size = map(launcher_number, names)
    return None if rank is None or world_size is None else (rank, world_size)


def _get_torch_ranks() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return _read_ranks(_TORCHRUN)


def _get_srun_ranks() -> tuple[int, int] | None:
    return None if in_srun_shell() else _read_ranks(_SRUN)


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what the user left out. Ask late: a trainer may start its process group late."""
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found = _get_torch_ranks() or _get_srun_ranks()
        if found is None and (rank or world_size):
            raise ValueError(
                "give both rank and world_size, since torch.distributed is not initialised"
            )
        found_rank, found_size = found or (0, 1)
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, but they are {rank} and {world_size}")
    return rank, world_size


def check_detected_world_size(world_size: int) -> None:
    """Raise if only `srun` gave `world_size`: its tasks may be independent programs."""
    if world_size > 1 and _get_torch_ranks() is None and _get_srun_ranks() is not None:
        raise ValueError(
            f"this process is one of {world_size} srun tasks and has no torch.distributed process "
            f"group: pass world_size={world_size} to divide each epoch among the tasks, or "
            f"world_size=1 to give each task all the samples"
        )

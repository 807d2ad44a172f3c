"""Which of several processes this one is."""

import os
import sys

from toolkit._errors import ToolkitValueError

# Slurm numbers the steps that `srun` did not start (a batch script, salloc's shell) from here on.
_SPECIAL_STEPS = 0xFFFFFFF0


def rank_from_environment() -> tuple[int, int]:
    """Return the rank and world size that torchrun or an `srun` step gave, else `(0, 1)`."""
    if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
        return _read("RANK", "WORLD_SIZE")
    # An sbatch script has SLURM_PROCID and SLURM_NTASKS too, but is a single process.
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    if os.environ.get("SLURM_PROCID") and (step is None or _started_by_srun(step)):
        if os.environ.get("SLURM_STEP_NUM_TASKS"):
            return _read("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        if step and os.environ.get("SLURM_NTASKS"):
            return _read("SLURM_PROCID", "SLURM_NTASKS")
    return 0, 1


def choose_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Complete and check a loader's `rank` and `world_size`."""
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        found_rank, found_size = _rank_of_this_process()
        if rank is None and world_size not in (None, found_size):
            raise ToolkitValueError(
                f"Loader: world_size={world_size} needs a rank, and no launcher of that many "
                "processes gave one. Pass rank= too."
            )
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    if rank >= world_size:
        raise ToolkitValueError(
            f"Loader: expected a rank from 0 to {world_size - 1} for world_size={world_size}, "
            f"found rank={rank}. Ranks count from 0."
        )
    return rank, world_size


def _rank_of_this_process() -> tuple[int, int]:
    found = rank_from_environment()
    # Lightning and torch.multiprocessing start ranks without torchrun's variables.
    distributed = sys.modules.get("torch.distributed")
    if found == (0, 1) and distributed and distributed.is_available():
        return (
            (distributed.get_rank(), distributed.get_world_size())
            if distributed.is_initialized()
            else found
        )
    return found


def _started_by_srun(step: str) -> bool:
    return step.isdecimal() and int(step) < _SPECIAL_STEPS


def _read(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = os.environ[rank_name].strip(), os.environ[size_name].strip()
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ToolkitValueError(
            f"Expected whole numbers with {rank_name} below {size_name} in the environment, found "
            f"{rank_name}={rank!r} and {size_name}={size!r}. Correct or unset them."
        )
    return int(rank), int(size)

"""Reads the environment variables that Slurm's `srun` and Open MPI's `mpirun` set for this process."""

import os
import re


def _number(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default))


def name() -> str | None:
    """Names the launcher that started several processes, if any. A Slurm allocation without `srun` does not count."""
    if _number("OMPI_COMM_WORLD_SIZE", 1) > 1:
        return "ompi"
    return "slurm" if _number("SLURM_STEP_NUM_TASKS", 1) > 1 else None


def processes_here() -> int:
    """Counts this job's processes on this host. Slurm lists counts per node, as in `4(x2),3`; the largest is used."""
    if name() == "slurm":
        return max(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))))
    return _number("OMPI_COMM_WORLD_LOCAL_SIZE", 1)


def own_cards() -> list[int] | None:
    """Returns this process's GPUs as indices into the visible GPUs, or None to leave the choice to the user or JAX.

    By default JAX takes the GPU at the process's local rank, which does not exist if each process sees only one GPU.
    """
    if name() is None or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]
    count = int(os.environ.get("SLURM_GPUS_PER_TASK", "1").rpartition(":")[2]) if name() == "slurm" else 1  # or a100:2
    is_bound = len(visible) <= count if visible else "SLURM_GPUS_PER_TASK" in os.environ
    first = 0 if is_bound else count * _number("OMPI_COMM_WORLD_LOCAL_RANK" if name() == "ompi" else "SLURM_LOCALID", 0)
    return list(range(first, first + count))

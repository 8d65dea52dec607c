"""What Slurm's `srun` and Open MPI's `mpirun` say of this process."""

import os
import re


def _number(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default))


def name() -> str | None:
    """A Slurm allocation alone is no cluster: only a step that `srun` started with several tasks is."""
    if _number("OMPI_COMM_WORLD_SIZE", 1) > 1:
        return "ompi"
    return "slurm" if _number("SLURM_STEP_NUM_TASKS", 1) > 1 else None


def processes_here() -> int:
    """Those of this job that share this host. Slurm lists each node's, as in `4(x2),3`, and the most is taken."""
    if name() == "slurm":
        return max(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))))
    return _number("OMPI_COMM_WORLD_LOCAL_SIZE", 1)


def own_cards() -> list[int] | None:
    """This process's GPUs, numbered among those that it sees. None leaves the choice to the user's own variable.

    JAX would always take the one with the process's number on its host, which is not there if each sees only its own.
    """
    if name() is None or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]
    count = int(os.environ.get("SLURM_GPUS_PER_TASK", "1").rpartition(":")[2]) if name() == "slurm" else 1  # or a100:2
    is_bound = len(visible) <= count if visible else "SLURM_GPUS_PER_TASK" in os.environ
    first = 0 if is_bound else count * _number("OMPI_COMM_WORLD_LOCAL_RANK" if name() == "ompi" else "SLURM_LOCALID", 0)
    return list(range(first, first + count))

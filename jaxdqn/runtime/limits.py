"""The memory and the cores that a container, a service manager or Slurm allows this process."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

_SLURM_MEMORY = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}
"""Maps each Slurm variable that gives MiB to the variable that counts the CPUs or GPUs to multiply it by."""


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroups and their ancestors, since a limit on any of them applies."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)  # version 2 lists no controllers
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            yield from (CGROUP / controllers / folder for folder in (group, *group.parents))


def _set_by_slurm(variable: str) -> int:
    """Returns the variable's number, or 0. A value such as "16G" is a user's request to `srun`, not Slurm's limit."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def memory_limits() -> Iterator[int]:
    """Yields each limit, in bytes, on the job's memory on this host. Slurm may enforce its limit without a cgroup."""
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((folder / name).read_text())
    for variable, counter in _SLURM_MEMORY.items():
        count = _set_by_slurm(counter) if counter else 1
        if mebibytes := count * _set_by_slurm(variable):  # 0 stands for all of the node's memory
            yield mebibytes * 2**20


def core_limits() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            yield -(-quota // period)

"""The memory of the devices and the host. These are totals, not what is free now, so that plans are reproducible."""

import subprocess

import jax
import psutil

from jaxdqn.errors import InputError
from jaxdqn.runtime import launchers, limits
from jaxdqn.runtime.devices import Device

USABLE = 0.75
"""The fraction of a GPU's memory that JAX takes by default."""

MOST_PINNED = 60 * 2**30
"""A copy to the host goes through pinned memory, of which XLA allows 64 GiB."""

_PROCESS_BYTES = {"cpu": 0.8e9, "gpu": 3e9}
"""The bytes that a process needs for Python, the compiler and CUDA's libraries. The GPU figure is a guess."""


def of_host() -> int:
    """Returns the host bytes that this process's runs may use. A job's processes share the memory and its limits."""
    total = min([psutil.virtual_memory().total, *limits.memory_limits()])
    share = 0.9 * total / launchers.processes_here()
    return int(max(share - _PROCESS_BYTES["cpu" if jax.default_backend() == "cpu" else "gpu"], share / 8))


def _of_smallest_card() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        mebibytes = min(map(int, subprocess.run(query, capture_output=True, check=True, timeout=60).stdout.split()))
    except (OSError, ValueError, subprocess.SubprocessError):
        raise InputError(
            "needs a value, since neither JAX nor nvidia-smi says what the device has.", "memory_gb"
        ) from None
    return int(USABLE * mebibytes * 2**20)


def of_device(device: Device) -> int:
    """Returns a device's usable bytes. JAX reports none for a GPU under `XLA_PYTHON_CLIENT_ALLOCATOR=platform`."""
    if device.platform == "cpu":
        return of_host()
    return (device.memory_stats() or {}).get("bytes_limit") or _of_smallest_card()

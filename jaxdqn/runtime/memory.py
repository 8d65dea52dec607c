"""What the devices and the host can hold: bytes in all, never what happens to be free, so that plans repeat."""

import subprocess

import jax
import psutil

from jaxdqn.errors import InputError
from jaxdqn.runtime import launchers, limits
from jaxdqn.runtime.devices import Device

USABLE = 0.75
"""The share of a card that JAX takes by default."""

MOST_PINNED = 60 * 2**30
"""A copy to the host goes through pinned memory, of which XLA allows 64 GiB."""

_PROCESS_BYTES = {"cpu": 0.8e9, "gpu": 3e9}
"""What a process holds besides its runs: Python, the compiler and CUDA's libraries. The GPU's figure is a guess."""


def of_host() -> int:
    """What this process's runs may take. The processes of a job share their host's memory, and any limit on it."""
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
    """CPU devices share the host's. A card has no statistics under `XLA_PYTHON_CLIENT_ALLOCATOR=platform`."""
    if device.platform == "cpu":
        return of_host()
    return (device.memory_stats() or {}).get("bytes_limit") or _of_smallest_card()

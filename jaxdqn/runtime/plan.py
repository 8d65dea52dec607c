"""Which runs train together, and where.

A wave is runs of one program at one iteration, advancing in step. A round is waves on separate
devices at the same time. A CPU device takes one run at a time, which keeps the run's bits independent
of its neighbours and its data in cache. A GPU takes as many as fit.
"""

import dataclasses
from collections.abc import Sequence

import jax

from jaxdqn.errors import InputError
from jaxdqn.request.config import Run
from jaxdqn.runtime import devices
from jaxdqn.runtime.program import Program


@dataclasses.dataclass(frozen=True)
class Capacity:
    devices: int  # that may work at once
    width: int  # runs on each


@dataclasses.dataclass(frozen=True)
class Placement:
    program: Program
    runs: Sequence[Run]
    devices: range  # positions in the list of devices
    width: int


def run_bytes(program: Program, platform: str) -> int:
    """The memory that one run needs on its device. On a CPU, the checkpoint being written is there too."""
    return program.state_bytes * (2 if platform == "cpu" else 1) + program.working_bytes


def capacity(program: Program) -> Capacity:
    device, settings = jax.local_devices()[0], program.settings
    needed = run_bytes(program, device.platform)
    budget = devices.memory(device) if settings.memory_gb is None else settings.memory_gb * 1e9
    if needed > budget:
        raise InputError(
            f"one run needs about {needed / 1e9:,.2f} GB, and the device has {budget / 1e9:,.2f} GB. "
            "Lower agent.replay.capacity, env.num_envs or agent.batch_size."
        )
    if device.platform != "cpu":
        return Capacity(jax.device_count(), 1 if settings.env.on_host else int(budget // needed))
    return Capacity(min(jax.local_device_count(), max(1, devices.memory(device) // needed)) * jax.process_count(), 1)


def device_order() -> list[devices.Device]:
    """Hosts take turns, so that any few devices in a row are spread over all of them."""
    by_host: dict[int, list[devices.Device]] = {}
    for device in jax.devices():
        by_host.setdefault(device.process_index, []).append(device)
    return [device for turn in zip(*by_host.values(), strict=True) for device in turn]


def make_rounds(groups: Sequence[tuple[Program, Sequence[Run], Capacity]]) -> list[list[Placement]]:
    """Full waves first. What is left of each group then shares rounds, so that no device idles needlessly."""
    full: list[list[Placement]] = []
    shared: list[tuple[int, list[Placement]]] = []  # the devices that the round may use, and its waves
    for program, runs, (count, widest) in ((p, r, dataclasses.astuple(c)) for p, r, c in groups):
        while len(runs) >= count:
            width = min(widest, -(-len(runs) // count))
            full.append([Placement(program, runs[: count * width], range(count), width)])
            runs = runs[count * width :]
        if not runs:
            continue
        for index, (limit, waves) in enumerate(shared):
            used = waves[-1].devices.stop
            if used + len(runs) <= min(limit, count):
                shared[index] = (
                    min(limit, count),
                    [*waves, Placement(program, runs, range(used, used + len(runs)), 1)],
                )
                break
        else:
            shared.append((count, [Placement(program, runs, range(len(runs)), 1)]))
    return full + [waves for _, waves in shared]

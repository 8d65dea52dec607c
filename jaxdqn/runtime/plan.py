"""Decides which runs train together, and on which devices.

A wave is a group of runs of one program that advance in step. A round is a group of waves that train at the same
time on separate devices. A CPU device trains its runs one at a time, which keeps each run's results independent of
the other runs and its data in cache. A GPU vectorises over as many runs as fit.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax

from jaxdqn.errors import InputError
from jaxdqn.request.request import Run
from jaxdqn.runtime import cluster, footprint, memory
from jaxdqn.runtime.devices import Device
from jaxdqn.runtime.program import Program

MAX_WAVES = 32
"""The most waves in all partly filled rounds. Each wave may need its own program, and a process can hold about 70."""

TOO_LARGE = "Lower agent.replay.capacity, env.num_envs, agent.batch_size, eval.episodes or the network's size."

_MAX_RUNS_PER_CORE, _MAX_BYTES_PER_CORE = 16, 80e6
"""The most runs and bytes per core in a wave. Small runs share a wave to save on checkpoints and synchronisation."""


class Capacity(NamedTuple):
    devices: int  # how many devices may work at once
    width: int  # the most runs on each device
    in_turn: bool = False  # whether a device trains its runs one at a time instead of under `vmap`


class Cohort(NamedTuple):
    """Runs that can share a wave."""

    program: Program
    runs: Sequence[Run]
    capacity: Capacity


@dataclasses.dataclass(frozen=True)
class Placement:
    program: Program
    runs: Sequence[Run]
    devices: range  # positions in `device_order`
    width: int
    in_turn: bool

    def here(self) -> dict[Device, Sequence[Run]]:
        """Maps each of this process's devices to its runs in this wave."""
        order = device_order()
        shares = {order[at]: self.runs[i * self.width : (i + 1) * self.width] for i, at in enumerate(self.devices)}
        return {device: runs for device, runs in shares.items() if runs and device in jax.local_devices()}


def _savable_width(program: Program) -> int:
    """Returns how many runs per accelerator the host can checkpoint. It holds our copy, JAX's, and a compressed one."""
    share = memory.of_host() // (3 * jax.local_device_count())
    return max(1, min(share, memory.MOST_PINNED) // footprint.state_bytes(program))


def capacity(program: Program) -> Capacity:
    device, settings = jax.local_devices()[0], program.settings
    needed = footprint.run_bytes(program, device.platform)
    budget = memory.of_device(device) if settings.memory_gb is None else settings.memory_gb * 1e9
    budget -= footprint.shared_bytes(device.platform)
    if needed > budget:
        sizes = f"one run needs about {needed / 1e9:,.2f} GB, and the device has {budget / 1e9:,.2f} GB"
        raise InputError(f"{sizes}. {TOO_LARGE}")
    if device.platform != "cpu":
        return Capacity(
            jax.device_count(), 1 if program.source.is_on_host else min(int(budget // needed), _savable_width(program))
        )
    fitting = max(1, memory.of_host() // needed)
    cores = min(jax.local_device_count(), fitting)
    per_core = (
        1
        if program.source.is_on_host
        else min(_MAX_RUNS_PER_CORE, fitting // cores, int(min(_MAX_BYTES_PER_CORE, budget) // needed))
    )
    return Capacity(cores * jax.process_count(), max(1, per_core), in_turn=True)


def capacities(programs: Sequence[Program], most_widths: Mapping[str, int]) -> dict[Program, Capacity]:
    """Returns each program's capacity on the smallest host. `most_widths` caps programs that ran out of memory."""

    def limited(program: Program) -> Capacity:
        fitting = capacity(program)
        return fitting._replace(width=min(fitting.width, most_widths.get(program.key, fitting.width)))

    hosts = cluster.gather(list(map(limited, programs)))
    return {
        program: Capacity(*map(min, zip(*limits, strict=True)))
        for program, *limits in zip(programs, *hosts, strict=True)
    }


def device_order() -> list[Device]:
    """Lists all devices with the hosts interleaved, so that consecutive devices are spread over the hosts."""
    by_host: dict[int, list[Device]] = {}
    for device in jax.devices():
        by_host.setdefault(device.process_index, []).append(device)
    return [device for turn in zip(*by_host.values(), strict=True) for device in turn]


@dataclasses.dataclass
class _SharedRound:
    """A partly filled round, which collects the leftover runs of several cohorts."""

    free: range  # the devices that have no run yet
    waves: list[Placement]

    def fits(self, cohort: Cohort) -> bool:
        return self.free.start + len(cohort.runs) <= min(self.free.stop, cohort.capacity.devices)

    def add(self, cohort: Cohort) -> None:
        taken = self.free[: len(cohort.runs)]
        self.waves.append(Placement(cohort.program, cohort.runs, taken, 1, cohort.capacity.in_turn))
        self.free = range(taken.stop, min(self.free.stop, cohort.capacity.devices))


def make_rounds(cohorts: Sequence[Cohort]) -> list[list[Placement]]:
    """Gives each full wave its own round. Leftover runs of different cohorts share a round, so that no device idles.

    A shared round is scheduled as soon as it is full, so that few compiled programs are held at a time.
    """
    rounds: list[list[Placement]] = []
    filling: list[_SharedRound] = []
    for cohort in cohorts:
        runs, (count, widest, in_turn) = cohort.runs, cohort.capacity
        while len(runs) >= count:
            width = min(widest, len(runs) // count if in_turn else -(-len(runs) // count))
            rounds.append([Placement(cohort.program, runs[: count * width], range(count), width, in_turn)])
            runs = runs[count * width :]
        if not runs:
            continue
        leftover = cohort._replace(runs=runs)
        if not any(shared.fits(leftover) for shared in filling):
            filling.append(_SharedRound(range(count), []))
        chosen = next(shared for shared in filling if shared.fits(leftover))
        chosen.add(leftover)
        if not chosen.free or sum(len(shared.waves) for shared in filling) == MAX_WAVES:
            rounds.append(filling.pop(0 if chosen.free else filling.index(chosen)).waves)
    return rounds + [shared.waves for shared in filling]

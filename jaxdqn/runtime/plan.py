"""Which runs train together, and where.

A wave is runs of one program at one iteration, advancing in step. A round is waves on separate
devices at the same time. A CPU device takes its runs in turn, which keeps the run's bits independent
of its neighbours and its data in cache. A GPU takes as many as fit.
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
"""In the rounds that are being filled. Each may have a program of its own, and a process can hold about 70."""

TOO_LARGE = "Lower agent.replay.capacity, env.num_envs, agent.batch_size, eval.episodes or the network's size."

_TURNS, _TURNS_BYTES = 16, 80e6
"""Small runs share a core's wave up to these, and so its checkpoint and its waits for the other cores."""


class Capacity(NamedTuple):
    devices: int  # that may work at once
    width: int  # runs on each
    in_turn: bool = False  # a device takes them one at a time, not under `vmap`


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
        """This process's devices, each with its runs."""
        order = device_order()
        shares = {order[at]: self.runs[i * self.width : (i + 1) * self.width] for i, at in enumerate(self.devices)}
        return {device: runs for device, runs in shares.items() if runs and device in jax.local_devices()}


def _savable(program: Program) -> int:
    """The runs on each accelerator that the host can save: it holds our copy, JAX's, and a compressed one."""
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
            jax.device_count(), 1 if program.source.is_outside else min(int(budget // needed), _savable(program))
        )
    fitting = max(1, memory.of_host() // needed)
    cores = min(jax.local_device_count(), fitting)
    turns = 1 if program.source.is_outside else min(_TURNS, fitting // cores, int(min(_TURNS_BYTES, budget) // needed))
    return Capacity(cores * jax.process_count(), max(1, turns), in_turn=True)


def capacities(programs: Sequence[Program], most_widths: Mapping[str, int]) -> dict[Program, Capacity]:
    """What the smallest host can take. `most_widths` has the limit, by key, of a program that has run out of memory."""

    def limited(program: Program) -> Capacity:
        fitting = capacity(program)
        return fitting._replace(width=min(fitting.width, most_widths.get(program.key, fitting.width)))

    hosts = cluster.gather(list(map(limited, programs)))
    return {
        program: Capacity(*map(min, zip(*limits, strict=True)))
        for program, *limits in zip(programs, *hosts, strict=True)
    }


def device_order() -> list[Device]:
    """Hosts take turns, so that any few devices in a row are spread over all of them."""
    by_host: dict[int, list[Device]] = {}
    for device in jax.devices():
        by_host.setdefault(device.process_index, []).append(device)
    return [device for turn in zip(*by_host.values(), strict=True) for device in turn]


@dataclasses.dataclass
class _Shared:
    """A round that is being filled."""

    free: range  # its devices that have no run yet
    waves: list[Placement]

    def fits(self, cohort: Cohort) -> bool:
        return self.free.start + len(cohort.runs) <= min(self.free.stop, cohort.capacity.devices)

    def add(self, cohort: Cohort) -> None:
        taken = self.free[: len(cohort.runs)]
        self.waves.append(Placement(cohort.program, cohort.runs, taken, 1, cohort.capacity.in_turn))
        self.free = range(taken.stop, min(self.free.stop, cohort.capacity.devices))


def make_rounds(cohorts: Sequence[Cohort]) -> list[list[Placement]]:
    """Each cohort's full waves, and then its rest, which shares a round with other rests so that no device idles.

    A shared round comes as soon as it is full, so that few programs are compiled at any time.
    """
    rounds: list[list[Placement]] = []
    filling: list[_Shared] = []
    for cohort in cohorts:
        runs, (count, widest, in_turn) = cohort.runs, cohort.capacity
        while len(runs) >= count:
            width = min(widest, len(runs) // count if in_turn else -(-len(runs) // count))
            rounds.append([Placement(cohort.program, runs[: count * width], range(count), width, in_turn)])
            runs = runs[count * width :]
        if not runs:
            continue
        rest = cohort._replace(runs=runs)
        if not any(shared.fits(rest) for shared in filling):
            filling.append(_Shared(range(count), []))
        chosen = next(shared for shared in filling if shared.fits(rest))
        chosen.add(rest)
        if not chosen.free or sum(len(shared.waves) for shared in filling) == MAX_WAVES:
            rounds.append(filling.pop(0 if chosen.free else filling.index(chosen)).waves)
    return rounds + [shared.waves for shared in filling]

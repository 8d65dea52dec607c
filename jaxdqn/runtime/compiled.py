"""Compiles a program for a stack of runs, sharded over one host's devices. The devices never communicate."""

import collections
import functools
import gc
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdqn.runtime.devices import Device, compiler_options
from jaxdqn.runtime.plan import Placement
from jaxdqn.runtime.program import Program, span_table
from jaxdqn.spec import PyTree
from jaxdqn.xla import loops
from jaxdqn.xla.gpu_support import check_compiler
from jaxdqn.xla.scatters import without_sorts

Name = Literal["start", "restart", "advance", "evaluate"]

_RUNS, _SHARED = PartitionSpec("runs"), PartitionSpec()


class _Signature(NamedTuple):
    function: Callable[..., Any]
    own: tuple[Any, ...]  # the per-run arguments, which follow the hyperparameters
    shared: tuple[Any, ...] = ()  # the arguments that are the same for all runs
    donates: bool = False  # whether the buffers of `own[0]` are donated


def most_spans(platform: str) -> int:
    """Returns the most spans that one call may cover. A CPU makes one call per run, which can cost more than a span."""
    return 32 if platform == "cpu" else 1


def start_compiling(traced: Any, options: dict[str, Any]) -> Future:
    thread = ThreadPoolExecutor(1)
    compiling = thread.submit(traced.lower().compile, options)
    thread.shutdown(wait=False)
    return compiling


class Compiled:
    """A program compiled for `width` runs on each of `devices`. Every per-run array has a leading axis of `slots`."""

    def __init__(
        self,
        program: Program,
        devices: Sequence[Device],
        width: int,
        platform: str | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        check_compiler(devices[0].platform)
        self.program, self.width, self.slots = program, width, width * len(devices)
        self.platform = platform or devices[0].platform
        self.options = compiler_options(self.platform, cuda_graphs)
        self.blocks = loops.blocks_for(self.platform, program.loop.agent.rollout_steps)
        self.most_spans = most_spans(self.platform)
        self.sharding = NamedSharding(Mesh(np.array(devices), ("runs",)), _RUNS)
        self._functions: dict[Name, Future] = {}

    def place(self, runs: Sequence[PyTree]) -> PyTree:
        """Stacks one tree of host arrays per run into sharded [slots, ...] arrays. Spare slots repeat the last run."""

        def stack(*arrays: np.ndarray) -> np.ndarray:
            return np.stack([*arrays, *arrays[-1:] * (self.slots - len(arrays))])

        return jax.tree.map(lambda *arrays: jax.device_put(stack(*arrays), self.sharding), *runs)

    def _signature(self, name: Name) -> _Signature:
        program, clock = self.program, np.int32(0)
        weights = program.weights if program.settings.start_from.dir else None
        advance = functools.partial(program.advance, blocks=self.blocks)
        return {
            "start": _Signature(program.start, (np.uint32(0), weights)),
            "restart": _Signature(program.restart, (program.carry,), (clock,), donates=True),
            "advance": _Signature(advance, (program.carry,), (span_table([], self.most_spans),), donates=True),
            "evaluate": _Signature(program.evaluate, (program.carry.state,), (clock,)),
        }[name]

    def trace(self, name: Name) -> Any:
        """Traces the program's function `name`, vectorised and sharded over all slots."""
        signature, width = self._signature(name), self.width
        own = (self.program.hyper, *signature.own)
        function = without_sorts(signature.function) if self.platform == "gpu" else signature.function

        def on_device(*arguments: Any) -> Any:
            def one(*run_arguments: Any) -> Any:
                return function(*run_arguments, *arguments[len(own) :])

            stacked = arguments[: len(own)]
            if width > 1:
                return jax.vmap(one)(*stacked)
            return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x.squeeze(0), stacked)))

        def over_slots(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.slots, *x.shape), x.dtype, sharding=self.sharding)

        on_device.__name__ = f"jaxdqn_{name}"
        specs = (_RUNS,) * len(own) + (_SHARED,) * len(signature.shared)
        mapped = jax.shard_map(on_device, mesh=self.sharding.mesh, in_specs=specs, out_specs=_RUNS, check_vma=False)
        jitted = jax.jit(mapped, donate_argnums=(1,) if signature.donates else (), out_shardings=self.sharding)
        return jitted.trace(*jax.tree.map(over_slots, own), *signature.shared)

    def prepare(self, *names: Name) -> None:
        """Starts compiling in the background, so that each function compiles while the next is traced."""
        for name in names:
            if name not in self._functions:
                self._functions[name] = start_compiling(self.trace(name), self.options)

    def __getitem__(self, name: Name) -> Callable[..., Any]:
        self.prepare(name)
        return self._functions[name].result()


class Executables:
    """Compiles what this host needs for each wave, and drops a program's executables once its last wave has them.

    A compiled program holds about 50 MB and 900 memory maps, and a process is limited to 65,530 maps.
    """

    _made = itertools.count(1)

    def __init__(self, placements: Iterable[Placement], cuda_graphs: bool) -> None:
        self._cuda_graphs = cuda_graphs
        self._waves_left = collections.Counter(placement.program for placement in placements)
        self._compiled: dict[Program, dict[Any, Compiled]] = {}

    def take(self, placement: Placement) -> Compiled | None:
        """Returns the compiled program for a wave, or None if the wave has no run on this host."""
        program, devices = placement.program, tuple(placement.here())
        layout = devices, placement.width
        if placement.in_turn:
            layout = (jax.local_devices()[0],), 1  # all cores share one executable: see `executor`
        made = self._compiled.setdefault(program, {})
        if devices and layout not in made:
            # JAX's objects form reference cycles, so only the garbage collector frees them. A pass takes 0.2 s.
            if next(self._made) % 4 == 0:
                gc.collect()
            made[layout] = Compiled(program, *layout, cuda_graphs=self._cuda_graphs)
        self._waves_left[program] -= 1
        if not self._waves_left[program]:
            del self._compiled[program]
        return made[layout] if devices else None

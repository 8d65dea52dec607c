"""A program compiled for many runs at once. Runs are sharded over devices, which never communicate."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdqn.runtime.devices import Device, compiler_options
from jaxdqn.runtime.program import Program
from jaxdqn.spec import PyTree

_RUNS, _SHARED = PartitionSpec("runs"), PartitionSpec()


class Spread:
    """`width` runs on each of `devices`. Every per-run array has a leading axis of `slots`."""

    def __init__(self, program: Program, devices: Sequence[Device], width: int, platform: str | None = None) -> None:
        self.program, self.width, self.slots = program, width, width * len(devices)
        self.platform = platform or devices[0].platform
        self.sharding = NamedSharding(Mesh(np.array(devices), ("runs",)), _RUNS)
        # Orbax needs every host in every save, so a host with no part in this wave holds spare slots there.
        absent = set(range(jax.process_count())) - {device.process_index for device in devices}
        self._spare = [jax.local_devices(host)[0] for host in sorted(absent)]
        self._saving = NamedSharding(Mesh(np.array([*devices, *self._spare]), ("runs",)), _RUNS)
        self.saved_slots = self.slots + width * len(absent)
        self.is_local = bool(self.sharding.addressable_devices)
        self.block = 1 if self.platform == "cpu" else max(1, 32 // program.loop.agent.updates())
        self._compiled: dict[str, Future] = {}

    def abstract(self, tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((self.slots, *x.shape), x.dtype, sharding=self.sharding), tree
        )

    def place(self, runs: Sequence[PyTree]) -> PyTree:
        """One tree of host arrays for each run, stacked and sharded. Spare slots repeat the last run."""

        def stack(*arrays: np.ndarray) -> jax.Array:
            padded = [*arrays, *arrays[-1:] * (self.slots - len(arrays))]
            shape, dtype = (self.slots, *arrays[0].shape), arrays[0].dtype

            def shard(index: Any) -> np.ndarray:
                return np.stack(padded[index[0]])

            return jax.make_array_from_callback(shape, self.sharding, shard, dtype)

        return jax.tree.map(stack, *runs)

    def fetch(self, tree: PyTree) -> dict[int, PyTree]:
        """The slots that this process holds, as trees of host arrays."""
        leaves, structure = jax.tree.flatten(tree)
        found: dict[int, list[np.ndarray]] = {}
        for leaf in leaves:
            for shard in leaf.addressable_shards:
                for slot, row in enumerate(np.array(shard.data), shard.index[0].start or 0):
                    found.setdefault(slot, []).append(row)
        return {slot: jax.tree.unflatten(structure, rows) for slot, rows in sorted(found.items())}

    def _shards(self, array: Any) -> list[jax.Array]:
        return [shard.data for shard in array.addressable_shards]

    def to_sharded(self, array: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
        """One array of a carry, as Orbax saves it."""
        spare = [device for device in self._spare if device in jax.local_devices()]
        zeros = [jax.device_put(np.zeros((self.width, *like.shape), like.dtype), device) for device in spare]
        shape = (self.saved_slots, *like.shape)
        return jax.make_array_from_single_device_arrays(shape, self._saving, zeros or self._shards(array))

    def from_sharded(self, array: jax.Array) -> Any:
        return array

    def trace(self, name: str) -> Any:
        """One of the program's functions, traced over all slots."""
        program, clock = self.program, np.int32(0)
        weights = program.weights if program.settings.start_from.dir else None
        function: Any
        function, per_run, shared = {
            "start": (program.start, (np.uint32(0), weights), ()),
            "restart": (program.restart, (program.shapes,), (clock,)),
            "advance": (
                functools.partial(program.advance, block=self.block),
                (program.shapes,),
                (np.zeros(3, np.int32),),
            ),
            "evaluate": (program.evaluate, (program.weights, np.zeros(2, np.uint32)), (clock,)),
        }[name]
        count = 1 + len(per_run)

        def on_device(*arguments: Any) -> Any:
            def one(*own: Any) -> Any:
                return function(*own, *arguments[count:])

            if self.width > 1:
                return jax.vmap(one)(*arguments[:count])
            return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x.squeeze(0), arguments[:count])))

        on_device.__name__ = f"jaxdqn_{name}"
        specs = (_RUNS,) * count + (_SHARED,) * len(shared)
        mapped = jax.shard_map(on_device, mesh=self.sharding.mesh, in_specs=specs, out_specs=_RUNS, check_vma=False)
        jitted = jax.jit(
            mapped, donate_argnums=(1,) if name in ("advance", "restart") else (), out_shardings=self.sharding
        )
        return jitted.trace(*self.abstract((program.hyper, *per_run)), *shared)

    def prepare(self, *names: str) -> None:
        """Starts compiling in the background, so that each function compiles while the next is traced."""
        pool = ThreadPoolExecutor()
        for name in names:
            if name not in self._compiled:
                options = compiler_options(self.platform, runs_once=name in ("start", "restart"))
                self._compiled[name] = pool.submit(self.trace(name).lower().compile, options)
        pool.shutdown(wait=False)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        self.prepare(name)
        return self._compiled[name].result()

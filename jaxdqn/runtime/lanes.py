"""Runs on CPU cores: one executable, called by one thread for each run.

XLA optimises a partitioned program differently from a plain one, which changes the last bits of a
result. Calling the very same executable for every run is what makes a run independent of its sweep.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxdqn.runtime.devices import Device
from jaxdqn.runtime.spread import Spread
from jaxdqn.spec import PyTree


class _Rows(dict[int, jax.Array]):
    """Stands in for a sharded array: the rows, each [1, ...], of the slots that this process holds."""


def _row(tree: PyTree, slot: int) -> PyTree:
    return jax.tree.map(lambda x: x[slot] if isinstance(x, _Rows) else x, tree)


class Lanes(Spread):
    """One run for each of `devices`, through `single`, the program compiled for one run."""

    def __init__(self, single: Spread, devices: Sequence[Device]) -> None:
        super().__init__(single.program, devices, width=1)
        self._single = single
        self._local = {slot: device for slot, device in enumerate(devices) if device in jax.local_devices()}
        self._threads = ThreadPoolExecutor(len(devices))

    def _join(self, like: PyTree, trees: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(lambda _, *rows: _Rows(zip(self._local, rows, strict=True)), like, *trees)

    def place(self, runs: Sequence[PyTree]) -> PyTree:
        return self._join(runs[0], [self._single.place([runs[min(slot, len(runs) - 1)]]) for slot in self._local])

    def fetch(self, tree: PyTree) -> dict[int, PyTree]:
        return {slot: self._single.fetch(_row(tree, slot))[0] for slot in self._local}

    def _shards(self, rows: Any) -> list[jax.Array]:
        return [jax.device_put(rows[slot], device) for slot, device in self._local.items()]

    def from_sharded(self, array: jax.Array) -> Any:
        shards = {shard.device: shard.data for shard in array.addressable_shards}
        return _Rows({slot: jax.device_put(shards[d], self._single.sharding) for slot, d in self._local.items()})

    def prepare(self, *names: str) -> None:
        self._single.prepare(*names)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function = self._single[name]

        def call(*arguments: Any) -> Any:
            def lane(slot: int) -> Any:
                return jax.block_until_ready(function(*_row(arguments, slot)))

            results = list((self._threads.map if len(self._local) > 1 else map)(lane, self._local))
            return self._join(results[0], results)

        return call

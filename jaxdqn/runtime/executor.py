"""Executes the runs of one program on this host's devices.

The runs are split into stacks of the size that the program was compiled for. One thread per core executes the stacks.
An accelerator has a single stack, under `vmap`. On a CPU each run is a stack, and all share one executable, because
XLA optimises a batched or partitioned program differently, which would make a run's rounding depend on its sweep.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxdqn.networks.qfunction import Weights
from jaxdqn.runtime.compiled import Compiled
from jaxdqn.runtime.program import Arrays, Evaluated, Reading, RunState, Span, span_table
from jaxdqn.spec import PyTree
from jaxdqn.training.evaluation import Played


@dataclasses.dataclass
class _Stack:
    runs: slice
    hyper: Arrays
    carry: Any = None


class Executor:
    """Holds the runs' carries. Methods take sequences with one entry per run, and return NumPy arrays [runs, ...]."""

    def __init__(self, compiled: Compiled, hyper: Sequence[Arrays], threads: int = 1) -> None:
        self.compiled, self._count = compiled, len(hyper)
        cuts = [slice(first, first + compiled.slots) for first in range(0, len(hyper), compiled.slots)]
        placed: dict[Any, Arrays] = {}  # the seeds of a point share one device copy of its hyperparameters
        self._stacks = []
        for runs in cuts:
            key = tuple(map(id, hyper[runs]))
            placed[key] = placed.get(key) or compiled.place(hyper[runs])
            self._stacks.append(_Stack(runs, placed[key]))
        self._threads = ThreadPoolExecutor(threads)
        self._going = set(range(len(hyper)))  # the slots of the runs that have not been stopped

    def _map_stacks(self, work: Callable[[_Stack], Any], slots: Collection[int]) -> list[Any]:
        """Does `work` on the stacks that hold any of `slots`. Each other stack repeats a result, as a placeholder."""

        def finish(index: int) -> Any:
            return jax.block_until_ready(work(self._stacks[index]))

        chosen = sorted({slot // self.compiled.slots for slot in slots})
        results = dict(zip(chosen, (self._threads.map if len(chosen) > 1 else map)(finish, chosen), strict=True))
        return [results.get(index, results[chosen[0]]) for index in range(len(self._stacks))]

    def _set_carries(self, make: Callable[[_Stack], RunState]) -> None:
        for stack, carry in zip(self._stacks, self._map_stacks(make, range(self._count)), strict=True):
            stack.carry = carry

    def _to_host(self, trees: Sequence[PyTree]) -> PyTree:
        def copy(*arrays: jax.Array) -> np.ndarray:
            """Joins the stacks' arrays into [runs, ...]. Copies one shard at a time, to limit the pinned memory."""
            whole = np.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
            for part, x in zip(whole, arrays, strict=True):
                for shard in x.addressable_shards:
                    part[shard.index] = shard.data
            return whole.reshape(len(arrays) * len(arrays[0]), *whole.shape[2:])[: self._count]

        return jax.tree.map(copy, *trees)

    def start(self, seeds: Sequence[int], weights: Sequence[Weights | None]) -> None:
        self.compiled.prepare("advance", "start", "evaluate")
        start, place = self.compiled["start"], self.compiled.place
        origins = list(zip(map(np.uint32, seeds), weights, strict=True))
        self._set_carries(lambda stack: start(stack.hyper, *place(origins[stack.runs])))

    def restore(self, carries: Sequence[RunState]) -> None:
        self._set_carries(lambda stack: self.compiled.place(carries[stack.runs]))

    def restart(self, iteration: int) -> None:
        restart = self.compiled["restart"]
        self._set_carries(lambda stack: restart(stack.hyper, stack.carry, np.int32(iteration)))

    def stop(self, slot: int) -> None:
        """Gives up a run, whose results then mean nothing. A stack rests once all its runs are stopped."""
        self._going.discard(slot)

    def advance(self, spans: Sequence[Span]) -> Reading:
        advance, table = self.compiled["advance"], span_table(spans, self.compiled.most_spans)

        def work(stack: _Stack) -> Reading:
            stack.carry, reading = advance(stack.hyper, stack.carry, table)
            return reading

        return self._to_host(self._map_stacks(work, self._going))

    def evaluate(self, iteration: int) -> Evaluated:
        evaluate = self.compiled["evaluate"]
        return self._to_host(
            self._map_stacks(lambda stack: evaluate(stack.hyper, stack.carry.state, np.int32(iteration)), self._going)
        )

    def rescore(self, policies: Mapping[int, Weights]) -> Played:
        """Evaluates `policies`, by slot, on fresh episodes. The results in the other slots mean nothing."""
        filler = next(iter(policies.values()))
        padded = [policies.get(slot, filler) for slot in range(self._count)]
        program, evaluate = self.compiled.program, self.compiled["evaluate"]

        def work(stack: _Stack) -> Played:
            state = program.state_for_rescoring(stack.carry, self.compiled.place(padded[stack.runs]))
            return evaluate(stack.hyper, state, np.int32(program.loop.iterations)).played

        return self._to_host(self._map_stacks(work, policies))

    def fetch(self, select: Callable[[RunState], PyTree]) -> PyTree:
        """Returns a host copy of what `select` takes from the carries."""
        return self._to_host([select(stack.carry) for stack in self._stacks])

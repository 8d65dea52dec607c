"""Where replay keeps observations: small ones beside their transition, large ones a frame at a time.

Both stores add some 32-bit words to each transition's row, and read observations back from those words.
`tick` counts the steps that every environment has taken.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdqn.replay.packing import pack, unpack, words
from jaxdqn.spec import Leaf, PyTree, Spec, Transition
from jaxdqn.spec.trees import stack_frames, where

_INLINE_WORDS = 32


def take(array: jax.Array, index: jax.Array | tuple[jax.Array, ...]) -> jax.Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _written(array: jax.Array, rows: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, rows, start, axis=0)


_written_in_runs = jax.custom_batching.custom_vmap(_written)


@_written_in_runs.def_vmap
def _written_at_once(size: int, is_batched: list[bool], array: jax.Array, rows: jax.Array, start: jax.Array) -> Any:
    """Keeps the write a slice update under `vmap`. JAX would use a scatter, for which XLA may copy the whole buffer."""
    if is_batched == [True, True, False]:
        return lax.dynamic_update_slice_in_dim(array, rows, start, axis=1), True
    return jax.vmap(_written, [0 if flag else None for flag in is_batched])(array, rows, start), True


@jax.custom_jvp
def overwrite(array: jax.Array, rows: jax.Array, start: jax.Array) -> jax.Array:
    """`array`, with `rows` written over it from index `start` of axis 0."""
    return _written_in_runs(array, rows, start)


overwrite.defjvp(lambda primals, tangents: jax.jvp(_written, primals, tangents))  # `custom_vmap` has no gradient


class Located(NamedTuple):
    """B transitions in the ring."""

    tick: jax.Array  # [B]
    env: jax.Array  # [B]
    row: jax.Array  # [B, width] the store's words


@dataclasses.dataclass(frozen=True)
class Inline:
    """Keeps both observations in the row, so that a step is one contiguous write."""

    spec: Spec

    @property
    def width(self) -> int:
        return 2 * sum(map(words, self.spec.leaves))

    def init(self) -> None:
        return None

    def add(self, state: None, step: Transition, tick: jax.Array) -> tuple[None, list[jax.Array]]:
        arrays = jax.tree.leaves((step.obs, step.next_obs))
        return None, [pack(leaf, x) for leaf, x in zip(self.spec.leaves * 2, arrays, strict=True)]

    def _read(self, row: jax.Array) -> PyTree:
        pieces = jnp.split(row, np.cumsum([words(leaf) for leaf in self.spec.leaves])[:-1], axis=1)
        return self.spec.structure.unflatten(map(unpack, self.spec.leaves, pieces))

    def obs(self, state: None, at: Located) -> PyTree:
        return self._read(at.row[:, : self.width // 2])

    def next_obs(
        self, state: None, at: Located, is_final: jax.Array, terminated: jax.Array
    ) -> tuple[PyTree, jax.Array]:
        return self._read(at.row[:, self.width // 2 :]), jnp.ones_like(is_final)

    def cut(self, state: None, running: jax.Array) -> None:
        return None


class FrameState(NamedTuple):
    frames: list[jax.Array]  # for each leaf, [(ring + finals)·N, size]
    age: jax.Array  # [N] steps since the episode began, at most frame_stack - 1
    truncations: jax.Array  # [N] the episodes truncated so far


@dataclasses.dataclass(frozen=True)
class Frames:
    """Keeps each frame once, and rebuilds stacks when sampling.

    A transition's successor is normally the next frame in the ring. The exceptions are a truncated
    episode's last step and the newest step. So every step also writes its successor to the current slot
    of a small second ring, and a truncation moves on to the next slot.
    """

    spec: Spec
    length: int  # steps kept for each environment

    width = 2  # age, truncations

    @property
    def _ring(self) -> int:
        return self.length + self.spec.frame_stack - 1

    @property
    def _final_ring(self) -> int:
        # The second ring is at least 1% of `length`, to hold the truncations from resuming a host environment.
        return self.length // min(self.spec.time_limit, 100) + 2

    def init(self) -> FrameState:
        slots, zeros = (
            (self._ring + self._final_ring) * self.spec.num_envs,
            jnp.zeros(self.spec.num_envs, jnp.int32),
        )
        frames = [
            jnp.zeros((slots, words(leaf)), jnp.uint32)
            if leaf.dtype == "bool"
            else jnp.zeros((slots, leaf.size), leaf.dtype)
            for leaf in self.spec.frame_leaves
        ]
        return FrameState(frames, zeros, zeros)

    def _final_slot(self, truncations: jax.Array, env: jax.Array) -> jax.Array:
        return (self._ring + truncations % self._final_ring) * self.spec.num_envs + env

    def add(self, state: FrameState, step: Transition, tick: jax.Array) -> tuple[FrameState, list[jax.Array]]:
        count = self.spec.num_envs
        final = self._final_slot(state.truncations, jnp.arange(count))

        def write(leaf: Leaf, frames: jax.Array, obs: jax.Array, next_obs: jax.Array) -> jax.Array:
            now, following = (x[..., -leaf.shape[-1] :] for x in (obs, next_obs))
            now, following = (pack(leaf, x) if leaf.dtype == "bool" else x.reshape(count, -1) for x in (now, following))
            frames = overwrite(frames, now, tick % self._ring * count)
            return frames.at[final].set(following, unique_indices=True, mode="promise_in_bounds")

        observations = jax.tree.leaves(step.obs), jax.tree.leaves(step.next_obs)
        frames = list(map(write, self.spec.frame_leaves, state.frames, *observations))
        older = jnp.minimum(state.age + 1, self.spec.frame_stack - 1)
        age = jnp.where(step.done, 0, older)
        row = jnp.stack([state.age, state.truncations], axis=1).astype(jnp.uint32)
        return FrameState(frames, age, state.truncations + step.truncated), [row]

    def _frame(self, state: FrameState, slot: jax.Array) -> PyTree:
        def read(leaf: Leaf, frames: jax.Array) -> jax.Array:
            x = take(frames, slot)
            return unpack(leaf, x) if leaf.dtype == "bool" else x.reshape(len(slot), *leaf.shape)

        return self.spec.structure.unflatten(map(read, self.spec.frame_leaves, state.frames))

    def _history(self, state: FrameState, at: Located, count: int) -> list[PyTree]:
        """The last `count` frames, oldest first. An episode's first frame stands in for earlier ones."""
        age = at.row[:, 0].astype(jnp.int32)
        ticks = [at.tick - jnp.minimum(back, age) for back in reversed(range(count))]
        return [self._frame(state, tick % self._ring * self.spec.num_envs + at.env) for tick in ticks]

    def obs(self, state: FrameState, at: Located) -> PyTree:
        return stack_frames(self._history(state, at, self.spec.frame_stack))

    def next_obs(
        self, state: FrameState, at: Located, is_final: jax.Array, terminated: jax.Array
    ) -> tuple[PyTree, jax.Array]:
        """The successors [B, ...], and which are intact [B]: all, unless episodes were truncated before the limit.

        The frame that ends a terminated episode is not kept, so its successor is all zeros.
        """
        truncations = at.row[:, 1].astype(jnp.int32)
        following = (at.tick + 1) % self._ring * self.spec.num_envs + at.env
        newest = self._frame(state, jnp.where(is_final, self._final_slot(truncations, at.env), following))
        intact = ~is_final | (take(state.truncations, at.env) - truncations < self._final_ring)
        frames = [*self._history(state, at, self.spec.frame_stack - 1), newest]
        kept = where(intact & ~terminated, frames, jax.tree.map(jnp.zeros_like, frames))
        return stack_frames(kept), intact

    def cut(self, state: FrameState, running: jax.Array) -> FrameState:
        return FrameState(state.frames, jnp.zeros_like(state.age), state.truncations + running)


def choose_store(spec: Spec, length: int) -> Inline | Frames:
    small = spec.frame_stack == 1 and sum(map(words, spec.leaves)) <= _INLINE_WORDS
    return Inline(spec) if small else Frames(spec, length)

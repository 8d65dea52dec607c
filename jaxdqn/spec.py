"""What agents and environments agree on. N is the number of parallel environments, A of actions."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
Metrics = dict[str, jax.Array]

ACTION_MASK = "action_mask"
"""A dictionary observation with this key marks the legal actions: [A], true where legal."""


class Leaf(NamedTuple):
    """One array of an observation, without the batch axis."""

    shape: tuple[int, ...]
    dtype: str
    categories: int = 0  # above 0 for the index of a discrete state, which networks see one-hot

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that an agent knows of its environment."""

    leaves: tuple[Leaf, ...]
    num_actions: int
    num_envs: int = 1
    frame_stack: int = 1  # every leaf's last axis holds this many frames, oldest first
    time_limit: int = 1  # no episode is truncated in fewer steps than this
    structure: Any = jax.tree.structure(0)  # of an observation
    bounds: tuple[tuple[float, float], ...] = ()  # declared (low, high) of each entry, if a frame is one vector

    @property
    def frame_leaves(self) -> tuple[Leaf, ...]:
        """The leaves of a single frame of the stack."""
        return tuple(x._replace(shape=(*x.shape[:-1], x.shape[-1] // self.frame_stack)) for x in self.leaves)

    @property
    def has_mask(self) -> bool:
        obs = self.structure.unflatten(self.leaves)
        return isinstance(obs, Mapping) and ACTION_MASK in obs

    def zeros(self, *batch: int) -> PyTree:
        return self.structure.unflatten([jnp.zeros(batch + x.shape, np.dtype(x.dtype)) for x in self.leaves])


def bounds_of(space: Any, leaves: Sequence[Leaf]) -> tuple[tuple[float, float], ...]:
    """`Spec.bounds` from a gymnax or Gymnasium space, if it is a box that fits the observations."""
    shape = leaves[0].shape
    if len(leaves) > 1 or len(shape) > 1 or not hasattr(space, "low") or tuple(space.shape) != shape:
        return ()
    return tuple(zip(*(np.broadcast_to(x, shape).tolist() for x in (space.low, space.high)), strict=True))


class Transition(NamedTuple):
    """One step of every environment. `next_obs` is the true successor, never a new episode's start."""

    obs: PyTree  # [N, ...]
    action: jax.Array  # [N] int32
    reward: jax.Array  # [N] float32
    terminated: jax.Array  # [N] bool
    truncated: jax.Array  # [N] bool
    next_obs: PyTree  # [N, ...]


class Batch(NamedTuple):
    """B transitions of k <= n steps each, as a loss sees them."""

    obs: PyTree  # [B, ...]
    action: jax.Array  # [B] int32
    reward: jax.Array  # [B] the discounted sum of the k rewards
    discount: jax.Array  # [B] γ^k, or 0 if the episode terminated
    next_obs: PyTree  # [B, ...] k steps later; zeros after a termination, where replay keeps single frames
    weight: jax.Array  # [B] importance weights
    position: jax.Array  # [B] int32, where in replay each came from


def stack_frames(frames: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=-1), *frames)


def where(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where` over trees, with `condition` ([] or [N]) aligned to each leaf's leading axis."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)

    return jax.tree.map(pick, if_true, if_false)

"""What agents and environments agree on. N is the number of parallel environments, A of actions."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.actions import Actions, is_joint, joint_mask
from jaxdqn.precision import narrow_type

PyTree = Any
Metrics = dict[str, jax.Array]

GRID_SIDE, SCREEN_SIDE = 3, 36
"""From these sizes on, an image counts as a grid, and as a screen."""

ACTION_MASK = "action_mask"
"""A dictionary observation with this key marks the legal actions: [A], or one flag for each choice of each part."""


class Leaf(NamedTuple):
    """One array of an observation, without the batch axis."""

    shape: tuple[int, ...]
    dtype: str
    categories: int = 0  # above 0 where each entry is an index, which networks see one-hot
    start: int = 0  # the first of those indexes
    top: int = 0  # above 0, networks see the entries divided by this
    trailing: int = 0  # above 0 for a screen that comes as [..., H, W, trailing], with further channels in front
    is_text: bool = False  # it comes as a string, which `words.encode` turns into this array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    def arrange(self, x: jax.Array) -> jax.Array:
        """[B, *shape], from the entries [B, ...] in the order that the environment gives them."""
        x, rows = x.astype(self.dtype), x.shape[0]
        if self.trailing:
            x = jnp.moveaxis(x.reshape(rows, -1, *self.shape[:2], self.trailing), 1, 3)
        return x.reshape(rows, *self.shape)


def as_given(x: Any) -> Leaf:
    """The shape and the 32-bit type of an array, or of a space of arrays."""
    return Leaf(tuple(x.shape), narrow_type(x.dtype))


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
    actions: Actions | None = None  # how the environment takes them, unless as the index itself
    on_host: bool = False  # whether it runs outside the compiled loop, where its steps cost more
    given: tuple[Leaf, ...] = dataclasses.field(default=(), compare=False)  # the shapes and types before any encoding

    @property
    def frame_leaves(self) -> tuple[Leaf, ...]:
        """The leaves of a single frame of the stack."""
        return tuple(x._replace(shape=(*x.shape[:-1], x.shape[-1] // self.frame_stack)) for x in self.leaves)

    @property
    def image_side(self) -> int:
        """The shortest side of any image, or 0 if there is none."""
        return min((min(leaf.shape[:2]) for leaf in self.leaves if leaf.is_image), default=0)

    @property
    def has_one_hot_grid(self) -> bool:
        return any(leaf.is_image and leaf.categories for leaf in self.leaves)

    @property
    def has_mask(self) -> bool:
        obs = self.structure.unflatten(self.leaves)
        return isinstance(obs, Mapping) and ACTION_MASK in obs

    @property
    def paths(self) -> list[tuple[Any, ...]]:
        """The keys, positions and attributes that lead to each leaf."""
        return paths_of(self.structure)

    @property
    def action_parts(self) -> Actions:
        return self.actions or Actions.single(self.num_actions)

    def decode(self, index: jax.Array) -> PyTree:
        """Indexes [B], as the environment takes its actions."""
        return self.action_parts.decode(index)

    def check_mask(self) -> None:
        if self.has_mask:
            pairs = zip(self.paths, self.frame_leaves, strict=True)
            is_joint([leaf.shape for path, leaf in pairs if path[0] == ACTION_MASK], self.action_parts.sizes)

    def legal(self, obs: PyTree) -> jax.Array | None:
        """[B, A] the actions that the newest frame of `obs` allows, if it says."""
        if not (isinstance(obs, Mapping) and ACTION_MASK in obs):
            return None
        masks = [x[..., -(x.shape[-1] // self.frame_stack) :] for x in jax.tree.leaves(obs[ACTION_MASK])]
        return joint_mask(masks, self.action_parts.sizes)

    def arrange(self, arrays: Sequence[jax.Array]) -> PyTree:
        """Observations, from their leaves [B, ...] as the environment gives them."""
        return self.structure.unflatten([leaf.arrange(x) for leaf, x in zip(self.leaves, arrays, strict=True)])

    def zeros(self, *batch: int) -> PyTree:
        return self.structure.unflatten([jnp.zeros(batch + x.shape, np.dtype(x.dtype)) for x in self.leaves])


def labels_of(path: Sequence[Any]) -> tuple[Any, ...]:
    """A path in one of JAX's trees, as plain keys, positions and attribute names."""
    return tuple(getattr(entry, entry.__match_args__[0]) for entry in path)


def paths_of(structure: Any) -> list[tuple[Any, ...]]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [labels_of(path) for path, _ in jax.tree.leaves_with_path(tree)]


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

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class Batch(NamedTuple):
    """B transitions of k <= n steps each, as a loss sees them. The observations are not scaled.

    Under PQN, `reward` is the whole λ-return, `discount` is 0, and `next_obs` is the true successor one step later.
    """

    obs: PyTree  # [B, ...]
    action: jax.Array  # [B] int32
    reward: jax.Array  # [B] the discounted sum of the k rewards
    discount: jax.Array  # [B] γ^k, or 0 if the episode terminated
    next_obs: PyTree  # [B, ...] k steps later; zeros after a termination, where replay keeps single frames
    weight: jax.Array  # [B] importance weights
    position: jax.Array  # [B] int32, where in replay each came from
    first_reward: Any = None  # [B] that of the first step alone, as an auxiliary loss may predict it
    terminated: Any = None  # [B] bool, whether `next_obs` ends the episode, other than by a time limit


def stack_frames(frames: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=-1), *frames)


def where(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where` over trees, with `condition` ([] or [N]) aligned to each leaf's leading axis."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)

    return jax.tree.map(pick, if_true, if_false)


def merge_leading(tree: PyTree) -> PyTree:
    """[T, B, ...] to [T·B, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


def shaped_reward(reward: jax.Array, clip: Any, scale: Any) -> jax.Array:
    return (reward if clip is None else jnp.clip(reward, -clip, clip)) * scale

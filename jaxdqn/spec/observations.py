"""The spec of an environment's observations and actions. N is the number of environments, and A of actions."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.spec.actions import Actions, is_joint, joint_mask
from jaxdqn.spec.trees import PyTree, paths_of
from jaxdqn.xla.precision import narrow_type

GRID_SIDE, SCREEN_SIDE = 3, 36
"""The shortest side at which an image counts as a grid, and at which it counts as a screen."""

ACTION_MASK = "action_mask"
"""A dictionary observation with this key marks the legal actions: [A], or one flag for each choice of each part."""

Bounds = tuple[np.ndarray, np.ndarray]
"""The lowest and the highest value that each entry of an array is declared to take."""


class Leaf(NamedTuple):
    """One array of an observation, without the batch axis."""

    shape: tuple[int, ...]
    dtype: str
    categories: int = 0  # above 0 where each entry is an index, which networks see one-hot
    start: int = 0  # the first of those indexes
    top: int = 0  # above 0, networks see the entries divided by this
    trailing: int = 0  # above 0 for a screen that comes as [..., H, W, trailing], with further channels in front
    is_text: bool = False  # the environment gives a string, which `words.encode` turns into this array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    def arrange(self, x: Any) -> Any:
        """Casts and rearranges `x` [B, ...], as the environment gives it, to [B, *shape]."""
        x, rows = x.astype(self.dtype), x.shape[0]
        if self.trailing:
            x = x.reshape(rows, -1, *self.shape[:2], self.trailing).transpose(0, 2, 3, 1, 4)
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
    structure: Any = jax.tree.structure(0)  # the tree structure of an observation
    bounds: tuple[tuple[float, float], ...] = ()  # declared (low, high) of each entry, if a frame is one vector
    actions: Actions | None = None  # the structure of an action; None if the environment takes the index itself
    on_host: bool = False  # whether the environment runs outside the compiled loop, where its steps cost more
    given: tuple[Leaf, ...] = dataclasses.field(default=(), compare=False)  # the shapes and types before any encoding
    ranges: tuple[Bounds | None, ...] = dataclasses.field(default=(), compare=False, repr=False)  # of `frame_leaves`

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

    def declared(self, index: int) -> Bounds:
        """The bounds of leaf number `index`, in float32 and in its shape. They are NaN where none are declared."""
        frame = self.frame_leaves[index].shape
        ends = np.array(self.bounds).T if self.bounds else self.ranges and self.ranges[index] or (np.nan, np.nan)
        with np.errstate(over="ignore"):
            low, high = (np.tile(np.broadcast_to(np.float32(end), frame), self.frame_stack) for end in ends)
        return low, high

    def difference(self, trained: "Spec") -> str | None:
        """How this environment differs from the one that a policy was `trained` on, if the policy cannot play it."""
        pairs = {"observations": (trained.leaves, self.leaves), "actions": (trained.num_actions, self.num_actions)}
        if trained.structure is not None:  # a policy of format 1 records neither keys nor action parts
            pairs["keys in its observations"] = trained.paths, self.paths
            pairs["parts in its actions"] = trained.action_parts.layout, self.action_parts.layout
        return next((f"other {name}: {old} there, {new} now" for name, (old, new) in pairs.items() if old != new), None)

    def decode(self, index: jax.Array) -> PyTree:
        """Converts action indexes [B] to the actions that the environment takes."""
        return self.action_parts.decode(index)

    def check_mask(self) -> None:
        if self.has_mask:
            pairs = zip(self.paths, self.frame_leaves, strict=True)
            is_joint([leaf.shape for path, leaf in pairs if path[0] == ACTION_MASK], self.action_parts.sizes)

    def legal(self, obs: PyTree) -> jax.Array | None:
        """The legal actions [B, A] in the newest frame of `obs`, or None if `obs` has no mask."""
        if not (isinstance(obs, Mapping) and ACTION_MASK in obs):
            return None
        masks = [x[..., -(x.shape[-1] // self.frame_stack) :] for x in jax.tree.leaves(obs[ACTION_MASK])]
        return joint_mask(masks, self.action_parts.sizes)

    def arrange(self, arrays: Sequence[jax.Array]) -> PyTree:
        """Builds observations from their leaves [B, ...], as the environment gives them."""
        return self.structure.unflatten([leaf.arrange(x) for leaf, x in zip(self.leaves, arrays, strict=True)])

    def zeros(self, *batch: int) -> PyTree:
        return self.structure.unflatten([jnp.zeros(batch + x.shape, np.dtype(x.dtype)) for x in self.leaves])


def bounds_of(space: Any, leaves: Sequence[Leaf]) -> tuple[tuple[float, float], ...]:
    """`Spec.bounds` from a gymnax or Gymnasium space, if it is a box that fits the observations."""
    shape = leaves[0].shape
    if len(leaves) > 1 or len(shape) > 1 or not hasattr(space, "low") or tuple(space.shape) != shape:
        return ()
    return tuple(zip(*(np.broadcast_to(x, shape).tolist() for x in (space.low, space.high)), strict=True))

"""From raw observations to network inputs: one-hot codes, fixed scales, and running statistics."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.networks.moments import Moments
from jaxdqn.networks.standardizing import Standardizer
from jaxdqn.spec import SCREEN_SIDE, Leaf, PyTree, Spec

ObsScale = Literal["robust", "moments"]


class Background(NamedTuple):
    """The running mean of a one-hot grid. Most of a grid never changes, so subtracting it leaves what moves."""

    mean: jax.Array  # [H, W, C·categories]
    batches: jax.Array  # [] in float32, so that the count cannot overflow

    def with_batch(self, x: jax.Array) -> "Background":
        return Background(self.mean + (x.mean(0) - self.mean) * (1 / (self.batches + 1)), self.batches + 1)


Stats = dict[str, Standardizer | Background | Moments]
"""Running statistics, keyed by each leaf's position in the observation. Empty when nothing is normalised."""


def _is_one_hot_grid(leaf: Leaf) -> bool:
    return leaf.is_image and leaf.categories > 0


def _has_fixed_scale(leaf: Leaf) -> bool:
    """Whether the leaf holds flags, categories or pixels."""
    return bool(leaf.categories or leaf.top or leaf.dtype in ("bool", "uint8"))


def _is_scaled_picture(leaf: Leaf, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether the leaf is a grid of integer flags, or a screen, that is declared to lie within ±1."""
    is_picture = leaf.is_image and (leaf.dtype == "int8" or min(leaf.shape[:2]) >= SCREEN_SIDE)
    return is_picture and low.min() >= -1 and high.max() <= 1


def init_stats(spec: Spec, kind: ObsScale = "robust") -> Stats:
    stats = Stats()
    for index, leaf in enumerate(spec.leaves):
        if kind == "moments":
            if _is_one_hot_grid(leaf) or not (leaf.is_image or _has_fixed_scale(leaf)):
                stats[str(index)] = Moments.start(spec, leaf)
        elif _is_one_hot_grid(leaf):
            shape = (*leaf.shape[:-1], leaf.shape[-1] * leaf.categories)
            stats[str(index)] = Background(jnp.zeros(shape), jnp.zeros(()))
        elif not (_has_fixed_scale(leaf) or _is_scaled_picture(leaf, *spec.declared(index))):
            stats[str(index)] = Standardizer.start(*spec.declared(index))
    return stats


def from_arrays(arrays: dict[str, Any]) -> Standardizer | Background | Moments:
    """The statistics that have these fields."""
    return next(kind for kind in (Standardizer, Background, Moments) if {*kind._fields} == {*arrays})(**arrays)


def _as_floats(leaf: Leaf, raw: jax.Array, stats: Any) -> jax.Array:
    if _is_one_hot_grid(leaf):
        # An undeclared value is encoded as a multiple of the nearest declared value's code, so it stays distinct.
        index = raw.astype(jnp.float32) - leaf.start
        nearest = jnp.clip(jnp.floor(index), 0, leaf.categories - 1)
        multiple = 1 + jnp.abs(index - nearest)
        if isinstance(stats, Background):  # between -1 and 0, however far the value is
            multiple = jnp.where(multiple > 1, -2 / jnp.maximum(multiple, 2), 1)
        hot = jax.nn.one_hot(nearest.astype(jnp.int32), leaf.categories) * multiple[..., None]
        return hot.reshape(*raw.shape[:-1], -1)
    if leaf.categories:
        return jax.nn.one_hot(raw.astype(jnp.int32) - leaf.start, leaf.categories).reshape(*raw.shape[:-1], -1)
    x = raw.astype(jnp.float32)
    return x * (1 / (leaf.top or 255)) if leaf.top or leaf.dtype == "uint8" else x


def update_stats(spec: Spec, stats: Stats, obs: PyTree, tick: Any = 0) -> Stats:
    """Updates the running statistics with the observations [N, ...] at `tick`."""

    def updated(index: int, old: Any) -> Any:
        x = _as_floats(spec.leaves[index], jax.tree.leaves(obs)[index], old)
        return old.with_batch(x, tick) if isinstance(old, Standardizer) else old.with_batch(x)

    return {name: updated(int(name), old) for name, old in stats.items()}


def scale(spec: Spec, stats: Stats, obs: PyTree) -> PyTree:
    """Converts raw observations [B, ...] to scaled float32 inputs, with the same tree structure."""
    arrays, structure = jax.tree.flatten(obs)
    scaled = []
    for index, (leaf, raw) in enumerate(zip(spec.leaves, arrays, strict=True)):
        own: Any = stats.get(str(index))
        x = _as_floats(leaf, raw, own)
        if own is not None:
            x = x - own.mean if _is_one_hot_grid(leaf) else own(x)
        scaled.append(x)
    return jax.tree.unflatten(structure, scaled)

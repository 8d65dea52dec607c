"""From raw observations to network inputs: scaling, one-hot states and running normalisation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.spec import Leaf, PyTree, Spec

VARIANCE_FLOOR = 1e-6
CLIP = 10.0
WIDEST_BOUNDS = 1000.0  # beyond this, a declared bound is a stand-in for infinity
MOST_DEVIATIONS = 16.0  # loose bounds may shrink an input only this far


class Moments(NamedTuple):
    mean: jax.Array  # shaped as the leaf
    variance: jax.Array
    batches: jax.Array  # [] float32, so it cannot overflow
    middle: jax.Array  # of the declared bounds
    radius: jax.Array  # half their width, or 0 where there are none


Stats = dict[str, Moments]
"""By the position of the leaf in the observation. Empty when nothing is normalised."""


def is_normalised(leaf: Leaf) -> bool:
    """Binary, pixel and one-hot inputs already have a good scale."""
    return not (leaf.is_image or leaf.categories or leaf.top or leaf.dtype in ("bool", "uint8"))


def init_stats(spec: Spec) -> Stats:
    boxes = [
        ((low + high) / 2, (high - low) / 2) if max(-low, high) <= WIDEST_BOUNDS else (0, 0)
        for low, high in spec.bounds * spec.frame_stack
    ]

    def start(leaf: Leaf) -> Moments:
        box = np.array(boxes, np.float32).T if boxes else np.zeros((2, *leaf.shape), np.float32)
        return Moments(jnp.zeros(leaf.shape), jnp.ones(leaf.shape), jnp.zeros(()), *map(jnp.asarray, box))

    return {str(i): start(leaf) for i, leaf in enumerate(spec.leaves) if is_normalised(leaf)}


def update_stats(stats: Stats, obs: PyTree) -> Stats:
    """Folds in a batch [N, ...]. Every batch must be the same size."""

    def fold(old: Moments, x: jax.Array) -> Moments:
        x, share = x.astype(jnp.float32), 1 / (old.batches + 1)
        shift = x.mean(0) - old.mean
        variance = (1 - share) * (old.variance + share * shift**2) + share * x.var(0)
        return old._replace(mean=old.mean + share * shift, variance=variance, batches=old.batches + 1)

    leaves = jax.tree.leaves(obs)
    return {name: fold(moments, leaves[int(name)]) for name, moments in stats.items()}


def _normalise(x: jax.Array, moments: Moments) -> jax.Array:
    """Maps declared bounds to ±1, and otherwise standardises.

    Standardising a bounded input magnifies the little that an untrained agent has seen, and it then
    explores no further: MountainCar is never solved that way.
    """
    mean, variance, _, middle, radius = moments
    deviation = jnp.sqrt(jnp.maximum(variance, VARIANCE_FLOOR))
    width = jnp.clip(radius, deviation, MOST_DEVIATIONS * deviation)
    centre = jnp.where(radius > 0, jnp.clip(middle, mean - width, mean + width), mean)
    return jnp.clip((x - centre) / width, -CLIP, CLIP)


def scale(spec: Spec, stats: Stats, obs: PyTree) -> PyTree:
    """Float32 inputs in the structure of `obs`."""
    arrays, structure = jax.tree.flatten(obs)
    scaled = []
    for i, (leaf, raw) in enumerate(zip(spec.leaves, arrays, strict=True)):
        x = raw.astype(jnp.float32)
        if leaf.categories:
            x = jax.nn.one_hot(raw.astype(jnp.int32) - leaf.start, leaf.categories).reshape(*raw.shape[:-1], -1)
        elif leaf.top or leaf.dtype == "uint8":
            x = x * (1 / (leaf.top or 255))
        elif str(i) in stats:
            x = _normalise(x, stats[str(i)])
        scaled.append(x)
    return jax.tree.unflatten(structure, scaled)

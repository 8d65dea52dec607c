"""From raw observations to network inputs: scaling, one-hot states and running normalisation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.spec import Leaf, PyTree, Spec

VARIANCE_FLOOR = 1e-6
CLIP = 10.0


class Moments(NamedTuple):
    mean: jax.Array  # shaped as the leaf
    variance: jax.Array
    batches: jax.Array  # [] float32, so it cannot overflow


Stats = dict[str, Moments]
"""By the position of the leaf in the observation. Empty when nothing is normalised."""


def is_normalised(leaf: Leaf) -> bool:
    """Binary, pixel and one-hot inputs already have a good scale."""
    return not (leaf.is_image or leaf.categories or leaf.dtype in ("bool", "uint8"))


def init_stats(spec: Spec) -> Stats:
    return {
        str(i): Moments(jnp.zeros(leaf.shape), jnp.ones(leaf.shape), jnp.zeros(()))
        for i, leaf in enumerate(spec.leaves)
        if is_normalised(leaf)
    }


def update_stats(stats: Stats, obs: PyTree) -> Stats:
    """Folds in a batch [N, ...]. Every batch must be the same size."""

    def fold(old: Moments, x: jax.Array) -> Moments:
        x, share = x.astype(jnp.float32), 1 / (old.batches + 1)
        shift = x.mean(0) - old.mean
        variance = (1 - share) * (old.variance + share * shift**2) + share * x.var(0)
        return Moments(old.mean + share * shift, variance, old.batches + 1)

    leaves = jax.tree.leaves(obs)
    return {name: fold(moments, leaves[int(name)]) for name, moments in stats.items()}


def scale(spec: Spec, stats: Stats, obs: PyTree) -> PyTree:
    """Float32 inputs in the structure of `obs`."""
    arrays, structure = jax.tree.flatten(obs)
    scaled = []
    for i, (leaf, raw) in enumerate(zip(spec.leaves, arrays, strict=True)):
        x = raw.astype(jnp.float32)
        if leaf.categories:
            x = jax.nn.one_hot(raw, leaf.categories).reshape(len(raw), -1)
        elif leaf.dtype == "uint8":
            x = x * (1 / 255)
        elif str(i) in stats:
            mean, variance, _ = stats[str(i)]
            x = jnp.clip((x - mean) * jax.lax.rsqrt(jnp.maximum(variance, VARIANCE_FLOOR)), -CLIP, CLIP)
        scaled.append(x)
    return structure.unflatten(scaled)

"""From raw observations to network inputs: scaling, one-hot states and running normalisation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.spec import Leaf, PyTree, Spec

VARIANCE_FLOOR = 1e-6
CLIP = 10.0
WIDEST_BOUNDS = 1000.0  # beyond this, a declared bound is a stand-in for infinity
MOST_DEVIATIONS = 16.0  # however loose its bounds, an input is divided by at most this many standard deviations
MANY_FLAGS = 32  # from this many entries declared to lie in [0, 1], a vector is taken to hold one-hot codes
AS_GIVEN = -1.0  # the `radius` that marks a one-hot entry, which is not scaled


class Moments(NamedTuple):
    mean: jax.Array  # shaped as the network's input
    variance: jax.Array
    batches: jax.Array  # [] the count of batches, in float32 so that it cannot overflow
    middle: jax.Array  # the midpoint of the declared bounds
    radius: jax.Array  # half the width of the bounds; 0 if there are none; or `AS_GIVEN`


Stats = dict[str, Moments]
"""Running moments, keyed by each leaf's position in the observation. Empty when nothing is normalised."""


def is_normalised(leaf: Leaf) -> bool:
    """Whether the leaf needs normalising. Binary, pixel and one-hot inputs already have a good scale."""
    return not (leaf.is_image or leaf.categories or leaf.top or leaf.dtype in ("bool", "uint8"))


def is_centred(leaf: Leaf) -> bool:
    """Whether the leaf is a one-hot grid. Most of a grid never changes, so subtracting its mean leaves what moves."""
    return leaf.is_image and leaf.categories > 0


def _as_floats(leaf: Leaf, raw: jax.Array) -> jax.Array:
    if is_centred(leaf):
        # An undeclared value is encoded as a multiple of the nearest declared value's code, so it stays distinct.
        index = raw.astype(jnp.float32) - leaf.start
        nearest = jnp.clip(jnp.floor(index), 0, leaf.categories - 1)
        hot = jax.nn.one_hot(nearest.astype(jnp.int32), leaf.categories) * (1 + jnp.abs(index - nearest))[..., None]
        return hot.reshape(*raw.shape[:-1], -1)
    if leaf.categories:
        return jax.nn.one_hot(raw.astype(jnp.int32) - leaf.start, leaf.categories).reshape(*raw.shape[:-1], -1)
    x = raw.astype(jnp.float32)
    return x * (1 / (leaf.top or 255)) if leaf.top or leaf.dtype == "uint8" else x


def _middle_and_radius(low: float, high: float, has_many_flags: bool) -> tuple[float, float]:
    """The middle and radius of one entry's bounds.

    One-hot flags are not scaled: mapped to ±1, the many that are off would be -1 and drown the few that are on.
    """
    if has_many_flags and (low, high) == (0, 1):
        return 0, AS_GIVEN
    return ((low + high) / 2, (high - low) / 2) if max(-low, high) <= WIDEST_BOUNDS else (0, 0)


def init_stats(spec: Spec) -> Stats:
    has_many_flags = spec.bounds.count((0, 1)) >= MANY_FLAGS
    boxes = [_middle_and_radius(low, high, has_many_flags) for low, high in spec.bounds * spec.frame_stack]

    def start(leaf: Leaf) -> Moments:
        shape = (*leaf.shape[:-1], leaf.shape[-1] * (leaf.categories or 1))
        box = np.array(boxes, np.float32).T if boxes else np.zeros((2, *shape), np.float32)
        return Moments(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()), *map(jnp.asarray, box))

    return {str(i): start(leaf) for i, leaf in enumerate(spec.leaves) if is_normalised(leaf) or is_centred(leaf)}


def update_stats(spec: Spec, stats: Stats, obs: PyTree) -> Stats:
    """Updates the running moments with a batch of observations [N, ...]. Every batch must be the same size."""

    def fold(old: Moments, x: jax.Array) -> Moments:
        share = 1 / (old.batches + 1)
        shift = x.mean(0) - old.mean
        variance = (1 - share) * (old.variance + share * shift**2) + share * x.var(0)
        return old._replace(mean=old.mean + share * shift, variance=variance, batches=old.batches + 1)

    arrays = list(map(_as_floats, spec.leaves, jax.tree.leaves(obs)))
    return {name: fold(moments, arrays[int(name)]) for name, moments in stats.items()}


def _normalise(x: jax.Array, moments: Moments) -> jax.Array:
    """Maps declared bounds to ±1, and otherwise standardises.

    Standardising a bounded input magnifies the little that an untrained agent has seen, and it then
    explores no further: MountainCar is never solved that way.
    """
    mean, variance, _, middle, radius = moments
    deviation = jnp.sqrt(jnp.maximum(variance, VARIANCE_FLOOR))
    width = jnp.clip(radius, deviation, MOST_DEVIATIONS * deviation)
    centre = jnp.where(radius > 0, jnp.clip(middle, mean - width, mean + width), mean)
    return jnp.clip(jnp.where(radius == AS_GIVEN, x, (x - centre) / width), -CLIP, CLIP)


def scale(spec: Spec, stats: Stats, obs: PyTree) -> PyTree:
    """Converts raw observations [B, ...] to scaled float32 inputs, with the same tree structure."""
    arrays, structure = jax.tree.flatten(obs)
    scaled = []
    for i, (leaf, raw) in enumerate(zip(spec.leaves, arrays, strict=True)):
        x = _as_floats(leaf, raw)
        if moments := stats.get(str(i)):
            x = x - moments.mean if is_centred(leaf) else _normalise(x, moments)
        scaled.append(x)
    return jax.tree.unflatten(structure, scaled)

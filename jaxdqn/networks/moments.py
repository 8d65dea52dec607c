"""`obs_scale = "moments"`: plain running moments, which runs from before 0.8.0 were trained with."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.spec import Leaf, Spec

VARIANCE_FLOOR = 1e-6
CLIP = 10.0
WIDEST_BOUNDS = 1000.0  # beyond this, a declared bound is a stand-in for infinity
MOST_DEVIATIONS = 16.0  # however loose its bounds, an input is divided by at most this many standard deviations
MANY_FLAGS = 32  # from this many entries declared to lie in [0, 1], a vector is taken to hold one-hot codes
AS_GIVEN = -1.0  # the `radius` that marks a one-hot entry, which is not scaled


def _middle_and_radius(low: float, high: float, has_many_flags: bool) -> tuple[float, float]:
    if has_many_flags and (low, high) == (0, 1):
        return 0, AS_GIVEN
    return ((low + high) / 2, (high - low) / 2) if max(-low, high) <= WIDEST_BOUNDS else (0, 0)


class Moments(NamedTuple):
    mean: jax.Array  # shaped as the network's input
    variance: jax.Array
    batches: jax.Array  # [] the count of batches, in float32 so that it cannot overflow
    middle: jax.Array  # the midpoint of the declared bounds
    radius: jax.Array  # half the width of the bounds; 0 if there are none; or `AS_GIVEN`

    @classmethod
    def start(cls, spec: Spec, leaf: Leaf) -> "Moments":
        has_many_flags = spec.bounds.count((0, 1)) >= MANY_FLAGS
        boxes = [_middle_and_radius(low, high, has_many_flags) for low, high in spec.bounds * spec.frame_stack]
        shape = (*leaf.shape[:-1], leaf.shape[-1] * (leaf.categories or 1))
        box = np.array(boxes, np.float32).T if boxes else np.zeros((2, *shape), np.float32)
        return cls(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()), *map(jnp.asarray, box))

    def with_batch(self, x: jax.Array) -> "Moments":
        """Updates the moments with `x` [N, ...]. Every batch must be the same size."""
        share = 1 / (self.batches + 1)
        shift = x.mean(0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * x.var(0)
        return self._replace(mean=self.mean + share * shift, variance=variance, batches=self.batches + 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps declared bounds to ±1, and otherwise standardises."""
        mean, variance, _, middle, radius = self
        deviation = jnp.sqrt(jnp.maximum(variance, VARIANCE_FLOOR))
        width = jnp.clip(radius, deviation, MOST_DEVIATIONS * deviation)
        centre = jnp.where(radius > 0, jnp.clip(middle, mean - width, mean + width), mean)
        return jnp.clip(jnp.where(radius == AS_GIVEN, x, (x - centre) / width), -CLIP, CLIP)

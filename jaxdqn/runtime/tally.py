"""Sums of the metrics since the last row. They live on the device, so that a chunk can end anywhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

COLLECTS, LEARNS = "#collects", "#learns"
"""Tallied beside the metrics, to count the iterations that each was summed over."""


class Tally(NamedTuple):
    """With Kahan compensation, so that long windows stay exact."""

    total: jax.Array  # [metrics]
    error: jax.Array  # [metrics]

    @classmethod
    def empty(cls, size: int) -> "Tally":
        return cls(jnp.zeros(size, jnp.float32), jnp.zeros(size, jnp.float32))

    def cleared_if(self, condition: jax.Array) -> "Tally":
        return Tally(jnp.where(condition, 0, self.total), jnp.where(condition, 0, self.error))

    def add(self, values: jax.Array) -> "Tally":
        values = values - self.error
        total = self.total + values
        return Tally(total, jnp.where(jnp.isfinite(total), total - self.total - values, 0))

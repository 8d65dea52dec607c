"""Sums of the metrics since the last logged row. They stay on the device, so that a chunk can end at any iteration."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

COLLECTS, LEARNS = "#collects", "#learns"
"""Counters, tallied with the metrics, of the iterations that collected and that learned. Means divide by them."""


class Tally(NamedTuple):
    """Running sums with Kahan compensation, which keeps long sums accurate in float32."""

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

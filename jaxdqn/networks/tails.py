"""Values beyond the extent of the usual returns, under `value_scale = "robust"`.

A network's output is linear in the value up to the extent, and nearly logarithmic beyond it. So it resolves large
values to the same few percent as small ones. Everything here is in the unit of `units`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.networks.kernels.derivatives import kernel
from jaxdqn.networks.units import OUTPUT_AT_EXTENT

SQUARINGS = 6
POWER = 2**SQUARINGS
"""(1 + x / POWER) to this power stands in for exp(x), and is cheaper."""
MOST_EXCESS = 64.0
"""An output counts up to this many extents beyond the first. Values then stay finite, within 1e19 extents."""


class Tails(NamedTuple):
    """What a run knows of its outlying rewards. Index 0 is for negative ones, and 1 for positive."""

    extent: jax.Array  # [2] how far an automatic support must reach, counting the outliers that recur
    error_limit: jax.Array  # [2] the largest TD error that is learned in full, in the network's outputs
    are_far: jax.Array  # [2] whether outliers recur that are far beyond the usual returns
    reward_sizes: jax.Array  # the packed statistics behind these, for a run that starts from these weights

    @classmethod
    def empty(cls, reward_sizes: jax.Array) -> "Tails":
        return cls(jnp.zeros(2), jnp.full(2, jnp.inf, jnp.float32), jnp.zeros(2, bool), reward_sizes)


def _excess(output: jax.Array) -> jax.Array:
    return jnp.clip(jnp.abs(output) * (1 / OUTPUT_AT_EXTENT) - 1, 0, MOST_EXCESS)


def _growth(output: jax.Array) -> jax.Array:
    """How many extents the value of `output` is, but at least 1. That is also about the slope of `expanded`."""
    growth = 1 + _excess(output) * (1 / POWER)
    for _ in range(SQUARINGS):
        growth *= growth
    return growth


def expanded(output: jax.Array) -> jax.Array:
    """The value that a network's `output` stands for."""
    return jnp.clip(output, -OUTPUT_AT_EXTENT, OUTPUT_AT_EXTENT) * _growth(output)


def slope_at(value: jax.Array) -> jax.Array:
    """About how much `value` changes when the network's output changes by 1."""
    return jnp.maximum(jnp.abs(value) * (1 / OUTPUT_AT_EXTENT), 1)


def compressed(value: jax.Array) -> jax.Array:
    """The inverse of `expanded`."""
    excess = POWER * (jnp.exp(jnp.log(slope_at(value)) * (1 / POWER)) - 1)
    return jnp.clip(value, -OUTPUT_AT_EXTENT, OUTPUT_AT_EXTENT) * (1 + excess)


def smoothing_bias(output: jax.Array, deviation: jax.Array) -> jax.Array:
    """What to subtract from `output`, so that a normal distribution around it has the mean `expanded(output)`."""
    curvature = (POWER - 1) / (POWER + _excess(output)) / OUTPUT_AT_EXTENT  # the second derivative over the first
    share_in_tail = jnp.clip(0.5 + (jnp.abs(output) - OUTPUT_AT_EXTENT) / (3 * deviation), 0, 1)
    return jnp.sign(output) * share_in_tail * curvature * deviation**2 / 2


def expanded_for_learning(output: jax.Array, is_squared: bool, error_limit: jax.Array) -> jax.Array:
    """`expanded(output)` for outputs [B, ...], with a gradient that weighs large values no more than small ones.

    The true gradient grows with the slope, or with its square if the loss `is_squared`, so it is divided by that. The
    divisor depends on the prediction alone, and not on the target, so a squared loss still learns the mean.
    """

    def forward(output: jax.Array, error_limit: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        return expanded(output), (_growth(output), error_limit)

    def backward(saved: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
        slope, error_limit = saved
        # The loss is a mean over the batch. A positive gradient comes from a target below the prediction.
        below, above = error_limit / len(gradient)
        return jnp.clip(gradient / slope if is_squared else gradient, -above, below), jnp.zeros_like(error_limit)

    return kernel(lambda output, _: expanded(output), forward, backward)(output, error_limit)

"""The unit in which a network predicts values, which makes learning independent of the scale of rewards.

A run tracks `extent` [2]: how far below and above 0 its returns are known to reach. It starts at zeros.
"""

from typing import Any

import jax
import jax.numpy as jnp

OUTPUT_AT_EXTENT = 10.0
"""The network's output for a return as large as the extent. Adam's steps are small beside it, yet soon reach it."""


def both_signs(x: jax.Array) -> jax.Array:
    """Stacks `-x` and `x` on a new first axis: how far each entry lies below 0, and above."""
    return jnp.stack([-x, x])


def unit_of(extent: jax.Array) -> jax.Array:
    """The value that an output of 1 stands for. It is 1 until the first reward, when all returns are 0 in any unit."""
    return jnp.where(extent.any(), extent.max() / OUTPUT_AT_EXTENT, 1)


def reach(extent: jax.Array) -> jax.Array:
    """How far [2] an automatic support reaches below and above 0: the extent, but at least one unit."""
    return jnp.maximum(jnp.where(extent.any(), extent, jnp.array([0, OUTPUT_AT_EXTENT])), unit_of(extent))


def in_units(reward: jax.Array, extent: jax.Array) -> jax.Array:
    """Divides `reward` by the unit. A reward beyond the extent is clipped to the extent."""
    return OUTPUT_AT_EXTENT * reward / jnp.where(reward == 0, 1, jnp.maximum(extent.max(), jnp.abs(reward)))


def is_automatic(reward_scale: Any) -> bool:
    return isinstance(reward_scale, str)


def fixed_scale(reward_scale: Any) -> Any:
    """The factor on rewards. It is 1 for an automatic scale, which changes the network's unit instead."""
    return 1.0 if is_automatic(reward_scale) else reward_scale

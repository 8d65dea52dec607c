"""The unit in which a network predicts, so that the unit of reward does not matter.

A run keeps the `extent` of its returns: the largest size that they are known to reach, or 0 before the first reward.
"""

from typing import Any

import jax
import jax.numpy as jnp

OUTPUT_AT_EXTENT = 10.0
"""The output for a return as large as the extent. Adam's steps are small beside that, yet soon reach it."""


def reach(extent: jax.Array) -> jax.Array:
    """The extent, or a stand-in while there is none. All returns are 0 then, so nothing learned depends on it."""
    return jnp.where(extent > 0, extent, OUTPUT_AT_EXTENT)


def unit_of(extent: jax.Array) -> jax.Array:
    return reach(extent) / OUTPUT_AT_EXTENT


def in_units(reward: jax.Array, extent: jax.Array) -> jax.Array:
    """A reward that the extent does not cover yet counts as the extent."""
    return OUTPUT_AT_EXTENT * reward / jnp.where(reward == 0, 1, jnp.maximum(extent, jnp.abs(reward)))


def fixed_scale(reward_scale: Any) -> Any:
    """What rewards are multiplied by. An automatic scale leaves them alone, and changes the network's unit."""
    return 1.0 if isinstance(reward_scale, str) else reward_scale

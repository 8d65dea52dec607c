"""The unit in which a network predicts, so that the unit of reward does not matter.

A run keeps the `extent` of its returns: [2] how far below and above 0 they are known to reach. It begins at zeros.
"""

from typing import Any

import jax
import jax.numpy as jnp

OUTPUT_AT_EXTENT = 10.0
"""The output for a return as large as the extent. Adam's steps are small beside that, yet soon reach it."""


def unit_of(extent: jax.Array) -> jax.Array:
    """It is 1 until the first reward. All returns are 0 till then, so nothing that is learned depends on it."""
    return jnp.where(extent.any(), extent.max() / OUTPUT_AT_EXTENT, 1)


def reach(extent: jax.Array) -> jax.Array:
    """[2] how far an automatic support goes below and above 0: the extent, but a unit at least."""
    return jnp.maximum(jnp.where(extent.any(), extent, jnp.array([0, OUTPUT_AT_EXTENT])), unit_of(extent))


def in_units(reward: jax.Array, extent: jax.Array) -> jax.Array:
    """A reward that the extent does not cover yet counts as the extent."""
    return OUTPUT_AT_EXTENT * reward / jnp.where(reward == 0, 1, jnp.maximum(extent.max(), jnp.abs(reward)))


def is_automatic(reward_scale: Any) -> bool:
    return isinstance(reward_scale, str)


def fixed_scale(reward_scale: Any) -> Any:
    """What rewards are multiplied by. An automatic scale leaves them alone, and changes the network's unit."""
    return 1.0 if is_automatic(reward_scale) else reward_scale

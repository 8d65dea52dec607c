"""A wide sum tree. Every sum is recomputed from its children, so it cannot drift."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.replay.storage import take

FAN = 16

Tree = list[jax.Array]
"""Levels from the leaves up, each [nodes, FAN] and padded with zeros. The last has one node."""


def init(size: int) -> Tree:
    levels: Tree = []
    while not levels or size > 1:
        size = -(-size // FAN)
        levels.append(jnp.zeros((size, FAN)))
    return levels


def _set(level: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    return level.reshape(-1).at[index].set(values, mode="promise_in_bounds").reshape(level.shape)


def assign(tree: Tree, index: jax.Array, values: jax.Array) -> Tree:
    """Sets leaves [B]. An index that repeats takes its largest value, whatever the order of writes."""
    cleared = _set(tree[0], index, jnp.zeros_like(values)).reshape(-1)
    levels = [cleared.at[index].max(values, mode="promise_in_bounds").reshape(tree[0].shape)]
    for level in tree[1:]:
        index = index // FAN
        levels.append(_set(level, index, take(levels[-1], index).sum(-1)))
    return levels


def fill(tree: Tree, start: jax.Array, count: int, value: jax.Array) -> Tree:
    """Sets `count` leaves in a row to `value`, with one contiguous write a level."""
    levels, values = [], jnp.full(count, value)
    for level in tree:
        level = lax.dynamic_update_slice_in_dim(level.reshape(-1), values, start, axis=0).reshape(level.shape)
        levels.append(level)
        nodes = min((len(values) + FAN - 2) // FAN + 1, len(level))
        start = jnp.minimum(start // FAN, len(level) - nodes)
        values = lax.dynamic_slice_in_dim(level, start, nodes).sum(-1)
    return levels


def find(tree: Tree, share: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leaves [B] at which the cumulative sum passes `share` [B] of the total, and their values."""
    remaining, index = share * tree[-1].sum(), jnp.zeros(len(share), jnp.int32)
    earlier = jnp.triu(jnp.ones((FAN, FAN)), 1)
    for level in reversed(tree):
        children = take(level, index)
        starts = jnp.matmul(children, earlier, precision="highest")
        # The last child that starts early enough and is not empty: rounding can never pick an empty one.
        child = jnp.max(
            jnp.where((starts <= remaining[:, None]) & (children > 0), jnp.arange(FAN), 0), axis=-1
        )
        remaining = remaining - take(starts.reshape(-1), jnp.arange(len(share)) * FAN + child)
        index = index * FAN + child
    return index, take(tree[0].reshape(-1), index)

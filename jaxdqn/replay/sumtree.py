"""A wide sum tree. Every sum is recomputed from its children, so it cannot drift."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.replay.storage import overwrite, take

FAN = 16

Tree = list[jax.Array]
"""Levels from the leaves up, each flat and padded with zeros to a multiple of FAN. The last has FAN entries."""


def init(size: int) -> Tree:
    levels: Tree = []
    while not levels or size > 1:
        size = -(-size // FAN)
        levels.append(jnp.zeros(size * FAN))
    return levels


def _children(level: jax.Array, parent: jax.Array) -> jax.Array:
    """[B, FAN] the entries of `level` under each of `parent` [B]."""
    axes = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    return lax.gather(level, parent[:, None] * FAN, axes, (FAN,), mode="promise_in_bounds")


def _set(level: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """Writes non-negative `values` by `min` then `max`. For `set`, a deterministic GPU would sort the indexes."""
    return level.at[index].min(0, mode="promise_in_bounds").at[index].max(values, mode="promise_in_bounds")


def assign(tree: Tree, index: jax.Array, values: jax.Array) -> Tree:
    """Sets leaves [B]. An index that repeats takes its largest value, whatever the order of writes."""
    levels = [_set(tree[0], index, values)]
    for level in tree[1:]:
        index = index // FAN
        levels.append(_set(level, index, _children(levels[-1], index).sum(-1)))
    return levels


def fill(tree: Tree, start: jax.Array, count: int, value: jax.Array) -> Tree:
    """Sets `count` consecutive leaves to `value`, with one contiguous write per level."""
    levels, values = [], jnp.full(count, value)
    for level in tree:
        levels.append(overwrite(level, values, start))
        nodes = min((len(values) + FAN - 2) // FAN + 1, len(level) // FAN)
        start = jnp.minimum(start // FAN, len(level) // FAN - nodes)
        values = _children(levels[-1], start + jnp.arange(nodes)).sum(-1)
    return levels


def find(tree: Tree, share: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leaves [B] at which the cumulative sum passes `share` [B] of the total, and their values."""
    remaining, index = share * tree[-1].sum(), jnp.zeros(len(share), jnp.int32)
    earlier, rows = jnp.triu(jnp.ones((FAN, FAN)), 1), jnp.arange(len(share)) * FAN
    for level in reversed(tree):
        children = _children(level, index)
        starts = jnp.matmul(children, earlier, precision="highest")
        # Take the last non-empty child that starts at or before `remaining`, so rounding never picks an empty one.
        child = jnp.max(jnp.where((starts <= remaining[:, None]) & (children > 0), jnp.arange(FAN), 0), axis=-1)
        remaining = remaining - take(starts.reshape(-1), rows + child)
        index = index * FAN + child
    return index, take(children.reshape(-1), rows + child)

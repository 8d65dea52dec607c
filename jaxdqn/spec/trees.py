"""Helpers for trees of arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

PyTree = Any


Metrics = dict[str, jax.Array]


def labels_of(path: Sequence[Any]) -> tuple[Any, ...]:
    """A path in one of JAX's trees, as plain keys, positions and attribute names."""
    return tuple(getattr(entry, entry.__match_args__[0]) for entry in path)


def paths_of(structure: Any) -> list[tuple[Any, ...]]:
    tree = structure.unflatten(range(structure.num_leaves))
    return [labels_of(path) for path, _ in jax.tree.leaves_with_path(tree)]


def stack_frames(frames: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis=-1), *frames)


def where(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where` over trees, with `condition` ([] or [N]) aligned to each leaf's leading axis."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)

    return jax.tree.map(pick, if_true, if_false)


def merge_leading(tree: PyTree) -> PyTree:
    """Reshapes each leaf from [T, B, ...] to [T·B, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)

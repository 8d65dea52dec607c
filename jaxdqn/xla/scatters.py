"""Avoids the sort that deterministic mode adds to each `x.at[indexes].set(values)` on a GPU.

XLA sorts the indexes of a whole wave to decide which of two writes to one place wins. An environment makes only a few
writes at a time, so comparing each with the later ones is enough. The last write wins, as it does on a CPU.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxdqn.xla import loops

MOST_WRITES = 64
"""The most writes in a scatter that is rewritten. Comparisons grow quadratically, so larger ones keep XLA's sort."""


def _write_axes(indexes: Any, numbers: lax.ScatterDimensionNumbers) -> list[int]:
    """The axes of `indexes` [..., D] that count writes to the same array, as opposed to those that `vmap` added."""
    return [axis for axis in range(indexes.ndim - 1) if axis not in numbers.scatter_indices_batching_dims]


def _scatter_last(x: jax.Array, indexes: jax.Array, values: jax.Array, numbers: Any) -> jax.Array:
    axes = _write_axes(indexes, numbers)
    in_front = jnp.moveaxis(indexes, axes, range(len(axes)))
    writes = lax.collapse(in_front[None], 0, len(axes) + 1)  # [K, ..., D]
    order = jnp.arange(len(writes)).reshape(-1, *[1] * (writes.ndim - 1))
    is_same_place = (writes[:, None] == writes).all(-1, keepdims=True)  # [K, K, ..., 1]
    is_overwritten = (is_same_place & (order[:, None] < order)).any(1)
    kept = jnp.where(is_overwritten, -1, writes).reshape(in_front.shape)  # a write out of bounds is dropped
    return lax.scatter(x, jnp.moveaxis(kept, range(len(axes)), axes), values, numbers, unique_indices=True, mode="drop")


def _without_sort(equation: Any) -> Any:
    if equation.primitive.name != "scatter" or equation.params["unique_indices"]:
        return equation
    numbers, arguments = equation.params["dimension_numbers"], [var.aval for var in equation.invars]
    indexes = arguments[1]
    can_compare = (
        0 < math.prod(indexes.shape[axis] for axis in _write_axes(indexes, numbers)) <= MOST_WRITES
        and equation.params["update_jaxpr"] is None  # `.apply` is the same primitive, with a function
        and jnp.issubdtype(indexes.dtype, jnp.signedinteger)
        and equation.params["mode"] != lax.GatherScatterMode.CLIP  # where unequal indexes may mean one place
        and set(numbers.scatter_dims_to_operand_dims) <= set(numbers.inserted_window_dims)  # no windows overlap in part
    )
    if not can_compare:
        return equation
    (call,) = jax.make_jaxpr(jax.jit(functools.partial(_scatter_last, numbers=numbers)))(*arguments).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def without_sorts(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that each small scatter has unique indexes, and so needs no sort."""

    def replayed(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = jaxpr_as_fun(loops.rewritten(traced, _without_sort))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return replayed

"""Resets the environments whose episodes have ended. N is the number of environments.

A cheap reset is computed for every environment at every step, and kept where it is needed. A costly reset is computed
only where it is needed. Both use the same key for a given step and environment, so they start the same episode.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jaxdqn.spec import PyTree
from jaxdqn.spec.trees import where
from jaxdqn.xla.loops import unrolled

Reset = Callable[[jax.Array], PyTree]
"""A function from one key to one environment's observation and state."""

_COSTLY = 3000  # operations. Below this, a loop over the ended episodes costs more than it saves
_HASH_COST = 50  # operations for each random word
_LOOP_GUESS = 32  # iterations of a loop whose length depends on the data
_MAX_UNROLLED = 128


def cost(jaxpr: Any) -> int:
    """Estimates the number of scalar operations in a jaxpr."""
    total = 0
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, sum(map(cost, jaxprs_in_params(equation.params)))
        written = sum(math.prod(var.aval.shape) for var in equation.outvars)
        if inner:
            total += inner * (equation.params["length"] if name == "scan" else _LOOP_GUESS if name == "while" else 1)
        elif name in ("random_bits", "random_split", "random_fold_in", "threefry2x32"):
            total += written * _HASH_COST
        elif name not in ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "stop_gradient"):
            total += written
    return total


def is_costly(reset: Any, step: Any) -> bool:
    """Whether `reset` costs too much to compute at every step. Both arguments are jaxprs."""
    return cost(reset) > max(_COSTLY, cost(step) // 2)


def everywhere(reset: Reset, keys: jax.Array, ended: jax.Array, current: PyTree) -> PyTree:
    return where(ended, jax.vmap(reset)(keys), current)


@jax.custom_batching.custom_vmap
def _max_over_runs(count: jax.Array) -> jax.Array:
    """Returns the maximum over all vectorised runs. A branch on a batched value would execute both sides."""
    return count


@_max_over_runs.def_vmap
def _max_over_runs_batched(size: int, is_batched: Any, count: jax.Array) -> tuple[jax.Array, bool]:
    return _max_over_runs(count.max()), False


def _nth_ended(ended: jax.Array, ranks: jax.Array) -> jax.Array:
    """Returns the indexes [K] of the ended environments with the 0-based `ranks` [K], or N where too few ended."""
    return jnp.sum(jnp.cumsum(ended) <= ranks[:, None], axis=1)


def _in_a_loop(reset: Reset, keys: jax.Array, ended: jax.Array, current: PyTree) -> PyTree:
    """The CPU path: loops over the ended environments, and resets a few at a time in place."""
    size = -(-len(ended) // 64)

    def some(turn: jax.Array, current: PyTree) -> PyTree:
        index = _nth_ended(ended, turn * size + jnp.arange(size))
        fresh = jax.vmap(reset)(keys[jnp.minimum(index, len(ended) - 1)])
        return jax.tree.map(lambda old, new: old.at[index].set(new, mode="drop"), current, fresh)

    return lax.fori_loop(0, -(-_max_over_runs(ended.sum()) // size), some, current)


def _in_a_branch(reset: Reset, keys: jax.Array, ended: jax.Array, current: PyTree) -> PyTree:
    """The accelerator path: resets none, a few or all environments, in a branch.

    Loops in `reset` are unrolled, since a CUDA graph can branch without the host only if the branch has no loop.
    """
    traced, shapes = jax.make_jaxpr(reset, return_shape=True)(keys[0])
    straight, size = jaxpr_as_fun(unrolled(traced, _MAX_UNROLLED)), min(len(ended), max(4, len(ended) // 16))

    def one(key: jax.Array) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(shapes), straight(key))

    def few(current: PyTree) -> PyTree:
        fresh = jax.vmap(one)(keys[jnp.minimum(_nth_ended(ended, jnp.arange(size)), len(ended) - 1)])
        rank = jnp.clip(jnp.cumsum(ended) - 1, 0, size - 1)
        return where(ended, jax.tree.map(lambda x: x[rank], fresh), current)

    count = _max_over_runs(ended.sum())
    branches = [lambda current: current, few, lambda current: everywhere(one, keys, ended, current)]
    return lax.switch((count > 0).astype(jnp.int32) + (count > size), branches[: 2 + (size < len(ended))], current)


def where_ended(reset: Reset, keys: jax.Array, ended: jax.Array, current: PyTree) -> PyTree:
    return lax.platform_dependent(
        current,
        cpu=lambda current: _in_a_loop(reset, keys, ended, current),
        default=lambda current: _in_a_branch(reset, keys, ended, current),
    )

"""Loops for accelerators, where each kernel costs a launch, and each trip of a `while` loop a wait on the host."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Var, jaxpr_as_fun, jaxprs_in_params

PyTree = Any
Sums = dict[str, jax.Array]
Body = Callable[[PyTree, jax.Array], tuple[PyTree, PyTree]]
"""A loop body: maps a carry and the clock (the loop's counter) to the next carry and an output."""

BLOCK = 32
"""The steps that an accelerator takes between two waits on the host."""

MOST_AHEAD = 2**16
"""The most elements in an array that is computed ahead of its step."""

_MOST_UNROLLED = 8


def rewritten(item: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to every equation of a jaxpr, including those of nested jaxprs."""
    if isinstance(item, ClosedJaxpr) and item.jaxpr is not item:
        return item.replace(jaxpr=rewritten(item.jaxpr, change))
    if type(item) is tuple:
        return tuple(rewritten(part, change) for part in item)
    if not hasattr(item, "eqns"):
        return item

    def visit(equation: Any) -> Any:
        return change(equation.replace(params={name: rewritten(x, change) for name, x in equation.params.items()}))

    return item.replace(eqns=list(map(visit, item.eqns)))


def unrolled(trace: Any, longest: int) -> Any:
    """Fully unrolls each scan of up to `longest` trips in a jaxpr."""

    def unroll(equation: Any) -> Any:
        if equation.primitive.name != "scan" or equation.params["length"] > longest:
            return equation
        return equation.replace(params=equation.params | {"unroll": max(equation.params["length"], 1)})

    return rewritten(trace, unroll)


def _variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def nbytes(tree: PyTree) -> int:
    """The total bytes of a tree of arrays, or of shapes with dtypes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _must_wait(equation: Any) -> bool:
    """Whether an equation cannot be computed ahead: it is unsafe to batch, or to run for a step that is never taken."""
    if equation.effects or equation.primitive.name in ("pure_callback", "ffi_call", "while"):
        return True
    return any(_must_wait(inner) for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns)


def _is_worth_keeping(equation: Any, most: int) -> bool:
    written = [math.prod(var.aval.shape) for var in equation.outvars]
    repeats = equation.primitive.name == "broadcast_in_dim" and written[0] > math.prod(equation.invars[0].aval.shape)
    return max(written, default=0) <= most and not repeats


class Split(NamedTuple):
    """A loop body in two parts. `ahead` computes what depends only on the clock: keys, random numbers, schedules."""

    ahead: Callable[[PyTree, jax.Array], list[jax.Array]]  # takes the carry and one clock
    rest: Callable[[PyTree, list[jax.Array]], tuple[PyTree, PyTree]]  # takes the carry and `ahead`'s result
    ahead_bytes: int  # the size of `ahead`'s result for one clock
    has_effects: bool


def split(body: Body, carry: PyTree, most_ahead: int, longest_unrolled: int = 0) -> Split:
    """Splits `body` into a `Split`. A leaf of the carry that `body` never changes, such as a seed, is a constant."""
    traced, shapes = jax.make_jaxpr(body, return_shape=True)(carry, jnp.int32(0))
    traced = unrolled(traced, longest_unrolled) if longest_unrolled else traced
    jaxpr = traced.jaxpr
    *carried, clock = jaxpr.invars
    changing = {old for old, new in zip(carried, jaxpr.outvars, strict=False) if old is not new}
    timed, early, late = {clock}, [], []
    for equation in jaxpr.eqns:
        inputs = _variables(equation.invars)
        is_timed = not timed.isdisjoint(inputs)
        if (
            _must_wait(equation)
            or not changing.isdisjoint(inputs)
            or (is_timed and not _is_worth_keeping(equation, most_ahead))
        ):
            changing.update(equation.outvars)
            late.append(equation)
        elif is_timed:
            timed.update(equation.outvars)
            early.append(equation)
        else:  # a constant, which either part may need
            early.append(equation)
            late.append(equation)
    needed = _variables([*(var for equation in late for var in equation.invars), *jaxpr.outvars])
    kept = [var for var in dict.fromkeys(needed) if var in timed]

    def part(**changes: Any) -> Callable[..., list[jax.Array]]:
        return jaxpr_as_fun(traced.replace(jaxpr=jaxpr.replace(**changes)))

    first, second = part(eqns=early, outvars=kept, effects=set()), part(eqns=late, invars=[*carried, *kept])
    return Split(
        lambda carry, clock: first(*jax.tree.leaves(carry), clock),
        lambda carry, known: jax.tree.unflatten(jax.tree.structure(shapes), second(*jax.tree.leaves(carry), *known)),
        nbytes([var.aval for var in kept]),
        any(equation.effects for equation in late),
    )


def summed(
    body: Callable[[PyTree, Any], tuple[PyTree, Sums]], carry: PyTree, xs: Any, length: int
) -> tuple[PyTree, Sums]:
    """`lax.scan`, with each named output summed over the trips. The sums share one vector, so one kernel adds them."""
    body = jax.jit(body)  # traced once, both for the names of its outputs and for the loop
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    names = list(body.eval_shape(carry, one)[1])

    def step(both: tuple[PyTree, jax.Array], x: Any) -> tuple[tuple[PyTree, jax.Array], None]:
        carry, outputs = body(both[0], x)
        return (carry, both[1] + jnp.array([outputs[name] for name in names], jnp.float32)), None

    (carry, sums), _ = lax.scan(step, (carry, jnp.zeros(len(names), jnp.float32)), xs, length)
    return carry, dict(zip(names, sums, strict=True))


def over_clocks(body: Body, carry: PyTree, clocks: jax.Array) -> tuple[PyTree, Sums]:
    """`summed` over `clocks` [T], with the random numbers of all its steps drawn at once."""
    parts = split(body, carry, MOST_AHEAD)
    return summed(parts.rest, carry, jax.vmap(parts.ahead, (None, 0))(carry, clocks.astype(jnp.int32)), len(clocks))


class Blocks(NamedTuple):
    """The options of `in_blocks` for one platform."""

    length: int
    is_fixed: bool  # every block makes all its trips, so that the loop never waits on the host for its condition
    most_ahead: int


def blocks_for(platform: str, steps_a_trip: int) -> Blocks:
    """The `Blocks` for a platform.

    A CPU draws only small arrays ahead. That saves many small RNG loops, and large arrays would leave its cache.
    """
    length = -(-BLOCK // steps_a_trip)
    return Blocks(length, False, min(MOST_AHEAD, 512)) if platform == "cpu" else Blocks(length, True, MOST_AHEAD)


def in_blocks(body: Callable[[Any, PyTree], PyTree], start: Any, stop: Any, carry: PyTree, blocks: Blocks) -> PyTree:
    """`lax.fori_loop`, with the random numbers of each block drawn at once.

    Blocks begin at multiples of their length and `body` is compiled once, so no result's bits depend on `start` or
    `stop`. With `blocks.is_fixed`, every block loops over its whole length, and a branch skips the steps outside
    `start` to `stop`. A CUDA graph can then run the block without the host.
    """
    length = blocks.length
    if length == 1:
        return lax.fori_loop(start, stop, body, carry)
    longest_unrolled = _MOST_UNROLLED if blocks.is_fixed else 0
    parts = split(lambda carry, clock: (body(clock, carry), None), carry, blocks.most_ahead, longest_unrolled)
    is_fixed = blocks.is_fixed and not parts.has_effects  # effects wait on the host anyway, and cannot be in a branch

    def run_block(block: jax.Array, carry: PyTree) -> PyTree:
        first = block * length
        known = jax.vmap(parts.ahead, (None, 0))(carry, first + jnp.arange(length, dtype=jnp.int32))
        begin, end = jnp.maximum(start - first, 0), jnp.minimum(stop - first, length)

        def take(trip: jax.Array, carry: PyTree) -> PyTree:
            return parts.rest(carry, [lax.dynamic_index_in_dim(x, trip, keepdims=False) for x in known])[0]

        def take_if_due(trip: jax.Array, carry: PyTree) -> PyTree:
            return lax.cond((begin <= trip) & (trip < end), lambda carry: take(trip, carry), lambda carry: carry, carry)

        return lax.fori_loop(0, length, take_if_due, carry) if is_fixed else lax.fori_loop(begin, end, take, carry)

    return lax.fori_loop(start // length, jnp.where(start < stop, (stop - 1) // length + 1, 0), run_block, carry)

"""`jaxdqn.scan`: the loop that `run` uses, for a step of your own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxdqn.replay.storage import overwrite
from jaxdqn.spec import PyTree
from jaxdqn.xla.loops import Body, blocks_for, in_blocks
from jaxdqn.xla.scatters import without_sorts


def _promoted(initial: Any, stepped: jax.ShapeDtypeStruct) -> Any:
    """A Python number in the carry takes the type that a step gives it, as in `jax.lax.scan`."""
    return jnp.asarray(initial, jnp.result_type(initial, stepped.dtype)) if jax.typeof(initial).weak_type else initial


def scan(step: Body, carry: PyTree, clocks: jax.Array, platform: str | None = None) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan` over `clocks` [T], with the random numbers of 32 steps drawn at once, as `run` draws them.

    `platform` is the backend that the loop will be compiled for, by default JAX's default. To differentiate through
    the loop, use `jax.lax.scan`.
    """
    platform, clocks = platform or jax.default_backend(), jnp.asarray(clocks)
    step = without_sorts(step) if platform == "gpu" else step
    shapes_after = functools.partial(jax.eval_shape, lambda carry: step(carry, jnp.zeros((), clocks.dtype)))
    if any(jax.typeof(x).weak_type for x in jax.tree.leaves(carry)):
        carry = jax.tree.map(_promoted, carry, shapes_after(carry)[0])
    outputs, structure = jax.tree.flatten(shapes_after(carry)[1])
    # Outputs of one shape and type share a table [T, outputs, ...], which one kernel writes to.
    groups: dict[Any, list[int]] = {}
    for position, x in enumerate(outputs):
        groups.setdefault((x.shape, x.dtype), []).append(position)
    tables = [jnp.zeros((len(clocks), len(group), *shape), dtype) for (shape, dtype), group in groups.items()]

    def body(index: jax.Array, both: tuple[PyTree, list[jax.Array]]) -> tuple[PyTree, list[jax.Array]]:
        carry, tables = both
        carry, output = step(carry, clocks[index])
        leaves = jax.tree.leaves(output)
        rows = [jnp.stack([leaves[position] for position in group]) for group in groups.values()]
        return carry, [overwrite(table, row[None], index) for table, row in zip(tables, rows, strict=True)]

    blocks = blocks_for(platform, 1)
    if len(clocks):
        carry, tables = in_blocks(body, jnp.int32(0), jnp.int32(len(clocks)), (carry, tables), blocks)
    for table, group in zip(tables, groups.values(), strict=True):
        for column, position in enumerate(group):
            outputs[position] = table[:, column]
    return carry, jax.tree.unflatten(structure, outputs)

"""Rewrites primitives that jax2onnx lacks, or gets wrong with a symbolic batch size, using those that it converts.

Each function takes its primitive's operands and parameters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Arrays = list[Any]


def _remainder(x: jax.Array, y: jax.Array) -> Arrays:
    quotient = lax.div(x, y)
    whole = quotient if jnp.issubdtype(x.dtype, jnp.integer) else lax.sign(quotient) * lax.floor(lax.abs(quotient))
    return [x - whole * y]


def _pad(x: jax.Array, value: Any, padding_config: Sequence[tuple[int, int, int]]) -> Arrays:
    def extended(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
        ends = [jnp.full((*x.shape[:axis], max(size, 0), *x.shape[axis + 1 :]), value) for size in (before, after)]
        x = lax.slice_in_dim(x, max(-before, 0), x.shape[axis] + min(after, 0), axis=axis)
        return lax.concatenate([part for part in (ends[0], x, ends[1]) if part.size], axis)

    for axis, (before, after, between) in enumerate(padding_config):
        if between:
            spread = extended(lax.expand_dims(x, [axis + 1]), axis + 1, 0, between)
            x, after = spread.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :]), after - between
        x = extended(x, axis, before, after) if before or after else x
    return [x]


def _convolve(x: jax.Array, w: jax.Array, lhs_dilation: Sequence[int], **params: Any) -> Arrays:
    """Rewrites a transposed convolution as a plain convolution of an image with zeros between its pixels."""
    gaps = dict(zip(params["dimension_numbers"].lhs_spec[2:], lhs_dilation, strict=True))
    (x,) = _pad(x, np.zeros((), x.dtype), [(0, 0, gaps.get(axis, 1) - 1) for axis in range(x.ndim)])
    return [lax.conv_general_dilated_p.bind(x, w, lhs_dilation=(1,) * len(gaps), **params)]


def _product(x: jax.Array, y: jax.Array, dimension_numbers: Any, **params: Any) -> Arrays:
    """Rewrites an outer product as a `dot_general` that contracts a new axis of size 1."""
    summed, paired = dimension_numbers
    if not summed[0]:
        summed, x, y = ((x.ndim,), (y.ndim,)), lax.expand_dims(x, [x.ndim]), lax.expand_dims(y, [y.ndim])
    return [lax.dot_general_p.bind(x, y, dimension_numbers=(summed, paired), **params)]


def _stack(*arrays: jax.Array, axis: int) -> Arrays:
    return [lax.concatenate([lax.expand_dims(x, [axis]) for x in arrays], axis)]


def _unstack(x: jax.Array, axis: int) -> Arrays:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _pool(combine: Callable[..., jax.Array], neutral: float, x: jax.Array, **window: Any) -> Arrays:
    """Pools by combining shifted slices, axis by axis. Runtimes pool over at most three axes, and `vmap` adds one."""
    pads = [(*ends, gaps - 1) for ends, gaps in zip(window["padding"], window["base_dilation"], strict=True)]
    (x,) = _pad(x, np.asarray(neutral, x.dtype), pads)
    sizes = zip(window["window_dimensions"], window["window_strides"], window["window_dilation"], strict=True)
    for axis, (size, stride, dilation) in enumerate(sizes):
        offsets = range(0, size * dilation, dilation)
        ends = x.shape[axis] - offsets[-1]
        if (size, stride) != (1, 1):
            x = functools.reduce(combine, [lax.slice_in_dim(x, i, i + ends, stride, axis) for i in offsets])
    return [x]


REWRITES: dict[str, Callable[..., Arrays]] = {
    "conv_general_dilated": _convolve,
    "dot_general": _product,
    "pad": _pad,
    "rem": _remainder,
    "stack": _stack,
    "unstack": _unstack,
    "reduce_window_max": functools.partial(_pool, lax.max, -np.inf),
    "reduce_window_min": functools.partial(_pool, lax.min, np.inf),
    "reduce_window_sum": functools.partial(_pool, lax.add, 0),
}

"""The kernels on an accelerator, where a small network's time goes to launches and to memory, not to arithmetic.

A library matmul reads and writes whole arrays. A matmul with a narrow side is unrolled instead, so that XLA fuses it
with the bias, the ReLU and their gradients. Convolutions are written as matmuls: under `vmap`, library convolutions
become grouped convolutions, and each of those cuts the CUDA graph in two.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.networks.kernels.common import EPSILON, Standardized, as_rows, patches

NARROW = 8
"""The largest dimension over which a matmul or a reduction is unrolled."""

SMALL_KERNEL = 1536
"""The most weights in a convolution that is unrolled. MinAtar's convolutions have up to 1,440."""


def _is_narrow(x: jax.Array, side: int) -> bool:
    return side <= NARROW and x.dtype == jnp.float32  # bfloat16 would round every term


def product(x: jax.Array, w: jax.Array) -> jax.Array:
    inputs, outputs = w.shape
    if _is_narrow(x, inputs):
        return functools.reduce(jnp.add, map(jnp.multiply, jnp.split(x, inputs, axis=1), jnp.unstack(w)))
    if _is_narrow(x, outputs):
        return (x * jnp.stack(jnp.unstack(w, axis=1))[:, None]).sum(-1).T  # `w.T` would be a kernel of its own
    return x @ w


def weight_gradient(x: jax.Array, g: jax.Array) -> jax.Array:
    return x.T @ g


def column_sums(x: jax.Array) -> jax.Array:
    return x.sum(0)


def _offsets(size: int) -> list[tuple[int, int]]:
    return list(itertools.product(range(size), range(size)))


def _convolve(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    size = len(w)
    if size > 3 or w.size > SMALL_KERNEL or w.dtype != jnp.float32:
        return patches(x, size, stride) @ as_rows(w)
    height, width = (extent - size + 1 for extent in x.shape[1:3])
    strides = (1, stride, stride, 1)

    def term(row: int, column: int) -> jax.Array:
        shifted = lax.slice(x, (0, row, column, 0), (len(x), row + height, column + width, x.shape[3]), strides)
        return (shifted[..., None] * w[row, column]).sum(-2)

    return functools.reduce(jnp.add, itertools.starmap(term, _offsets(size)))


def _input_gradient(x: jax.Array, w: jax.Array, g: jax.Array, stride: int) -> jax.Array:
    """The gradient of a convolution's input, as a sum of one padded array per kernel offset, to avoid a scatter."""
    shares = (g @ as_rows(w).T).reshape(*g.shape[:3], *w.shape[:3])

    def spread(row: int, column: int) -> jax.Array:
        axes = zip((row, column), x.shape[1:3], g.shape[1:3], strict=True)
        pads = [(first, extent - first - (count - 1) * stride - 1, stride - 1) for first, extent, count in axes]
        return lax.pad(shares[:, :, :, row, column], jnp.zeros((), g.dtype), [(0, 0, 0), *pads, (0, 0, 0)])

    return functools.reduce(jnp.add, itertools.starmap(spread, _offsets(len(w))))


def conv_forward(stride: int, x: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    return _convolve(x, w, stride), (x, w)


def conv_backward(stride: int, saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    dw = as_rows(patches(x, len(w), stride)).T @ as_rows(g)
    return _input_gradient(x, w, g, stride), dw.reshape(w.shape)


def standardize_backward(saved: Standardized, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """LayerNorm's gradient from the saved input alone, in two passes: four means over each row, then the results."""
    x, scaled = as_rows(saved.x), as_rows(g) * saved.scale
    x = x - x[:, :1]  # roughly centres each row, so that the variance does not lose precision
    mean, square, g_mean, g_x_mean = (terms.mean(-1, keepdims=True) for terms in (x, x * x, scaled, scaled * x))
    inverse = lax.rsqrt(jnp.maximum(square - mean * mean, 0) + EPSILON)
    unit = (x - mean) * inverse
    dx = inverse * (scaled - g_mean - unit * inverse * (g_x_mean - mean * g_mean))
    return dx.reshape(g.shape), column_sums(as_rows(g) * unit)


def over_actions(x: jax.Array) -> jax.Array:
    """Sums [B, A, ...] over A. A small A is unrolled, since a reduction would launch a separate kernel."""
    return x.sum(1) if x.shape[1] > NARROW else functools.reduce(jnp.add, jnp.unstack(x, axis=1))


def best_action(q: jax.Array) -> jax.Array:
    if q.shape[-1] > NARROW:
        return lax.argmax(q, q.ndim - 1, jnp.int32)
    best, *others = jnp.unstack(q, axis=-1)
    action = jnp.zeros(best.shape, jnp.int32)
    for index, value in enumerate(others, 1):
        action, best = lax.select(value > best, lax.full_like(action, index), action), lax.max(best, value)
    return action

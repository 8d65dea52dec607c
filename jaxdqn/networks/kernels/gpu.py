"""The kernels on an accelerator, where a small network's time goes to launches and to memory, not to arithmetic.

A library's product reads and writes whole arrays. One with a narrow side is written out instead, and XLA then merges it
with the bias, the ReLU and their gradients. Convolutions are products too: under `vmap` a library's become grouped
ones, and each cuts the CUDA graph in two.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.networks.kernels.common import EPSILON, Standardized, as_rows, patches

NARROW = 8
"""The widest side of a product that is written out."""

SMALL_KERNEL = 1536
"""The most weights in a convolution that is written out. Those for MinAtar have up to 1,440."""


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
    """Each place in the window adds its share to the pixels that it saw, so that nothing is scattered."""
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
    """One pass for the four sums over each row, and one for the rest. Only the input is kept from the forward pass."""
    x, scaled = as_rows(saved.x), as_rows(g) * saved.scale
    x = x - x[:, :1]  # near enough to the mean for the variance to keep its digits
    mean, square, pull, pull_along = (terms.mean(-1, keepdims=True) for terms in (x, x * x, scaled, scaled * x))
    inverse = lax.rsqrt(jnp.maximum(square - mean * mean, 0) + EPSILON)
    unit = (x - mean) * inverse
    dx = inverse * (scaled - pull - unit * inverse * (pull_along - mean * pull))
    return dx.reshape(g.shape), column_sums(as_rows(g) * unit)


def over_actions(x: jax.Array) -> jax.Array:
    """A few terms are written out, since a reduction would be a kernel of its own."""
    return x.sum(1) if x.shape[1] > NARROW else functools.reduce(jnp.add, jnp.unstack(x, axis=1))


def best_action(q: jax.Array) -> jax.Array:
    if q.shape[-1] > NARROW:
        return lax.argmax(q, q.ndim - 1, jnp.int32)
    best, *others = jnp.unstack(q, axis=-1)
    action = jnp.zeros(best.shape, jnp.int32)
    for index, value in enumerate(others, 1):
        action, best = lax.select(value > best, lax.full_like(action, index), action), lax.max(best, value)
    return action

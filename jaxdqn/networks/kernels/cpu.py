"""The kernels on a CPU.

Inside a loop, XLA runs a convolution's gradient in a naive kernel. It also runs a matmul with a transposed left side,
which every weight gradient is, at half speed and with a summation order that depends on the number of threads.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.networks.kernels.common import LAYOUT, Standardized, as_rows, patches

FEW_TERMS = 4
"""The largest inner dimension for which a matmul is unrolled into elementwise terms."""


def unfused(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Computes `function(x)` in a branch that is always taken, so that XLA cannot fuse it with its neighbours.

    XLA would otherwise fuse whatever computes `x` into a gather or a transpose, and redo it for every element read.
    An optimization barrier does not help, since XLA drops those before it fuses.
    """
    result = jax.eval_shape(function, x)
    return lax.cond(lax.optimization_barrier(True), function, lambda _: jnp.zeros(result.shape, result.dtype), x)


def fence(x: jax.Array) -> jax.Array:
    return unfused(lambda x: x, x)


def _transposed(x: jax.Array) -> jax.Array:
    rows, columns = x.shape
    if columns % 256:
        return unfused(jnp.transpose, x) if x.size > 2**15 else lax.optimization_barrier(x.T)
    # At these widths a column falls into a few sets of the cache, so whole cache lines are moved first.
    strips = x.reshape(rows, -1, 16).swapaxes(0, 1)
    return unfused(lambda strips: strips.swapaxes(1, 2).reshape(columns, rows), strips)


def product(x: jax.Array, w: jax.Array) -> jax.Array:
    """x [B, K] times w [K, F]. A small K is unrolled, so that it fuses with the bias and the ReLU."""
    if len(w) > FEW_TERMS or w.dtype != jnp.float32:  # bfloat16 would round after every term
        return x @ w
    return sum(x[:, i, None] * w[i] for i in range(len(w)))  # type: ignore[return-value]


def weight_gradient(x: jax.Array, g: jax.Array) -> jax.Array:
    """`x.T @ g`, computed by whichever explicit transpose moves less data."""
    (rows, inputs), outputs = x.shape, g.shape[1]
    if rows * inputs <= (rows + inputs) * outputs:
        return _transposed(x) @ g
    return lax.optimization_barrier(_transposed(g) @ x).T


def column_sums(x: jax.Array) -> jax.Array:
    """Sums [rows, C] to [C] as a matmul with ones, which XLA vectorises, unlike a sum down columns."""
    return lax.optimization_barrier(jnp.ones(len(x), x.dtype)) @ x


def conv_forward(stride: int, x: jax.Array, w: jax.Array) -> tuple[jax.Array, Any]:
    windows = unfused(lambda flat: patches(flat.reshape(x.shape), len(w), stride), x.reshape(len(x), -1))
    rows = as_rows(windows)
    return (rows @ as_rows(w)).reshape(*windows.shape[:3], -1), (x, rows, w)


def conv_backward(stride: int, saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, rows, w = saved
    size = w.shape[0]
    # The transposed convolution, in the only layout that XLA runs fast inside a loop.
    padding = [(size - 1, size - 1 + (extent - size) % stride) for extent in x.shape[1:3]]
    flipped = lax.optimization_barrier(w[::-1, ::-1].swapaxes(2, 3))
    dx = lax.conv_general_dilated(g, flipped, (1, 1), padding, (stride, stride), dimension_numbers=LAYOUT)
    return dx, weight_gradient(rows, as_rows(g)).reshape(w.shape)


def standardize_backward(saved: Standardized, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    _, unit, inverse, scale = saved

    def scaled_mean(x: jax.Array) -> jax.Array:
        return (as_rows(x) @ scale).reshape(inverse.shape) / len(scale)

    along = g * unit
    return inverse * (g * scale - scaled_mean(g) - unit * scaled_mean(along)), column_sums(as_rows(along))

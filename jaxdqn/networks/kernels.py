"""Matrix products and convolutions that avoid XLA's slow CPU paths. Other platforms get the native ones.

Inside a loop, XLA's CPU backend runs a convolution's gradient in a naive kernel. It also runs a
product with a transposed left side, which every weight gradient is, at half speed and with a
summation order that depends on the number of threads.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def _weight_gradient(x: jax.Array, g: jax.Array) -> jax.Array:
    """xᵀg, for x [B, K] and g [B, F], by whichever explicit transpose moves less data."""
    (rows, inputs), outputs = x.shape, g.shape[1]
    if rows * inputs <= (rows + inputs) * outputs:
        return lax.optimization_barrier(x.T) @ g
    return lax.optimization_barrier(lax.optimization_barrier(g.T) @ x).T


@jax.custom_vjp
def matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """x [B, K] times w [K, F]."""
    return x @ w


def _matmul_backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    return g @ w.T, lax.platform_dependent(x, g, cpu=_weight_gradient, default=lambda x, g: x.T @ g)


matmul.defvjp(lambda x, w: (x @ w, (x, w)), _matmul_backward)


def dot_general(x: jax.Array, w: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """`matmul` over any leading axes, in the form that `flax.linen.Dense` calls."""
    return matmul(x.reshape(-1, x.shape[-1]), w).reshape(*x.shape[:-1], -1)


def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """[B, H, W, C] to [B, H', W', size·size·C], as one gather of contiguous rows."""
    batch, height, width, channels = x.shape
    shape = (batch, (height - size) // stride + 1, (width - size) // stride + 1, size)
    image, row, column, line = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(4))
    starts = ((image * height + row * stride + line) * width + column * stride) * channels
    axes = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    lines = lax.gather(
        x.reshape(-1), starts.reshape(-1, 1), axes, (size * channels,), mode="promise_in_bounds"
    )
    return lines.reshape(*shape[:3], -1)


def _conv_forward(x: jax.Array, w: jax.Array, stride: int) -> tuple[jax.Array, Any]:
    patches = _patches(x, w.shape[0], stride)
    flat = patches.reshape(-1, patches.shape[-1])
    return (flat @ w.reshape(-1, w.shape[-1])).reshape(*patches.shape[:3], -1), (x, flat, w)


def _conv_backward(stride: int, saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, patches, w = saved
    size = w.shape[0]
    # The transposed convolution, spelled in the one layout that XLA runs fast inside a loop.
    padding = [(size - 1, size - 1 + (extent - size) % stride) for extent in x.shape[1:3]]
    flipped = lax.optimization_barrier(w[::-1, ::-1].swapaxes(2, 3))
    dx = lax.conv_general_dilated(g, flipped, (1, 1), padding, (stride, stride), dimension_numbers=_LAYOUT)
    return dx, _weight_gradient(patches, g.reshape(-1, g.shape[-1])).reshape(w.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _valid_conv(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    return _conv_forward(x, w, stride)[0]


_valid_conv.defvjp(_conv_forward, _conv_backward)


def conv(x: jax.Array, w: jax.Array, strides: Sequence[int], padding: Any, **_: Any) -> jax.Array:
    """x [B, H, W, C] with a square kernel w [k, k, C, F], in the form that `flax.linen.Conv` calls."""
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], w.shape[:2], strides, padding)
    return lax.platform_dependent(
        x,
        w,
        cpu=lambda x, w: _valid_conv(jnp.pad(x, [(0, 0), *padding, (0, 0)]), w, strides[0]),
        default=lambda x, w: lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=_LAYOUT),
    )


def max_pool(x: jax.Array, size: int) -> jax.Array:
    """Pools [B, H, W, C] without overlap, dropping any remainder. Its gradient needs no scatter."""
    batch, height, width, channels = x.shape
    rows, columns = height // size, width // size
    return (
        x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels).max((2, 4))
    )

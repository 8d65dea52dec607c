"""Matrix products and convolutions that avoid XLA's slow CPU paths. Other platforms get the native ones.

Inside a loop, XLA's CPU backend runs a convolution's gradient in a naive kernel. It also runs a
product with a transposed left side, which every weight gradient is, at half speed and with a
summation order that depends on the number of threads.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def _unfused(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`function(x)`, kept apart from its neighbours by a branch that is always taken.

    XLA's CPU backend would otherwise fuse whatever computes `x` into a gather or a transpose, and redo
    it for every element read. It drops optimization barriers before it fuses.
    """
    result = jax.eval_shape(function, x)
    return lax.cond(lax.optimization_barrier(True), function, lambda _: jnp.zeros(result.shape, result.dtype), x)


@jax.custom_vjp
def fence(x: jax.Array) -> jax.Array:
    """The identity. On a CPU, it keeps a reshape out of the loops on either side, which then vectorise."""
    return lax.platform_dependent(x, cpu=functools.partial(_unfused, lambda x: x), default=lambda x: x)


fence.defvjp(lambda x: (fence(x), None), lambda _, g: (fence(g),))


def _transposed(x: jax.Array) -> jax.Array:
    rows, columns = x.shape
    if columns % 256:
        return _unfused(jnp.transpose, x) if x.size > 2**15 else lax.optimization_barrier(x.T)
    # At these widths a column falls into a few sets of the cache, so whole cache lines are moved first.
    strips = x.reshape(rows, -1, 16).swapaxes(0, 1)
    return _unfused(lambda strips: strips.swapaxes(1, 2).reshape(columns, rows), strips)


def _weight_gradient(x: jax.Array, g: jax.Array) -> jax.Array:
    """xᵀg, for x [B, K] and g [B, F], by whichever explicit transpose moves less data."""
    (rows, inputs), outputs = x.shape, g.shape[1]
    if rows * inputs <= (rows + inputs) * outputs:
        return _transposed(x) @ g
    return lax.optimization_barrier(_transposed(g) @ x).T


def _product(x: jax.Array, w: jax.Array) -> jax.Array:
    """x @ w. On a CPU, a few terms are written out, and then share a loop with the bias and the ReLU."""
    if len(w) > 4 or w.dtype != jnp.float32:  # bfloat16 would round after every term
        return x @ w
    return lax.platform_dependent(
        x, w, cpu=lambda x, w: sum(x[:, i, None] * w[i] for i in range(len(w))), default=jnp.matmul
    )


@jax.custom_vjp
def matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    """x [B, K] times w [K, F]."""
    return _product(x, w)


def _matmul_backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    return _product(g, w.T), lax.platform_dependent(x, g, cpu=_weight_gradient, default=lambda x, g: x.T @ g)


matmul.defvjp(lambda x, w: (_product(x, w), (x, w)), _matmul_backward)


def dot(x: jax.Array, w: jax.Array) -> jax.Array:
    """x [..., K] times w [K, F]."""
    return matmul(x.reshape(-1, x.shape[-1]), w).reshape(*x.shape[:-1], -1)


def _channel_sums(g: jax.Array) -> jax.Array:
    """[B, ..., C] to [C]. On a CPU, XLA vectorises a product with ones, but not a sum down columns."""

    def by_product(g: jax.Array) -> jax.Array:
        return lax.optimization_barrier(jnp.ones(len(g), g.dtype)) @ g

    return lax.platform_dependent(g.reshape(-1, g.shape[-1]), cpu=by_product, default=lambda g: g.sum(0))


def sum_of_squares(x: jax.Array) -> jax.Array:
    x = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    return _channel_sums(x * x).sum()


@jax.custom_vjp
def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """x [B, ..., C] plus bias [C]."""
    return x + bias


add_bias.defvjp(lambda x, bias: (add_bias(x, bias), None), lambda _, g: (g, _channel_sums(g)))


@jax.custom_vjp
def relu(x: jax.Array) -> jax.Array:
    """Without the NaN checks of `maximum`. Its gradient reads the output, since XLA would compute `x` again."""
    return jnp.where(x <= 0, 0, x)


relu.defvjp(lambda x: (relu(x),) * 2, lambda y, g: (jnp.where(y <= 0, 0, g),))


def _standardize_forward(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, Any]:
    centred = x - x.mean(-1, keepdims=True)
    inverse = lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-6)
    unit = centred * inverse
    return unit * scale, (unit, inverse, scale)


def _standardize_backward(saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    unit, inverse, scale = saved

    def scaled_mean(x: jax.Array) -> jax.Array:
        rows = x.reshape(-1, len(scale))
        sums = lax.platform_dependent(rows, scale, cpu=jnp.matmul, default=lambda x, scale: (x * scale).sum(-1))
        return sums.reshape(inverse.shape) / len(scale)

    along = g * unit
    return inverse * (g * scale - scaled_mean(g) - unit * scaled_mean(along)), _channel_sums(along)


@jax.custom_vjp
def standardize(x: jax.Array, scale: jax.Array) -> jax.Array:
    """LayerNorm without its bias. The closed form of its gradient takes fewer passes than autodiff's."""
    return _standardize_forward(x, scale)[0]


standardize.defvjp(_standardize_forward, _standardize_backward)


def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """[B, H, W, C] to [B, H', W', size·size·C], as one gather of contiguous rows."""
    batch, height, width, channels = x.shape
    shape = (batch, (height - size) // stride + 1, (width - size) // stride + 1, size)
    image, row, column, line = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(4))
    starts = ((image * height + row * stride + line) * width + column * stride) * channels
    axes = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))
    lines = lax.gather(x.reshape(-1), starts.reshape(-1, 1), axes, (size * channels,), mode="promise_in_bounds")
    return lines.reshape(*shape[:3], -1)


def _conv_forward(x: jax.Array, w: jax.Array, stride: int) -> tuple[jax.Array, Any]:
    patches = _unfused(lambda x: _patches(x, w.shape[0], stride), x)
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


def conv(x: jax.Array, w: jax.Array, stride: int, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """x [B, H, W, C] with a square kernel w [k, k, C, F]."""
    return lax.platform_dependent(
        x,
        w,
        cpu=lambda x, w: _valid_conv(jnp.pad(x, [(0, 0), *padding, (0, 0)]), w, stride),
        default=lambda x, w: lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=_LAYOUT),
    )


def max_pool(x: jax.Array, size: int) -> jax.Array:
    """Pools [B, H, W, C] without overlap, dropping any remainder. Its gradient needs no scatter."""
    batch, height, width, channels = x.shape
    rows, columns = height // size, width // size
    return x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels).max((2, 4))

"""The operations that layers are built from, with their gradients. `cpu` and `gpu` hold each platform's fast form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.networks.kernels import cpu, gpu
from jaxdqn.networks.kernels.common import EPSILON, Standardized, as_rows, convolved
from jaxdqn.networks.kernels.derivatives import kernel, plainly


def _fenced(x: jax.Array) -> jax.Array:
    return lax.platform_dependent(x, cpu=cpu.fence, default=lambda x: x)


fence = kernel(lambda x: x, lambda x: (_fenced(x), None), lambda _, g: _fenced(g))
"""The identity. On a CPU it stops XLA from fusing a reshape into the neighbouring loops, so that they vectorise."""


def _product(x: jax.Array, w: jax.Array) -> jax.Array:
    if min(w.shape) > gpu.NARROW and len(w) > cpu.FEW_TERMS:
        return x @ w
    return lax.platform_dependent(x, w, cpu=cpu.product, default=gpu.product)


def weight_gradient(x: jax.Array, g: jax.Array) -> jax.Array:
    """The gradient [K, F] of a matmul's weights, from its input [B, K] and its output's gradient [B, F]."""
    return lax.platform_dependent(x, g, cpu=cpu.weight_gradient, default=gpu.weight_gradient)


def _matmul_backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    return _product(g, w.T), weight_gradient(x, g)


matmul = kernel(jnp.matmul, lambda x, w: (_product(x, w), (x, w)), _matmul_backward)
"""x [B, K] times w [K, F]."""


def dot(x: jax.Array, w: jax.Array) -> jax.Array:
    """x [..., K] times w [K, F]."""
    return matmul(as_rows(x), w).reshape(*x.shape[:-1], -1)


def _channel_sums(g: jax.Array) -> jax.Array:
    """Sums [B, ..., C] to [C]."""
    return lax.platform_dependent(as_rows(g), cpu=cpu.column_sums, default=gpu.column_sums)


def sum_of_squares(x: jax.Array) -> jax.Array:
    x = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    return _channel_sums(x * x).sum()


add_bias = kernel(jnp.add, lambda x, bias: (x + bias, None), lambda _, g: (g, _channel_sums(g)))
"""x [B, ..., C] plus bias [C]."""


def _rectified(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0, x)


relu = kernel(jax.nn.relu, lambda x: (_rectified(x),) * 2, lambda y, g: jnp.where(y <= 0, 0, g))
"""ReLU without the NaN checks of `maximum`. The gradient reads the output, since XLA would recompute `x`."""


def _standardized(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, Standardized]:
    centred = x - x.mean(-1, keepdims=True)
    inverse = lax.rsqrt((centred * centred).mean(-1, keepdims=True) + EPSILON)
    unit = centred * inverse
    return unit * scale, Standardized(x, unit, inverse, scale)


def _standardize_forward(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, Standardized]:
    # XLA would merge a GPU's convolution into this kernel, after searching its tilings for minutes.
    return _standardized(lax.optimization_barrier(x) if x.ndim > 3 else x, scale)


def _standardize_backward(saved: Standardized, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    return lax.platform_dependent(saved, g, cpu=cpu.standardize_backward, default=gpu.standardize_backward)


standardize = kernel(lambda x, scale: _standardized(x, scale)[0], _standardize_forward, _standardize_backward)
"""LayerNorm without its bias. The closed form of its gradient takes fewer passes than autodiff's."""


def conv(x: jax.Array, w: jax.Array, stride: int, padding: Sequence[tuple[int, int]]) -> jax.Array:
    """Convolves x [B, H, W, C] with a square kernel w [k, k, C, F]."""
    x, plain = jnp.pad(x, [(0, 0), *padding, (0, 0)]), functools.partial(convolved, stride=stride)
    if plainly.value:
        return plain(x, w)

    def on(platform: Any) -> Callable[..., jax.Array]:
        return kernel(plain, *(functools.partial(f, stride) for f in (platform.conv_forward, platform.conv_backward)))

    return lax.platform_dependent(x, w, cpu=on(cpu), default=on(gpu))


def max_pool(x: jax.Array, size: int) -> jax.Array:
    """Pools [B, H, W, C] without overlap, dropping any remainder. Its gradient needs no scatter."""
    batch, height, width, channels = x.shape
    rows, columns = height // size, width // size
    return x[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels).max((2, 4))


def sliding_max(x: jax.Array, size: int, stride: int) -> jax.Array:
    """Pools [B, H, W, C] with "same" padding, an axis at a time. Its gradient needs no scatter either."""
    for axis in (1, 2):
        (pads,) = lax.padtype_to_pads([x.shape[axis]], [size], [stride], "SAME")
        x = jnp.pad(x, [pads if other == axis else (0, 0) for other in range(4)], constant_values=-jnp.inf)
        ends = x.shape[axis] - size + 1
        x = functools.reduce(jnp.maximum, (lax.slice_in_dim(x, i, i + ends, stride, axis) for i in range(size)))
    return x


def over_actions(x: jax.Array) -> jax.Array:
    """Sums [B, A, ...] over A. A CPU vectorises a sum only if it is along the last axis, or unrolled."""
    if plainly.value:
        return x.sum(1)
    if x.ndim > 2:
        return gpu.over_actions(x)
    return lax.platform_dependent(x, cpu=lambda x: x.sum(1), default=gpu.over_actions)


def best_action(q: jax.Array) -> jax.Array:
    """The argmax [...] of q [..., A]. The first action wins a tie."""
    plain = functools.partial(lax.argmax, axis=q.ndim - 1, index_dtype=jnp.int32)
    return plain(q) if plainly.value else lax.platform_dependent(q, cpu=plain, default=gpu.best_action)

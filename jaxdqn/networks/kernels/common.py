"""What the kernels of every platform share."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax

EPSILON = 1e-6  # as in Flax's LayerNorm
LAYOUT = ("NHWC", "HWIO", "NHWC")


class Standardized(NamedTuple):
    """What LayerNorm keeps for its gradient. Each platform reads some of it, and XLA drops the rest."""

    x: jax.Array  # [..., C]
    unit: jax.Array  # [..., C] with mean 0 and variance 1
    inverse: jax.Array  # [..., 1] one over the standard deviation
    scale: jax.Array  # [C]


def convolved(x: jax.Array, w: jax.Array, stride: int) -> jax.Array:
    """XLA's standard convolution, with no padding."""
    return lax.conv_general_dilated(x, w, (stride, stride), "VALID", dimension_numbers=LAYOUT)


def patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """The windows [B, H', W', size·size·C] of images [B, H, W, C] (im2col), as one gather of contiguous rows."""
    batch, height, width, channels = x.shape
    row, column, line = np.indices(((height - size) // stride + 1, (width - size) // stride + 1, size), np.int32)
    starts = ((row * stride + line) * width + column * stride) * channels  # offsets within one flattened image
    axes = lax.GatherDimensionNumbers(offset_dims=(0, 2), collapsed_slice_dims=(), start_index_map=(1,))
    lines = lax.gather(
        x.reshape(batch, -1), starts.reshape(-1, 1), axes, (batch, size * channels), mode="promise_in_bounds"
    )
    return lines.reshape(batch, *starts.shape[:2], -1)


def as_rows(x: jax.Array) -> jax.Array:
    """Reshapes [..., C] to [rows, C]."""
    return x.reshape(-1, x.shape[-1])

"""Deeper torsos for screens."""

import flax.linen as nn
import jax

from jaxdqn.networks import kernels, layers
from jaxdqn.networks.torsos import Convolutional
from jaxdqn.settings import Count, Widths


class Impala(Convolutional, kind="impala"):
    """Stages of a convolution, a max-pool that halves the image, and residual blocks (Espeholt et al. 2018, fig. 3)."""

    layer_norm: bool = False
    channels: Widths = (16, 32, 32)
    """The filters of each stage."""
    blocks: Count = 2
    """The residual blocks in each stage."""
    hidden: Widths = (256,)
    """The widths of the dense layers."""

    def convolve(self, x: jax.Array) -> jax.Array:
        for channels in self.channels:
            x = kernels.sliding_max(self.conv(x, channels, 3), size=3, stride=2)
            for _ in range(self.blocks):
                inner = self.conv(self.activate(x), channels, 3)
                x = x + self.conv(self.activate(inner), channels, 3)
        return self.activate(x)


class Hadamax(Convolutional, kind="hadamax"):
    """Blocks that multiply two convolutions and max-pool the product, with GELU throughout (Kooi et al. 2025)."""

    channels: Widths = (32, 64, 64)
    """The filters of each block."""
    kernels: Widths = (8, 4, 3)
    """The side of each block's kernels."""
    pools: Widths = (4, 2, 3)
    """The side of each block's max-pool."""
    strides: Widths = (4, 2, 1)
    """The stride of each block's max-pool."""
    hidden: Widths = (512,)
    """The widths of the dense layers."""

    def activate(self, x: jax.Array) -> jax.Array:
        return layers.Watched()(nn.gelu(layers.LayerNorm()(x) if self.layer_norm else x))

    def convolve(self, x: jax.Array) -> jax.Array:
        blocks = self.by_layer(kernels=self.kernels, pools=self.pools, strides=self.strides)
        for channels, size, pool, stride in blocks:
            left, right = (self.activate(self.conv(x, channels, size)) for _ in range(2))
            product = kernels.fence(left * right)  # or a CPU would recompute it inside the pool when acting
            x = kernels.sliding_max(product, pool, stride)
        return x

"""Linen layers with the parameters and outputs of `flax.linen`'s, built on the faster kernels."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxdqn.networks import kernels


class _Affine(nn.Module):
    features: int
    kernel_init: Any = nn.initializers.lecun_normal()
    bias_init: Any = nn.initializers.zeros
    dtype: str = "float32"

    def _weights(self, *shape: int) -> tuple[jax.Array, jax.Array]:
        kernel = self.param("kernel", self.kernel_init, (*shape, self.features), jnp.float32)
        bias = self.param("bias", self.bias_init, (self.features,), jnp.float32)
        return kernel.astype(self.dtype), bias.astype(self.dtype)


class Dense(_Affine):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, bias = self._weights(x.shape[-1])
        return kernels.add_bias(kernels.dot(x.astype(self.dtype), kernel), bias)


class Conv(_Affine):
    size: int = 3
    stride: int = 1
    padding: str | int = "valid"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, bias = self._weights(self.size, self.size, x.shape[-1])
        if isinstance(self.padding, str):
            pads = jax.lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], (self.stride,) * 2, self.padding.upper())
        else:
            pads = [(self.padding, self.padding)] * 2
        return kernels.add_bias(kernels.conv(x.astype(self.dtype), kernel, self.stride, pads), bias)


class LayerNorm(nn.Module):
    """Over the last axis, with statistics in float32."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        return kernels.add_bias(kernels.standardize(x.astype(jnp.float32), scale), bias).astype(x.dtype)

"""Faster equivalents of Linen's Dense, Conv and LayerNorm, built on `kernels`; and `Watched` and `BatchRenorm`."""

from typing import Any, ClassVar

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
    """Normalises over the last axis, with statistics in float32."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        return kernels.add_bias(kernels.standardize(x.astype(jnp.float32), scale), bias).astype(x.dtype)


class Watched(nn.Module):
    """Returns its input unchanged, and records it for `QFunction.activations`."""

    NAME: ClassVar[str] = "activation"

    def __call__(self, x: jax.Array) -> jax.Array:
        self.sow("intermediates", self.NAME, x)
        return x


class BatchRenorm(nn.Module):
    """Batch renormalisation (Ioffe 2017), over every axis but the last.

    While learning, a batch is normalised by its own moments and then corrected, with no gradient, towards the running
    moments that acting uses. These are plain means for the first 1 / (1 - momentum) batches, so need no warm-up.
    """

    use_running_average: bool | None = None
    momentum: float = 0.999
    epsilon: float = 1e-3
    most_ratio: float = 3.0  # r_max
    most_shift: float = 5.0  # d_max

    @nn.compact
    def __call__(self, x: jax.Array, use_running_average: bool | None = None) -> jax.Array:
        channels = x.shape[-1:]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels, jnp.float32)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels, jnp.float32)
        batches = self.variable("batch_stats", "batches", jnp.zeros, (), jnp.float32)
        scale = self.param("scale", nn.initializers.ones, channels, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, channels, jnp.float32)

        running_inverse = jax.lax.rsqrt(running_var.value + self.epsilon)
        if nn.merge_param("use_running_average", self.use_running_average, use_running_average):
            return (x - running_mean.value) * running_inverse * scale + bias

        rows = x.reshape(-1, *channels).astype(jnp.float32)
        mean, var = rows.mean(0), rows.var(0)
        deviation = jnp.sqrt(var + self.epsilon)
        ratio = jnp.clip(deviation * running_inverse, 1 / self.most_ratio, self.most_ratio)
        shift = jnp.clip((mean - running_mean.value) * running_inverse, -self.most_shift, self.most_shift)
        has_history = batches.value > 0
        ratio, shift = jax.lax.stop_gradient((jnp.where(has_history, ratio, 1), jnp.where(has_history, shift, 0)))
        if not self.is_initializing():
            share = jnp.maximum(1 / (batches.value + 1), 1 - self.momentum)
            running_mean.value += share * (mean - running_mean.value)
            running_var.value += share * (var - running_var.value)
            batches.value += 1
        return ((x - mean) / deviation * ratio + shift) * scale + bias

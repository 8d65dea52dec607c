"""R2D2's value rescaling, h(x) = sign(x)·(√(|x| + 1) - 1) + εx (Pohlen et al. 2018), in a numerically stable form."""

import jax
import jax.numpy as jnp

EPSILON = 1e-3


def squash(x: jax.Array) -> jax.Array:
    return x / (jnp.sqrt(jnp.abs(x) + 1) + 1) + EPSILON * x


def unsquash(y: jax.Array) -> jax.Array:
    linear = 1 + 2 * EPSILON
    root = 2 * y / (linear + jnp.sqrt(linear**2 + 4 * EPSILON * jnp.abs(y)))  # ±(√(|x| + 1) - 1)
    return root * (jnp.abs(root) + 2)

"""Lossless packing of observations into 32-bit words."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdqn.spec import Leaf


def _per_word(leaf: Leaf) -> int:
    return 32 if leaf.dtype == "bool" else 4 // np.dtype(leaf.dtype).itemsize


def words(leaf: Leaf) -> int:
    return -(-leaf.size // _per_word(leaf))


def pack(leaf: Leaf, x: jax.Array) -> jax.Array:
    """Packs `x` [B, *leaf.shape] into uint32 [B, words]."""
    rows, per_word = len(x), _per_word(leaf)
    x = x.reshape(rows, -1)
    if per_word > 1:
        x = jnp.pad(x, ((0, 0), (0, -leaf.size % per_word))).reshape(rows, -1, per_word)
    if leaf.dtype == "bool":
        return jnp.sum(x.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32), axis=-1, dtype=jnp.uint32)
    return lax.bitcast_convert_type(x, jnp.uint32)


def unpack(leaf: Leaf, packed: jax.Array) -> jax.Array:
    """Unpacks uint32 [B, words] into [B, *leaf.shape]."""
    if leaf.dtype == "bool":
        x = (packed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1 == 1
    else:
        x = lax.bitcast_convert_type(packed, np.dtype(leaf.dtype))
    return x.reshape(len(packed), -1)[:, : leaf.size].reshape(len(packed), *leaf.shape)

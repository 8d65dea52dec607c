"""Probes, which show whether the current code still computes the same Q-values for a saved policy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.networks.standardizing import Standardizer
from jaxdqn.spec import Spec

_PROBE_ROWS = 8


class Probe(NamedTuple):
    """A policy's Q-values on a few observations when it was saved. They survive upgrades and harmless edits."""

    observations: list[np.ndarray]  # each leaf, [rows, ...]
    q: np.ndarray  # [rows, A]
    platform: str

    def agrees_with(self, q: Any) -> bool:
        """Whether `q` [rows, A] matches, loosely on another platform, whose rounding differs most in bfloat16."""
        tolerance = 1e-4 if self.platform == jax.default_backend() else 3e-2
        scale = np.abs(np.nan_to_num(self.q)).max()
        return np.shape(q) == self.q.shape and np.allclose(q, self.q, rtol=0, atol=tolerance * scale, equal_nan=True)


def probe_observations(spec: Spec, weights: Weights) -> list[np.ndarray]:
    """Draws random observations, [rows, ...] per leaf, with the mean and variance seen in training if known."""
    rng, arrays = np.random.default_rng(0), []
    for i, leaf in enumerate(spec.leaves):
        shape = (_PROBE_ROWS, *leaf.shape)
        x: Any
        if not leaf.categories and (stats := weights.stats.get(str(i))):
            moments: Any = stats.summary if isinstance(stats, Standardizer) else stats
            x = moments.mean + np.sqrt(moments.variance) * rng.normal(size=shape)
        elif leaf.categories or leaf.top or leaf.dtype in ("bool", "uint8"):
            x = leaf.start + rng.integers(
                leaf.categories or leaf.top or (2 if leaf.dtype == "bool" else 256), size=shape
            )
        else:
            x = rng.normal(size=shape)
        arrays.append(np.nan_to_num(x).astype(leaf.dtype))
    return arrays


def probe_values(q_function: QFunction, spec: Spec, weights: Weights, leaves: list[Any]) -> jax.Array:
    """Returns Q-values [rows, A]. A recurrent network sees the observations twice, so that its carry has an effect."""
    obs, ones = spec.structure.unflatten(leaves), jnp.ones(len(leaves[0]))
    with jax.default_matmul_precision("highest"):
        if carry := q_function.start(len(ones)):
            carry = q_function.after(q_function.step(weights, carry, obs)[0], 0 * ones, ones, ones == 0)
        return q_function.step(weights, carry, obs)[1].q

"""A trained policy, and the probe that shows whether today's code still computes it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.errors import InputError
from jaxdqn.networks.heads import Prediction
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.spec import PyTree, Spec

_PROBE_ROWS = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A trained greedy policy. Its methods take raw observations [batch, ...], and work under `jit`."""

    q_function: QFunction
    weights: Weights

    def predict(self, observations: PyTree) -> Prediction:
        """The head's whole output, such as quantiles, in scaled reward units."""
        arrays, structure = jax.tree.flatten(observations, is_leaf=lambda x: isinstance(x, list))
        leaves = self.q_function.spec.leaves
        if len(arrays) != len(leaves):
            raise InputError(f"expected observations of {len(leaves)} arrays, not {len(arrays)}.")
        cast = []
        for leaf, x in zip(leaves, map(jnp.asarray, arrays), strict=True):
            if x.ndim == 0 or leaf.shape not in (x.shape[1:], (*x.shape[1:], 1)):
                raise InputError(f"expected a batch of observations shaped {('batch', *leaf.shape)}, not {x.shape}.")
            cast.append(x.reshape(len(x), *leaf.shape).astype(leaf.dtype))
        return self._forward(jax.tree.unflatten(structure, cast))

    @functools.cached_property
    def _forward(self) -> Any:
        return functools.partial(jax.jit(lambda weights, obs: self.q_function(weights, obs)), self.weights)

    def q(self, observations: PyTree) -> jax.Array:
        """[batch, actions] expected returns in the environment's reward units; -inf for illegal actions."""
        values = self.predict(observations)
        q = values.q / self.q_function.reward_scale
        return q if values.mask is None else jnp.where(values.mask, q, -jnp.inf)

    def act(self, observations: PyTree) -> jax.Array:
        """[batch] greedy actions."""
        return self.predict(observations).greedy()


class Probe(NamedTuple):
    """What a policy answered when it was saved. Unlike a hash of code, it outlives upgrades and harmless edits."""

    observations: list[np.ndarray]  # each leaf, [rows, ...]
    q: np.ndarray  # [rows, A]
    platform: str

    def agrees_with(self, q: Any) -> bool:
        """Another kind of device rounds differently, most of all in bfloat16."""
        tolerance = 1e-4 if self.platform == jax.default_backend() else 3e-2
        scale = np.abs(np.nan_to_num(self.q)).max()
        return np.shape(q) == self.q.shape and np.allclose(q, self.q, rtol=0, atol=tolerance * scale, equal_nan=True)


def probe_observations(spec: Spec, weights: Weights) -> list[np.ndarray]:
    """Random leaves, spread as those seen in training where that is known."""
    rng, arrays = np.random.default_rng(0), []
    for i, leaf in enumerate(spec.leaves):
        shape = (_PROBE_ROWS, *leaf.shape)
        x: Any
        if moments := weights.stats.get(str(i)):
            x = moments.mean + np.sqrt(moments.variance) * rng.normal(size=shape)
        elif leaf.categories or leaf.dtype in ("bool", "uint8"):
            x = rng.integers(leaf.categories or (2 if leaf.dtype == "bool" else 256), size=shape)
        else:
            x = rng.normal(size=shape)
        arrays.append(np.nan_to_num(x).astype(leaf.dtype))
    return arrays


def probe_values(q_function: QFunction, spec: Spec, weights: Weights, leaves: list[Any]) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return q_function(weights, spec.structure.unflatten(leaves)).q

"""A trained policy, and the probe that shows whether today's code still computes it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn import words
from jaxdqn.errors import InputError
from jaxdqn.networks.heads import Prediction
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.spec import Leaf, PyTree, Spec, paths_of

_PROBE_ROWS = 8


def _find(observations: Any, path: Sequence[Any]) -> Any:
    """One leaf of a batch: from a tree of arrays, or from a list of whole observations."""
    if path and isinstance(observations, list) and all(isinstance(x, tuple | Mapping) for x in observations):
        return [_find(one, path) for one in observations]
    try:
        for label in path:
            by_attribute = isinstance(label, str) and not isinstance(observations, Mapping)
            observations = getattr(observations, label) if by_attribute else _item(observations, label)
    except (LookupError, AttributeError, TypeError):
        raise InputError(f"expected observations that have {''.join(f'[{x!r}]' for x in path)}.") from None
    return observations


def _item(container: Any, label: Any) -> Any:
    if not isinstance(container, Mapping | tuple | list):  # the rows of an array are not the parts of a tuple
        raise TypeError
    return container[label]


def _arranged(leaf: Leaf, given: Any) -> jax.Array:
    if leaf.is_text and not isinstance(given, jax.Array) and all(isinstance(text, str) for text in given):
        given = [] if isinstance(given, str) else list(map(words.encode, given))
    try:
        x = given if isinstance(given, jax.Array) else _as_array(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"expected a batch of observations shaped {('batch', *leaf.shape)} ({error}).") from None
    if x.ndim and leaf.shape in (x.shape[1:], (*x.shape[1:], 1)):
        return leaf._replace(trailing=0).arrange(x)
    has_screen = leaf.trailing and leaf.shape[:2] in list(itertools.pairwise(x.shape[2:]))
    if not (has_screen and math.prod(x.shape[1:]) == leaf.size):
        raise InputError(f"expected a batch of observations shaped {('batch', *leaf.shape)}, not {x.shape}.")
    return leaf.arrange(x)


def _as_array(given: Any) -> jax.Array:
    if isinstance(given, list | tuple) and any(isinstance(x, jax.Array) for x in jax.tree.leaves(given)):
        return jnp.asarray(given)
    x = np.asarray(given)
    is_large = x.dtype.kind in "iu" and np.abs(x).max(initial=0) >= 2**31  # JAX would wrap it around
    return jnp.asarray(x.astype(np.float32) if is_large else x)


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A trained greedy policy. Its methods take raw observations [batch, ...], and work under `jit`."""

    q_function: QFunction
    weights: Weights

    def predict(self, observations: PyTree) -> Prediction:
        """The head's whole output, such as quantiles, in scaled reward units."""
        spec = self.q_function.spec
        if spec.structure is None:  # an old policy does not know its keys, so they are taken in JAX's order
            arrays, structure = jax.tree.flatten(observations, is_leaf=lambda x: isinstance(x, list))
        else:
            arrays, structure = [_find(observations, path) for path in spec.paths], spec.structure
        if len(arrays) != len(spec.leaves):
            raise InputError(f"expected observations of {len(spec.leaves)} arrays, not {len(arrays)}.")
        obs = jax.tree.unflatten(structure, map(_arranged, spec.leaves, arrays))
        # A network of the user's may need its environment's own class, for which a named tuple only stands in.
        given = jax.tree.structure(observations, is_leaf=lambda x: isinstance(x, list))
        if hasattr(obs, "_fields") and paths_of(given) == paths_of(structure):
            obs = jax.tree.unflatten(given, jax.tree.leaves(obs))
        return self._forward(obs)

    @functools.cached_property
    def _forward(self) -> Any:
        return functools.partial(jax.jit(lambda weights, obs: self.q_function(weights, obs)), self.weights)

    def q(self, observations: PyTree) -> jax.Array:
        """[batch, actions] expected returns in the environment's reward units; -inf for illegal actions."""
        values = self.predict(observations)
        q = values.q / self.q_function.reward_scale
        return q if values.mask is None else jnp.where(values.mask, q, -jnp.inf)

    def act(self, observations: PyTree) -> PyTree:
        """[batch, ...] greedy actions, as the environment takes them."""
        return self.q_function.spec.decode(self.predict(observations).greedy())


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
        if not leaf.categories and (moments := weights.stats.get(str(i))):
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
    with jax.default_matmul_precision("highest"):
        return q_function(weights, spec.structure.unflatten(leaves)).q

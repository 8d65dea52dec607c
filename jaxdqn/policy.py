"""A trained policy, as users call it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn import words
from jaxdqn.errors import InputError
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.networks.recurrent import NO_ACTION, Carry, Recurrent
from jaxdqn.spec import Leaf, PyTree
from jaxdqn.spec.trees import paths_of

_UNBATCHED = ("support", "unit", "is_rescaled", "has_tails")  # a `Prediction`'s fields with no batch axis


def _find(observations: Any, path: Sequence[Any]) -> Any:
    """The leaf at `path` in a batch, which is either a tree of arrays or a list of whole observations."""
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


def _one_per_row(name: str, given: Any, rows: int, dtype: Any) -> jax.Array:
    x = jnp.asarray(0 if given is None else given, dtype)
    if x.shape not in ((), (rows,), (rows, 1)):
        raise InputError(f"expected one `{name}` for each of the {rows} rows, not an array shaped {x.shape}.")
    return jnp.broadcast_to(x.ravel(), (rows,))


def _row_by_row(function: Callable[..., PyTree], *batches: PyTree) -> PyTree:
    """Maps `function` over batches of one, to [rows, 1, ...], since `len` fails on `jax.export`'s symbolic size."""
    return jax.vmap(lambda *row: function(*jax.tree.map(lambda x: x[None], row)))(*batches)


class Answer(NamedTuple):
    carry: PyTree
    actions: PyTree  # [batch, ...]
    q: jax.Array  # [batch, actions]
    prediction: Prediction


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A trained greedy policy. Its methods take raw observations [batch, ...], also under JAX's transformations.

    `start` and `step` work for any policy. A policy with a core also needs the `carry` in `act`, `q` and `predict`.
    `reward` [batch] is what the last action earned, and `reset` [batch] marks the rows that begin a new episode.
    """

    q_function: QFunction
    weights: Weights

    def start(self, batch_size: int) -> PyTree:
        """The carry of episodes that are about to begin. It is empty without a core."""
        return self._start(batch_size)

    def step(
        self, carry: PyTree, observations: PyTree, *, reward: Any = None, reset: Any = None
    ) -> tuple[PyTree, PyTree]:
        """The next carry, and the greedy actions [batch, ...] in the environment's format."""
        answer = self.answer(carry, observations, reward, reset)
        return answer.carry, answer.actions

    def act(self, observations: PyTree, *, carry: PyTree = None, reward: Any = None, reset: Any = None) -> PyTree:
        """The greedy actions [batch, ...], in the environment's format."""
        return self.answer(carry, observations, reward, reset).actions

    def q(self, observations: PyTree, *, carry: PyTree = None, reward: Any = None, reset: Any = None) -> jax.Array:
        """The Q-values [batch, actions] in the environment's reward units, with -inf for illegal actions."""
        return self.answer(carry, observations, reward, reset).q

    def predict(
        self, observations: PyTree, *, carry: PyTree = None, reward: Any = None, reset: Any = None
    ) -> Prediction:
        """The head's whole output, such as quantiles, times any `reward_scale` that was set."""
        return self.answer(carry, observations, reward, reset).prediction

    def features(self, observations: PyTree) -> jax.Array:
        """The network's output [batch, features], which feeds the core or the head."""
        self.check_weights()
        obs = self._observations(observations)
        if isinstance(jax.tree.leaves(obs)[0].shape[0], int):
            return self._features(self.weights, obs)
        return _row_by_row(functools.partial(self._features, self.weights), obs)[:, 0]

    def answer(self, carry: PyTree, observations: PyTree, reward: Any = None, reset: Any = None) -> Answer:
        """The results of `step`, `q` and `predict`, from one forward pass."""
        self.check_weights()
        is_recurrent = isinstance(self.q_function.single, Recurrent)
        if is_recurrent and not isinstance(carry, Carry):
            usage = "`carry = policy.start(batch_size)`, then `carry, actions = policy.step(carry, observations)`"
            raise InputError(f"this policy has memory, so it needs a carry. Use {usage}.")
        obs = self._observations(observations)
        rows = jax.tree.leaves(obs)[0].shape[0]
        rewards, resets = _one_per_row("reward", reward, rows, jnp.float32), _one_per_row("reset", reset, rows, bool)
        if is_recurrent:
            self._check(carry, resets, has_reward=reward is not None)
        forward = self._forward if isinstance(rows, int) else self._forward_by_rows
        return forward(self.weights, carry if is_recurrent else (), obs, rewards, resets)

    def check_weights(self) -> None:
        """Raises an InputError if the weights are not finite. Weights that JAX is tracing cannot be checked."""
        if self._has_diverged:
            raise InputError("this policy has diverged: its weights are not finite.")

    @functools.cached_property
    def _has_diverged(self) -> bool:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self.weights))
        return not (is_traced or jax.device_get(self.weights).are_finite())

    def _check(self, carry: Carry, resets: jax.Array, has_reward: bool) -> None:
        assert isinstance(self.q_function.single, Recurrent)
        (held,), (rows,) = carry.action.shape, resets.shape
        if held != rows:
            raise InputError(f"the carry is for {held} rows, and there are {rows} observations.")
        if self.q_function.single.core.sees_reward and not has_reward:
            is_first = resets | (carry.action == NO_ACTION)
            if isinstance(is_first, jax.core.Tracer) or not is_first.all():
                raise InputError("this policy sees the last reward. Pass it as `reward=`, with one for each row.")

    @functools.cached_property
    def _start(self) -> Any:
        return jax.jit(lambda rows: self.q_function.start(rows), static_argnums=0)

    @functools.cached_property
    def _features(self) -> Any:
        return jax.jit(lambda weights, obs: self.q_function.features(weights, obs))

    @functools.cached_property
    def _forward(self) -> Any:
        def forward(weights: Weights, carry: PyTree, obs: PyTree, reward: jax.Array, reset: jax.Array) -> Answer:
            if carry:
                carry = self.q_function.after(carry, carry.action, reward, reset)
            carry, values = self.q_function.step(weights, carry, obs)
            best, q = values.greedy(), values.q / self.q_function.scale
            return Answer(
                self.q_function.after(carry, best, jnp.zeros_like(reward), jnp.zeros_like(reset)),
                self.q_function.spec.decode(best),
                q if values.mask is None else jnp.where(values.mask, q, -jnp.inf),
                values,
            )

        return jax.jit(forward)

    def _forward_by_rows(self, weights: Weights, *arguments: PyTree) -> Answer:
        each = _row_by_row(functools.partial(self._forward, weights), *arguments)
        shared = {name: getattr(each.prediction, name) for name in _UNBATCHED}
        absent: Any = dict.fromkeys(_UNBATCHED)
        by_row = each._replace(prediction=each.prediction._replace(**absent))
        answer = jax.tree.map(lambda x: x[:, 0], by_row)
        return answer._replace(prediction=answer.prediction._replace(**jax.tree.map(lambda x: x[0], shared)))

    def _observations(self, observations: PyTree) -> PyTree:
        spec = self.q_function.spec
        if spec.structure is None:  # an old policy does not know its keys, so they are taken in JAX's order
            arrays, structure = jax.tree.flatten(observations, is_leaf=lambda x: isinstance(x, list))
        else:
            arrays, structure = [_find(observations, path) for path in spec.paths], spec.structure
        if len(arrays) != len(spec.leaves):
            raise InputError(f"expected observations of {len(spec.leaves)} arrays, not {len(arrays)}.")
        obs = jax.tree.unflatten(structure, map(_arranged, spec.leaves, arrays))
        # The spec may hold a named tuple in place of the environment's class, which a user's network may need.
        given = jax.tree.structure(observations, is_leaf=lambda x: isinstance(x, list))
        if hasattr(obs, "_fields") and paths_of(given) == paths_of(structure):
            obs = jax.tree.unflatten(given, jax.tree.leaves(obs))
        return obs

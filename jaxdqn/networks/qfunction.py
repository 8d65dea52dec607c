"""A torso and a head, joined into one function of raw observations."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax

from jaxdqn.errors import InputError
from jaxdqn.networks import inputs
from jaxdqn.networks.heads import Head, Pass, Prediction, Role
from jaxdqn.networks.torsos import Network
from jaxdqn.precision import in_32_bits
from jaxdqn.spec import Metrics, PyTree, Spec


class Weights(NamedTuple):
    """All that a policy has learned."""

    params: PyTree
    stats: inputs.Stats


class _Scope(nn.Module):
    """Gives a part somewhere to create Linen layers."""

    @nn.compact
    def __call__(self, part: Callable[..., Any], *arguments: Any) -> Any:
        return part(*arguments)


@dataclasses.dataclass(frozen=True)
class QFunction:
    spec: Spec
    network: Network
    head: Head
    reward_scale: Any = 1.0

    def _forward(self, x: PyTree, role: Role, key: jax.Array | None) -> Prediction:
        features = _Scope(name="torso")(self.network, x)
        rows, actions = len(jax.tree.leaves(x)[0]), self.spec.num_actions
        chex.assert_shape(features, (rows, None), custom_message="a network must return features [batch, F]")
        values = _Scope(name="head")(self.head, features, Pass(self.network, actions, self.reward_scale, role, key))
        chex.assert_shape(values.q, (rows, actions), custom_message="a head must return q [batch, actions]")
        return values

    @in_32_bits
    def init(self, key: jax.Array) -> PyTree:
        x = inputs.scale(self.spec, {}, self.spec.zeros(1))
        variables = _Scope().init(key, self._forward, x, "eval", None)
        if extra := sorted(variables.keys() - {"params"}):
            raise InputError(f"has state besides its parameters ({extra}), which is not supported.", "agent.network")
        return nn.unbox(variables["params"])

    @in_32_bits
    def __call__(self, weights: Weights, obs: PyTree, role: Role = "eval", key: jax.Array | None = None) -> Prediction:
        """Values, in scaled reward units, of raw observations [B, ...]."""
        x = inputs.scale(self.spec, weights.stats, obs)
        values: Any = _Scope().apply({"params": weights.params}, self._forward, x, role, key)
        mask = self.spec.legal(obs)
        return values if mask is None else values._replace(mask=mask)


@dataclasses.dataclass(frozen=True)
class Nets:
    """What a loss works with. Each call draws its own noise and quantile levels."""

    q_function: QFunction
    online_weights: Weights
    target_weights: Weights
    key: jax.Array
    bootstrap: Callable[..., Any]  # the agent's, called as `nets.bootstrap(nets, batch)`
    gauges: Metrics  # the scheduled values now, such as "epsilon"
    _calls: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def _call(self, weights: Weights, obs: PyTree, role: Role) -> Prediction:
        return self.q_function(weights, obs, role, jax.random.fold_in(self.key, next(self._calls)))

    def online(self, obs: PyTree) -> Prediction:
        """The network being trained. Gradients flow through this alone."""
        return self._call(self.online_weights, obs, "online")

    def frozen(self, obs: PyTree) -> Prediction:
        """The online network, without a gradient."""
        return self._call(jax.lax.stop_gradient(self.online_weights), obs, "target")

    def target(self, obs: PyTree) -> Prediction:
        return self._call(self.target_weights, obs, "target")

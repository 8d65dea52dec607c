"""The networks as a loss sees them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxdqn.networks.passes import Role
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import Weights
from jaxdqn.spec import Metrics, PyTree


@dataclasses.dataclass(frozen=True)
class Nets:
    """The online and target networks. Each call draws fresh noise, dropout and quantile levels.

    A `scan` or a `vmap` traces one call for all its elements, so pass each a different `key`, split from `nets.key`.
    With a core, the observations must be `batch.obs` or `batch.next_obs` themselves, whose history is known.
    """

    q_function: Callable[[Weights, PyTree, Role, jax.Array], Prediction]
    online_weights: Weights
    target_weights: Weights
    key: jax.Array
    bootstrap: Callable[..., Any]  # the agent's bootstrap, called as `nets.bootstrap(nets, batch)`
    gauges: Metrics  # the current scheduled values, such as "epsilon"
    step: Any  # the environment steps so far, at which to read a `Schedule` of your own
    _calls: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def _call(self, weights: Weights, obs: PyTree, role: Role, key: jax.Array | None) -> Prediction:
        return self.q_function(
            weights, obs, role, jax.random.fold_in(self.key if key is None else key, next(self._calls))
        )

    def online(self, obs: PyTree, key: jax.Array | None = None) -> Prediction:
        """The online network, with batch statistics and dropout. Gradients flow only through this method."""
        return self._call(self.online_weights, obs, "online", key)

    def frozen(self, obs: PyTree, key: jax.Array | None = None) -> Prediction:
        """The online network, without a gradient."""
        return self._call(jax.lax.stop_gradient(self.online_weights), obs, "target", key)

    def target(self, obs: PyTree, key: jax.Array | None = None) -> Prediction:
        """The target network. PQN has none, and uses the online network without a gradient."""
        return self._call(self.target_weights, obs, "target", key)

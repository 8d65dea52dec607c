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
    """Each call draws its own noise, dropout and quantile levels.

    A `scan` or a `vmap` makes one call for all its trips, so give each trip a `key` of its own, split from `nets.key`.
    With a core, the observations must be `batch.obs` or `batch.next_obs` themselves, whose history is known.
    """

    q_function: Callable[[Weights, PyTree, Role, jax.Array], Prediction]
    online_weights: Weights
    target_weights: Weights
    key: jax.Array
    bootstrap: Callable[..., Any]  # the agent's, called as `nets.bootstrap(nets, batch)`
    gauges: Metrics  # the scheduled values now, such as "epsilon"
    step: Any  # the environment steps so far, at which to read a `Schedule` of your own
    _calls: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def _call(self, weights: Weights, obs: PyTree, role: Role, key: jax.Array | None) -> Prediction:
        return self.q_function(
            weights, obs, role, jax.random.fold_in(self.key if key is None else key, next(self._calls))
        )

    def online(self, obs: PyTree, key: jax.Array | None = None) -> Prediction:
        """The network being trained, with its batch's statistics and dropout. Gradients flow through this alone."""
        return self._call(self.online_weights, obs, "online", key)

    def frozen(self, obs: PyTree, key: jax.Array | None = None) -> Prediction:
        """The online network, without a gradient."""
        return self._call(jax.lax.stop_gradient(self.online_weights), obs, "target", key)

    def target(self, obs: PyTree, key: jax.Array | None = None) -> Prediction:
        """The target network. For PQN, which has none, the online one without a gradient."""
        return self._call(self.target_weights, obs, "target", key)

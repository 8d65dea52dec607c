"""Keeps the unit of reward fitted to a run's returns. `networks.units` applies the unit inside the Q-function.

The extent [2] is how far returns reach: index 0 is for negative ones, and 1 for positive. It only grows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.agents.hooks import Hooks
from jaxdqn.agents.state import AgentState
from jaxdqn.networks import units
from jaxdqn.networks.heads import OnSupport
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import Weights
from jaxdqn.spec import PyTree, Transition

MARGIN = 1.25
"""The extent is kept at this multiple of the largest returns and Q-values seen."""
GROWTH = 0.002
"""The extent's relative growth per update while Q is near an end of the support. It is small, since Q grows too."""


def _both_signs(x: jax.Array) -> jax.Array:
    """Stacks `-x` and `x` [N] into [2, N]: how far each entry lies below 0, and above."""
    return jnp.stack([-x, x])


class ReturnStats(NamedTuple):
    """Statistics of returns. Index 0 is for negative ones, and 1 for positive."""

    running: jax.Array  # [2, N] the largest discounted sum of rewards that ends at each episode's latest step
    largest: jax.Array  # [2] the largest such sum in the whole run
    bound: jax.Array  # [2] the most that any return could be, with the rewards seen so far
    pressure: jax.Array  # [2] the largest greedy value since the last update, as a share of the support's end

    @classmethod
    def empty(cls, num_envs: int) -> "ReturnStats":
        return cls(jnp.zeros((2, num_envs)), jnp.zeros(2), jnp.zeros(2), jnp.zeros(2))

    def with_step(self, step: Transition, gamma: Any) -> "ReturnStats":
        running = gamma * jnp.maximum(self.running, 0) + _both_signs(step.reward)
        if_repeated = jnp.where(step.terminated, step.reward, step.reward / jnp.maximum(1 - gamma, 1e-9))
        largest, bound = jnp.stack([running, _both_signs(if_repeated)]).max(axis=-1)
        return self._replace(
            running=jnp.where(step.done, 0, running),
            largest=jnp.maximum(self.largest, largest),
            bound=jnp.maximum(self.bound, bound),
        )

    def extent(self, old: jax.Array, updates: int) -> jax.Array:
        """The next extent [2], given the `old` one and the number of `updates` in an iteration."""
        pressed = jnp.where(self.pressure * MARGIN > 1, old * min((1 + GROWTH) ** min(updates, 1000), MARGIN), old)
        return jnp.maximum(old, jnp.minimum(self.bound, jnp.maximum(pressed, MARGIN * self.largest)))


def _scaled_layer(params: PyTree, path: tuple[str, ...], factor: jax.Array) -> PyTree:
    if not path:
        return jax.tree.map(lambda x: x * factor, params)
    return params | {path[0]: _scaled_layer(params[path[0]], path[1:], factor)}


class RewardUnit(Hooks):
    """Tracks the extent of returns, where `reward_scale` or a support is automatic."""

    def is_on(self) -> bool:
        return self.weights.extent is not None

    def init(self, key: jax.Array) -> ReturnStats:
        return ReturnStats.empty(self.spec.num_envs)

    def after_act(self, values: Prediction) -> ReturnStats:
        """Records how near the greedy values are to the support's ends, since they may exceed any return seen."""
        if not self.agent.head.has_automatic_support:
            return self.state
        best, reach = values.best(), units.reach(self.weights.extent)
        return self.state._replace(pressure=jnp.maximum(self.state.pressure, _both_signs(best).max(axis=-1) / reach))

    def observe(self, step: Transition) -> ReturnStats:
        return self.state.with_step(self.agent.shaped(step), self.agent.gamma)

    def cut(self) -> ReturnStats:
        return self.state._replace(running=jnp.zeros_like(self.state.running))

    def prepare(self, key: jax.Array, state: AgentState) -> tuple[ReturnStats, AgentState]:
        extent = self.state.extent(state.online.extent, self.agent.updates())
        return self.state._replace(pressure=jnp.zeros(2)), self._with_extent(state, extent)

    def _with_extent(self, state: AgentState, extent: jax.Array) -> AgentState:
        """Sets the new extent, and rescales the output layers so that Q is unchanged (PopArt; van Hasselt et al. 2016).

        If no layer can be rescaled, Q grows with the unit, and the agent's stored Q-values are scaled to match.
        """
        agent, before = self.agent, state.online
        growth = units.unit_of(extent) / units.unit_of(before.extent)
        state = state._replace(online=before._replace(extent=extent))
        is_on_support = isinstance(agent.head, OnSupport)
        if not (agent.head.has_automatic_support if is_on_support else units.is_automatic(agent.reward_scale)):
            return state
        layers = None if is_on_support else agent.q_function(self.spec).output_layers()
        if not layers or before.prior:  # an ensemble's priors stay in proportion to the extent
            return agent.scale_stored_values(state, growth)

        factor = jnp.where(before.extent.any(), 1 / growth, 1)  # values from before the first reward mean nothing
        params, target = before.params, state.target
        for path in layers:
            params, target = (tree and _scaled_layer(tree, path, factor) for tree in (params, target))
        state = state._replace(online=state.online._replace(params=params), target=target)
        return agent.scale_stored_values(state, growth * factor)


def unit_free(x: Any, degree: int, reward_scale: Any, weights: Weights) -> jax.Array:
    """Divides `x` by an automatic unit to the power of `degree`, so that it does not depend on the rewards' scale."""
    has_unit = units.is_automatic(reward_scale) and weights.extent is not None
    return x / units.unit_of(weights.extent) ** degree if degree and has_unit else x

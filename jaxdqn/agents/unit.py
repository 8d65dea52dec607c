"""Keeps the unit of reward fitted to a run's returns. `networks.units` applies the unit inside the Q-function."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdqn.agents.hooks import Hooks
from jaxdqn.agents.lessons import Lesson
from jaxdqn.agents.returns import Progress, ReturnStats
from jaxdqn.agents.robust_returns import RobustStats
from jaxdqn.agents.state import AgentState
from jaxdqn.networks import units
from jaxdqn.networks.heads import OnSupport
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import Weights
from jaxdqn.spec import PyTree, Transition

MOST_PRIORITY = 2 * units.OUTPUT_AT_EXTENT
"""Once there are outliers, priorities are clipped to this many units, so that replay still draws other transitions."""
LEAST_DAMPING = 1e-3
"""The smallest factor that `damped` puts on a gradient."""

Stats = ReturnStats | RobustStats


def _scaled_layer(params: PyTree, path: tuple[str, ...], factor: jax.Array) -> PyTree:
    if not path:
        return jax.tree.map(lambda x: x * factor, params)
    return params | {path[0]: _scaled_layer(params[path[0]], path[1:], factor)}


class RewardUnit(Hooks):
    """Tracks the extent of returns, where `reward_scale` or a support is automatic."""

    def is_on(self) -> bool:
        return self.weights.extent is not None

    def init(self, key: jax.Array) -> Stats:
        if self.weights.tails is None:
            return ReturnStats.empty(self.spec.num_envs)
        return RobustStats.start(self.spec.num_envs, self.agent.head.has_automatic_support, self.weights.tails)

    def after_act(self, values: Prediction) -> Stats:
        if self.weights.tails is None and not self.agent.head.has_automatic_support:
            return self.state
        return self.state.with_values(values.best(), self.weights)

    def observe(self, step: Transition) -> Stats:
        return self.state.with_step(self.agent.shaped(step), self.agent.gamma)

    def before_update(self, lesson: Lesson) -> Stats:
        """Under a robust scale, counts the rewards of a batch that `observe` may not have seen."""
        batch, agent = lesson.batch, self.agent
        is_stored = batch.reward is lesson.stored_reward
        if self.weights.tails is None or (is_stored and agent.stores_what_it_observes()):
            return self.state
        reward = jnp.where(batch.weight > 0, batch.first_reward if is_stored else batch.reward, 0)
        stats = self.state.with_rewards(reward, batch.terminated, agent.gamma if is_stored else batch.discount)
        if agent.has_core or not agent.head.has_automatic_support:
            return stats
        best = agent.q_function(self.spec)(self.weights, batch.obs).best()
        return stats.with_values(best, self.weights)._replace(is_high=stats.is_high)

    def cut(self) -> Stats:
        return self.state.cut()

    def prepare(self, key: jax.Array, state: AgentState) -> tuple[Stats, AgentState]:
        agent = self.agent
        ticks = self.tick - agent.warmup_iterations(self.spec) * agent.rollout_steps
        stats, weights = self.state.fitted(state.online, Progress(ticks, agent.rollout_steps, agent.updates()))
        return stats, self._with_values_kept(state._replace(online=weights), before=state.online)

    def _with_values_kept(self, state: AgentState, before: Weights) -> AgentState:
        """Rescales the output layers so that a larger unit leaves Q unchanged (PopArt; van Hasselt et al. 2016).

        If no layer can be rescaled, Q grows with the unit, and the agent's stored Q-values are scaled to match.
        """
        agent, growth = self.agent, units.unit_of(state.online.extent) / units.unit_of(before.extent)
        is_on_support = isinstance(agent.head, OnSupport)
        if not (agent.head.has_automatic_support if is_on_support else units.is_automatic(agent.reward_scale)):
            return state
        layers = None if is_on_support else agent.q_function(self.spec).output_layers()
        if not layers or before.prior:  # an ensemble's priors stay in proportion to the extent
            return agent.scale_stored_values(state, growth)

        # Values from before the first reward mean nothing. Nor do those from before a robust unit shrank.
        factor = jnp.where(before.extent.any(), 1 / (growth if before.tails is None else jnp.maximum(growth, 1)), 1)
        params, target = before.params, state.target
        for path in layers:
            params, target = (tree and _scaled_layer(tree, path, factor) for tree in (params, target))
        state = state._replace(online=state.online._replace(params=params), target=target)
        return agent.scale_stored_values(state, growth * factor)


def unit_free(x: Any, degree: int, reward_scale: Any, weights: Weights) -> jax.Array:
    """Divides `x` by an automatic unit to the power of `degree`, so that it does not depend on the rewards' scale."""
    has_unit = units.is_automatic(reward_scale) and weights.extent is not None
    return x / units.unit_of(weights.extent) ** degree if degree and has_unit else x


def unit_free_priority(priority: jax.Array, degree: int, reward_scale: Any, weights: Weights) -> jax.Array:
    """The priorities [B] for replay, from those that a loss gave."""
    priority = unit_free(jnp.abs(priority), degree, reward_scale, weights)
    if weights.tails is None:
        return priority
    return jnp.where(weights.tails.error_limit[0] < jnp.inf, jnp.minimum(priority, MOST_PRIORITY), priority)


def damped(grads: PyTree, degree: int, weights: Weights) -> PyTree:
    """Scales a squared loss's gradient down while far prizes recur, so that it keeps about its usual size.

    Otherwise `max_grad_norm` would bias their mean, and Adam would stall if the unit then grew to take them in.
    """
    if weights.tails is None or degree != 2:
        return grads
    factor = jnp.maximum(units.OUTPUT_AT_EXTENT / weights.tails.error_limit[1], LEAST_DAMPING)
    return optax.tree.scale(jnp.where(weights.tails.are_far[1], factor, 1), grads)

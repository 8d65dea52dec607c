"""Plasticity: periodic shrink-and-perturb resets, and the share of dormant units."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxdqn.agents.hooks import Hooks
from jaxdqn.agents.metrics import name_is_taken
from jaxdqn.agents.state import AgentState
from jaxdqn.settings import Duration, Fraction
from jaxdqn.spec import Metrics, PyTree


class Resets(Hooks):
    stream = 2**31 + 2

    every_steps: Duration | None = None
    """Mix fresh weights into both networks, and restart the optimiser, this often (Ash and Adams 2020)."""
    until_steps: Duration = "85%"
    """The last step at which a reset may happen, so that there is time to learn again."""
    keep: Fraction = 0.8
    """A reset keeps this share of each weight in the network and the core. The remainder is freshly initialised."""
    keep_head: Fraction = 0.0
    """The share of each weight in the head that a reset keeps."""

    def is_on(self) -> bool:
        return self.every_steps is not None

    def resolve(self, horizon: int) -> Self:
        return self if self.every_steps is None else super().resolve(horizon)

    def is_due(self, iterations: jax.Array, steps_each: int) -> jax.Array:
        """Whether a reset is due after `iterations` iterations of `steps_each` steps. The period is rounded to them."""
        assert isinstance(self.every_steps, int) and isinstance(self.until_steps, int), "call resolve() first"
        period, last = max(1, round(self.every_steps / steps_each)), self.until_steps // steps_each
        return (iterations > 0) & (iterations % min(period, 2**31 - 1) == 0) & (iterations <= min(last, 2**31 - 1))

    def mixed(self, params: PyTree, fresh: PyTree) -> PyTree:
        """Interpolates the network's `params` towards `fresh` ones. The parts' parameters are unchanged."""
        shares = {name: self.keep_head if name == "head" else self.keep for name in fresh}
        return params | {name: optax.incremental_update(params[name], fresh[name], x) for name, x in shares.items()}

    def prepare(self, key: jax.Array, state: AgentState) -> tuple[PyTree, AgentState]:
        agent = self.agent

        def reset(params: PyTree, target: PyTree, _: optax.OptState) -> tuple[PyTree, PyTree, optax.OptState]:
            fresh = agent.q_function(self.spec).init(key).params
            params = self.mixed(params, fresh)
            return params, target and self.mixed(target, fresh), agent.built_optimizer.init(params)

        is_due = self.is_due(self.tick // agent.rollout_steps - 1, self.spec.num_envs * agent.rollout_steps)
        learned = state.online.params, state.target, state.optimizer
        params, target, optimizer = jax.lax.cond(is_due, reset, lambda *same: same, *learned)
        return (), state._replace(online=state.online._replace(params=params), target=target, optimizer=optimizer)


def dormant_share(layers: Sequence[jax.Array], threshold: Any) -> jax.Array:
    """The share of units in `layers` [..., units] whose mean |activation| is at most `threshold` × their layer's."""
    sizes = [jnp.abs(x).reshape(-1, x.shape[-1]).mean(0, dtype=jnp.float32) for x in layers]
    return jnp.concatenate([size <= threshold * size.mean() for size in sizes]).mean(dtype=jnp.float32)


def with_dormant_share(metrics: Metrics, layers: Sequence[jax.Array], threshold: Any) -> Metrics:
    if "dormant" in metrics:
        raise name_is_taken("dormant")
    return metrics | {"dormant": dormant_share(layers, threshold)}

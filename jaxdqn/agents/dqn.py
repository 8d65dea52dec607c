"""DQN: learns from replay against a target network. Its variants are the parts plugged into it."""

from typing import Annotated, Any, Self

import chex
import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn import loops
from jaxdqn.agents.base import Agent, AgentState, noise_key_of
from jaxdqn.bootstraps import Bootstrap, Max
from jaxdqn.errors import bad_value, under
from jaxdqn.losses import Loss
from jaxdqn.networks.qfunction import Nets, Weights
from jaxdqn.replay import Replay, Uniform
from jaxdqn.settings import Count
from jaxdqn.spec import Metrics, Spec, Transition
from jaxdqn.targets import HardSync, Target


class DQN(Agent, kind="dqn"):
    warmup_steps: Annotated[int, Field(ge=0)] = 1000
    updates_per_iteration: Count = 1
    """The gradient updates after every `rollout_steps` steps of the environments."""
    batch_size: Count = 64
    """Transitions in each gradient update."""
    n_step: Annotated[int, Field(ge=1, le=10_000)] = 5
    """The rewards summed before bootstrapping."""
    replay: Replay = Uniform()
    """Where transitions are kept, and how they are drawn."""
    bootstrap: Bootstrap = Max()
    """Whose value the TD target bootstraps from."""
    target: Target = HardSync()
    """How the target network follows the online one."""

    def resolve(self, spec: Spec, horizon: int) -> Self:
        needed = max(self.n_step, self.rollout_steps)
        if self.replay.length(spec) < needed:
            reason = f"cannot hold {needed} steps of {spec.num_envs} environments (see n_step and rollout_steps)."
            raise bad_value("replay.capacity", self.replay.capacity, f"{reason} Use {needed * spec.num_envs} or more.")
        with under("replay"):
            replay = self.replay.resolve(horizon)
        return super().resolve(spec, horizon).replace(replay=replay)

    def updates(self) -> int:
        return self.updates_per_iteration

    def init(self, spec: Spec, key: jax.Array, weights: Weights | None = None) -> AgentState:
        state = super().init(spec, key, weights)
        return state._replace(target=jax.tree.map(jnp.copy, state.online.params), memory=self.replay.init(spec))

    def observe(self, spec: Spec, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        return state._replace(memory=self.replay.add(spec, state.memory, self._shaped(step), tick))

    def cut(self, spec: Spec, state: AgentState, tick: jax.Array) -> AgentState:
        return state._replace(memory=self.replay.cut(spec, state.memory, tick))

    def learn(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, updates: jax.Array
    ) -> tuple[AgentState, Metrics]:
        def update(state: AgentState, count: jax.Array) -> tuple[AgentState, Metrics]:
            return self._update(spec, state, jax.random.fold_in(key, count), tick, count)

        if self.updates_per_iteration == 1:
            return self._update(spec, state, key, tick, updates + 1)
        count = self.updates_per_iteration
        state, sums = loops.summed(update, state, updates + 1 + jnp.arange(count), count)
        return state, {name: total / count for name, total in sums.items()}

    def _update(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, count: jax.Array
    ) -> tuple[AgentState, Metrics]:
        noise_key = noise_key_of(key)
        batch = self.replay.sample(spec, state.memory, key, tick, self.batch_size, self.n_step, self.gamma)

        def objective(online: Weights) -> tuple[jax.Array, Any]:
            assert isinstance(self.loss, Loss), "call resolve() first"
            target = online._replace(params=state.target)
            nets = Nets(self.q_function(spec), online, target, noise_key, self.bootstrap, self.gauges(spec, tick))
            loss, priority, metrics = self.loss(nets, batch)
            message = "a loss must return (loss [batch], priority [batch], metrics)"
            chex.assert_shape([loss, priority], (self.batch_size,), custom_message=message)
            return jnp.mean(batch.weight * loss), (priority, metrics)

        state, priority, metrics = self._descend(spec, state, tick, objective)
        memory = self.replay.reprioritize(state.memory, batch.position, jnp.abs(priority))
        return state._replace(target=self.target(state.online.params, state.target, count), memory=memory), metrics

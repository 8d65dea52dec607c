"""DQN: learns from replay against a target network. Its variants are the parts plugged into it."""

import jax
import jax.numpy as jnp

from jaxdqn.agents.base import Agent, noise_key_of
from jaxdqn.agents.dqn_settings import DQNSettings
from jaxdqn.agents.hooks import Parts
from jaxdqn.agents.lessons import Lesson
from jaxdqn.agents.state import AgentState
from jaxdqn.networks.predictions import pick
from jaxdqn.networks.qfunction import Weights
from jaxdqn.replay import Uniform
from jaxdqn.replay.ring import Cuts
from jaxdqn.spec import Batch, Metrics, PyTree, Spec, Transition
from jaxdqn.xla import loops

COSTLY = 0.05
"""An n-step return stops before an action that was valued this many units below the best when it was taken."""


def _has_large_penalties(weights: Weights) -> jax.Array:
    """Whether penalties recur that are far beyond the usual returns."""
    return jnp.zeros((), bool) if weights.tails is None else weights.tails.are_far[0]


class DQN(DQNSettings, Agent, kind="dqn"):
    """Learns from replay, against a target network."""

    def init(self, spec: Spec, key: jax.Array, weights: Weights | None = None) -> AgentState:
        state = super().init(spec, key, weights)
        target, memory = (
            jax.tree.map(jnp.copy, Weights(state.online.params, {}, state.online.state)),
            self.replay.init(spec),
        )
        if self.has_core:
            memory = memory._replace(carries=self.sequences.init(self.replay.length(spec), state.carry))
        if self.greedy_returns:
            memory = memory._replace(cuts=Cuts(jnp.zeros(spec.num_envs, bool), jnp.zeros((), bool)))
        return state._replace(target=target.params, target_state=target.state, memory=memory)

    def act(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        if self.has_core:
            carries = self.sequences.keep(state.memory.carries, state.carry, tick)
            state = state._replace(memory=state.memory._replace(carries=carries))
        if not self.greedy_returns:
            return super().act(spec, state, obs, key, tick)
        state, action, values = self.explore(spec, state, obs, key, tick)
        is_untrained = tick < self.warmup_iterations(spec) * self.rollout_steps
        is_costly = values.best() - pick(values.q, action) > COSTLY * values.one
        # Replay keeps actions that were greedy once. If a few of those cost dearly, they swamp every return with them.
        cuts = Cuts(explored=is_costly | is_untrained, everywhere=_has_large_penalties(state.online))
        return state._replace(memory=state.memory._replace(cuts=cuts)), action

    def observe(self, spec: Spec, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        state = super().observe(spec, state, step, tick)
        return state._replace(memory=self.replay.add(spec, state.memory, self.shaped(step), tick))

    def stores_what_it_observes(self) -> bool:
        return type(self).init is DQN.init and type(self).observe is DQN.observe

    def cut(self, spec: Spec, state: AgentState, tick: jax.Array) -> AgentState:
        return super().cut(spec, state, tick)._replace(memory=self.replay.cut(spec, state.memory, tick))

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

    def sample(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, size: int) -> Batch:
        drawn = Uniform(capacity=self.replay.capacity).draw(spec, state.memory, key, tick, size)
        return self.replay.read(spec, state.memory, *drawn, tick, self.n_step, self.gamma).batch

    def lesson(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array) -> Lesson:
        """Samples a batch from replay, and returns it as the `Lesson` for one update."""
        noise_key, wanted = noise_key_of(key), (state.memory, key, tick, self.batch_size, self.n_step, self.gamma)
        if self.has_core:
            batch, history = self.sequences.sample(spec, self.replay, *wanted)
        else:
            batch, history = self.replay.sample(spec, *wanted), None
        lesson = Lesson(batch, noise_key, self.bootstrap, self.gauges(spec, tick), history, stored_reward=batch.reward)
        return Parts(self, spec, state, tick).lesson(lesson)

    def _update(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, count: jax.Array
    ) -> tuple[AgentState, Metrics]:
        lesson = Parts(self, spec, state, tick).lesson(self.lesson(spec, state, key, tick))
        state, priority, metrics = self.study(spec, state, tick, lesson)
        priority = self.sequences.priorities(lesson.batch, priority) if self.has_core else priority
        memory = self.replay.reprioritize(state.memory, lesson.batch.position, priority)
        agent = self.replace(target=Parts(self, spec, state, tick).bound("target", self.target))
        return agent.follow(state, count)._replace(memory=memory), metrics

    def follow(self, state: AgentState, count: jax.Array) -> AgentState:
        """Updates the target network's parameters and running statistics after gradient update number `count`."""
        online = state.online
        if online.state:
            moved = self.target(online.state, state.target_state, count)
            state = state._replace(target_state=jax.tree.map(lambda x, like: x.astype(like.dtype), moved, online.state))
        return state._replace(target=self.target(online.params, state.target, count))

"""PQN (Gallici et al. 2025): Q(λ) on fresh rollouts, with no replay and no target network. A rollout has T steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.agents.base import Agent, noise_key_of
from jaxdqn.agents.bundles import Bundle
from jaxdqn.agents.histories import History, off_path_times
from jaxdqn.agents.lessons import Lesson
from jaxdqn.agents.pqn_settings import PQNSettings
from jaxdqn.agents.state import AgentState
from jaxdqn.bootstraps import Backup
from jaxdqn.networks.kernels import fence
from jaxdqn.networks.nets import Nets
from jaxdqn.networks.qfunction import Weights
from jaxdqn.networks.recurrent import Carry, CoreInputs
from jaxdqn.replay.storage import overwrite, take
from jaxdqn.spec import Batch, Metrics, PyTree, Spec, Transition
from jaxdqn.spec.trees import merge_leading, where
from jaxdqn.xla import loops


class Rollout(NamedTuple):
    steps: Transition  # [T, N, ...]
    values: jax.Array  # [T, N] max Q of `steps.obs`, kept from acting
    carries: PyTree = ()  # [T, N, ...] the carry before each step


class _Minibatch(NamedTuple):
    position: jax.Array  # [B] in the flattened rollout
    action: jax.Array  # [B]
    target: jax.Array  # [B]
    number: jax.Array  # [] the minibatch's index within the iteration


def lambda_returns(steps: Transition, next_values: jax.Array, gamma: Any, lambda_: Any) -> jax.Array:
    """Peng's Q(λ) returns [T, N], given max Q [T, N] of each true successor. The trace stops at an episode's end."""

    def back(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        reward, terminated, truncated, value = step
        mixed = jnp.where(truncated, value, value + lambda_ * (later - value))
        result = reward + gamma * jnp.where(terminated, 0, mixed)
        return result, result

    inputs = steps.reward, steps.terminated, steps.truncated, next_values
    return jax.lax.scan(back, next_values[-1], inputs, reverse=True, unroll=16)[1]


def _rows(x: jax.Array, position: jax.Array) -> jax.Array:
    """`x[position]`, copied as flat rows, which a CPU vectorises."""
    return fence(take(x.reshape(len(x), -1), position)).reshape(-1, *x.shape[1:])


def _no_bootstrap(nets: Nets, batch: Batch) -> Backup:
    return Backup(batch.reward, None, None)


class PQN(PQNSettings, Agent, kind="pqn"):
    """Learns from fresh rollouts by Q(λ), with no replay and no target network."""

    def init(self, spec: Spec, key: jax.Array, weights: Weights | None = None) -> AgentState:
        shape = self.rollout_steps, spec.num_envs
        action, number, flag = (jnp.zeros(shape, dtype) for dtype in (jnp.int32, jnp.float32, bool))
        steps = Transition(spec.zeros(*shape), action, number, flag, flag, spec.zeros(*shape))
        state = super().init(spec, key, weights)
        carries = jax.tree.map(lambda x: jnp.zeros((self.rollout_steps, *x.shape), x.dtype), state.carry)
        return state._replace(memory=Rollout(steps, number, carries))

    def _write(self, buffer: PyTree, row: PyTree, tick: jax.Array) -> PyTree:
        index = tick % self.rollout_steps
        return jax.tree.map(lambda old, new: overwrite(old, new[None], index), buffer, row)

    def act(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        carries = self._write(state.memory.carries, state.carry, tick)
        state, action, values = self.explore(spec, state, obs, key, tick)
        memory = state.memory._replace(values=self._write(state.memory.values, values.best(), tick), carries=carries)
        return state._replace(memory=memory), action

    def observe(self, spec: Spec, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        state = super().observe(spec, state, step, tick)
        steps = self._write(state.memory.steps, self.shaped(step), tick)
        return state._replace(memory=state.memory._replace(steps=steps))

    def stores_what_it_observes(self) -> bool:
        return type(self).observe is PQN.observe

    def scale_stored_values(self, state: AgentState, factor: jax.Array) -> AgentState:
        return state._replace(memory=state.memory._replace(values=factor * state.memory.values))

    def sample(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, size: int) -> Batch:
        """A batch of `size` one-step transitions, drawn uniformly from the last rollout."""
        position = jax.random.randint(key, (size,), 0, self.rollout_steps * spec.num_envs)
        step = jax.tree.map(lambda x: x[position], merge_leading(state.memory.steps))
        return Batch(
            obs=step.obs,
            action=step.action,
            reward=step.reward,
            discount=jnp.where(step.terminated, 0, self.gamma),
            next_obs=step.next_obs,
            weight=jnp.ones(size),
            position=position,
            first_reward=step.reward,
            terminated=step.terminated,
        )

    def next_values(self, spec: Spec, state: AgentState) -> jax.Array:
        """Max Q [T, N] of each successor. Reuses the values from acting, except at the last step and time limits."""
        rollout, steps = state.memory, state.memory.steps
        times = off_path_times(steps.truncated.at[-1].set(True), spec.time_limit)  # [count, N]
        at = times, jnp.arange(spec.num_envs)
        carry: PyTree = ()
        if self.has_core:
            later = jax.tree.map(lambda x: x[jnp.minimum(times + 1, len(x) - 1), at[1]], rollout.carries.state)
            newest = jax.tree.map(lambda x: x[None], state.carry.state)
            carry = Carry(where(times == self.rollout_steps - 1, newest, later), steps.action[at], steps.reward[at])
        carry, obs = merge_leading((carry, jax.tree.map(lambda x: x[at], steps.next_obs)))
        fresh = self.q_function(spec).step(state.online, carry, obs)[1].best().reshape(times.shape)
        return jnp.roll(rollout.values, -1, axis=0).at[at].set(fresh, unique_indices=True)

    def _minibatch_positions(self, spec: Spec, key: jax.Array) -> jax.Array:
        """Shuffles the flattened rollout into minibatches of positions [updates, B]. With a core, time is first."""
        # This sorts once, where `permutation` sorts twice. A rare tie only leaves two samples side by side.
        order = jnp.argsort(jax.random.bits(key, (self.epochs, self._shuffled_items(spec)))).reshape(self.updates(), -1)
        if not self.has_core:
            return order
        return (jnp.arange(self.rollout_steps)[:, None] * spec.num_envs + order[:, None]).reshape(len(order), -1)

    def _lesson(self, rollout: Rollout, flat: Transition, dealt: _Minibatch, key: jax.Array, gauges: Metrics) -> Lesson:
        """The lesson for one minibatch. Its batch holds the λ-return in `reward`, with a `discount` of 0."""
        obs, next_obs = jax.tree.map(lambda x: _rows(x, dealt.position), (flat.obs, flat.next_obs))
        zeros = jnp.zeros_like(dealt.target)
        batch = Batch(
            obs=obs,
            action=dealt.action,
            reward=dealt.target,
            discount=zeros,
            next_obs=next_obs,
            weight=zeros + 1,
            position=dealt.position,
            first_reward=take(flat.reward, dealt.position),
            terminated=take(flat.terminated, dealt.position),
        )
        lesson = Lesson(batch, jax.random.fold_in(key, dealt.number), _no_bootstrap, gauges, stored_reward=batch.reward)
        if not self.has_core:
            return lesson
        length, carries = self.rollout_steps, rollout.carries
        envs = dealt.position[: len(zeros) // length]
        time_major = jax.tree.map(lambda x: x.reshape(length, -1, *x.shape[1:]), obs)
        seen = CoreInputs(time_major, carries.action[:, envs], carries.reward[:, envs])
        first_state = jax.tree.map(lambda x: x[0, envs], carries.state)
        return lesson._replace(history=History(batch, first_state, seen, burn_in=0, length=length))

    def learn(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, updates: jax.Array
    ) -> tuple[AgentState, Metrics]:
        rollout, count, noise_key = state.memory, self.updates(), noise_key_of(key)
        targets = lambda_returns(rollout.steps, self.next_values(spec, state), self.gamma, self.trace_decay)
        flat, bundle = merge_leading(rollout.steps), Bundle(state.online.params, self.built_optimizer)

        def unpack(tied: Weights) -> Weights:
            return tied._replace(params=bundle.unpacked(tied.params))

        def update(state: AgentState, dealt: _Minibatch) -> tuple[AgentState, Metrics]:
            lesson = self._lesson(rollout, flat, dealt, noise_key, self.gauges(spec, tick))
            state, _, metrics = self.study(spec, state, tick, lesson, unpack)
            return state, metrics

        def regrouped(change: Callable[[PyTree], PyTree], state: AgentState) -> AgentState:
            online, optimizer = change((state.online, state.optimizer))
            return state._replace(online=online, optimizer=optimizer)

        order = self._minibatch_positions(spec, key)
        batches = _Minibatch(order, take(flat.action, order), take(targets.ravel(), order), jnp.arange(count))
        state, sums = loops.summed(update, regrouped(bundle.tie, state), batches, count)
        return regrouped(bundle.untie, state), {name: total / count for name, total in sums.items()}

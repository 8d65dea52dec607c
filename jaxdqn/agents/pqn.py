"""PQN (Gallici et al. 2025): Q(λ) on fresh rollouts, with no replay and no target network. T is their length."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxdqn import loops
from jaxdqn.agents.base import Agent, AgentState
from jaxdqn.agents.bundles import Bundle
from jaxdqn.errors import bad_value
from jaxdqn.losses import Pointwise
from jaxdqn.networks.heads import Prediction, Scalar, pick
from jaxdqn.networks.kernels import fence
from jaxdqn.networks.qfunction import Weights
from jaxdqn.replay.storage import overwrite, take
from jaxdqn.settings import Count, Fraction, Positive
from jaxdqn.spec import Metrics, PyTree, Spec, Transition


class Rollout(NamedTuple):
    steps: Transition  # [T, N, ...]
    values: jax.Array  # [T, N] max Q of `steps.obs`, kept from acting


class _Minibatch(NamedTuple):
    position: jax.Array  # [B] in the flattened rollout
    action: jax.Array  # [B]
    target: jax.Array  # [B]


def lambda_returns(steps: Transition, next_values: jax.Array, gamma: Any, lambda_: Any) -> jax.Array:
    """[T, N] Peng's Q(λ) returns, from max Q of each true successor. The trace stops where an episode does."""

    def back(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        reward, terminated, truncated, value = step
        mixed = jnp.where(truncated, value, value + lambda_ * (later - value))
        result = reward + gamma * jnp.where(terminated, 0, mixed)
        return result, result

    inputs = steps.reward, steps.terminated, steps.truncated, next_values
    return jax.lax.scan(back, next_values[-1], inputs, reverse=True, unroll=16)[1]


def _best(values: Prediction) -> jax.Array:
    return pick(values.q, values.greedy())


def _rows(x: jax.Array, position: jax.Array) -> jax.Array:
    """`x[position]`, copied as flat rows, which a CPU vectorises."""
    return fence(take(x.reshape(len(x), -1), position)).reshape(-1, *x.shape[1:])


class PQN(Agent, kind="pqn"):
    lr: Positive = 1e-3
    optimizer: Any = "radam"
    max_grad_norm: Positive | None = 10.0
    rollout_steps: Count = 32
    trace_decay: Fraction = 0.65
    """λ of the Q(λ) returns."""
    epochs: Count = 4
    """The passes over each rollout."""
    minibatches: Count = 4
    """The gradient updates in each pass."""

    def resolve(self, spec: Spec, horizon: int) -> Self:
        if not isinstance(self.head, Scalar):
            raise bad_value("head", self.head.kind, "PQN's λ-returns are scalar. Use 'scalar', or the 'dqn' agent.")
        if self.head.noisy:
            raise bad_value("head.noisy", True, "PQN reuses its acting values as targets, so they must be noise-free.")
        size = spec.num_envs * self.rollout_steps
        if size % self.minibatches:
            raise bad_value("minibatches", self.minibatches, f"must divide num_envs × rollout_steps, which is {size}.")
        agent = super().resolve(spec, horizon)
        if not isinstance(agent.loss, Pointwise):
            raise bad_value(
                "loss",
                getattr(agent.loss, "kind", None),
                "PQN makes its own targets. Use 'squared', 'huber', or a subclass of losses.Pointwise.",
            )
        return agent

    def updates(self) -> int:
        return self.epochs * self.minibatches

    def init(self, spec: Spec, key: jax.Array, weights: Weights | None = None) -> AgentState:
        shape = self.rollout_steps, spec.num_envs
        action, number, flag = (jnp.zeros(shape, dtype) for dtype in (jnp.int32, jnp.float32, bool))
        steps = Transition(spec.zeros(*shape), action, number, flag, flag, spec.zeros(*shape))
        return super().init(spec, key, weights)._replace(memory=Rollout(steps, number))

    def _write(self, buffer: PyTree, row: PyTree, tick: jax.Array) -> PyTree:
        index = tick % self.rollout_steps
        return jax.tree.map(lambda old, new: overwrite(old, new[None], index), buffer, row)

    def act(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        state, action, values = self._explore(spec, state, obs, key, tick)
        memory = state.memory._replace(values=self._write(state.memory.values, _best(values), tick))
        return state._replace(memory=memory), action

    def observe(self, spec: Spec, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        steps = self._write(state.memory.steps, self._shaped(step), tick)
        return state._replace(memory=state.memory._replace(steps=steps))

    def next_values(self, spec: Spec, state: AgentState) -> jax.Array:
        """[T, N] max Q of each successor. Acting gave all but those of the last step and of time limits."""
        steps, values = state.memory
        count = min(-(-self.rollout_steps // spec.time_limit) + 1, self.rollout_steps)
        missing = steps.truncated.at[-1].set(True)
        times = self.rollout_steps - 1 - jnp.argsort(~missing[::-1], axis=0, stable=True)[:count]  # [count, N]
        at = times, jnp.arange(spec.num_envs)
        obs = jax.tree.map(lambda x: x[at].reshape(-1, *x.shape[2:]), steps.next_obs)
        fresh = _best(self.q_function(spec)(state.online, obs)).reshape(times.shape)
        return jnp.roll(values, -1, axis=0).at[at].set(fresh, unique_indices=True)

    def learn(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, updates: jax.Array
    ) -> tuple[AgentState, Metrics]:
        steps, loss = state.memory.steps, self.loss
        assert isinstance(loss, Pointwise), "call resolve() first"
        targets = lambda_returns(steps, self.next_values(spec, state), self.gamma, self.trace_decay)
        obs, actions, targets = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (steps.obs, steps.action, targets))
        bundle = Bundle(state.online.params, self._optimizer())

        def update(state: AgentState, batch: _Minibatch) -> tuple[AgentState, Metrics]:
            seen = jax.tree.map(lambda x: _rows(x, batch.position), obs)

            def objective(online: Weights) -> tuple[jax.Array, Any]:
                weights = online._replace(params=bundle.opened(online.params))
                q = pick(self.q_function(spec)(weights, seen).q, batch.action)
                error = batch.target - q
                return jnp.mean(loss.of_error(error)), (None, {"q_mean": q, "td_error": jnp.abs(error)})

            state, _, metrics = self._descend(spec, state, tick, objective)
            return state, metrics

        # One sort where `permutation` makes two. A rare tie only leaves two samples side by side.
        count = self.updates()
        order = jnp.argsort(jax.random.bits(key, (self.epochs, targets.size))).reshape(count, -1)
        batches = _Minibatch(order, take(actions, order), take(targets, order))
        learned, sums = loops.summed(update, bundle.tie(state._replace(memory=None)), batches, count)
        return bundle.untie(learned)._replace(memory=state.memory), {name: x / count for name, x in sums.items()}

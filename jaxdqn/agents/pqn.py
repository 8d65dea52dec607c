"""PQN (Gallici et al. 2025): Q(λ) on fresh rollouts, with no replay and no target network. T is their length."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxdqn import loops
from jaxdqn.agents.base import Agent, noise_key_of
from jaxdqn.agents.bundles import Bundle
from jaxdqn.agents.histories import History, latest
from jaxdqn.agents.lessons import Lesson
from jaxdqn.agents.state import AgentState
from jaxdqn.bootstraps import Backup
from jaxdqn.errors import bad_value
from jaxdqn.networks.heads import HLGauss, Scalar
from jaxdqn.networks.kernels import fence
from jaxdqn.networks.nets import Nets
from jaxdqn.networks.qfunction import Weights
from jaxdqn.networks.recurrent import Carry, Seen
from jaxdqn.replay.storage import overwrite, take
from jaxdqn.settings import AUTOMATIC, ByWidth, Count, Fraction, OrAuto, Positive
from jaxdqn.spec import GRID_SIDE, SCREEN_SIDE, Batch, Metrics, PyTree, Spec, Transition, merge_leading, where
from jaxdqn.width import Widening, unless_written


class Rollout(NamedTuple):
    steps: Transition  # [T, N, ...]
    values: jax.Array  # [T, N] max Q of `steps.obs`, kept from acting
    carries: PyTree = ()  # [T, N, ...] as they were before each step


class _Minibatch(NamedTuple):
    position: jax.Array  # [B] in the flattened rollout
    action: jax.Array  # [B]
    target: jax.Array  # [B]
    number: jax.Array  # [] within the iteration


def lambda_returns(steps: Transition, next_values: jax.Array, gamma: Any, lambda_: Any) -> jax.Array:
    """[T, N] Peng's Q(λ) returns, from max Q of each true successor. The trace stops where an episode does."""

    def back(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        reward, terminated, truncated, value = step
        mixed = jnp.where(truncated, value, value + lambda_ * (later - value))
        result = reward + gamma * jnp.where(terminated, 0, mixed)
        return result, result

    inputs = steps.reward, steps.terminated, steps.truncated, next_values
    return jax.lax.scan(back, next_values[-1], inputs, reverse=True, unroll=16)[1]


def _divisor_near(number: int, wanted: float) -> int:
    """The divisor of `number` nearest to 1.25 times `wanted`, since too few updates do more harm than too many."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return min([*small, *(number // divisor for divisor in small)], key=lambda x: abs(math.log(x / wanted / 1.25)))


def _rows(x: jax.Array, position: jax.Array) -> jax.Array:
    """`x[position]`, copied as flat rows, which a CPU vectorises."""
    return fence(take(x.reshape(len(x), -1), position)).reshape(-1, *x.shape[1:])


def _as_it_stands(nets: Nets, batch: Batch) -> Backup:
    return Backup(batch.reward, None, None)


class PQN(Agent, kind="pqn"):
    """Learns from fresh rollouts by Q(λ), with no replay and no target network."""

    follows_returns = True

    lr: ByWidth[Positive] = AUTOMATIC
    """The learning rate: 1e-3, or 5e-4 with a core. It and the sizes below [follow the width](agents.md#width)."""
    optimizer: Any = "radam"
    max_grad_norm: Positive | None = 10.0
    rollout_steps: ByWidth[Count] = AUTOMATIC
    """The steps that each environment takes in an iteration: 32."""
    trace_decay: OrAuto[Fraction] = AUTOMATIC
    """λ of the Q(λ) returns: 0.65 with images, or else 0.8 with a core and 0.9 without."""
    epochs: ByWidth[Count] = AUTOMATIC
    """The passes over each rollout: 4."""
    minibatches: ByWidth[Count] = AUTOMATIC
    """The gradient updates in each pass: 8, or fewer if that does not divide. With a core, of whole environments."""

    def defaults(self, spec: Spec, horizon: int) -> dict[str, Any]:
        steps = 32 if self.rollout_steps == AUTOMATIC else self.rollout_steps
        return super().defaults(spec, horizon) | {
            "lr": 5e-4 if self.has_core else 1e-3,
            "rollout_steps": steps,
            "epochs": 4,
            "trace_decay": 0.65 if spec.image_side >= GRID_SIDE else 0.8 if self.has_core else 0.9,
            "minibatches": math.gcd(8, self.replace(rollout_steps=steps)._shuffled(spec)),
        }

    def widened(self, spec: Spec, widening: Widening) -> Self:
        narrow = self._narrow(spec, widening, sizes=["rollout_steps", "epochs"])
        shorter = -(-narrow.rollout_steps // self._shortening(spec, widening))
        if spec.num_envs * shorter % unless_written(self.minibatches, 1):
            shorter = narrow.rollout_steps
        steps = unless_written(self.rollout_steps, shorter)

        # A much longer run has steps to spare, so it uses each half as often.
        # It lacks iterations, and twice the narrow run's updates make up for some of those.
        is_long = widening.stretch >= 8
        fewer = min(narrow.epochs, max(2, narrow.epochs // 2))
        epochs = unless_written(self.epochs, fewer if is_long else narrow.epochs)
        updates = narrow.updates() * widening.haste * (2 if is_long else 1) * steps / narrow.rollout_steps
        dealt = self.replace(rollout_steps=steps)._shuffled(spec)
        minibatches = unless_written(self.minibatches, _divisor_near(dealt, updates / epochs))

        # Minibatches grow with the stretch, and bear a higher rate. A deep CNN is less steady, and keeps its own.
        growth = 1 if spec.image_side >= SCREEN_SIDE else min(math.sqrt(widening.stretch), 3)
        lr = unless_written(self.lr, narrow.lr * growth)
        wide = super().widened(spec, widening)
        return wide.replace(rollout_steps=steps, epochs=epochs, minibatches=minibatches, lr=lr)

    def _shortening(self, spec: Spec, widening: Widening) -> int:
        """How many times shorter a wide run's rollouts are, which keeps its iterations many.

        Values move back by one trace in each iteration. Images have the shorter trace, and a core needs long rollouts.
        """
        if self.has_core or widening.haste < 1.5:
            return 1
        return 4 if spec.image_side >= GRID_SIDE and widening.haste >= 3 else 2

    def _shuffled(self, spec: Spec) -> int:
        """The things that minibatches are dealt: single steps, or each environment's whole rollout."""
        return spec.num_envs * (1 if self.has_core else self.rollout_steps)

    def resolve(self, spec: Spec, horizon: int) -> Self:
        if not isinstance(self.head, Scalar | HLGauss):
            raise bad_value(
                "head",
                self.head.kind or type(self.head).__name__,
                "PQN's λ-returns are scalar. Use 'scalar', 'hl_gauss', a subclass of either, or the 'dqn' agent.",
            )
        if self.head.noisy:
            raise bad_value("head.noisy", True, "PQN reuses its acting values as targets, so they must be noise-free.")
        if self.ensemble.members > 1:
            reason = (
                "PQN's targets come from acting, so only the member that acted would have one. Use the 'dqn' agent."
            )
            raise bad_value("ensemble.members", self.ensemble.members, reason)
        agent = super().resolve(spec, horizon)
        if (size := agent._shuffled(spec)) % agent.minibatches:
            what = "num_envs, with a core" if self.has_core else "num_envs × rollout_steps"
            raise bad_value("minibatches", self.minibatches, f"must divide {what}, which is {size}.")
        return agent

    def updates(self) -> int:
        return self.epochs * self.minibatches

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

    def revalued(self, state: AgentState, factor: jax.Array) -> AgentState:
        return state._replace(memory=state.memory._replace(values=factor * state.memory.values))

    def sample(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, size: int) -> Batch:
        """Single steps of the last rollout."""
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
        """[T, N] max Q of each successor. Acting gave all but those of the last step and of time limits."""
        rollout, steps = state.memory, state.memory.steps
        times = latest(steps.truncated.at[-1].set(True), spec.time_limit)  # [count, N]
        at = times, jnp.arange(spec.num_envs)
        carry: PyTree = ()
        if self.has_core:
            later = jax.tree.map(lambda x: x[jnp.minimum(times + 1, len(x) - 1), at[1]], rollout.carries.state)
            newest = jax.tree.map(lambda x: x[None], state.carry.state)
            carry = Carry(where(times == self.rollout_steps - 1, newest, later), steps.action[at], steps.reward[at])
        carry, obs = merge_leading((carry, jax.tree.map(lambda x: x[at], steps.next_obs)))
        fresh = self.q_function(spec).step(state.online, carry, obs)[1].best().reshape(times.shape)
        return jnp.roll(rollout.values, -1, axis=0).at[at].set(fresh, unique_indices=True)

    def _deal(self, spec: Spec, key: jax.Array) -> jax.Array:
        """[updates, B] positions in the flattened rollout. With a core, those of a minibatch are in order of time."""
        # One sort where `permutation` makes two. A rare tie only leaves two samples side by side.
        order = jnp.argsort(jax.random.bits(key, (self.epochs, self._shuffled(spec)))).reshape(self.updates(), -1)
        if not self.has_core:
            return order
        return (jnp.arange(self.rollout_steps)[:, None] * spec.num_envs + order[:, None]).reshape(len(order), -1)

    def _lesson(self, rollout: Rollout, flat: Transition, dealt: _Minibatch, key: jax.Array, gauges: Metrics) -> Lesson:
        """A loss finds the λ-return in `reward`, with a `discount` of 0."""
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
        lesson = Lesson(batch, jax.random.fold_in(key, dealt.number), _as_it_stands, gauges)
        if not self.has_core:
            return lesson
        length, carries = self.rollout_steps, rollout.carries
        envs = dealt.position[: len(zeros) // length]
        in_time = jax.tree.map(lambda x: x.reshape(length, -1, *x.shape[1:]), obs)
        seen = Seen(in_time, carries.action[:, envs], carries.reward[:, envs])
        return lesson._replace(history=History(jax.tree.map(lambda x: x[0, envs], carries.state), seen, 0, length))

    def learn(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, updates: jax.Array
    ) -> tuple[AgentState, Metrics]:
        rollout, count, noise_key = state.memory, self.updates(), noise_key_of(key)
        targets = lambda_returns(rollout.steps, self.next_values(spec, state), self.gamma, self.trace_decay)
        flat, bundle = merge_leading(rollout.steps), Bundle(state.online.params, self._optimizer())

        def opened(tied: Weights) -> Weights:
            return tied._replace(params=bundle.opened(tied.params))

        def update(state: AgentState, dealt: _Minibatch) -> tuple[AgentState, Metrics]:
            lesson = self._lesson(rollout, flat, dealt, noise_key, self.gauges(spec, tick))
            state, _, metrics = self.study(spec, state, tick, lesson, opened)
            return state, metrics

        def regrouped(change: Callable[[PyTree], PyTree], state: AgentState) -> AgentState:
            online, optimizer = change((state.online, state.optimizer))
            return state._replace(online=online, optimizer=optimizer)

        order = self._deal(spec, key)
        batches = _Minibatch(order, take(flat.action, order), take(targets.ravel(), order), jnp.arange(count))
        state, sums = loops.summed(update, regrouped(bundle.tie, state), batches, count)
        return regrouped(bundle.untie, state), {name: total / count for name, total in sums.items()}

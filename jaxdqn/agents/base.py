"""What every agent shares: the network, exploration, reward shaping and the gradient step.

`tick` is the number of steps that each environment has taken so far.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from jaxdqn.agents.histories import History, WithHistory
from jaxdqn.agents.optimizers import Optimizer
from jaxdqn.errors import bad_value, under
from jaxdqn.explorers import EpsilonGreedy, Explorer
from jaxdqn.losses import Loss, default_loss
from jaxdqn.networks import inputs
from jaxdqn.networks.cores import Core, NoCore
from jaxdqn.networks.heads import Head, Implicit, Prediction, Scalar
from jaxdqn.networks.kernels import sum_of_squares
from jaxdqn.networks.nets import Nets
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.networks.recurrent import Recurrent
from jaxdqn.networks.torsos import Network, default_network
from jaxdqn.schedules import Linear, Schedule
from jaxdqn.settings import AUTO, Auto, Count, Fraction, Part, Positive, settle
from jaxdqn.spec import Batch, Metrics, PyTree, Spec, Transition, shaped_reward

_RESERVED = (
    "run",
    "seed",
    "name",
    "steps",
    "step",
    "updates",
    "episodes",
    "episode_return",
    "episode_length",
    "loss",
    "grad_norm",
    "lr",
    "epsilon",
    "temperature",
)


def noise_key_of(key: jax.Array) -> jax.Array:
    """A key for the network's noise, beside `key` itself, which the explorer or replay draws from.

    `split` and random bits count up from 0, so a number this large cannot meet them, and it costs one hash.
    """
    return jax.random.fold_in(key, 2**31)


class AgentState(NamedTuple):
    online: Weights
    optimizer: optax.OptState
    target: PyTree  # parameters, or None
    memory: Any  # replay, or a rollout
    carry: PyTree = ()  # [N, ...] what acting remembers of each episode
    target_state: dict[str, PyTree] = {}  # the target network's running statistics

    @property
    def target_weights(self) -> Weights:
        return self.online._replace(params=self.target, state=self.target_state)


class Lesson(NamedTuple):
    """What one update learns from."""

    batch: Batch
    key: jax.Array  # for the networks' noise
    bootstrap: Callable[..., Any]
    history: History | None = None  # with a core


class Agent(Part):
    lr: Positive = 3e-3
    """The learning rate."""
    lr_schedule: Schedule = Linear(start=1.0, end=0.0, steps="100%")
    """A factor on `lr`. Set it to 1 for a constant rate."""
    gamma: Fraction = 0.99
    """The discount."""
    optimizer: Any = "adam"
    """The name of an optax optimiser, or a function from the learning rate to one."""
    optimizer_options: dict[str, Any] = {}
    """The optimiser's other arguments, such as `eps`."""
    max_grad_norm: Positive | None = None
    """Clip the gradient to this global norm."""
    network: Network | Auto = AUTO
    """The torso. By default an MLP for vectors, one convolution for small grids, the Nature CNN for screens."""
    core: Core = NoCore()
    """Memory between the network and the head."""
    head: Head = Scalar()
    """What the network predicts."""
    loss: Loss | Auto = AUTO
    """By default squared for scalar heads, cross-entropy for C51, quantile Huber for QR-DQN and IQN."""
    explorer: Explorer = EpsilonGreedy()
    """How actions are drawn in training."""
    normalize_obs: bool = True
    """Scale inputs by their declared bounds or running moments, and centre one-hot grids. Not flags or pixels."""
    reward_scale: Positive = 1.0
    """Multiplies rewards for learning. Returns and Q-values are reported without it."""
    reward_clip: Positive | None = None
    """Clips rewards to ± this for learning, before scaling. Returns are reported without it."""
    rollout_steps: Count = 1
    """The steps that each environment takes in an iteration."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Environment steps that are only observed before learning starts, rounded up to a whole iteration."""

    def defaults(self, spec: Spec, horizon: int) -> dict[str, Any]:
        """The values of the settings that are left at "auto"."""
        return {}

    def resolve(self, spec: Spec, horizon: int) -> Self:
        """Settles everything automatic, and refuses combinations that make no sense."""
        chosen = {name: x for name, x in self.defaults(spec, horizon).items() if isinstance(getattr(self, name), str)}
        return self.update(chosen)._with_parts_resolved(spec, horizon)

    def _with_parts_resolved(self, spec: Spec, horizon: int) -> Self:
        self._optimizer().check()
        with under("lr_schedule"):
            self.lr_schedule.check_range(0)
        with under("network"):
            network = settle(self.network, default_network(spec))
        with under("head"):
            head = self.head.resolve(self.gamma)
        with under("loss"):
            loss = settle(self.loss, default_loss(head))
        if not isinstance(head, loss.heads):
            raise bad_value("loss", loss.kind, f"does not fit a {head.kind!r} head. Set it to 'auto'.")
        with under("explorer"):
            epsilon = Linear(end=0.02, steps=100_000) if isinstance(head, Implicit) else Linear()
            explorer = self.explorer.resolve(horizon, epsilon)
        schedule = self.lr_schedule.resolve(horizon)
        return self.replace(network=network, head=head, loss=loss, explorer=explorer, lr_schedule=schedule)

    @property
    def has_core(self) -> bool:
        return not isinstance(self.core, NoCore)

    def updates(self) -> int:
        """The gradient updates in one call of `learn`."""
        raise NotImplementedError

    def init(self, spec: Spec, key: jax.Array, weights: Weights | None = None) -> AgentState:
        """A fresh state, starting from `weights` if they are given."""
        q_function = self.q_function(spec)
        if weights is None:
            weights = q_function.init(key)._replace(stats=inputs.init_stats(spec) if self.normalize_obs else {})
        return AgentState(weights, self._optimizer().init(weights.params), None, None, q_function.start(spec.num_envs))

    def act(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        """Exploring actions [N] for observations [N, ...]."""
        state, action, _ = self._explore(spec, state, obs, key, tick)
        return state, action

    def observe(self, spec: Spec, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        """Takes in what came of `act`. A subclass keeps what it needs, and calls this for the carry."""
        done = step.terminated | step.truncated
        return state._replace(carry=self.q_function(spec).after(state.carry, step.action, step.reward, done))

    def learn(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, updates: jax.Array
    ) -> tuple[AgentState, Metrics]:
        """One iteration's learning, given the `updates` made so far. Metrics are scalars."""
        raise NotImplementedError

    def cut(self, spec: Spec, state: AgentState, tick: jax.Array) -> AgentState:
        """Ends every running episode, because the environments are about to be reset."""
        return state._replace(carry=self.q_function(spec).start(spec.num_envs))

    def q_function(self, spec: Spec) -> QFunction:
        assert isinstance(self.network, Network), "call resolve() first"
        parts = spec, self.network, self.head, self.reward_scale
        return Recurrent(*parts, core=self.core, reward_clip=self.reward_clip) if self.has_core else QFunction(*parts)

    def gauges(self, spec: Spec, tick: jax.Array) -> Metrics:
        """The scheduled values at `tick`."""
        lr = self.lr * self.lr_schedule(jnp.asarray(tick, jnp.float32) * spec.num_envs)
        return {**self.explorer.gauges(self._explorer_step(spec, tick)), "lr": lr}

    def warmup_iterations(self, spec: Spec) -> int:
        return -(-self.warmup_steps // (spec.num_envs * self.rollout_steps))

    def _optimizer(self) -> Optimizer:
        return Optimizer(self.optimizer, self.optimizer_options, self.lr)

    def _explorer_step(self, spec: Spec, tick: jax.Array) -> jax.Array:
        if self.explorer.wait_for_warmup:
            tick = jnp.maximum(tick - self.warmup_iterations(spec) * self.rollout_steps, 0)
        return jnp.asarray(tick, jnp.float32) * spec.num_envs

    def _explore(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array, Prediction]:
        online = state.online._replace(stats=inputs.update_stats(spec, state.online.stats, obs))
        carry, values = self.q_function(spec).step(online, state.carry, obs, "act", noise_key_of(key))
        action = self.explorer(key, values._replace(q=values.q / self.reward_scale), self._explorer_step(spec, tick))
        return state._replace(online=online, carry=carry), action.astype(jnp.int32), values

    def _shaped(self, step: Transition) -> Transition:
        return step._replace(reward=shaped_reward(step.reward, self.reward_clip, self.reward_scale))

    def _objective(
        self, spec: Spec, lesson: Lesson, online: Weights, target: Weights, tick: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
        """The weighted mean of `loss`, with its priorities [B] and metrics."""
        assert isinstance(self.loss, Loss), "call resolve() first"
        batch, q_function = lesson.batch, self.q_function(spec)
        values = WithHistory(q_function, batch, lesson.history) if lesson.history else q_function  # type: ignore[arg-type]
        nets = Nets(values, online, target, lesson.key, lesson.bootstrap, self.gauges(spec, tick))
        loss, priority, metrics = self.loss(nets, batch)
        message = "a loss must return (loss [batch], priority [batch], metrics)"
        chex.assert_shape([loss, priority], batch.action.shape, custom_message=message)
        if lesson.history:  # steps that only fill a sequence are in no mean
            counts = batch.weight > 0
            metrics = {k: jnp.mean(x, where=counts) if jnp.shape(x) == counts.shape else x for k, x in metrics.items()}
        return jnp.mean(batch.weight * loss), (priority, metrics)

    def _with_statistics(self, spec: Spec, state: AgentState, lesson: Lesson, before: Weights) -> AgentState:
        """Running statistics follow `batch.obs` once an update, however often a loss calls the network."""
        updated = self.q_function(spec).updated_state(before, lesson.batch.obs, jax.random.fold_in(lesson.key, 0))
        return state._replace(online=state.online._replace(state=updated))

    def _descend(
        self,
        spec: Spec,
        state: AgentState,
        tick: jax.Array,
        objective: Callable[[Weights], tuple[jax.Array, tuple[Any, Metrics]]],
    ) -> tuple[AgentState, Any, Metrics]:
        """One gradient step on `objective`, which returns the loss, anything to pass on, and metrics."""
        online, params = state.online, state.online.params
        with_gradient = jax.value_and_grad(lambda params: objective(online._replace(params=params)), has_aux=True)
        (loss, (extra, metrics)), grads = with_gradient(params)
        norm = jnp.sqrt(sum(map(sum_of_squares, jax.tree.leaves(grads))))
        if self.max_grad_norm is not None:
            grads = optax.tree.scale(self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm), grads)
        changes, optimizer_state = self._optimizer().update(
            grads, state.optimizer, params, self.gauges(spec, tick)["lr"]
        )
        state = state._replace(
            online=online._replace(params=optax.apply_updates(params, changes)), optimizer=optimizer_state
        )
        for name in metrics:
            if name in _RESERVED or name.startswith(("eval_", "env/", "agent.", "env.")):
                raise bad_value("agent.loss", name, "this metric's name is taken by a built-in column. Rename it.")
        means = {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}
        for name in sorted(means.keys() & {"q_mean", "td_error"}):
            means[name] /= self.reward_scale
        return state, extra, {**means, "loss": loss, "grad_norm": norm}

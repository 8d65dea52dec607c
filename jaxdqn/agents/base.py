"""What every agent shares: the network, exploration, the scale of rewards and the gradient step.

`tick` is the number of steps that each environment has taken so far.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from jaxdqn.agents.extents import Evidence, scale_layers
from jaxdqn.agents.lessons import Lesson
from jaxdqn.agents.metrics import averaged, name_is_taken
from jaxdqn.agents.optimizers import Optimizer
from jaxdqn.agents.plasticity import Resets, dormant_share
from jaxdqn.agents.state import NO_MEMBER, AgentState, Draws
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.explorers import EpsilonGreedy, Explorer
from jaxdqn.losses import Loss, default_loss
from jaxdqn.networks import inputs, units
from jaxdqn.networks.cores import Core, NoCore
from jaxdqn.networks.ensembles import Ensemble, Members
from jaxdqn.networks.heads import Head, Implicit, OnSupport, Scalar
from jaxdqn.networks.kernels import sum_of_squares
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.networks.recurrent import Recurrent
from jaxdqn.networks.torsos import Network, default_network
from jaxdqn.schedules import Linear, Schedule
from jaxdqn.settings import AUTO, AUTOMATIC, Auto, ByWidth, Count, Fraction, OrAuto, Part, Positive, settle
from jaxdqn.spec import Batch, Metrics, PyTree, Spec, Transition, shaped_reward
from jaxdqn.width import Widening, at_tuned_width, unless_written

# `split` and random bits count up from 0, so numbers this large cannot meet them, and each costs one hash.
_NOISE, _MEMBERS, _FRESH_WEIGHTS = range(2**31, 2**31 + 3)

_IQN_EPSILON_STEPS = 100_000


def noise_key_of(key: jax.Array) -> jax.Array:
    """A key for the network's noise, beside `key` itself, which the explorer or replay draws from."""
    return jax.random.fold_in(key, _NOISE)


class Agent(Part):
    """Subclass `DQN` or `PQN` to change a step of theirs, or this to write `updates`, `observe` and `learn` anew."""

    follows_returns: ClassVar[bool] = False
    """Whether `observe` calls this class's. If not, no extent is known, so the scale and any support are fixed."""

    lr: ByWidth[Positive] = 3e-3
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
    ensemble: Ensemble = Ensemble()
    """Several heads, for deep exploration."""
    loss: Loss | Auto = AUTO
    """By default squared for scalar heads, and each other head's own."""
    explorer: Explorer = EpsilonGreedy()
    """How actions are drawn in training."""
    resets: Resets = Resets()
    """Periodic shrink-and-perturb."""
    dormant_below: Annotated[float, Field(ge=0)] | None = None
    """Log the share of the network's units that are `dormant` at this threshold, such as 0.025 (Sokar et al. 2023)."""
    normalize_obs: bool = True
    """[Scale inputs](environments.md#observations-and-actions) by their declared bounds or running moments."""
    reward_scale: OrAuto[Positive] = AUTOMATIC
    """Multiplies rewards for learning. `auto` [follows the returns](agents.md#the-unit-of-reward) instead."""
    reward_clip: Positive | None = None
    """Clips rewards to ± this for learning, before scaling. Returns are reported without it."""
    rollout_steps: ByWidth[Count] = 1
    """The steps that each environment takes in an iteration."""
    warmup_steps: ByWidth[Annotated[int, Field(ge=0)]] = 0
    """Environment steps that are only observed before learning starts, rounded up to a whole iteration."""

    def defaults(self, spec: Spec, horizon: int) -> dict[str, Any]:
        """The values of the settings that are left at "auto", in a run that is no wider than the tuned one."""
        has_unit = self.follows_returns and self.head.has_free_unit
        return {"lr": 3e-3, "rollout_steps": 1, "warmup_steps": 0} | ({} if has_unit else {"reward_scale": 1.0})

    def _with_defaults(self, spec: Spec, horizon: int) -> Self:
        defaults = self.defaults(spec, horizon)
        return self.update({name: x for name, x in defaults.items() if isinstance(getattr(self, name), str)})

    def _narrow(self, spec: Spec, widening: Widening, sizes: Sequence[str] = ()) -> Self:
        """The agent of the narrow run that a wide one stands for.

        Other settings depend on the `sizes`. One that is written as "auto" would choose it counts as "auto" for them.
        """
        agent = self
        for name in sizes:
            if isinstance(written := getattr(agent, name), int):
                automatic = agent.replace(**{name: AUTOMATIC})
                agent = automatic if getattr(automatic.widened(spec, widening), name) == written else agent
        narrow_spec = dataclasses.replace(spec, num_envs=widening.narrow_envs)
        return at_tuned_width(agent)._with_defaults(narrow_spec, widening.narrow_horizon)

    def widened(self, spec: Spec, widening: Widening) -> Self:
        """A copy with numbers for the settings that follow the width. In a wide run, it comes before `resolve`."""
        warmup = self._narrow(spec, widening).warmup_steps
        changes = {"warmup_steps": unless_written(self.warmup_steps, warmup and widening.warmup(warmup))}
        epsilon = getattr(self.explorer, "epsilon", None)
        if isinstance(self.head, Implicit) and isinstance(epsilon, Auto) and "steps" not in epsilon.changes:
            changes["explorer.epsilon.steps"] = _IQN_EPSILON_STEPS * widening.stretch
        return at_tuned_width(self).update(changes | widening.durations(self))

    def resolve(self, spec: Spec, horizon: int) -> Self:
        """Settles everything automatic, and refuses combinations that make no sense."""
        agent = at_tuned_width(self)._with_defaults(spec, horizon)
        agent._optimizer().check()
        with under("lr_schedule"):
            self.lr_schedule.check_range(0)
        with under("network"):
            network = settle(self.network, default_network(spec))
        with under("head"):
            head = self.head
            if isinstance(head, OnSupport) and not (self.follows_returns and head.has_free_unit):
                head = head.with_fixed_ends(self.gamma)
            head = head.resolve(self.gamma)
        with under("loss"):
            loss = settle(self.loss, default_loss(head))
        if not isinstance(head, loss.heads):
            raise bad_value("loss", loss.kind, f"does not fit a {head.kind!r} head. Set it to 'auto'.")
        with under("explorer"):
            epsilon = Linear(end=0.02, steps=_IQN_EPSILON_STEPS) if isinstance(head, Implicit) else Linear(end=0.01)
            explorer = agent.explorer.resolve(horizon, epsilon)
        durations = {"lr_schedule": agent.lr_schedule.resolve(horizon), "resets": agent.resets.resolve(horizon)}
        return agent.replace(network=network, head=head, loss=loss, explorer=explorer, **durations)

    @property
    def has_core(self) -> bool:
        return not isinstance(self.core, NoCore)

    def updates(self) -> int:
        """The gradient updates in one call of `learn`."""
        raise NotImplementedError

    def warmup_iterations(self, spec: Spec) -> int:
        return -(-self.warmup_steps // (spec.num_envs * self.rollout_steps))

    def q_function(self, spec: Spec) -> QFunction:
        assert isinstance(self.network, Network), "call resolve() first"
        parts = spec, self.network, self.head, self.reward_scale
        one = Recurrent(*parts, core=self.core, reward_clip=self.reward_clip) if self.has_core else QFunction(*parts)
        return Members(*parts, member=one, ensemble=self.ensemble) if self.ensemble.members > 1 else one

    def gauges(self, spec: Spec, tick: jax.Array) -> Metrics:
        """The scheduled values at `tick`."""
        step = jnp.asarray(tick, jnp.float32) * spec.num_envs
        factor = self.lr_schedule.unless_zero(step, spec.num_envs * self.rollout_steps)
        return {**self.explorer.gauges(self._explorer_step(spec, tick)), "lr": self.lr * factor}

    def init(self, spec: Spec, key: jax.Array, weights: Weights | None = None) -> AgentState:
        """A fresh state, starting from `weights` if they are given."""
        q_function, count = self.q_function(spec), spec.num_envs
        if weights is None:
            weights = q_function.init(key)._replace(stats=inputs.init_stats(spec) if self.normalize_obs else {})
        state = AgentState(weights, self._optimizer().init(weights.params), None, None, q_function.start(count))
        if weights.extent is not None:
            state = state._replace(evidence=Evidence.none(count))
        if self.ensemble.members > 1:
            state = state._replace(draws=Draws(jnp.full(count, NO_MEMBER), jax.random.fold_in(key, _MEMBERS)))
        return state

    def act(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        """Exploring actions [N] for observations [N, ...]."""
        state, action, _ = self.explore(spec, state, obs, key, tick)
        return state, action

    def explore(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array, Prediction]:
        """`act`, with the values that it went by."""
        q_function, noise_key = self.q_function(spec), noise_key_of(key)
        online = state.online._replace(stats=inputs.update_stats(spec, state.online.stats, obs))
        if state.draws and isinstance(q_function, Members):
            drawn = jax.random.randint(jax.random.fold_in(key, _MEMBERS), (spec.num_envs,), 0, self.ensemble.members)
            member = jnp.where(state.draws.member == NO_MEMBER, drawn, state.draws.member)
            state = state._replace(draws=state.draws._replace(member=member))
            carry, values = q_function.step_as(member, online, state.carry, obs, noise_key)
        else:
            carry, values = q_function.step(online, state.carry, obs, "act", noise_key)
        if state.evidence and self.head.has_automatic_support:
            state = state._replace(evidence=state.evidence.with_values(values.best(), units.reach(online.extent)))
        action = self.explorer(key, values._replace(q=values.q / q_function.scale), self._explorer_step(spec, tick))
        return state._replace(online=online, carry=carry), action.astype(jnp.int32), values

    def shaped(self, step: Transition) -> Transition:
        """With the rewards that are learned from."""
        return step._replace(reward=shaped_reward(step.reward, self.reward_clip, units.fixed_scale(self.reward_scale)))

    def observe(self, spec: Spec, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        """Takes in what came of `act`. A subclass calls this, and keeps what it needs of `shaped(step)`."""
        done, evidence, draws = step.done, state.evidence, state.draws
        return state._replace(
            carry=self.q_function(spec).after(state.carry, step.action, step.reward, done),
            evidence=evidence and evidence.with_step(self.shaped(step), self.gamma),
            draws=draws and draws._replace(member=jnp.where(done, NO_MEMBER, draws.member)),
        )

    def cut(self, spec: Spec, state: AgentState, tick: jax.Array) -> AgentState:
        """Ends every running episode, because the environments are about to be reset."""
        evidence, draws = state.evidence, state.draws
        return state._replace(
            carry=self.q_function(spec).start(spec.num_envs),
            evidence=evidence and evidence._replace(running=jnp.zeros_like(evidence.running)),
            draws=draws and draws._replace(member=jnp.full_like(draws.member, NO_MEMBER)),
        )

    def prepare(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array) -> AgentState:
        """Comes before each `learn`. It brings the extent up to date, and makes any reset that is due."""
        if evidence := state.evidence:
            extent = evidence.extent(state.online.extent, self.updates())
            state = self._with_extent(state._replace(evidence=evidence._replace(pressure=jnp.zeros(2))), extent)
        if self.resets.every_steps is None:
            return state

        def reset(params: PyTree, target: PyTree, _: optax.OptState) -> tuple[PyTree, PyTree, optax.OptState]:
            fresh = self.q_function(spec).init(jax.random.fold_in(key, _FRESH_WEIGHTS)).params
            params = self.resets.mixed(params, fresh)
            return params, target and self.resets.mixed(target, fresh), self._optimizer().init(params)

        is_due = self.resets.is_due(tick // self.rollout_steps - 1, spec.num_envs * self.rollout_steps)
        learned = state.online.params, state.target, state.optimizer
        params, target, optimizer = jax.lax.cond(is_due, reset, lambda *same: same, *learned)
        return state._replace(online=state.online._replace(params=params), target=target, optimizer=optimizer)

    def learn(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, updates: jax.Array
    ) -> tuple[AgentState, Metrics]:
        """One iteration's learning, given the `updates` made so far. Metrics are scalars."""
        raise NotImplementedError

    def sample(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, size: int) -> Batch:
        """`size` of the transitions that it holds, all equally likely, for `eval.measure`."""
        raise InputError("needs a batch, and this agent has no `sample` method to give one.", "eval.measure")

    def descend(
        self,
        spec: Spec,
        state: AgentState,
        tick: jax.Array,
        objective: Callable[[Weights], tuple[jax.Array, tuple[Any, Metrics]]],
    ) -> tuple[AgentState, Any, Metrics]:
        """One gradient step on `objective`, which returns the loss and a pair: anything to pass on, and metrics."""
        online, params = state.online, state.online.params

        def free_of_units(params: PyTree) -> tuple[jax.Array, Any]:
            loss, passed = objective(online._replace(params=params))
            return self.without_unit(online, loss, self.head.loss_degree), (loss, *passed)

        grads, (loss, extra, metrics) = jax.grad(free_of_units, has_aux=True)(params)
        norm = jnp.sqrt(sum(map(sum_of_squares, jax.tree.leaves(grads))))
        if self.max_grad_norm is not None:
            grads = optax.tree.scale(self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm), grads)
        changes, optimizer = self._optimizer().update(grads, state.optimizer, params, self.gauges(spec, tick)["lr"])
        state = state._replace(online=online._replace(params=optax.apply_updates(params, changes)), optimizer=optimizer)
        return state, extra, averaged(metrics, units.fixed_scale(self.reward_scale)) | {"loss": loss, "grad_norm": norm}

    def study(
        self,
        spec: Spec,
        state: AgentState,
        tick: jax.Array,
        lesson: Lesson,
        opened: Callable[[Weights], Weights] = lambda weights: weights,
    ) -> tuple[AgentState, jax.Array, Metrics]:
        """`descend` on the agent's `loss`, giving its priorities [B]. `opened` undoes any packing of the parameters."""
        loss, q_function, before = self.loss, self.q_function(spec), opened(state.online)
        assert isinstance(loss, Loss), "call resolve() first"
        target = before if state.target is None else state.target_weights
        state, priority, metrics = self.descend(
            spec, state, tick, lambda online: lesson.objective(loss, q_function, opened(online), target)
        )
        if before.state:  # running statistics follow `batch.obs` once, however often a loss calls the network
            updated = q_function.updated_state(before, lesson.batch.obs, jax.random.fold_in(lesson.key, 0))
            state = state._replace(online=state.online._replace(state=updated))
        if self.dormant_below is not None:
            if "dormant" in metrics:
                raise name_is_taken("dormant")
            metrics["dormant"] = dormant_share(q_function.activations(before, lesson.batch.obs), self.dormant_below)
        return state, self.without_unit(before, jnp.abs(priority), self.head.priority_degree), metrics

    def without_unit(self, weights: Weights, x: jax.Array, degree: int) -> jax.Array:
        """`x`, which grows as rewards do to the power of `degree`, made the same for any unit of reward."""
        has_unit = units.is_automatic(self.reward_scale) and weights.extent is not None
        return x / units.unit_of(weights.extent) ** degree if degree and has_unit else x

    def revalued(self, state: AgentState, factor: jax.Array) -> AgentState:
        """Multiplies any values that were kept from acting, since the network's have just been."""
        return state

    def _with_extent(self, state: AgentState, extent: jax.Array) -> AgentState:
        """Values are kept where output layers can make up for it. Before the first reward they meant nothing."""
        online, is_automatic = state.online, units.is_automatic(self.reward_scale)
        growth = units.unit_of(extent) / units.unit_of(online.extent)
        state = state._replace(online=online._replace(extent=extent))
        if not (self.head.has_automatic_support if isinstance(self.head, OnSupport) else is_automatic):
            return state
        layers = self.head.output_layers() if self.head.is_built_in else []
        if not layers or online.prior:  # a prior stays in proportion to the extent
            return self.revalued(state, growth)
        factor = jnp.where(online.extent.any(), 1 / growth, 1)
        params, target = (tree and scale_layers(tree, layers, factor) for tree in (online.params, state.target))
        return self.revalued(
            state._replace(online=state.online._replace(params=params), target=target), growth * factor
        )

    def _optimizer(self) -> Optimizer:
        return Optimizer(self.optimizer, self.optimizer_options, self.lr)

    def _explorer_step(self, spec: Spec, tick: jax.Array) -> jax.Array:
        if self.explorer.wait_for_warmup:
            tick = jnp.maximum(tick - self.warmup_iterations(spec) * self.rollout_steps, 0)
        return jnp.asarray(tick, jnp.float32) * spec.num_envs

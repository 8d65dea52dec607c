"""The settings that every agent has, and how the automatic ones are chosen."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.agents.hooks import Addon, Hooks, steps_at
from jaxdqn.agents.model import Model
from jaxdqn.agents.optimizers import Optimizer
from jaxdqn.agents.outliers import RewardSizes
from jaxdqn.agents.plasticity import Resets
from jaxdqn.agents.unit import RewardUnit
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.explorers import EpsilonGreedy, Explorer
from jaxdqn.losses import Loss, default_loss
from jaxdqn.networks import units
from jaxdqn.networks.heads import Implicit
from jaxdqn.networks.inputs import ObsScale
from jaxdqn.networks.qfunction import Weights
from jaxdqn.networks.tails import Tails
from jaxdqn.schedules import Linear, Schedule
from jaxdqn.settings import (
    AUTO,
    AUTOMATIC,
    Auto,
    ByWidth,
    Count,
    Fraction,
    Positive,
    resolve_fields,
    settle,
)
from jaxdqn.settings.width import Widening, at_tuned_width, unless_written
from jaxdqn.spec import Metrics, Spec

_IQN_EPSILON_STEPS = 100_000


class AgentSettings(Model):
    lr: ByWidth[Positive] = AUTOMATIC
    """The learning rate. DQN's [depends on the task](agents.md#defaults), and PQN's is 1e-3, or 5e-4 with a core.
    Like the other `auto` sizes, it [follows the width](agents.md#width)."""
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
    loss: Loss | Auto = AUTO
    """The TD loss. By default the squared error for a scalar head, and the matching loss for any other head."""
    explorer: Explorer = EpsilonGreedy()
    """How actions are drawn in training."""
    resets: Resets = Resets()
    """Periodic shrink-and-perturb."""
    addons: dict[str, Addon] = {}
    """[Parts of your own](how-to.md#add-a-part-with-state-and-parameters) with state or parameters, by name."""
    dormant_below: Annotated[float, Field(ge=0)] | None = None
    """Log the share of the network's units that are `dormant` at this threshold, such as 0.025 (Sokar et al. 2023)."""
    normalize_obs: bool = True
    """[Scale inputs](environments.md#observations-and-actions) by their declared bounds and running statistics."""
    obs_scale: ObsScale = "robust"
    """How inputs are scaled. `moments` is by the plain running mean and variance, which one outlier can ruin."""
    value_scale: Literal["robust", "linear"] = "robust"
    """How an automatic `reward_scale` [treats outliers](agents.md#outliers). With `linear`, they set the unit."""
    rollout_steps: ByWidth[Count] = 1
    """The steps that each environment takes in an iteration."""
    warmup_steps: ByWidth[Annotated[int, Field(ge=0)]] = 0
    """Environment steps that are only observed before learning starts, rounded up to a whole iteration."""

    def defaults(self, spec: Spec, horizon: int) -> dict[str, Any]:
        """The values of the settings that are left at "auto", in a run that is no wider than the tuned one."""
        return {"lr": 3e-3, "rollout_steps": 1, "warmup_steps": 0, "advantage_scale": 1.0}

    def _with_defaults(self, spec: Spec, horizon: int) -> Self:
        defaults = self.defaults(spec, horizon)
        return self.update({name: x for name, x in defaults.items() if isinstance(getattr(self, name), str)})

    def _narrow(self, spec: Spec, widening: Widening, sizes: Sequence[str] = ()) -> Self:
        """The agent of the equivalent narrow run, from which a wide run's settings are scaled.

        Other defaults depend on the settings named in `sizes`. A size set to its automatic value counts as "auto".
        """
        agent = self
        for name in sizes:
            if isinstance(written := getattr(agent, name), int):
                automatic = agent.replace(**{name: AUTOMATIC})
                agent = automatic if getattr(automatic.widened(spec, widening), name) == written else agent
        narrow_spec = dataclasses.replace(spec, num_envs=widening.narrow_envs)
        return at_tuned_width(agent)._with_defaults(narrow_spec, widening.narrow_horizon)

    def widened(self, spec: Spec, widening: Widening) -> Self:
        """A copy with numbers for the settings that follow the width. A wide run calls this before `resolve`."""
        warmup = self._narrow(spec, widening).warmup_steps
        changes = {"warmup_steps": unless_written(self.warmup_steps, warmup and widening.warmup(warmup))}
        epsilon = getattr(self.explorer, "epsilon", None)
        if isinstance(self.head, Implicit) and isinstance(epsilon, Auto) and "steps" not in epsilon.changes:
            changes["explorer.epsilon.steps"] = _IQN_EPSILON_STEPS * widening.stretch
        return at_tuned_width(self).update(changes | widening.durations(self))

    def resolve(self, spec: Spec, horizon: int) -> Self:  # type: ignore[override]
        """A copy with every automatic setting resolved. Refuses combinations that cannot work."""
        agent = at_tuned_width(self)._with_defaults(spec, horizon)._with_network_and_scale(spec, self.gamma)
        agent.built_optimizer.check()
        with under("lr_schedule"):
            agent.lr_schedule.check_range(0)
        with under("loss"):
            loss = settle(agent.loss, default_loss(agent.head))
        if not isinstance(agent.head, loss.heads):
            raise bad_value("loss", loss.kind, f"does not fit a {agent.head.kind!r} head. Set it to 'auto'.")
        if isinstance(agent.head, Implicit) and isinstance(agent.explorer, EpsilonGreedy):
            with under("explorer.epsilon"):
                epsilon = settle(agent.explorer.epsilon, Linear(end=0.02, steps=_IQN_EPSILON_STEPS))
            agent = agent.update({"explorer.epsilon": epsilon})
        for name in agent.addons.keys() & {"unit", *vars(agent)}:
            raise InputError("is the name of a built-in part or setting. Choose another.", f"addons.{name}")
        return resolve_fields(agent.replace(loss=loss), horizon)

    def parts(self) -> dict[str, Hooks]:
        """The parts that have hooks, by name, in the order in which they are called."""
        in_fields = {name: value for name, value in vars(self).items() if isinstance(value, Hooks)}
        return {"unit": RewardUnit(), **in_fields, **self.addons}

    def with_tails(self, weights: Weights) -> Weights:
        """Gives fresh `weights` their `tails`, if the scale of values is robust."""
        is_robust = self.value_scale == "robust" and units.is_automatic(self.reward_scale)
        if not is_robust or weights.tails is not None:
            return weights
        return weights._replace(tails=Tails.empty(RewardSizes.empty().packed()))

    @property
    def built_optimizer(self) -> Optimizer:
        return Optimizer(self.optimizer, self.optimizer_options, self.lr)

    def updates(self) -> int:
        """The number of gradient updates in one call of `learn`."""
        raise NotImplementedError

    def warmup_iterations(self, spec: Spec) -> int:
        return -(-self.warmup_steps // (spec.num_envs * self.rollout_steps))

    def gauges(self, spec: Spec, tick: jax.Array) -> Metrics:
        """The scheduled values at `tick`, such as `lr` and `epsilon`."""
        factor = self.lr_schedule.unless_zero(steps_at(spec, tick), spec.num_envs * self.rollout_steps)
        return {**self.explorer.gauges(self._explorer_step(spec, tick)), "lr": self.lr * factor}

    def _explorer_step(self, spec: Spec, tick: jax.Array) -> jax.Array:
        if self.explorer.wait_for_warmup:
            tick = jnp.maximum(tick - self.warmup_iterations(spec) * self.rollout_steps, 0)
        return steps_at(spec, tick)

"""PQN's settings, and how the automatic ones depend on the task and on the number of environments."""

import math
from typing import Any, Self

from jaxdqn.agents.settings import AgentSettings
from jaxdqn.errors import bad_value
from jaxdqn.networks.heads import HLGauss, Scalar
from jaxdqn.settings import AUTOMATIC, ByWidth, Count, Fraction, OrAuto, Positive
from jaxdqn.settings.width import Widening, unless_written
from jaxdqn.spec import GRID_SIDE, SCREEN_SIDE, Spec


def _divisor_near(number: int, wanted: float) -> int:
    """The divisor of `number` nearest to 1.25 times `wanted`, since too few updates do more harm than too many."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return min([*small, *(number // divisor for divisor in small)], key=lambda x: abs(math.log(x / wanted / 1.25)))


class PQNSettings(AgentSettings):
    optimizer: Any = "radam"
    max_grad_norm: Positive | None = 10.0
    rollout_steps: ByWidth[Count] = AUTOMATIC
    """The steps that each environment takes in an iteration: 32."""
    trace_decay: OrAuto[Fraction] = AUTOMATIC
    """λ of the Q(λ) returns: 0.65 with images, or else 0.8 with a core and 0.9 without."""
    epochs: ByWidth[Count] = AUTOMATIC
    """The passes over each rollout: 4."""
    minibatches: ByWidth[Count] = AUTOMATIC
    """The gradient updates in each pass: 8, or fewer if 8 does not divide the rollout.
    With a core, a minibatch holds the whole rollouts of some environments."""

    def defaults(self, spec: Spec, horizon: int) -> dict[str, Any]:
        steps = 32 if self.rollout_steps == AUTOMATIC else self.rollout_steps
        return super().defaults(spec, horizon) | {
            "lr": 5e-4 if self.has_core else 1e-3,
            "rollout_steps": steps,
            "epochs": 4,
            "trace_decay": 0.65 if spec.image_side >= GRID_SIDE else 0.8 if self.has_core else 0.9,
            "minibatches": math.gcd(8, self.replace(rollout_steps=steps)._shuffled_items(spec)),
        }

    def widened(self, spec: Spec, widening: Widening) -> Self:
        narrow = self._narrow(spec, widening, sizes=["rollout_steps", "epochs"])
        shorter = -(-narrow.rollout_steps // self._shortening(spec, widening))
        if spec.num_envs * shorter % unless_written(self.minibatches, 1):
            shorter = narrow.rollout_steps
        steps = unless_written(self.rollout_steps, shorter)

        # A much longer run has transitions to spare, so it makes half as many epochs.
        # It has few iterations, and partly makes up for that with twice the narrow run's updates.
        is_long = widening.stretch >= 8
        fewer = min(narrow.epochs, max(2, narrow.epochs // 2))
        epochs = unless_written(self.epochs, fewer if is_long else narrow.epochs)
        updates = narrow.updates() * widening.updates_ratio * (2 if is_long else 1) * steps / narrow.rollout_steps
        items = self.replace(rollout_steps=steps)._shuffled_items(spec)
        minibatches = unless_written(self.minibatches, _divisor_near(items, updates / epochs))

        # A longer run has larger minibatches, which allow a higher learning rate, except with a less stable deep CNN.
        growth = 1 if spec.image_side >= SCREEN_SIDE else min(math.sqrt(widening.stretch), 3)
        lr = unless_written(self.lr, narrow.lr * growth)
        wide = super().widened(spec, widening)
        return wide.replace(rollout_steps=steps, epochs=epochs, minibatches=minibatches, lr=lr)

    def _shortening(self, spec: Spec, widening: Widening) -> int:
        """The factor by which a wide run shortens its rollouts, so that it still has many iterations.

        Values propagate back one λ-trace per iteration. Images have a shorter trace, and a core needs long rollouts.
        """
        if self.has_core or widening.updates_ratio < 1.5:
            return 1
        return 4 if spec.image_side >= GRID_SIDE and widening.updates_ratio >= 3 else 2

    def _shuffled_items(self, spec: Spec) -> int:
        """The number of items shuffled into minibatches: transitions or, with a core, whole rollouts."""
        return spec.num_envs * (1 if self.has_core else self.rollout_steps)

    def resolve(self, spec: Spec, horizon: int) -> Self:  # type: ignore[override]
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
        if (size := agent._shuffled_items(spec)) % agent.minibatches:
            what = "num_envs, with a core" if self.has_core else "num_envs × rollout_steps"
            raise bad_value("minibatches", self.minibatches, f"must divide {what}, which is {size}.")
        return agent

    def updates(self) -> int:
        return self.epochs * self.minibatches

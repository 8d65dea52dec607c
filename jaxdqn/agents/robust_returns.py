"""`value_scale = "robust"`: the unit follows the usual rewards, and `networks.tails` reaches the outliers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.agents.outliers import USUAL_RATIO, RewardSizes, Window
from jaxdqn.agents.returns import Progress, ReturnStats
from jaxdqn.networks import units
from jaxdqn.networks.qfunction import Weights
from jaxdqn.networks.tails import Tails
from jaxdqn.spec import Transition
from jaxdqn.xla import seldom

FAR_RATIO = 2.0
"""Outliers are far if they recur at this many times the extent of the usual returns."""


class RobustStats(NamedTuple):
    """Has the methods of `ReturnStats`, and keeps outliers out of the extent."""

    window: Window
    packed_sizes: jax.Array  # the `RewardSizes` of the earlier windows
    usual: ReturnStats  # of the rewards that are not outliers
    whole: Any  # for an automatic support, the `ReturnStats` that count the recurring outliers too
    goes_on: jax.Array  # [N] whether the last step left each episode running
    is_high: jax.Array  # [N] whether the value before that step was far above the extent

    @classmethod
    def start(cls, num_envs: int, has_support: bool, tails: Tails) -> "RobustStats":
        whole = ReturnStats.empty(num_envs) if has_support else None
        sizes, flags = jnp.copy(tails.reward_sizes), (jnp.zeros(num_envs, bool) for _ in range(2))
        return cls(Window.empty(num_envs), sizes, ReturnStats.empty(num_envs), whole, *flags)

    @property
    def sizes(self) -> RewardSizes:
        return RewardSizes.unpacked(self.packed_sizes)

    def with_step(self, step: Transition, gamma: Any) -> "RobustStats":
        sizes, reward = self.sizes, step.reward
        return self._replace(
            window=self.window.with_rewards(reward, sizes.cutoff),
            goes_on=~step.done,
            usual=self.usual.with_step(step._replace(reward=sizes.without_outliers(reward)), gamma),
            whole=self.whole and self.whole.with_step(step._replace(reward=sizes.without_strays(reward)), gamma),
        )

    def with_rewards(self, reward: jax.Array, terminated: jax.Array, gamma: Any) -> "RobustStats":
        def add(window: Window, row: jax.Array) -> tuple[Window, None]:
            return window.with_rewards(row, self.sizes.cutoff), None

        num_envs = self.usual.running.shape[1]
        rows = jnp.pad(reward, (0, -len(reward) % num_envs)).reshape(-1, num_envs)
        return self._replace(
            window=jax.lax.scan(add, self.window, rows, unroll=8)[0],
            usual=self.usual.with_rewards(self.sizes.without_outliers(reward), terminated, gamma),
            whole=self.whole and self.whole.with_rewards(self.sizes.without_strays(reward), terminated, gamma),
        )

    def with_values(self, best: jax.Array, weights: Weights) -> "RobustStats":
        stats = self._replace(is_high=best > FAR_RATIO * weights.extent.max())
        if not self.whole:
            return stats
        reach = jnp.maximum(units.reach(weights.extent), weights.tails.extent)
        return stats._replace(usual=self.usual.with_values(best, weights), whole=self.whole.pressed_by(best, reach))

    def cut(self) -> "RobustStats":
        return self._replace(usual=self.usual.cut(), whole=self.whole and self.whole.cut())

    def fitted(self, weights: Weights, progress: Progress) -> tuple["RobustStats", Weights]:
        is_due = seldom.is_due(progress.ticks, progress.ticks_each)

        def count(packed: jax.Array) -> jax.Array:
            return RewardSizes.unpacked(packed).with_window(self.window, self.goes_on, self.is_high).packed()

        window = Window(jnp.where(is_due, 0, self.window.table))
        stats = self._replace(window=window, packed_sizes=seldom.updated_if(is_due, count, self.packed_sizes))
        # Outliers pass for usual rewards until smaller ones are seen. Then the extent restarts from a small reward.
        restarts = is_due & (stats.sizes.restarts > 0)
        extent = jnp.where(restarts, stats.sizes.cutoff / (2 * USUAL_RATIO), weights.extent)
        usual = jax.tree.map(lambda x: jnp.where(restarts, 0, x), self.usual)
        usual, weights = usual.fitted(weights._replace(extent=extent), progress)
        are_far = stats.sizes.recurring > FAR_RATIO * weights.extent.max()
        tails = Tails(weights.tails.extent, stats.sizes.error_limit(self.window), are_far, stats.packed_sizes)
        if stats.whole:
            whole, widest = stats.whole.fitted(weights._replace(extent=tails.extent), progress)
            stats, tails = stats._replace(whole=whole), tails._replace(extent=widest.extent)
        return stats._replace(usual=usual), weights._replace(tails=tails)

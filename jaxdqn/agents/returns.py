"""Tracks the extent [2] of a run's returns: how far they reach below 0 (index 0) and above it. It only grows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.networks import units
from jaxdqn.networks.qfunction import Weights
from jaxdqn.spec import Transition

MARGIN = 1.25
"""The extent is kept at this multiple of the largest returns and Q-values seen."""
GROWTH = 0.002
"""The extent's relative growth per update while Q is near an end of the support. It is small, since Q grows too."""


class Progress(NamedTuple):
    ticks: jax.Array  # [] since the warm-up
    ticks_each: int  # in an iteration
    updates_each: int


class ReturnStats(NamedTuple):
    """Statistics of returns. Index 0 is for negative ones, and 1 for positive."""

    running: jax.Array  # [2, N] the largest discounted sum of rewards that ends at each episode's latest step
    largest: jax.Array  # [2] the largest such sum in the whole run
    bound: jax.Array  # [2] the most that any return could be, with the rewards seen so far
    pressure: jax.Array  # [2] the largest greedy value since the last update, as a share of the support's end

    @classmethod
    def empty(cls, num_envs: int) -> "ReturnStats":
        return cls(jnp.zeros((2, num_envs)), jnp.zeros(2), jnp.zeros(2), jnp.zeros(2))

    def with_step(self, step: Transition, gamma: Any) -> "ReturnStats":
        running = gamma * jnp.maximum(self.running, 0) + units.both_signs(step.reward)
        if_repeated = jnp.where(step.terminated, step.reward, step.reward / jnp.maximum(1 - gamma, 1e-9))
        largest, bound = jnp.stack([running, units.both_signs(if_repeated)]).max(axis=-1)
        return self._replace(
            running=jnp.where(step.done, 0, running),
            largest=jnp.maximum(self.largest, largest),
            bound=jnp.maximum(self.bound, bound),
        )

    def with_rewards(self, reward: jax.Array, terminated: jax.Array, gamma: Any) -> "ReturnStats":
        """Like `with_step`, for rewards [B] that come from no running episode."""
        alone = self._replace(running=jnp.zeros((2, len(reward))))
        step = Transition(None, reward, reward, terminated, terminated, None)
        return alone.with_step(step, gamma)._replace(running=self.running)

    def with_values(self, best: jax.Array, weights: Weights) -> "ReturnStats":
        """Records how near the greedy values `best` [N] are to a support's ends, since they may exceed any return."""
        return self.pressed_by(best, units.reach(weights.extent))

    def pressed_by(self, best: jax.Array, reach: jax.Array) -> "ReturnStats":
        return self._replace(pressure=jnp.maximum(self.pressure, units.both_signs(best).max(axis=-1) / reach))

    def cut(self) -> "ReturnStats":
        return self._replace(running=jnp.zeros_like(self.running))

    def extent(self, old: jax.Array, updates: int) -> jax.Array:
        """The next extent [2], given the `old` one and the number of `updates` in an iteration."""
        pressed = jnp.where(self.pressure * MARGIN > 1, old * min((1 + GROWTH) ** min(updates, 1000), MARGIN), old)
        return jnp.maximum(old, jnp.minimum(self.bound, jnp.maximum(pressed, MARGIN * self.largest)))

    def fitted(self, weights: Weights, progress: Progress) -> tuple["ReturnStats", Weights]:
        """The statistics for the next iteration, and `weights` with the next extent."""
        extent = self.extent(weights.extent, progress.updates_each)
        return self._replace(pressure=jnp.zeros(2)), weights._replace(extent=extent)

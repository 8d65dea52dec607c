"""Tells a run's usual rewards from its outliers, which are far larger than the small rewards that it often sees.

On an axis of size 2, index 0 is for negative rewards, and 1 for positive. N is the number of environments.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxdqn.networks.units import both_signs

SMALL_SHARE = 0.1
"""The small rewards end at this quantile of the sizes of all rewards other than 0."""
LEAST_SMALL = 1e-15
"""Smaller rewards do not set the unit beside larger ones, since its square would underflow."""
USUAL_RATIO = 32.0
"""A reward is an outlier if it is more than this many times the largest small one."""
RESTART_RATIO = 4.0
"""The extent restarts once a reward that it counted is this many times the size at which outliers begin."""
FULL_WINDOW = 16
"""A window with fewer sampled rewards than this counts for less."""
EARLY_WINDOWS = 8
"""After about this many windows, each counts for less than the last. Rewards that dwindle late then move nothing."""
MOSTLY_HIGH, HIGH_RATE = 0.7, 0.1
"""Positive outliers become usual once they raise the values of this share of states, in a mean with this rate."""
TRUST_GROWTH = 32.0
"""Each further window with an outlier lets the limit on TD errors grow by this factor."""
LEAST_LIMIT, MOST_LIMIT = 30.0, 3e5
"""The range of the limit on TD errors, in the network's outputs."""

_EDGES = np.exp2(np.arange(-64, 64) + 0.4, dtype=np.float32)  # offset, so that no round ratio lies on an edge


def _quantile(cumulative: jax.Array, share: float) -> jax.Array:
    """The lowest edge below which `share` of a `cumulative` histogram [edges] lies."""
    return jnp.min(jnp.where(cumulative >= share * cumulative[-1], _EDGES, jnp.inf))


class Window(NamedTuple):
    """The rewards of the last few steps. It is kept for each environment, so that a step needs no reduction."""

    table: jax.Array  # [4, 2, N] the `latest`, `largest`, `outliers` and `steps` below, in one array for one kernel

    @classmethod
    def empty(cls, num_envs: int) -> "Window":
        return cls(jnp.zeros((4, 2, num_envs)))

    def with_rewards(self, reward: jax.Array, cutoff: jax.Array) -> "Window":
        """Adds `reward` [N]. Nothing is counted while `cutoff` is infinite, since outliers cannot be told yet."""
        latest, largest, outliers, steps = self.table
        size = jnp.maximum(both_signs(reward), 0)
        latest, largest = jnp.where(size > 0, size, latest), jnp.maximum(largest, size)
        return Window(jnp.stack([latest, largest, outliers + (size > cutoff), steps + (cutoff < jnp.inf)]))

    @property
    def largest_of_each(self) -> jax.Array:
        """The size [2, N] of each environment's largest rewards."""
        return self.table[1]

    @property
    def largest(self) -> jax.Array:
        """The size [2] of the largest rewards."""
        return self.largest_of_each.max(axis=-1)


class RewardSizes(NamedTuple):
    """The sizes of the rewards in all the windows so far."""

    first: jax.Array  # [] the size of an early reward, which the histogram's edges are multiples of; or 0
    histogram: jax.Array  # [2, edges] cumulative: the weight of the sampled rewards that lie below each edge
    windows: jax.Array  # [2] the windows that had rewards
    cutoff: jax.Array  # [] the size above which a reward is an outlier; infinite until the first reward
    largest: jax.Array  # [2] the size of the largest rewards
    recurring: jax.Array  # [2] the largest size that two windows have reached
    outlying_windows: jax.Array  # [2] the windows that had outliers
    outliers: jax.Array  # [2] the number of outliers
    steps: jax.Array  # [2] the number of rewards that `outliers` were counted among, zeros included
    largest_usual: jax.Array  # [] the size of the largest reward that has passed for a usual one, since any restart
    restarts: jax.Array  # [] 1 if the last window showed `largest_usual` to be an outlier, or else 0
    high_share: jax.Array  # [] the recent share of states in mid-episode whose value is far above the extent
    goal: jax.Array  # [] the size of the positive rewards that are usual because they make up most values; or 0

    @classmethod
    def empty(cls) -> "RewardSizes":
        fields = dict.fromkeys(cls._fields, jnp.zeros(2))
        fields |= dict.fromkeys(("first", "largest_usual", "restarts", "high_share", "goal"), jnp.zeros(()))
        return cls(**fields | {"cutoff": jnp.float32(jnp.inf), "histogram": jnp.zeros((2, len(_EDGES)))})

    @classmethod
    def unpacked(cls, vector: jax.Array) -> "RewardSizes":
        return ravel_pytree(cls.empty())[1](vector)

    def packed(self) -> jax.Array:
        return ravel_pytree(self)[0]

    def _goal(self, window: Window, common: jax.Array, high_share: jax.Array) -> jax.Array:
        """The size of a positive reward that bootstrapping spreads to most states, and that so must set the unit.

        `common` is the size that a tenth of the positive rewards reach. It counts only early in a run, since a new
        unit costs what has been learned.
        """
        is_full_start = (self.first == 0) & (jnp.sum(window.largest_of_each[1] > 0) > 1 / SMALL_SHARE)
        believed = jnp.where(is_full_start, window.largest[1], self.recurring[1])
        early = jnp.where(self.windows[1] < EARLY_WINDOWS, jnp.minimum(common, believed), 0)
        return jnp.where(high_share > MOSTLY_HIGH, self.recurring[1], early)

    def with_window(self, window: Window, goes_on: jax.Array, is_high: jax.Array) -> "RewardSizes":
        """Adds `window`. The histogram takes each environment's latest reward of each sign.

        `goes_on` [N] marks the episodes that the last step did not end, and `is_high` [N] those whose value was then
        far above the extent.
        """
        sampled, _, outliers, steps = window.table
        first = jnp.where(self.first > 0, self.first, sampled.max())
        count = jnp.sum(sampled > 0, axis=1)
        is_below = (sampled[..., None] <= first * _EDGES) | (_EDGES[-1] == _EDGES)
        below = jnp.sum(is_below & (sampled[..., None] > 0), axis=1)
        weight = 1 / (jnp.maximum(count, FULL_WINDOW) * (self.windows + EARLY_WINDOWS))
        histogram = self.histogram + weight[:, None] * below

        # Both signs count equally once each has filled a window, so frequent penalties do not hide rare rewards.
        shares = jnp.sum(histogram / jnp.maximum(histogram[:, -1:], 1 / EARLY_WINDOWS), axis=0)
        small = first * _quantile(shares, SMALL_SHARE)
        small = jnp.maximum(small, jnp.minimum(LEAST_SMALL, jnp.maximum(self.largest, window.largest).max()))

        high_share = self.high_share + HIGH_RATE * (jnp.mean(goes_on & is_high) - self.high_share)
        goal = self._goal(window, common=first * _quantile(histogram[1], 1 - SMALL_SHARE), high_share=high_share)
        goal = jnp.where(goes_on.any(), jnp.maximum(self.goal, goal), self.goal)
        cutoff = jnp.where(first > 0, USUAL_RATIO * jnp.maximum(small, goal), jnp.inf)
        largest_usual = jnp.maximum(self.largest_usual, self.without_outliers(window.largest_of_each).max())
        restarts = largest_usual > RESTART_RATIO * cutoff
        return RewardSizes(
            first=first,
            histogram=histogram,
            windows=self.windows + jnp.minimum(count / FULL_WINDOW, 1),
            cutoff=cutoff,
            largest=jnp.maximum(self.largest, window.largest),
            recurring=jnp.maximum(self.recurring, jnp.minimum(self.largest, window.largest)),
            outlying_windows=self.outlying_windows + (window.largest > cutoff),
            outliers=self.outliers + outliers.sum(axis=1),
            steps=self.steps + steps.sum(axis=1),
            largest_usual=jnp.where(restarts, 0, largest_usual),
            restarts=restarts.astype(jnp.float32),
            high_share=high_share,
            goal=goal,
        )

    def without_outliers(self, reward: jax.Array) -> jax.Array:
        """`reward` [B], with 0 for each outlier."""
        return jnp.where(jnp.abs(reward) <= self.cutoff, reward, 0)

    def without_strays(self, reward: jax.Array) -> jax.Array:
        """`reward` [B], with 0 for each outlier that is far larger than any that has recurred."""
        below, above = jnp.maximum(USUAL_RATIO * self.recurring, jnp.where(self.cutoff < jnp.inf, self.cutoff, 0))
        return jnp.where((-below <= reward) & (reward <= above), reward, 0)

    def error_limit(self, window: Window) -> jax.Array:
        """The limit [2] on TD errors, in the network's outputs. It is infinite until there is an outlier.

        A prize that comes with probability p has errors of 1/p times its mean, so the limit is in proportion to 1/p.
        It is less for an outlier that has hardly recurred, since that may be a fault, which has no mean to learn.
        """
        rarity = jnp.minimum(self.steps / jnp.maximum(self.outliers, 1), TRUST_GROWTH ** (self.outlying_windows - 1))
        has_outliers = jnp.maximum(self.largest.max(), window.largest_of_each.max()) > self.cutoff
        return jnp.where(has_outliers, jnp.clip(LEAST_LIMIT * rarity, LEAST_LIMIT, MOST_LIMIT), jnp.inf)

"""Standardises each entry of an array, whatever its unit, offset and outliers. S is the array's shape.

The mean and variance are of the readings that lie within fences. The fences come from a small sample of *distinct*
readings, so a sentinel for missing values counts once, however often it is read.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.networks.units import both_signs
from jaxdqn.xla import seldom

SAMPLE_SIZE = 9
FENCE = 50.0
"""The fences lie this many median absolute deviations from the sample's median."""
LARGEST = 1e18
"""Readings are clipped to this, infinite ones too, so that their squares are finite."""
MOST_DEVIATIONS = 16.0
"""However loose its bounds, an entry is divided by at most this many standard deviations."""
LOOSE_BOUNDS = 100.0
"""Bounds that are more than this many standard deviations away count for less, as they may stand for infinity."""
LINEAR_UP_TO, TAIL_SLOPE, MOST_READING = 4.0, 1 / 16, 100.0
"""A standardised reading grows with this slope from the first of these to the last, where the input stays at ±10."""
LEAST_FACTOR = 1e-36
"""The factor of an entry that has never varied. It is above 0 only so that infinity times it is not NaN."""


def _kth_smallest(values: jax.Array, k: jax.Array) -> jax.Array:
    """The value [*S] of rank `k` [*S] in `values` [K, *S], from 0. For so few, comparing all pairs beats a sort."""
    at_most = sum((values >= other).astype(jnp.int32) for other in values)
    return jnp.min(jnp.where(at_most > k, values, jnp.inf), axis=0)


class Sample(NamedTuple):
    """Distinct readings of each entry. Once it is full, it holds readings from the last two thirds of the run."""

    values: jax.Array  # [K, *S]
    filled: jax.Array  # [*S] the number of slots in use
    batches: jax.Array  # [*S] the number of batches seen

    @property
    def _slots(self) -> jax.Array:
        return jnp.arange(SAMPLE_SIZE).reshape(-1, *[1] * self.filled.ndim)

    def with_one_of(self, typical: jax.Array, lowest: jax.Array, highest: jax.Array) -> "Sample":
        """Adds one new reading of each entry: the `typical` one [*S], or else the `highest` or the `lowest`."""

        def is_new(reading: jax.Array) -> jax.Array:
            is_known = jnp.any((self.values == reading) & (self._slots < self.filled), axis=0)
            return ~is_known & (jnp.abs(reading) < LARGEST)

        # Extremes are taken only for an entry that hardly varies, or glitches would soon outnumber a flag's two values.
        extreme = jnp.where(is_new(highest), highest, lowest)
        reading = jnp.where(is_new(typical) | (self.filled > 2), typical, extreme)
        last_turn, turn = (jnp.floor(SAMPLE_SIZE * jnp.log1p(self.batches + i)).astype(jnp.int32) for i in (0, 1))
        has_room = self.filled < SAMPLE_SIZE
        is_taken = is_new(reading) & (has_room | (turn > last_turn))
        slot = jnp.where(has_room, self.filled, turn % SAMPLE_SIZE)
        values = jnp.where(is_taken & (self._slots == slot), reading, self.values)
        return Sample(values, self.filled + (is_taken & has_room), self.batches + 1)

    def median_and_spread(self) -> tuple[jax.Array, jax.Array]:
        """The median [*S], and the median absolute deviation [*S], which is 0 only for a constant entry."""
        filled = jnp.maximum(self.filled, 1)  # an entry that has only been infinite counts as 0
        is_used, middle = self._slots < filled, (filled - 1) // 2
        median = _kth_smallest(jnp.where(is_used, self.values, jnp.inf), middle)
        deviations = jnp.where(is_used, jnp.abs(self.values - median), jnp.inf)
        return median, _kth_smallest(deviations, jnp.minimum(jnp.maximum(middle, 1), filled - 1))


class Summary(NamedTuple):
    """What is known of each entry. Every field but `sample` has the shape S."""

    mean: jax.Array
    variance: jax.Array
    readings: jax.Array  # how many the mean and variance stand for
    reach: jax.Array  # the distance from the median to each fence
    radius: jax.Array  # half the width of the declared bounds
    factor: jax.Array  # what `x - mean` is multiplied by
    sample: Sample

    @classmethod
    def unpacked(cls, table: jax.Array) -> "Summary":
        *fields, filled, batches = (table[row] for row in range(len(table) - SAMPLE_SIZE))
        return cls._make([*fields, Sample(table[-SAMPLE_SIZE:], filled, batches)])

    def packed(self) -> jax.Array:
        *fields, (values, filled, batches) = self
        return jnp.concatenate([jnp.stack([*fields, filled, batches]), values])  # type: ignore[list-item]

    def with_batch(self, x: jax.Array, extremes: jax.Array) -> "Summary":
        """Counts the readings `x` [N, *S]. `extremes` are a `Standardizer`'s."""
        x, (below, above) = jnp.clip(x, -LARGEST, LARGEST), jnp.clip(extremes, -LARGEST, LARGEST)
        sample = self.sample.with_one_of(x[0], lowest=-below, highest=above)
        median, spread = sample.median_and_spread()
        # With a full sample the fences only widen, so an agent that learns to keep still makes no outliers.
        reach = jnp.maximum(FENCE * spread, jnp.where(self.sample.filled == SAMPLE_SIZE, self.reach, 0))
        # Moments from before the fences closed in may hold an outlier. They are dropped if they do not fit.
        fits = jnp.maximum(jnp.abs(self.mean - median), jnp.sqrt(self.variance)) <= reach
        old_count, old_mean = jnp.where(fits, self.readings, 0), jnp.where(fits, self.mean, median)

        is_inside = jnp.abs(x - median) <= reach
        count = old_count + is_inside.sum(0)
        share = 1 / jnp.maximum(count, 1)
        offsets = jnp.where(is_inside, x - old_mean, 0)
        shift = jnp.sum(offsets * share, axis=0)
        variance = old_count * share * self.variance + jnp.sum(offsets**2 * share, axis=0) - shift**2
        variance = jnp.maximum(variance, 0)

        width = _width(jnp.sqrt(variance), spread, self.radius)
        factor = jnp.where(width > 0, 1 / jnp.maximum(width, LEAST_FACTOR), LEAST_FACTOR)
        return Summary(old_mean + shift, variance, count, reach, self.radius, factor, sample)


class Standardizer(NamedTuple):
    """The running statistics of one array of the observation."""

    table: jax.Array  # [rows, *S] a packed `Summary`, of the readings at some of the ticks
    extremes: jax.Array  # [2, *S] how far any reading has lain below 0, and above, so that a rare one is not missed

    @classmethod
    def start(cls, low: np.ndarray, high: np.ndarray) -> "Standardizer":
        """The statistics before any reading, for the declared bounds `low` and `high` [*S], which may be NaN."""
        zeros, radius = jnp.zeros(low.shape), jnp.asarray(np.fmin(high / 2 - low / 2, LARGEST), jnp.float32)
        sample = Sample(jnp.zeros((SAMPLE_SIZE, *low.shape)), filled=zeros, batches=zeros)
        summary = Summary(zeros, zeros, zeros, zeros, radius=radius, factor=zeros + 1, sample=sample)
        return cls(summary.packed(), jnp.full((2, *low.shape), -LARGEST, jnp.float32))

    @property
    def summary(self) -> Summary:
        return Summary.unpacked(self.table)

    def with_batch(self, x: jax.Array, tick: Any) -> "Standardizer":
        """Updates the statistics with the readings `x` [N, *S] at `tick`."""
        extremes = jnp.maximum(self.extremes, both_signs(x).max(axis=1))

        def count(table: jax.Array) -> jax.Array:
            return Summary.unpacked(table).with_batch(x, extremes).packed()

        return Standardizer(seldom.updated_if(seldom.is_due(tick), count, self.table), extremes)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The network's inputs for readings `x` [B, *S]."""
        summary = self.summary
        z = (x - summary.mean) * summary.factor
        linear, far = jnp.clip(z, -LINEAR_UP_TO, LINEAR_UP_TO), jnp.clip(z, -MOST_READING, MOST_READING)
        return linear + (far - linear) * TAIL_SLOPE


def _width(deviation: jax.Array, spread: jax.Array, radius: jax.Array) -> jax.Array:
    """What an entry is divided by: half its declared range if that is believable, or else its standard deviation.

    Standardising a bounded entry magnifies the little that an untrained agent has seen, and it then explores no
    further: MountainCar is never solved that way. The `spread` keeps a rare flag from being magnified.
    """
    deviation = jnp.maximum(deviation, spread / 2)
    ratio = radius / jnp.where(deviation > 0, deviation, 1)
    fading = MOST_DEVIATIONS * LOOSE_BOUNDS / jnp.maximum(ratio, LOOSE_BOUNDS)
    return deviation * jnp.maximum(jnp.minimum(ratio, fading), 1)

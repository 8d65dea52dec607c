"""Statistics over seeds, after Agarwal et al. 2021. Intervals are 95% percentile bootstraps, and repeatable."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_BATCH = 100  # resamples in memory at once


class Estimate(NamedTuple):
    value: Any
    low: Any
    high: Any


def iqm(scores: np.ndarray) -> np.ndarray:
    """The mean of the middle half, along the last axis."""
    cut = scores.shape[-1] // 4
    return np.sort(scores, axis=-1)[..., cut : scores.shape[-1] - cut].mean(axis=-1)


def _bootstrap(statistic: Callable[..., np.ndarray], samples: Sequence[np.ndarray], resamples: int) -> Estimate:
    """Bootstraps `statistic`, resampling each of `samples` [..., seeds] independently. One seed gives no interval."""
    value = statistic(*samples)
    if min(sample.shape[-1] for sample in samples) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    import scipy.stats  # the import takes half a second, which `jaxdqn train` need not pay for one seed

    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):  # SciPy warns if scores are equal
        found = scipy.stats.bootstrap(
            samples,
            lambda *drawn, axis: statistic(*drawn),
            n_resamples=resamples,
            batch=_BATCH,
            axis=-1,
            method="percentile",
            rng=np.random.default_rng(0),
        )
    return Estimate(value, *found.confidence_interval)


def pooled_iqm(strata: Sequence[np.ndarray], resamples: int = 2000) -> Estimate:
    """The IQM over all of `strata`, each [..., seeds], resampling within each."""
    return _bootstrap(lambda *drawn: iqm(np.concatenate(drawn, axis=-1)), strata, resamples)


AGGREGATES = ("iqm", "median", "mean", "optimality_gap")


def aggregates(strata: Sequence[np.ndarray]) -> dict[str, Estimate]:
    """Estimates each of `AGGREGATES` from normalised scores, with a stratum [seeds] for each environment.

    The median and the mean are over the environments' means. The gap is how far a run falls short of 1, on average.
    """

    def all_four(*drawn: np.ndarray) -> np.ndarray:
        means = [x.mean(axis=-1) for x in drawn]
        gaps = [np.maximum(1 - x, 0).mean(axis=-1) for x in drawn]
        pooled = iqm(np.concatenate(drawn, axis=-1))
        return np.stack([pooled, np.median(means, axis=0), np.mean(means, axis=0), np.mean(gaps, axis=0)])

    estimates = zip(*_bootstrap(all_four, strata, 2000), strict=True)
    return {name: Estimate(*estimate) for name, estimate in zip(AGGREGATES, estimates, strict=True)}


def profile(strata: Sequence[np.ndarray], thresholds: np.ndarray) -> Estimate:
    """The fraction of runs that score above each threshold, averaged over the environments: [thresholds]."""

    def shares(*drawn: np.ndarray) -> np.ndarray:
        return np.mean([np.less.outer(thresholds, x).mean(axis=-1) for x in drawn], axis=0)

    return _bootstrap(shares, strata, 500)


def probability_of_improvement(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> Estimate:
    """The chance that a run of `first` beats one of `second`, ties counting half, averaged over environments."""
    import scipy.stats

    def beats(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        m, n = a.shape[-1], b.shape[-1]
        ranks = scipy.stats.rankdata(np.concatenate([a, b], axis=-1), axis=-1)
        return (ranks[..., :m].sum(axis=-1) - m * (m + 1) / 2) / (m * n)

    count = len(first)
    return _bootstrap(
        lambda *drawn: np.mean(list(map(beats, drawn[:count], drawn[count:])), axis=0),
        [*first, *second],
        1000,
    )

"""A report's tables of numbers."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxdqn.analysis import stats
from jaxdqn.analysis.comparison import Entry
from jaxdqn.store.text import printable

MAX_PAIRED = 8
"""With more settings than this, only the best is compared with the others."""

Scales = Mapping[str, tuple[float, float]]
"""For each environment, the returns that count as 0 and as 1."""

Strata = dict[str, list[np.ndarray]]
"""For each setting, its scores [seeds] on each environment."""


def interval_columns(name: str) -> tuple[str, str]:
    """The column names of an estimate's interval. A table's main estimate uses plain `low` and `high`."""
    return ("low", "high") if name.endswith(("iqm", "probability")) else (f"{name}_low", f"{name}_high")


def _columns(name: str, estimate: stats.Estimate) -> dict[str, float]:
    return dict(zip((name, *interval_columns(name)), map(float, estimate), strict=True))


def score_table(entries: Sequence[Entry], reference: Scales | None = None) -> pd.DataFrame:
    rows = []
    for entry in entries:
        estimate = stats.pooled_iqm([entry.scores]) if len(entry.scores) else stats.Estimate(np.nan, np.nan, np.nan)
        row: dict[str, Any] = {
            "env": entry.env,
            "setting": entry.setting,
            "steps": entry.steps,
            "seeds": len(entry.scores),
        }
        row |= {"diverged": entry.diverged, "unfinished": entry.unfinished, **_columns("iqm", estimate)}
        rows.append(row | ({"normalised": _scaled(estimate.value, *reference[entry.env])} if reference else {}))
    table = pd.DataFrame(rows)
    return table.astype({"steps": "Int64"}) if table.steps.isna().any() else table


def _scaled(scores: np.ndarray, zero: float, one: float) -> np.ndarray:
    return (scores - zero) / (one - zero or 1)


def _by_setting(entries: Sequence[Entry]) -> dict[str, dict[str, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = {}
    for entry in entries:
        if len(entry.scores):
            found.setdefault(entry.setting, {})[entry.env] = entry.scores
    return found


class Pooled(NamedTuple):
    """The scores that are aggregated."""

    strata: Strata
    is_normalised: bool  # true with a reference, or with several environments


def _spans(entries: Sequence[Entry]) -> Scales:
    """The lowest and the highest score on each environment."""
    pooled: dict[str, list[float]] = {}
    for entry in entries:
        pooled.setdefault(entry.env, []).extend(entry.scores)
    return {env: (min(scores), max(scores)) for env, scores in pooled.items() if scores}


def pooled(entries: Sequence[Entry], reference: Scales | None) -> Pooled:
    """Collects scores on the environments where our runs have any, for the settings with scores on all of them."""
    envs = list(_spans([entry for entry in entries if not entry.is_peer]))
    settings = _by_setting(entries)
    complete = [name for name, scores in settings.items() if envs and scores.keys() >= set(envs)]
    left_out = [
        *dict.fromkeys(x.env for x in entries if x.env not in envs),
        *(x for x in settings if x not in complete),
    ]
    if left_out and envs:
        listed = ", ".join(left_out[:8]) + ", ..." * (len(left_out) > 8)
        warnings.warn(printable(f"The aggregates leave out what has scores missing: {listed}."), stacklevel=3)

    is_normalised = bool(reference) or len(envs) > 1
    scales = reference or _spans([entry for entry in entries if not entry.is_peer or entry.setting in complete])
    scales = scales if is_normalised else dict.fromkeys(envs, (0, 1))
    strata = {name: [_scaled(settings[name][env], *scales[env]) for env in envs] for name in complete}
    return Pooled(strata, is_normalised)


def aggregate_table(strata: Strata) -> pd.DataFrame:
    rows = []
    for setting, scores in strata.items():
        row: dict[str, Any] = {"setting": setting}
        for name, estimate in stats.aggregates(scores).items():
            row |= _columns("normalised_iqm" if name == "iqm" else name, estimate)
        rows.append(row)
    return pd.DataFrame(rows)


def pair_table(entries: Sequence[Entry], strata: Strata) -> pd.DataFrame:
    settings = _by_setting(entries)
    rank = {name: float(stats.iqm(np.concatenate(scores))) for name, scores in strata.items()}
    names = sorted(settings, key=lambda name: -rank.get(name, -np.inf))
    rows = []
    for index, first in enumerate(names if len(names) <= MAX_PAIRED else names[:1]):
        for second in names[index + 1 :]:
            if envs := [env for env in settings[first] if env in settings[second]]:
                estimate = stats.probability_of_improvement(
                    *([settings[name][env] for env in envs] for name in (first, second))
                )
                rows.append({"setting": first, "beats": second, **_columns("probability", estimate)})
    return pd.DataFrame(rows)

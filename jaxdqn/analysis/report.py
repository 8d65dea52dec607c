"""`jaxdqn.report`: tables and learning curves for one or more run directories."""

import dataclasses
import os
import re
from pathlib import Path

import pandas as pd

from jaxdqn.analysis import comparison
from jaxdqn.analysis.plots import draw_curves
from jaxdqn.analysis.results import Result, load_result
from jaxdqn.errors import InputError


@dataclasses.dataclass(frozen=True)
class Report:
    scores: pd.DataFrame  # for each environment and setting, the IQM of the final returns and its interval
    pairs: pd.DataFrame  # the probability that one setting beats another
    aggregate: pd.DataFrame  # for each setting, the normalised IQM over environments
    figures: list[Path]


def report(
    *runs: Result | str | os.PathLike[str],
    metric: str = "episode_return",
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Compares results or run directories, and draws `metric` as `out`.png and `out`.pdf.

    By default the figure goes in the first directory, named after the metric and the other directories.
    """
    if not runs:
        raise InputError("give at least one run directory.")
    loaded = (run if isinstance(run, Result) else load_result(run) for run in runs)
    results = list({(result.path.resolve(), tuple(result.runs)): result for result in loaded}.values())
    groups = comparison.groups_of(results)
    name = re.sub(r"[^\w.-]+", "-", "-vs-".join([metric, *(result.path.resolve().name for result in results[1:])]))
    stem = Path(out).expanduser() if out else results[0].path / "figures"
    stem = stem / name[:120] if not out or stem.is_dir() else stem
    figures = draw_curves(groups, metric, stem.with_suffix("") if stem.suffix in (".png", ".pdf") else stem)
    return Report(
        comparison.score_table(groups),
        comparison.pair_table(groups),
        comparison.aggregate_table(groups),
        figures,
    )

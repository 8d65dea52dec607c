"""`jaxdqn.report`: tables and figures for one or more run directories."""

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jaxdqn.analysis import plots, summaries
from jaxdqn.analysis.arranging import Labels, arranged, envs_of, settings_of
from jaxdqn.analysis.comparison import Entry, entries_of, groups_of
from jaxdqn.analysis.peers import read_peers
from jaxdqn.analysis.reference import read_reference
from jaxdqn.analysis.typesetting import write_table
from jaxdqn.errors import InputError, bad_value
from jaxdqn.saved.destinations import destination
from jaxdqn.saved.results import Result, load_result
from jaxdqn.store.sheets import File

_MIN_INCHES, _MAX_INCHES = 1, 100


@dataclasses.dataclass(frozen=True)
class Report:
    """What `report` found, drew and wrote."""

    scores: pd.DataFrame
    """For each environment and setting, the IQM of the final returns and its interval."""
    pairs: pd.DataFrame
    """The probability that one setting beats another."""
    aggregate: pd.DataFrame
    """Each setting's normalised IQM, median, mean and optimality gap. It needs several environments, or a reference."""
    plots: dict[str, Figure]
    """Matplotlib's figures: "curves", and once a run has finished "profile" and "intervals"."""
    figures: list[Path]
    """The paths of the plots, each as a PNG and a PDF."""
    tables: list[Path]
    """The paths of the tables, each as CSV, Markdown and LaTeX."""


def _sides(size: Any) -> tuple[float | None, ...]:
    sides = () if size is None else tuple(size) if isinstance(size, Sequence | np.ndarray) else (size,)
    if len(sides) > 2 or not all(isinstance(x, numbers.Real) and _MIN_INCHES <= float(x) <= _MAX_INCHES for x in sides):
        raise bad_value(
            "size", size, f"expected a width, or a width and a height, of {_MIN_INCHES} to {_MAX_INCHES} inches."
        )
    return sides


def _stem(results: Sequence[Result], metric: str, out: File | None) -> Path:
    name = re.sub(r"[^\w.-]+", "-", "-vs-".join([metric, *(result.path.resolve().name for result in results[1:])]))
    stem = destination(out, results[0].path / "figures", name[:120])
    return stem.with_suffix("") if stem.suffix in (".png", ".pdf") else stem


def _with_peers(ours: list[Entry], peers: File | Sequence[File]) -> list[Entry]:
    """Adds the peers' entries to ours. A peer whose name is already taken gets its file's name appended."""
    entries = list(ours)
    for file in dict.fromkeys([peers] if isinstance(peers, str | os.PathLike) else peers):
        found = read_peers(file, envs_of(ours))
        taken = {(entry.setting, entry.env) for entry in entries}
        clashing = {entry.setting for entry in found if (entry.setting, entry.env) in taken} | {*settings_of(ours)}
        entries += [
            dataclasses.replace(x, setting=f"{x.setting} ({Path(file).stem})") if x.setting in clashing else x
            for x in found
        ]
    return entries


def _rankings(canvas: plots.Canvas, pooled: summaries.Pooled, table: pd.DataFrame) -> dict[str, Figure]:
    """Draws the profile and the intervals. Raw returns on one environment get no median or optimality gap."""
    if table.empty:
        return {}
    strata, is_normalised = pooled
    shown = table.nlargest(plots.MOST_RANKED, "normalised_iqm").sort_index()
    unit = "Normalised score" if is_normalised else "Final return"
    estimates = ["normalised_iqm", "median", "mean", "optimality_gap"] if is_normalised else ["normalised_iqm", "mean"]
    return {
        "profile": plots.profile(canvas, {name: strata[name] for name in shown.setting}, unit),
        "intervals": plots.intervals(canvas, shown, estimates, unit),
    }


def report(
    *runs: Result | File,
    metric: str = "episode_return",
    out: File | None = None,
    labels: Labels = (),
    order: Sequence[str] = (),
    size: float | tuple[float, float] | None = None,
    smooth: int = 1,
    reference: File | Mapping[str, tuple[float, float]] | None = None,
    peers: File | Sequence[File] = (),
) -> Report:
    """Compares results or run directories, and writes the figures and the tables.

    Args:
        metric: The column of metrics.csv that the curves show.
        out: The files' stem, or their folder. By default they go in the first directory's `figures/`.
        labels: New names for settings and environments, `{old: new}`, or a list of the settings' names in order.
        order: The settings and environments that come first.
        size: Each figure's width in inches, or its width and height.
        smooth: Average each run's curve over this many neighbouring rows. No table changes.
        reference: A CSV file, or `{env: (low, high)}`, of the returns that count as 0 and 1.
        peers: CSV files of other agents' results, to show beside these.
    """
    if not runs:
        raise InputError("give at least one run directory.")
    if not isinstance(smooth, numbers.Integral) or smooth < 0:
        raise bad_value("smooth", smooth, "expected a number of rows, such as 5.")
    sides = _sides(size)
    loaded = (run if isinstance(run, Result) else load_result(run) for run in runs)
    results = list({(result.path.resolve(), tuple(result.runs)): result for result in loaded}.values())
    groups = groups_of(results)
    scales = None if reference is None else read_reference(reference, list(dict.fromkeys(x.env for x in groups)))
    ours = entries_of(groups, metric, lows={env: low for env, (low, _) in (scales or {}).items()})
    entries, envs = arranged(_with_peers(ours, peers or ()), labels or (), order or ())
    scales = scales and {env: scales[old] for env, old in envs.items()}

    pooled = summaries.pooled(entries, scales)
    ranking = summaries.aggregate_table(pooled.strata)
    tables = {
        "scores": summaries.score_table(entries, scales),
        "pairs": summaries.pair_table(entries, pooled.strata),
        "aggregate": ranking if pooled.is_normalised else pd.DataFrame(),
    }
    canvas = plots.Canvas(settings_of(entries), *sides)
    drawn = [entry for entry in entries if metric.endswith("_return") or not entry.is_peer]
    with plots.styled():
        figures = {"curves": plots.curves(canvas, drawn, list(envs), metric, smooth)}
        figures |= _rankings(canvas, pooled, ranking)

    stem = _stem(results, metric, out)
    stem.parent.mkdir(parents=True, exist_ok=True)
    stems = {name: stem.with_name(f"{stem.name}-{name}") for name in (*figures, *tables)} | {"curves": stem}
    pictures = [path for name, figure in figures.items() for path in plots.save(figure, stems[name])]
    written = [path for name, table in tables.items() if not table.empty for path in write_table(table, stems[name])]
    return Report(**tables, plots=figures, figures=pictures, tables=written)

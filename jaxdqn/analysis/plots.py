"""A report's figures. Each is exactly the size that was asked for, so that a paper need not scale it."""

import dataclasses
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxdqn.analysis import stats
from jaxdqn.analysis.comparison import Entry
from jaxdqn.analysis.summaries import Strata, interval_columns
from jaxdqn.analysis.typesetting import TITLES
from jaxdqn.errors import bad_value
from jaxdqn.store.text import printable

MOST_RANKED = 32
"""The profile and the intervals show at most this many settings, the best by IQM."""

_OKABE_ITO = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_DASHES = ("-", "--", ":", "-.")
_LETTER_WIDTH, _LINE_HEIGHT = 0.066, 0.17  # inches
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "figure.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)


class _Figure(Figure):
    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Applies the report's style to the user's later saves too, or a PDF gets Type 3 fonts, which venues refuse."""
        with styled():
            super().savefig(*arguments, **options)


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(printable(text), max(8, int(inches / _LETTER_WIDTH)), max_lines=4, placeholder="…")


def _legend_width(names: Sequence[str], columns: int) -> float:
    """Estimates a legend's width in inches. Matplotlib fills one column after another."""
    letters = [max(map(len, name.split("\n"))) for name in names]
    return sum(_LETTER_WIDTH * column.max() + 0.35 for column in np.array_split(letters, columns))


@dataclasses.dataclass(frozen=True)
class Canvas:
    """The line styles and size that a report's figures share. A side that is None is fitted to the contents."""

    settings: list[str]
    width: float | None = None
    height: float | None = None

    def pen(self, setting: str) -> dict[str, Any]:
        round_, colour = divmod(self.settings.index(setting), len(_OKABE_ITO))
        return {"color": _OKABE_ITO[colour], "linestyle": _DASHES[round_ % len(_DASHES)], "linewidth": 1.3}

    def figure(self, width: float, height: float, legend: Sequence[str] = ()) -> Figure:
        """Makes an empty figure with `legend` below it. A report with only one setting gets no legend."""
        names = [_wrapped(name, width - 0.6) for name in legend] if len(self.settings) > 1 else []
        columns = max((n for n in range(1, min(len(names), 8) + 1) if _legend_width(names, n) <= width), default=1)
        lines = -(-sum(name.count("\n") + 1 for name in names) // columns)
        if self.height and self.height < (needed := _LINE_HEIGHT * lines + 0.55 * height):
            raise bad_value(
                "size",
                (width, self.height),
                f"is too low for all of it. Allow {needed + 0.05:.1f} inches, or give only a width.",
            )
        figure = _Figure(figsize=(width, self.height or height + _LINE_HEIGHT * lines), layout="constrained")
        if names:
            handles = [Line2D([], [], **self.pen(name)) for name in legend]
            spacing: Any = {"handlelength": 1.6, "handletextpad": 0.5, "columnspacing": 1.2, "borderpad": 0.1}
            # Labels are set afterwards, since a legend would drop one that starts with an underscore.
            box = figure.legend(
                handles, ["-"] * len(names), loc="outside lower center", ncols=columns, frameon=False, **spacing
            )
            for text, name in zip(box.get_texts(), names, strict=True):
                text.set_text(name)
        return figure


def _band(axes: Any, x: Any, estimate: stats.Estimate, pen: dict[str, Any], **options: Any) -> None:
    axes.plot(x, estimate.value, **pen, **options)
    axes.fill_between(x, estimate.low, estimate.high, color=pen["color"], alpha=0.18, linewidth=0)


def curves(canvas: Canvas, entries: Sequence[Entry], envs: Sequence[str], metric: str, smooth: int) -> Figure:
    """Draws learning curves, with a panel for each environment. A peer without a curve is a horizontal line."""
    across = min(
        len(envs), max(1, int(canvas.width / (1.25 if max(map(len, envs)) < 18 else 1.6))) if canvas.width else 3
    )
    down = -(-len(envs) // across)
    across = -(-len(envs) // down)
    width = canvas.width or 1.4 + 3 * across
    drawn = [x for x in entries if (x.curve is None and len(x.scores)) or (x.curve is not None and not x.curve.empty)]
    legend = [name for name in canvas.settings if name in {entry.setting for entry in drawn}]
    figure = canvas.figure(width, 0.35 + down * np.clip(0.62 * width / across, 1.2, 2.6), legend)
    panels = {env: figure.add_subplot(down, across, i + 1) for i, env in enumerate(envs)}
    for entry in drawn:
        axes, pen = panels[entry.env], canvas.pen(entry.setting)
        if entry.curve is None:
            axes.axhline(float(stats.iqm(entry.scores)), color=pen["color"], linestyle="--", linewidth=1)
        else:
            table = entry.curve.rolling(smooth, center=True, min_periods=1).mean() if smooth > 1 else entry.curve
            estimate = stats.pooled_iqm([table.to_numpy()], resamples=500)
            _band(axes, table.index, estimate, pen, marker="o" if len(table) == 1 else None)
    for index, (env, axes) in enumerate(panels.items()):
        axes.set(title=_wrapped(env, width / across - 0.1), xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(int(np.clip(2 * width / across, 4, 6)), steps=[1, 2, 2.5, 5, 10]))
        axes.set_xlabel("Environment steps" if index // across == down - 1 else "")
    label = printable(f"{metric.replace('_', ' ').capitalize()} (IQM)")
    (figure.supylabel if down > 1 else figure.axes[0].set_ylabel)(label)
    return figure


def profile(canvas: Canvas, strata: Strata, unit: str) -> Figure:
    """Draws the performance profile: the fraction of runs above each score."""
    width = canvas.width or 4.4
    figure = canvas.figure(width, np.clip(0.62 * width, 1.6, 2.9), list(strata))
    axes, scores = (
        figure.add_subplot(),
        np.concatenate([x for setting_scores in strata.values() for x in setting_scores]),
    )
    margin = 0.03 * (np.ptp(scores) or 1)
    thresholds = np.linspace(scores.min() - margin, scores.max() + margin, 200)
    for name, setting_scores in strata.items():
        _band(axes, thresholds, stats.profile(setting_scores, thresholds), canvas.pen(name))
    axes.set(xlabel=f"{unit} τ", ylabel="Share of runs above τ", xlim=thresholds[[0, -1]], ylim=(-0.02, 1.02))
    return figure


def intervals(canvas: Canvas, table: pd.DataFrame, estimates: Sequence[str], unit: str) -> Figure:
    """Draws a panel for each of the `estimates` in an aggregate table, with an interval bar for each setting."""
    width = canvas.width or 1.6 + 1.35 * len(estimates)
    names = [_wrapped(name, 0.4 * width) for name in table.setting]
    across = len(estimates) if width >= 5 else 2
    down, lines = len(estimates) // across, max(name.count("\n") + 1 for name in names)
    figure = canvas.figure(width, 0.2 + down * (0.5 + len(names) * (0.07 + 0.13 * lines)))
    panels, rows = figure.subplots(down, across, sharey=True, squeeze=False).ravel(), np.arange(len(names))
    for axes, name in zip(panels, estimates, strict=True):
        low, high = (table[column].fillna(table[name]) for column in interval_columns(name))
        axes.barh(rows, high - low, 0.6, low, color=[canvas.pen(x)["color"] for x in table.setting], alpha=0.7)
        axes.vlines(table[name], rows - 0.3, rows + 0.3, color="black", linewidth=1)
        axes.use_sticky_edges = False
        axes.set(title=TITLES[name], yticks=rows, yticklabels=names, ylim=(len(names) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.tick_params(axis="y", length=0, labelsize=8)
        axes.grid(False, axis="y")
        axes.spines.left.set_visible(False)
    figure.supxlabel(unit)
    return figure


def save(figure: Figure, stem: Path) -> list[Path]:
    """Writes `stem`.png and `stem`.pdf, and returns their paths."""
    paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in ("png", "pdf")]
    for path in paths:
        figure.savefig(path, dpi=200)
    return paths

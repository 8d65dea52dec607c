"""Learning curves: one panel for each environment, one line and band for each setting."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxdqn.analysis import stats
from jaxdqn.analysis.comparison import Group, curves
from jaxdqn.store.text import printable

_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#999999",
)  # Okabe-Ito
_DASHES = ("-", "--", ":", "-.")
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def draw_curves(groups: Sequence[Group], metric: str, stem: Path) -> list[Path]:
    """Writes `stem`.png and `stem`.pdf."""
    envs, settings = (list(dict.fromkeys(getattr(group, name) for group in groups)) for name in ("env", "setting"))
    across = min(len(envs), 3)
    down = -(-len(envs) // across)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(1.6 + 3.2 * across, 0.3 + 2.7 * down), layout="constrained")
        panels = {env: figure.add_subplot(down, across, i + 1) for i, env in enumerate(envs)}
        lines = {}
        for group, table in zip(groups, curves(groups, metric), strict=True):
            if table.empty:
                continue
            index, axes = settings.index(group.setting), panels[group.env]
            colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index // len(_COLOURS) % len(_DASHES)]
            middle, low, high = stats.pooled_iqm([table.to_numpy()], resamples=500)
            marker = "o" if len(table) == 1 else None
            (lines[group.setting],) = axes.plot(table.index, middle, dashes, color=colour, linewidth=1.4, marker=marker)
            axes.fill_between(table.index, low, high, color=colour, alpha=0.18, linewidth=0)
        for i, (env, axes) in enumerate(panels.items()):
            axes.set(title=printable(env), xlabel="Environment steps", xlim=(0, None))
            axes.set_ylabel(
                "" if i % across else f"{printable(metric).replace('_', ' ').capitalize()} (IQM, 95% interval)"
            )
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if len(settings) > 1 and lines:
            names = [printable(name) for name in lines]
            columns = max(1, min(len(names), int(figure.get_figwidth() * 13 // (max(map(len, names)) + 8))))
            # Labels are set afterwards, since a legend would drop one that starts with an underscore.
            legend = figure.legend(
                lines.values(),
                ["-"] * len(names),
                loc="upper center",
                bbox_to_anchor=(0.5, 0),
                ncols=columns,
                frameon=False,
            )
            for text, name in zip(legend.get_texts(), names, strict=True):
                text.set_text(name)
        paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in ("png", "pdf")]
        stem.parent.mkdir(parents=True, exist_ok=True)
        for path in paths:
            figure.savefig(path, dpi=200, bbox_inches="tight")
    return paths

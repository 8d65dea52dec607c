"""The speed chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

_SIDES = {
    "baseline": ("scan + flashbax", "#0072b2"),
    "rejax": ("rejax", "#e69f00"),
    "sb3": ("Stable-Baselines3", "#009e73"),
}


def draw(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    curves = results.get("curves", {})
    grid = figure.add_gridspec(3, 5)
    bars = figure.add_subplot(grid[:, :3] if curves else grid[:, :])
    height, ticks, handles = 0.0, {}, {}
    for name, row in results.items():
        if not (isinstance(row, dict) and len(row.get("sides", ())) > 1):
            continue
        top = height
        for side in (side for side in _SIDES if side in row["sides"]):
            ratio, (label, colour) = row["sides"][side]["speedup"], _SIDES[side]
            handles[label] = bars.barh(height, ratio["median"], 0.9, color=colour)
            bars.plot([ratio["low"], ratio["high"]], [height] * 2, color="black", linewidth=0.8)
            bars.annotate(
                f"{ratio['median']:.1f}×",
                (ratio["high"], height),
                (4, 0),
                textcoords="offset points",
                va="center",
                size=8,
            )
            height += 1
        ticks[name], height = (top + height - 1) / 2, height + 0.5
    bars.set_yticks(list(ticks.values()), list(ticks))
    bars.axvline(1, color="grey", linewidth=0.8)
    bars.invert_yaxis()
    bars.margins(x=0.1)
    bars.set(xlabel="jaxdqn's speed as a multiple of each (median and range)", title=results["hardware"])
    if handles:
        bars.legend(handles.values(), handles, frameon=False, loc="center right", fontsize=8)
    for index, (name, points) in enumerate(curves.items()):
        axes = figure.add_subplot(grid[index, 3:])
        axes.plot(list(map(int, points)), list(points.values()), "o-", color="#0072b2", markersize=4)
        axes.set(xscale="log", xlabel=name, ylabel="steps/s", ylim=(0, 1.15 * max(points.values())))
        axes.set_xticks(list(map(int, points)), [f"{int(x):,}" for x in points])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)

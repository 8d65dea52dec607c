"""Score, updates and time against the number of environments, with everything else at its default."""

import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

import jaxdqn
from jaxdqn.analysis import stats

WIDTHS = (16, 256, 1024, 4096, 16_384)
TASKS = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
_COLOURS = {"dqn": "#0072b2", "pqn": "#e69f00"}


def steps_for(width: int) -> int:
    return max(500_000, 1250 * width)


def measure(env: str, agent: str, width: int, steps: int, seeds: range) -> pd.DataFrame:
    """A row for each seed. `cpu_seconds` is their mean, from the first logged row on, which leaves out compiling."""
    times: list[float] = []
    settings = {"agent": agent, "eval.episodes": 100, "eval.every_steps": "100%", "checkpoint.final": False}
    with tempfile.TemporaryDirectory() as out:
        summary = jaxdqn.run(
            jaxdqn.Trainer(env, num_envs=width, steps=steps),
            overrides=settings,
            seeds=seeds,
            out=out,
            callbacks=[lambda _: times.append(time.process_time())],
            quiet=True,
        ).summary
    about: dict[str, Any] = {"config": f"{agent} × {width}", "env": env, "agent": agent, "num_envs": width}
    table = summary.assign(**about, cpu_seconds=(times[-1] - times[0]) / len(seeds))
    return table[[*about, "seed", "step", "updates", "cpu_seconds", "status", "eval_return"]]


def draw(table: pd.DataFrame, path: Path) -> None:
    """Each task's IQM with its seeds, and then the time and the updates that CartPole took."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    panels = figure.subplot_mosaic([[task for task in TASKS for _ in range(2)], ["cpu_seconds"] * 3 + ["updates"] * 3])
    for (env, agent), rows in table[table.env.isin(TASKS)].groupby(["env", "agent"]):
        style = {"color": _COLOURS[agent], "label": agent.upper(), "marker": "o", "markersize": 4}
        by_width = rows.groupby("num_envs")
        panels[env].plot(by_width.eval_return.agg(lambda x: stats.iqm(x.to_numpy(float))), **style)
        panels[env].scatter(rows.num_envs, rows.eval_return, s=8, alpha=0.35, color=_COLOURS[agent], linewidths=0)
        panels[env].set(title=env, ylabel="final return")
        for cost in ("cpu_seconds", "updates") if env == TASKS[0] else ():
            panels[cost].plot(by_width[cost].mean(), **style)
    panels["cpu_seconds"].set(title=f"Time for a seed of {TASKS[0]}", ylabel="CPU seconds", ylim=0)
    panels["updates"].set(title="Updates in a run", ylim=0)
    for panel in panels.values():
        panel.set(xscale="log", xlabel="environments")
        panel.set_xticks(WIDTHS, [f"{width // 1024}k" if width > 1000 else str(width) for width in WIDTHS])
        panel.minorticks_off()
        panel.spines[["top", "right"]].set_visible(False)
    panels["updates"].legend(frameon=False)
    figure.savefig(path, dpi=150)

"""Results arranged for comparison: each setting's seeds, on each environment."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxdqn.errors import InputError, suggest
from jaxdqn.objects.dotted import flatten, is_under
from jaxdqn.objects.naming import UNNAMED
from jaxdqn.saved.results import Result
from jaxdqn.store.manifest import StoredPoint
from jaxdqn.store.text import label, setting_names, shortened


@dataclasses.dataclass(frozen=True)
class Entry:
    """What a report shows of one setting on one environment, whether ours or a peer's."""

    env: str
    setting: str
    scores: np.ndarray  # [seeds] final returns
    steps: int | None
    curve: pd.DataFrame | None = None  # [steps, seeds]
    diverged: int = 0
    unfinished: int = 0
    is_peer: bool = False  # its curve, if it has one, is of returns


@dataclasses.dataclass
class Group:
    """The seeds of one setting on one environment."""

    setting: str
    env: str
    result: Result
    runs: list[int]

    @property
    def diverged_runs(self) -> list[int]:
        return [run for run in self.runs if self.result.manifest.runs[run].status == "diverged"]

    @property
    def diverged(self) -> int:
        return len(self.diverged_runs)

    @property
    def unfinished(self) -> int:
        return sum(not self.result.manifest.is_done(run) for run in self.runs)

    @functools.cached_property
    def steps(self) -> int:
        """The `steps` that is scored: the length that the most runs have finished, and the longest in a tie.

        Runs can have finished different lengths while they are being extended.
        """
        finished = Counter(steps for run in self.runs for steps in self.result.manifest.runs[run].scores)
        asked = self.result.manifest.steps(self.runs[0])
        return max(finished, key=lambda steps: (finished[steps], steps), default=asked)


_TASK = ("env.id", "env.params", "env.options")
"""These settings change what a return means, so a report treats each of their values as another environment."""


def _env_names(settings: Sequence[StoredPoint]) -> list[str]:
    """Each setting's `env.id`, followed by the parameters that distinguish it from others with that id."""
    ids = [re.sub(f"^{UNNAMED}(.*)>$", r"\1", str(label(setting.values["env"]["id"]))) for setting in settings]
    tasks = [{k: str(label(v)) for k, v in flatten(s.values).items() if is_under(k, _TASK)} for s in settings]
    seen: dict[tuple[str, str], Counter[str]] = {}
    for name, task in zip(ids, tasks, strict=True):
        for key, value in task.items():
            seen.setdefault((name, key), Counter())[value] += 1
    totals = Counter(ids)
    return [
        " ".join([name, *(f"{k.split('.', 2)[-1]}={v}" for k, v in task.items() if seen[name, k][v] < totals[name])])
        for name, task in zip(ids, tasks, strict=True)
    ]


def groups_of(results: Sequence[Result]) -> list[Group]:
    names = [result.path.resolve().name for result in results]
    names = names if len(set(names)) == len(names) else [str(result.path) for result in results]
    members: dict[tuple[int, int], list[int]] = {}  # by result and setting
    for source, result in enumerate(results):
        for run in result.runs:
            members.setdefault((source, result.manifest.runs[run].setting), []).append(run)
    settings = [results[source].manifest.settings[index] for source, index in members]
    envs, sources = shortened(_env_names(settings)), [source for source, _ in members]
    swept = [{key: x for key, x in setting.labels.items() if not is_under(key, _TASK)} for setting in settings]
    given = [setting.values["name"] for setting in settings]
    described = setting_names(list(zip(given, swept, strict=True)), among=list(zip(sources, envs, strict=True)))
    groups = []
    for source, runs, env, name in zip(sources, members.values(), envs, described, strict=True):
        name = f"{names[source]} {name}".rstrip() if len(results) > 1 or not name else name
        groups.append(Group(name, env, results[source], runs))
    return groups


def final_scores(group: Group) -> np.ndarray:
    """The final returns [seeds] of a group's finished runs, with NaN for a run that diverged."""
    runs = [group.result.manifest.runs[run] for run in group.runs]
    scored = [run for run in runs if group.steps in run.scores or run.status == "diverged"]
    return np.array([run.scores.get(group.steps, np.nan) for run in scored], float)


def _floors(groups: Sequence[Group], lows: Mapping[str, float] | None) -> list[float]:
    """For each group, the score that a diverged run gets: the lowest return logged on its environment.

    With a reference, it is the lower of `lows` and the group's own lowest return, so other settings do not affect it.
    It is NaN where no run diverged, or nothing was logged.
    """

    def lowest(group: Group) -> float:
        rows = group.result.metrics.reindex(columns=["run", "eval_return", "episode_return"])
        return rows[rows.run.isin(group.runs)].drop(columns="run").astype(float).min().min()

    if lows:
        return [np.fmin(lows[group.env], lowest(group)) if group.diverged else np.nan for group in groups]
    envs_with_divergence = {group.env for group in groups if group.diverged}
    floors = {
        env: pd.Series([lowest(group) for group in groups if group.env == env]).min() for env in envs_with_divergence
    }
    return [floors.get(group.env, np.nan) for group in groups]


def curve_of(group: Group, metric: str) -> pd.DataFrame:
    """A group's `metric` as a table [steps, runs]. A gap repeats the run's last value, unless the run diverged."""
    rows = group.result.metrics.reindex(columns=["run", "step", metric])
    rows = rows[rows.run.isin(group.runs)]
    # Some runs may be part way through an extension. The curve ends where the scores are taken.
    rows = rows[~(rows.step > rows.step[rows.step >= group.steps].min())]
    table = rows.pivot(index="step", columns="run", values=metric).astype(float)
    table = table.reindex(columns=sorted({*table.columns, *group.diverged_runs}))  # one may end before its first row

    # While training goes on, a curve has the runs that are furthest along.
    reached = rows.groupby("run").step.max().reindex(table.columns)
    has_diverged = table.columns.isin(group.diverged_runs)
    diverged = table.columns[has_diverged]
    table = table.loc[:, has_diverged | (reached == reached.max())].dropna(how="all")

    filled = table.ffill()
    filled[diverged] = table[diverged]
    return filled.dropna(subset=filled.columns.difference(diverged))


def entries_of(
    groups: Sequence[Group], metric: str | None = None, lows: Mapping[str, float] | None = None
) -> list[Entry]:
    """Builds an entry for each group, with a curve if `metric` is given. `lows` are a reference's, by environment."""
    known = {name for group in groups for name in group.result.metrics.loc[:, "step":].columns[1:]} if metric else {}
    if known and metric not in known:
        raise InputError(f"no metric is called {metric!r}. {suggest(metric, sorted(known))}")
    entries = []
    for group, floor in zip(groups, _floors(groups, lows), strict=True):
        scores = pd.Series(final_scores(group)).fillna(floor).dropna().to_numpy()
        curve = curve_of(group, metric).fillna(floor if metric.endswith("_return") else np.nan) if metric else None
        entries.append(Entry(group.env, group.setting, scores, group.steps, curve, group.diverged, group.unfinished))
    return entries

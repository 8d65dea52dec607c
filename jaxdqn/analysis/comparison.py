"""Results arranged for comparison: each setting's seeds, on each environment."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxdqn.analysis import stats
from jaxdqn.analysis.results import Result
from jaxdqn.errors import InputError, suggest
from jaxdqn.naming import UNNAMED
from jaxdqn.settings import flatten, is_under
from jaxdqn.store.manifest import StoredPoint
from jaxdqn.store.text import label

MAX_PAIRED = 8
"""With more settings than this, only the best is compared with the others."""


@dataclasses.dataclass
class Group:
    """The seeds of one setting on one environment."""

    setting: str
    env: str
    result: Result
    runs: list[int]

    @property
    def diverged(self) -> int:
        return sum(self.result.manifest.runs[run].status == "diverged" for run in self.runs)

    @property
    def unfinished(self) -> int:
        return sum(not self.result.manifest.is_done(run) for run in self.runs)

    @functools.cached_property
    def steps(self) -> int:
        """The length that is scored: the longest of those that the most runs have finished, as an extension goes on."""
        finished = Counter(steps for run in self.runs for steps in self.result.manifest.runs[run].scores)
        asked = self.result.manifest.steps(self.runs[0])
        return max(finished, key=lambda steps: (finished[steps], steps), default=asked)


_TASK = ("env.id", "env.params", "env.options")
"""These change what a return means, so they make another environment rather than another setting."""


def _env_names(settings: Sequence[StoredPoint]) -> list[str]:
    """Each setting's `env.id`, followed by whatever tells it from the other environments of that id."""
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
    rows = list(zip(members, settings, _env_names(settings), strict=True))
    uses = Counter((source, setting.values["name"], env) for (source, _), setting, env in rows)
    groups = []
    for (source, index), setting, env in rows:
        labels, given = setting.labels.items(), setting.values["name"]
        swept = [f"{k.removeprefix('agent.')}={value}" for k, value in labels if k != "name" and not is_under(k, _TASK)]
        swept = swept if not given else [given] if uses[source, given, env] == 1 else [given, *swept]
        parts = [names[source], *swept] if len(results) > 1 or not swept else swept
        groups.append(Group(" ".join(parts), env, results[source], members[source, index]))
    return groups


def final_scores(groups: Sequence[Group]) -> list[np.ndarray]:
    """Each group's finished runs' returns. A diverged run counts as the lowest seen on its environment."""
    scores = []
    for group in groups:
        runs = [group.result.manifest.runs[run] for run in group.runs]
        scored = [run for run in runs if group.steps in run.scores or run.status == "diverged"]
        scores.append(np.array([run.scores.get(group.steps, np.nan) for run in scored], float))
    return _floored(groups, scores)


def _floored(groups: Sequence[Group], scores: list[np.ndarray]) -> list[np.ndarray]:
    """Puts the lowest return logged on each environment in place of NaN."""

    def lowest(group: Group) -> float:
        rows = group.result.metrics.reindex(columns=["run", "eval_return", "episode_return"])
        return rows[rows.run.isin(group.runs)].drop(columns="run").astype(float).min().min()

    harmed = {group.env for group in groups if group.diverged}
    floors = {env: pd.Series([lowest(group) for group in groups if group.env == env]).min() for env in harmed}
    return [np.where(np.isnan(own), floors.get(g.env, np.nan), own) for g, own in zip(groups, scores, strict=True)]


def curves(groups: Sequence[Group], metric: str) -> list[pd.DataFrame]:
    """For each group, [steps, runs]. A gap repeats the run's last value, and a diverged run's return is floored."""
    known = {name for group in groups for name in group.result.metrics.loc[:, "step":].columns[1:]}
    if known and metric not in known:
        raise InputError(f"no metric is called {metric!r}. {suggest(metric, sorted(known))}")
    tables, arrays = [], []
    for group in groups:
        rows = group.result.metrics.reindex(columns=["run", "step", metric])
        rows = rows[rows.run.isin(group.runs)]
        # Some runs may be part way through an extension. The curve ends where the scores are taken.
        rows = rows[~(rows.step > rows.step[rows.step >= group.steps].min())]
        table = rows.pivot(index="step", columns="run", values=metric).astype(float)
        # While training goes on, a curve has the runs that are furthest along.
        reached = rows.groupby("run").step.max().reindex(table.columns)
        failed = np.array([group.result.manifest.runs[run].status == "diverged" for run in table.columns], bool)
        table, diverged = table.loc[:, failed | (reached == reached.max())].dropna(how="all"), table.columns[failed]
        filled = table.ffill()
        filled[diverged] = table[diverged]
        tables.append(filled.dropna(subset=filled.columns.difference(diverged)))
        arrays.append(tables[-1].to_numpy(copy=True))
    if metric.endswith("_return"):
        arrays = _floored(groups, arrays)
    return [pd.DataFrame(array, table.index) for array, table in zip(arrays, tables, strict=True)]


def score_table(groups: Sequence[Group]) -> pd.DataFrame:
    rows = []
    for group, scores in zip(groups, final_scores(groups), strict=True):
        estimate = stats.pooled_iqm([scores]) if len(scores) else stats.Estimate(np.nan, np.nan, np.nan)
        counts = {
            "seeds": len(scores),
            "diverged": group.diverged,
            "unfinished": group.unfinished,
        }
        rows.append(
            {"env": group.env, "setting": group.setting, "steps": group.steps, **counts, **_columns("iqm", estimate)}
        )
    return pd.DataFrame(rows)


def _columns(name: str, estimate: stats.Estimate) -> dict[str, float]:
    return dict(zip((name, "low", "high"), map(float, estimate), strict=True))


def _by_setting(groups: Sequence[Group]) -> dict[str, dict[str, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = {}
    for group, scores in zip(groups, final_scores(groups), strict=True):
        if len(scores):
            found.setdefault(group.setting, {})[group.env] = scores
    return found


def _normalised(settings: dict[str, dict[str, np.ndarray]]) -> dict[str, list[np.ndarray]]:
    """The settings that ran on every environment, with each one's runs scaled to span 0 to 1."""
    envs = list(Counter(env for scores in settings.values() for env in scores))
    pooled = {env: np.concatenate([scores[env] for scores in settings.values() if env in scores]) for env in envs}
    return {
        name: [(scores[env] - pooled[env].min()) / (np.ptp(pooled[env]) or 1) for env in envs]
        for name, scores in settings.items()
        if len(scores) == len(envs)
    }


def aggregate_table(groups: Sequence[Group]) -> pd.DataFrame:
    """Empty unless there are several environments."""
    complete = {name: strata for name, strata in _normalised(_by_setting(groups)).items() if len(strata) > 1}
    return pd.DataFrame(
        {"setting": name, **_columns("normalised_iqm", stats.pooled_iqm(s))} for name, s in complete.items()
    )


def pair_table(groups: Sequence[Group]) -> pd.DataFrame:
    settings = _by_setting(groups)
    rank = {name: float(stats.iqm(np.concatenate(strata))) for name, strata in _normalised(settings).items()}
    names = sorted(settings, key=lambda name: -rank.get(name, -1))
    rows = []
    for index, first in enumerate(names if len(names) <= MAX_PAIRED else names[:1]):
        for second in names[index + 1 :]:
            if envs := [env for env in settings[first] if env in settings[second]]:
                estimate = stats.probability_of_improvement(
                    *([settings[name][env] for env in envs] for name in (first, second))
                )
                rows.append({"setting": first, "beats": second, **_columns("probability", estimate)})
    return pd.DataFrame(rows)

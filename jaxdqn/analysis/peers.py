"""Reads other agents' results from a long table (a row for each score) or a wide one (as a paper prints it)."""

import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdqn.analysis.comparison import Entry
from jaxdqn.analysis.matching import ENV_TITLES, matching, names_a_game, warn_of_near_misses
from jaxdqn.errors import suggest
from jaxdqn.store.sheets import Cell, File, Line, Sheet, plain, read_sheet
from jaxdqn.store.text import printable

_KEYS = {
    "env": ENV_TITLES,
    "agent": ("agent", "setting", "algorithm", "algo", "method", "model", "config", "name"),
    "seed": ("seed", "run"),
    "step": ("step", "steps", "globalstep", "timestep", "timesteps"),
}
_SCORE = ("score", "return", "evalreturn", "finalreturn", "episodereturn", "episodicreturn")
_LONE_SCORE = ("reward", "mean", "iqm", "value", "result")  # beside other columns, these could be a summary of them
_REMARK = re.compile(r"|std(dev|err)?|sd|sem?|ci\d*|err(or)?|notes?|comments?|source|n|seeds")
_ENV_WORD = re.compile(r"^(env|gym|game|task|level|domain)")
_SUMMARY_WORD = "(mean|average|avg|median|iqm|std|sd|total|sum|all|overall|min|max)s?"
_FILLER_WORD = "(grand|sub|of|over|across|the|score|return|reward|value|agent|method|seed|run|dev)s?"
_SUMMARY = re.compile(f"({_FILLER_WORD})*{_SUMMARY_WORD}({_SUMMARY_WORD}|{_FILLER_WORD})*")  # as "Mean of all agents"
_STATISTIC = re.compile(  # as "DQN std"
    r".*[ _(-](std\.?[ _]?(dev|err)?|standard deviation|sd|sem|se|ci\d*|err|error)\.?\)?", re.IGNORECASE
)

_MAX_CURVE_POINTS = 200


class _Layout(NamedTuple):
    keys: dict[str, int]  # the columns that give a row's env, agent, seed and step
    scores: dict[int, dict[str, str]]  # for each column of scores, the env or agent that its title names
    unknown: list[int]  # the columns that are not keys, scores or remarks


class _Record(NamedTuple):
    env: str
    agent: str
    seed: str
    score: Cell


def _check_other_games(sheet: Sheet, column: int, envs: Sequence[str]) -> None:
    """Refuses a column of unknown meaning that seems to name environments, unless it names only the report's."""
    title, cells = sheet.header[column], {line.cells[column] for line in sheet.lines} - {""}
    others = sorted(cells - matching(envs, cells, sheet.path).keys())
    has_env_title = _ENV_WORD.search(plain(title))
    for name in others:
        if (has_env_title and any(map(str.isalpha, name))) or names_a_game(name, envs):
            raise sheet.refusal(f"{name!r} may be an environment. If it is, call the column {title!r} env.")


def _layout(sheet: Sheet, envs: Sequence[str]) -> _Layout:
    keys = {key: column for key, titles in _KEYS.items() if (column := sheet.column(*titles)) is not None}
    titles = {i: x for i, x in enumerate(sheet.header) if i not in keys.values() and not _REMARK.fullmatch(plain(x))}
    score = sheet.column(*_SCORE, *(_LONE_SCORE if len(titles) == 1 else ()))
    named = matching(envs, titles.values(), sheet.path)
    if score is not None:
        if "env" not in keys and len(envs) > 1:
            raise sheet.refusal("needs a column called env, since the report has several.")
        unknown = [i for i in titles if i != score]
        for column in unknown if "env" not in keys else ():
            _check_other_games(sheet, column, envs)
        return _Layout(keys, {score: {}}, unknown)

    across, down = ("env", "agent") if named else ("agent", "env")
    if across in keys:
        raise sheet.refusal(f"needs a column called score. It has {', '.join(sheet.header)[:200]}.")
    if down not in keys and 0 not in keys.values() and sheet.header[0] not in named:
        keys, titles = keys | {down: 0}, {i: title for i, title in titles.items() if i}
    if len(set(titles.values())) < len(titles):
        raise sheet.refusal(f"needs one header row, with a different {across} in each column.")
    return _Layout(keys, {i: {across: title} for i, title in titles.items()}, [])


def _named_lines(sheet: Sheet, keys: dict[str, int]) -> Iterator[tuple[Line, dict[str, str]]]:
    """Yields each line with its keys, and skips rows that summarise the seeds.

    An empty key is filled from above, since a spreadsheet saves a merged cell's text in its first row only.
    """
    merged = [key for key in keys if key != "step" and (key != "seed" or "step" in keys)]
    above: dict[str, str] = {}
    for line in sheet.lines:
        filled = {key: line.cells[column] for key, column in keys.items() if line.cells[column]}
        if keys and not filled:
            raise sheet.refusal(f"this row names no {' or '.join(keys)}. Fill it in, or delete it.", line)
        if not _SUMMARY.fullmatch(plain(filled.get("seed", ""))):
            above = {key: text for key, text in above.items() if key in merged} | filled
            yield line, above


def _spelling(agent: str) -> str:
    """Normalises an agent's name, ignoring case and a final full stop. Other punctuation counts, as in DQN+."""
    return unicodedata.normalize("NFKC", agent).casefold().rstrip(".")


def _check_agent(sheet: Sheet, layout: _Layout, rows: pd.DataFrame, envs: Sequence[str]) -> None:
    """Refuses an agent whose name suggests that its `rows` are something else."""
    agent, line = rows.agent.iloc[0], rows.cell.iloc[0].line
    is_in_table = "agent" in layout.keys or any("agent" in keys for keys in layout.scores.values())
    if is_in_table and (_SUMMARY.fullmatch(plain(agent)) or _STATISTIC.fullmatch(agent)):
        reason = f"{agent!r} may sum up other scores, and not be an agent. Delete it, or give it another name."
        raise sheet.refusal(reason, line if "agent" in layout.keys else None)
    if is_in_table and "env" not in layout.keys and names_a_game(agent, envs):
        raise sheet.refusal(f"{agent!r} is an environment, where an agent is expected. Call its column env.", line)


def _check_seeds(sheet: Sheet, layout: _Layout, rows: pd.DataFrame) -> None:
    """Refuses the rows of one agent on one environment unless they differ only by seed and step."""
    lines = [cell.line for cell in rows.cell]
    varying = [sheet.header[i] for i in layout.unknown if len({line.cells[i] for line in lines}) > 1]
    advice = (
        f" If {varying[0]!r} tells them apart, call it env, agent, seed or step; or else delete it." if varying else ""
    )
    repeated = (rows.duplicated(["seed", "step"]) & (rows.seed != "")).to_numpy()
    if repeated.any():
        raise sheet.refusal(f"this seed of {rows.agent.iloc[0]} already has a score.{advice}", lines[repeated.argmax()])
    if varying and "seed" not in layout.keys:
        raise sheet.refusal(f"{rows.agent.iloc[0]} has several rows, which may not be seeds.{advice}", lines[1])
    if rows.step.isna().any() and rows.step.notna().any():
        raise sheet.refusal("this row has no step, and others do.", lines[rows.step.isna().argmax()])


def _entry(env: str, agent: str, rows: pd.DataFrame) -> Entry:
    """Builds a peer's entry from each seed's last score. If no seeds are named, each row at a step counts as a seed."""
    if rows.step.isna().any():
        return Entry(env, agent, rows.score.to_numpy(), None, is_peer=True)
    seeds = rows.seed.where(rows.seed != "", rows.groupby("step").cumcount().astype(str))
    by_seed = rows.assign(seed=seeds).sort_values("step").groupby("seed")
    curve = None
    if by_seed.size().max() > 1:
        steps = np.unique(rows.step[rows.step >= by_seed.step.first().max()])
        steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MAX_CURVE_POINTS).astype(int))]
        curve = pd.DataFrame(
            {seed: group.set_index("step").score.reindex(steps, method="ffill") for seed, group in by_seed}
        )
    return Entry(env, agent, by_seed.score.last().to_numpy(), int(rows.step.max()), curve, is_peer=True)


def read_peers(file: File, envs: Sequence[str]) -> list[Entry]:
    """Reads the results on `envs` from a file of peers' scores."""
    sheet = read_sheet(Path(file).expanduser())
    layout, unnamed = _layout(sheet, envs), {"env": envs[0], "agent": sheet.path.stem, "seed": ""}
    records = []
    for line, names in _named_lines(sheet, layout.keys):
        for column, from_title in layout.scores.items():
            if "env" in layout.keys and "env" not in names:  # such as a row of units
                if sheet.has_numbers(line, [column]):
                    raise sheet.refusal("this row names no env. Fill it in, or delete it.", line)
                continue
            keys = unnamed | names | from_title
            records.append(_Record(keys["env"], keys["agent"], keys["seed"], Cell(line, column)))

    listed = list(dict.fromkeys(record.env for record in records))
    meant = matching(envs, listed, file)
    missing = [env for env in envs if not any(env in matched for matched in meant.values())]
    spare = [name for name in listed if name not in meant]
    if not meant or (missing and spare):
        reason = f"has no results on {missing[0]}. {suggest(missing[0], spare[:200])}"
        if not meant:
            raise sheet.refusal(reason)
        warnings.warn(printable(f"{file} {reason}"), stacklevel=4)

    warn_of_near_misses(envs, spare, file)

    records = [record._replace(env=env) for record in records for env in meant.get(record.env, ())]
    table = pd.DataFrame(records, columns=["env", "agent", "seed", "cell"])
    table["agent"] = table.agent.groupby(table.agent.map(_spelling)).transform("first")
    table["score"] = sheet.numbers(table.cell)
    table = table.dropna(subset="score")
    has_steps = "step" in layout.keys
    table["step"] = sheet.counts(Cell(x.line, layout.keys["step"]) for x in table.cell) if has_steps else np.nan
    entries = []
    for (env, agent), rows in table.groupby(["env", "agent"], sort=False):
        _check_agent(sheet, layout, rows, envs)
        _check_seeds(sheet, layout, rows)
        entries.append(_entry(env, agent, rows))
    return entries

"""Numbers from elsewhere: the returns that scores are normalised by, and other agents' results."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxdqn.analysis.comparison import Entry
from jaxdqn.analysis.sheets import Cell, Line, Sheet, plain, read_sheet
from jaxdqn.analysis.summaries import Scales
from jaxdqn.errors import InputError, bad_value, suggest

File = str | os.PathLike[str]

_ENV = ("env", "envid", "environment", "game", "task")
_SETTING = ("setting", "agent", "algorithm", "algo", "method", "config", "name")
_SCORE = ("score", "return", "evalreturn", "finalreturn", "episodereturn", "episodicreturn")
_LOW = ("low", "random", "min", "minimum", "worst")
_HIGH = ("high", "human", "max", "maximum", "best", "optimal", "expert", "reference")

_MOST_POINTS = 200  # of a peer's curve


def _matching(envs: Sequence[str], names: Iterable[str]) -> dict[str, list[str]]:
    """For each of `envs` that has any, the `names` that stand for it: whole, or else without its suite or version."""
    by_plain: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        by_plain.setdefault(plain(name), []).append(name)
    found = {}
    for env in envs:
        unprefixed = re.sub(r"^(\w+:)?(ALE/)?", "", env)
        bare = re.sub(r"(NoFrameskip)?-(v\d+|MinAtar|bsuite|misc)$", "", unprefixed)
        forms = [env] if " " in env else [env, unprefixed, bare]  # with parameters in its name, only exactly that
        spelled = next((by_plain[plain(form)] for form in forms if plain(form) in by_plain), [])
        found[env] = [name for name in spelled if " " not in env or name.split() == env.split()]
    return {env: spelled for env, spelled in found.items() if spelled}


def _reference_columns(sheet: Sheet) -> tuple[int, int | None, int]:
    """Of the environment, the return that is 0, and that which is 1."""
    env, low, high = sheet.column(*_ENV) or 0, sheet.column(*_LOW), sheet.column(*_HIGH)
    others = [index for index in range(len(sheet.header)) if index not in (env, low, high)]
    if high is None and len(others) == 1:
        high = others.pop()
    if high is None or (low is None and others):
        raise sheet.refusal(f"expected the columns env, low and high, not {', '.join(sheet.header)[:200]}.")
    return env, low, high


def _reference_rows(path: Path, envs: Sequence[str]) -> dict[str, tuple[float, float]]:
    sheet = read_sheet(path)
    env, low, high = _reference_columns(sheet)
    wanted = {name for names in _matching(envs, (line.cells[env] for line in sheet.lines)).values() for name in names}
    # The rows of other environments help to show the decimal mark, if they are numbers at all.
    lines = [line for line in sheet.lines if line.cells[env] in wanted or _is_numeric(line, low, high)]
    ends = [high] if low is None else [low, high]
    numbers = np.reshape(sheet.numbers(Cell(line, column) for line in lines for column in ends), (-1, len(ends)))
    rows: dict[str, tuple[float, float]] = {}
    by_plain: dict[str, tuple[float, float]] = {}
    for line, row in zip(lines, numbers.tolist(), strict=True):
        name, pair = line.cells[env], (0.0 if low is None else row[0], row[-1])
        if name in wanted and by_plain.setdefault(plain(name), pair) != pair and not np.isnan(pair).any():
            raise sheet.refusal(f"{name} is there twice, with different returns.", line)
        rows[name] = pair
    return rows


def _is_numeric(line: Line, *columns: int | None) -> bool:
    return all(re.fullmatch(r"-?\d+([.,]\d+)?", line.cells[column]) for column in columns if column is not None)


def read_reference(reference: File | Mapping[str, tuple[float, float]], envs: Sequence[str]) -> Scales:
    """It must have every one of `envs`, and may have others."""
    if isinstance(reference, Mapping):
        source, rows = "the reference", dict(reference)
    else:
        source, rows = str(reference), _reference_rows(Path(reference).expanduser(), envs)
    found, scales = _matching(envs, rows), {}
    for env in envs:
        if env not in found:
            raise InputError(f"{source} has no row for {env!r}. {suggest(env, list(rows)[:200])}")
        pair = rows[found[env][0]]
        if np.shape(pair) != (2,) or not all(map(math.isfinite, pair)) or pair[0] >= pair[1]:
            raise bad_value(f"{source}: {env}", pair, "expected a low return, and a higher one.")
        scales[env] = pair[0], pair[1]
    return scales


class _Record(NamedTuple):
    env: str
    setting: str
    seed: str
    score: Cell
    step: Cell | None = None


def _long_records(sheet: Sheet, score: int, envs: Sequence[str]) -> list[_Record]:
    """A row for each score."""
    env, setting = sheet.column(*_ENV), sheet.column(*_SETTING)
    seed, step = sheet.column("run", "seed"), sheet.column("step", "steps", "globalstep", "timestep", "timesteps")
    if env is None and len(envs) > 1:
        raise sheet.refusal("needs a column called env, since the report has several.")
    records, above = [], {env: "", setting: ""}
    for line in sheet.lines:
        # Merged cells are saved with their text in the first row alone.
        above = {column: "" if column is None else line.cells[column] or text for column, text in above.items()}
        names = envs[0] if env is None else above[env], above[setting] or sheet.path.stem
        at = None if step is None else Cell(line, step)
        records.append(_Record(*names, "" if seed is None else line.cells[seed], Cell(line, score), at))
    return records


def _wide_records(sheet: Sheet, envs: Sequence[str]) -> list[_Record]:
    """As papers print them: agents along one side, and environments along the other."""
    if _matching(envs, sheet.header):
        side = sheet.column(*_SETTING) or 0
        columns = [(index, title) for index, title in enumerate(sheet.header) if index != side]
        return [_Record(env, line.cells[side], "", Cell(line, i)) for line in sheet.lines for i, env in columns]
    side, seed = sheet.column(*_ENV) or 0, sheet.column("run", "seed")
    if sheet.column(*_SETTING) not in (None, side):
        raise sheet.refusal(f"needs a column called score. It has {', '.join(sheet.header)[:200]}.")
    columns = [(index, title) for index, title in enumerate(sheet.header) if index not in (side, seed) and title]
    return [_Record(line.cells[side], name, "", Cell(line, i)) for line in sheet.lines for i, name in columns]


def _entry(env: str, setting: str, rows: pd.DataFrame) -> Entry:
    """A seed's score is its last. With no seeds named, each row at a step is another."""
    if rows.step.isna().any():
        return Entry(env, setting, rows.score.to_numpy(), None, is_peer=True)
    seeds = rows.seed.where(rows.seed != "", rows.groupby("step").cumcount().astype(str))
    table = rows.assign(seed=seeds).pivot_table(index="step", columns="seed", values="score", sort=True)
    has_curve, filled = table.count().max() > 1, table.ffill()
    curve = filled.dropna()
    shown = np.unique(np.linspace(0, len(curve) - 1, _MOST_POINTS).astype(int))
    scores, steps = filled.iloc[-1].to_numpy(), int(table.index[-1])
    return Entry(env, setting, scores, steps, curve.iloc[shown] if has_curve else None, is_peer=True)


def read_peers(file: File, envs: Sequence[str]) -> list[Entry]:
    """Its results on `envs`."""
    sheet = read_sheet(Path(file).expanduser())
    score = sheet.column(*_SCORE)
    records = _wide_records(sheet, envs) if score is None else _long_records(sheet, score, envs)
    names = list(dict.fromkeys(record.env for record in records))
    found = _matching(envs, names)
    if not found:
        raise sheet.refusal(f"has no results on {', '.join(envs)[:200]}. {suggest(envs[0], names[:200])}")
    matched = {name for spelled in found.values() for name in spelled}
    if (missing := [env for env in envs if env not in found]) and (spare := [x for x in names if x not in matched]):
        warnings.warn(f"{file} has no results on {missing[0]}. {suggest(missing[0], spare[:200])}", stacklevel=4)

    records = [record for record in records if record.env in matched]
    table = pd.DataFrame([record[:3] for record in records], columns=["env", "setting", "seed"])
    table["score"] = sheet.numbers(record.score for record in records)
    steps = [record.step for record in records if record.step]
    table["step"] = sheet.counts(steps) if steps else np.nan
    table = table.dropna(subset="score")
    return [
        _entry(env, str(setting), rows)
        for env, spelled in found.items()
        for setting, rows in table[table.env.isin(spelled)].groupby("setting", sort=False)
    ]

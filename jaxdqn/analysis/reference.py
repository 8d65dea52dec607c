"""Reads the reference returns that scores are normalised by."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdqn.analysis.matching import ENV_TITLES, matching, warn_of_near_misses
from jaxdqn.analysis.summaries import Scales
from jaxdqn.errors import InputError, bad_value, suggest
from jaxdqn.store.sheets import Cell, File, Sheet, plain, read_sheet

_LOW = ("low", "random", "min", "worst")
_HIGH = ("high", "human", "max", "best", "optimal", "expert", "reference")


def _low_high_columns(sheet: Sheet, env: int) -> list[int]:
    """The columns [low, high] of the returns that normalise to 0 and 1, or only [high] if the sheet has no low."""
    titles = {index: plain(title) for index, title in enumerate(sheet.header) if index != env}
    low, high = ([i for i, title in titles.items() if title.startswith(words)] for words in (_LOW, _HIGH))
    others = [index for index in titles if index not in (*low, *high)]
    if not high and len(others) == 1:
        high, others = others, []
    if len(high) != 1 or len(low) > 1 or (others and not low):
        raise sheet.refusal(f"expected the columns env, low and high, not {', '.join(sheet.header)[:200]}.")
    return [*low, *high]


def _rows(sheet: Sheet, envs: Sequence[str]) -> dict[str, Any]:
    env = sheet.column(*ENV_TITLES) or 0
    ends, wanted = _low_high_columns(sheet, env), matching(envs, (line.cells[env] for line in sheet.lines), sheet.path)
    # The rows of other environments help to show the decimal mark, if they are numbers at all.
    lines = [line for line in sheet.lines if line.cells[env] in wanted or sheet.has_numbers(line, ends)]
    numbers = np.reshape(sheet.numbers(Cell(line, column) for line in lines for column in ends), (-1, len(ends)))
    rows, seen = {}, dict[str, Any]()
    for line, row in zip(lines, numbers.tolist(), strict=True):
        name, pair = line.cells[env], (0.0, *row)[-2:]
        if name in wanted and not np.array_equal(seen.setdefault(plain(name), pair), pair, equal_nan=True):
            raise sheet.refusal(f"{name} is there twice, with different returns.", line)
        rows[name] = pair
    return rows


def read_reference(reference: File | Scales, envs: Sequence[str]) -> Scales:
    """Returns (low, high) for each of `envs`. The reference must have all of them, and may have others."""
    if isinstance(reference, Mapping):
        source, rows = "the reference", dict(reference)
    else:
        source, rows = str(reference), _rows(read_sheet(Path(reference).expanduser()), envs)
    wanted = matching(envs, rows, source)
    scales = {env: rows[name] for name, meant in wanted.items() for env in meant}
    for env in envs:
        if env not in scales:
            raise InputError(f"{source} has no row for {env!r}. {suggest(env, list(rows)[:200])}")
        pair = scales[env]
        if np.shape(pair) != (2,) or not all(map(math.isfinite, pair)) or pair[0] >= pair[1]:
            raise bad_value(f"{source}: {env}", pair, "expected a low return, and a higher one.")
    warn_of_near_misses(envs, (name for name in rows if name not in wanted), source)
    return scales

"""Reads back metrics.csv for runs that have no sound journal. A spreadsheet may have saved the file."""

from pathlib import Path
from typing import Any

from jaxdqn.errors import InputError
from jaxdqn.store.sheets import Cell, Sheet, parse_sheet

_COUNTS = ("run", "step", "updates", "episodes", "eval_cut", "eval_episodes")
_NOT_FINITE = ("nan", "inf", "-inf")


def _rows(sheet: Sheet) -> list[dict[str, Any]]:
    header, lines = sheet.header, sheet.lines
    if not {"run", "step"} <= set(header):
        raise sheet.refusal("has no header with `run` and `step`.")
    if lines[-1].written < (lines[-2].written if len(lines) > 1 else len(header)):
        lines = lines[:-1]  # a killed process left the last line half written
    columns = [at for at, name in enumerate(header) if name == "run" or (name and at >= header.index("step"))]
    cells = [Cell(line, at) for line in lines for at in columns]
    for cell in cells:
        if not cell.text and header[cell.column] in ("run", "step"):
            raise sheet.refusal(f"{header[cell.column]} is empty.", cell.line)

    counts = [cell for cell in cells if cell.text and header[cell.column] in _COUNTS]
    others = [cell for cell in cells if cell.text not in ("", *_NOT_FINITE) and header[cell.column] not in _COUNTS]
    values = [
        *zip(counts, map(round, sheet.counts(counts)), strict=True),
        *zip(others, sheet.numbers(others), strict=True),
        *((cell, float(cell.text)) for cell in cells if cell.text in _NOT_FINITE),
    ]
    rows = {line.number: dict.fromkeys(header[at] for at in columns) for line in lines}
    for cell, value in values:
        rows[cell.line.number][header[cell.column]] = value
    return list(rows.values())


def table_rows(data: bytes, path: Path) -> list[dict[str, Any]]:
    """Parses metrics.csv into rows, each with `run` and the columns from `step` on."""
    try:
        sheet = parse_sheet(data, path, errors="replace")  # the columns that are read hold only numbers
        return _rows(sheet) if sheet.lines else []
    except InputError as error:
        advice = "It is the only record of these rows: mend it, or delete it to go on without them."
        raise InputError(f"{error} {advice}") from None

"""Parses a small CSV table of names and numbers, as people type it or a spreadsheet saves it."""

import csv
import dataclasses
import io
import itertools
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdqn.errors import InputError

File = str | os.PathLike[str]

MAX_BYTES = 32_000_000

_DELIMITERS = "\t;,"
_MISSING_VALUE = re.compile(r"|-+|–|—|#?n/?a|nan|none|null", re.IGNORECASE)
_SPREAD = re.compile(r"(±|\+/?-).*")  # as in "12.3 ± 0.4"


class Line(NamedTuple):
    number: int
    cells: list[str]
    written: int = 0  # how many cells the file has in this line, before any padding


class Cell(NamedTuple):
    line: Line
    column: int

    @property
    def text(self) -> str:
        return self.line.cells[self.column]


def plain(name: str) -> str:
    """Returns `name` without case, spaces and punctuation, for comparing names."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _number(text: str, point: str) -> float | None:
    """Parses `text` with `point` ("." or ",") as the decimal mark and the other between thousands, or returns None."""
    text = _SPREAD.sub("", unicodedata.normalize("NFKC", text)).strip().replace("−", "-").replace("–", "-")
    group, mark = f"[{',' if point == '.' else '.'} '’]", re.escape(point)
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+)"
    found = re.fullmatch(rf"([-+]?(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?)", text, re.ASCII)
    number = float(re.sub(group, "", text).replace(point, ".")) if found else math.inf
    return number if math.isfinite(number) else None


@dataclasses.dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    lines: list[Line]  # each as wide as the header
    delimiter: str

    def refusal(self, reason: str, line: Line | None = None) -> InputError:
        return InputError(f"{self.path}{f', line {line.number}' if line else ''}: {reason}")

    def column(self, *names: str) -> int | None:
        """The column index of the first of `names` that is in the header, or None."""
        titles = list(map(plain, self.header))
        name = next((name for name in names if name in titles), None)
        if name and titles.count(name) > 1:
            raise self.refusal(f"two columns are called {self.header[titles.index(name)]!r}.")
        return titles.index(name) if name else None

    def has_numbers(self, line: Line, columns: Iterable[int]) -> bool:
        return all(any(_number(line.cells[column], point) is not None for point in ".,") for column in columns)

    def numbers(self, cells: Iterable[Cell]) -> list[float]:
        """Parses `cells` as floats, with NaN for an empty cell. They must all use the same decimal mark."""
        texts = [("" if _MISSING_VALUE.fullmatch(cell.text) else cell.text, cell) for cell in cells]
        readings = {point: [_number(text, point) if text else math.nan for text, _ in texts] for point in ".,"}
        fitting = [point for point, numbers in readings.items() if None not in numbers]
        if not fitting:
            point = min(readings, key=lambda point: readings[point].count(None))
            neither = [i for i, pair in enumerate(zip(*readings.values(), strict=True)) if pair == (None, None)]
            cell = texts[neither[0] if neither else readings[point].index(None)][1]
            reason = "is not a number" if neither else f"does not have the others' decimal mark, {point!r}"
            raise self.refusal(f"{self.header[cell.column]} is {cell.text[:50]!r}, which {reason}.", cell.line)
        # Where commas are the decimal mark, a spreadsheet puts semicolons between cells.
        doubtful = "." if self.delimiter == ";" else ","
        if len(fitting) == 2 and (unclear := [cell for text, cell in texts if doubtful in text]):
            reason = (
                "may have decimals or thousands. Save the numbers with no mark between thousands, or one more decimal."
            )
            raise self.refusal(f"{unclear[0].text!r} {reason}", unclear[0].line)
        return readings["," if self.delimiter == ";" and "," in fitting else fitting[0]]  # type: ignore[return-value]

    def counts(self, cells: Iterable[Cell]) -> list[float]:
        """Parses step counts such as 1,000,000, 1e6 or 1.5M. A count is whole, which settles what "." and "," mean."""

        def count(cell: Cell) -> float:
            factor = {"k": 1e3, "m": 1e6, "b": 1e9}.get(cell.text[-1:].lower(), 1)
            numbers = (_number(cell.text[:-1] if factor > 1 else cell.text, point) for point in ".,")
            found = {round(x * factor, 3) for x in numbers if x is not None}
            whole = sorted(x for x in found if x % 1 == 0)
            if not whole or (len(whole) > 1 and factor > 1):
                reason = "which is not clearly a count of steps. Write it out, as 1500000."
                raise self.refusal(f"{self.header[cell.column]} is {cell.text[:50]!r}, {reason}", cell.line)
            return whole[-1]

        return [count(cell) if cell.text else math.nan for cell in cells]


def _tidied(cell: str) -> str:
    """Strips a cell of spaces, invisible characters, and the leading quote that keeps it from being a formula."""
    return re.sub(r"^'(?=[-=+@])", "", unicodedata.normalize("NFC", re.sub("[\u200b\ufeff]", "", cell)).strip())


def _lines(text: str, delimiter: str) -> list[Line]:
    """Splits `text` into lines of cells, skipping empty lines and comments."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines = (Line(reader.line_num, list(map(_tidied, cells))) for cells in reader)
    return [line for line in lines if any(line.cells) and not re.match(r"#+( |$)|sep=", line.cells[0])]


def _width(line: Line) -> int:
    return max(index for index, cell in enumerate(line.cells) if cell) + 1


def _without_titles(lines: Sequence[Line]) -> Sequence[Line]:
    """Drops any titles above the header. A title has one cell, or fewer cells than a line of words below it."""
    for index, (line, below) in enumerate(itertools.pairwise(lines)):
        is_words = all(_number(cell, point) is None for cell in below.cells for point in ".,")
        if _width(line) > 1 and not (is_words and _width(below) > _width(line)):
            return lines[index:]
    return []


def read_sheet(path: Path) -> Sheet:
    """Reads a table of reference or peer scores, and refuses one without rows."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB, the limit for a table.")
    sheet = parse_sheet(data, path)
    if not sheet.lines:
        raise InputError(f"{path} needs a header and some rows, with commas, semicolons or tabs between the cells.")
    return sheet


def parse_sheet(data: bytes, path: Path, errors: str = "strict") -> Sheet:
    """Parses CSV bytes, detecting the encoding and the delimiter. `errors` is as for `bytes.decode`."""
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError:
        raise InputError(f'{path} is not a CSV file in Unicode. Save it as "CSV UTF-8".') from None

    def fit(delimiter: str) -> int:
        """Counts the lines near the start of the file that `delimiter` splits."""
        return sum(len(line.cells) > 1 for line in _lines(text[:20_000], delimiter))

    try:
        delimiter = max(_DELIMITERS, key=fit)
        lines = _without_titles(_lines(text, delimiter))
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {error}.") from None
    if not lines:
        return Sheet(path, [], [], delimiter)
    header = lines[0].cells[: _width(lines[0])]
    sheet = Sheet(path, header, [], delimiter)
    for line in lines[1:]:
        if any(delimiter in cell.partition("\n")[2] for cell in line.cells):
            raise sheet.refusal("a cell that ends here has swallowed whole rows. Close its quotes.", line)
        if any(line.cells[len(header) :]):
            advice = f"Put quotes around any that has a {delimiter!r} in it."
            raise sheet.refusal(f"there are more cells than the header's {len(header)}. {advice}", line)
        cells = (line.cells + [""] * len(header))[: len(header)]
        if cells != header:  # the header repeats where files were concatenated
            sheet.lines.append(Line(line.number, cells, len(line.cells)))
    return sheet

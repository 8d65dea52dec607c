"""A small table of names and numbers, as people type it or a spreadsheet saves it."""

import csv
import dataclasses
import io
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdqn.errors import InputError

MAX_BYTES = 32_000_000

_DELIMITERS = "\t;,"
_NOTHING = re.compile(r"|-+|–|—|#?n/?a|nan|none|null", re.IGNORECASE)
_SPREAD = re.compile(r"\s*(±|\+/?-).*")  # as in "12.3 ± 0.4"


class Line(NamedTuple):
    number: int
    cells: list[str]


class Cell(NamedTuple):
    line: Line
    column: int

    @property
    def text(self) -> str:
        return self.line.cells[self.column]


def plain(name: str) -> str:
    """What is left of a name once case, spaces and punctuation are set aside."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _number(text: str, point: str) -> float | None:
    """With `point` as the decimal mark, and the other of the two between thousands. None if it cannot be read so."""
    text = _SPREAD.sub("", unicodedata.normalize("NFKC", text)).replace("−", "-").replace("–", "-")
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
        """Where the first of `names` that the header has is."""
        titles = list(map(plain, self.header))
        name = next((name for name in names if name in titles), None)
        if name and titles.count(name) > 1:
            raise self.refusal(f"two columns are called {self.header[titles.index(name)]!r}.")
        return titles.index(name) if name else None

    def numbers(self, cells: Iterable[Cell]) -> list[float]:
        """NaN for an empty cell. One decimal mark must fit all of them."""
        texts = [("" if _NOTHING.fullmatch(cell.text) else cell.text, cell) for cell in cells]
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
        """Of steps, such as 1,000,000 or 1e6 or 1M. A count has no decimals, so its marks are never in doubt."""

        def count(cell: Cell) -> float:
            text = unicodedata.normalize("NFKC", cell.text)
            if re.fullmatch(r"\d{1,3}([., '’]\d{3})+", text):
                return float(re.sub(r"\D", "", text))
            factor = {"k": 1e3, "m": 1e6, "b": 1e9}.get(text[-1:].lower(), 1)
            number = _number((text[:-1] if factor > 1 else text).strip().replace(",", "."), ".") if text else math.nan
            if number is None:
                raise self.refusal(
                    f"{self.header[cell.column]} is {cell.text[:50]!r}, which is not a count.", cell.line
                )
            return number * factor

        return list(map(count, cells))


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB, the limit for a table.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError(f'{path} is not a CSV file in Unicode. Save it as "CSV UTF-8".') from None


def _tidied(cell: str) -> str:
    """A quote in front is how a spreadsheet, and jaxdqn, keep a cell from being a formula."""
    return re.sub(r"^'(?=[-=+@])", "", cell.replace("\u200b", "").replace("\ufeff", "").strip())


def _lines(text: str, delimiter: str) -> list[Line]:
    """Without empty lines and comments."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines = (Line(reader.line_num, list(map(_tidied, cells))) for cells in reader)
    return [line for line in lines if any(line.cells) and not line.cells[0].startswith(("#", "sep="))]


def _from_header(lines: Sequence[Line]) -> Sequence[Line]:
    """A title above the table has one cell. The header of two columns may too, if its corner is empty."""
    is_header = (any(line.cells[1:]) for line in lines)
    return lines[next((index for index, found in enumerate(is_header) if found), len(lines)) :]


def read_sheet(path: Path) -> Sheet:
    text = _text(path)

    def fit(delimiter: str) -> int:
        """The lines that it cuts, among the first few."""
        return sum(len(line.cells) > 1 for line in _lines(text[:20_000], delimiter))

    try:
        delimiter = max(_DELIMITERS, key=fit)
        lines = _from_header(_lines(text, delimiter))
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {error}.") from None
    if len(lines) < 2:
        raise InputError(f"{path} needs a header and some rows, with commas, semicolons or tabs between the cells.")
    header = lines[0].cells[: max(index for index, cell in enumerate(lines[0].cells) if cell) + 1]
    sheet = Sheet(path, header, [], delimiter)
    for line in lines[1:]:
        if any(line.cells[len(header) :]):
            advice = f"Put quotes around any that has a {delimiter!r} in it."
            raise sheet.refusal(f"there are more cells than the header's {len(header)}. {advice}", line)
        cells = (line.cells + [""] * len(header))[: len(header)]
        if cells != header:  # as it comes again where files were joined
            sheet.lines.append(Line(line.number, cells))
    return sheet

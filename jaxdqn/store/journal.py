"""The record of the metrics, which metrics.csv is written from.

Each start appends to a journal of its own, `record/rows-N.jsonl`, and nothing is ever rewritten. A line is a list of
rows. A row's `since` is the step at which its window began, and it replaces the run's older rows within that window.
"""

import bisect
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxdqn.errors import InputError
from jaxdqn.store.files import read_if_there
from jaxdqn.store.manifest import Manifest, Prefix
from jaxdqn.store.metrics_table import table_rows

RECORD = "record"
METRICS = "metrics.csv"
SINCE = "#since"

Row = dict[str, Any]


def journal_path(directory: Path, number: int) -> Path:
    return directory / RECORD / f"rows-{number}.jsonl"


def encode(rows: list[Row]) -> bytes:
    return json.dumps(rows, separators=(",", ":")).encode() + b"\n"


def _by_run(rows: Iterable[Row]) -> dict[int, list[Row]]:
    found: dict[int, list[Row]] = {}
    for row in rows:
        found.setdefault(row["run"], []).append(row)
    return found


def _step(row: Row) -> int:
    return row["step"]


def _insert(rows: list[Row], row: Row) -> None:
    since = row.pop(SINCE, row["step"] - 1)
    rows[bisect.bisect(rows, since, key=_step) : bisect.bisect(rows, row["step"], key=_step)] = [row]


class RecordedRows:
    """A snapshot of some runs' metric rows. The files are read immediately, and parsed when first needed."""

    def __init__(self, directory: Path, manifest: Manifest, runs: Iterable[int]) -> None:
        self._directory, self._journals = directory, {run: dict(manifest.runs[run].journals) for run in runs}
        numbers = set().union(*self._journals.values())
        paths = {number: journal_path(directory, number) for number in numbers}
        contents = {number: path.read_bytes() for number, path in paths.items() if path.is_file()}
        self._contents = {n: data for n, data in contents.items() if manifest.journals.get(n, Prefix()).fits(data)}
        self._missing = numbers - self._contents.keys()
        self._table = read_if_there(directory / METRICS) if self._missing else b""
        self.unrecorded = [run for run, used in self._journals.items() if not self._missing.isdisjoint(used)]

    def _parse(self, number: int) -> dict[int, list[Row]]:
        *lines, _ = self._contents[number].split(b"\n")  # a live or killed process may leave half a last line
        try:
            return _by_run(row for line in lines for row in json.loads(line))
        except (ValueError, KeyError, TypeError) as error:
            path = journal_path(self._directory, number)
            raise InputError(f"{path} is damaged. Delete it, and its rows are taken from {METRICS}.") from error

    @functools.cached_property
    def rows(self) -> dict[int, list[Row]]:
        """Each run's rows, by step. An `unrecorded` run, whose journal is missing or damaged, gets metrics.csv's."""
        parsed = {number: self._parse(number) for number in self._contents}
        parsed |= dict.fromkeys(self._missing, _by_run(table_rows(self._table, self._directory / METRICS)))
        found: dict[int, list[Row]] = {}
        for run, journals in self._journals.items():
            rows = found[run] = []
            for number, went_on_from in sorted(journals.items()):
                del rows[bisect.bisect(rows, went_on_from, key=_step) :]
                for row in parsed[number].get(run, ()):
                    _insert(rows, row)
        return found

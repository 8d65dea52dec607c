"""Writes metrics.csv and summary.csv from the manifest and journals. People edit them, so they are not the record."""

import csv
import io
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxdqn.store.files import read_if_there, replace_file
from jaxdqn.store.journal import METRICS, RecordedRows, Row
from jaxdqn.store.manifest import Manifest, TablePrefix
from jaxdqn.store.text import cell

SUMMARY = "summary.csv"


def as_csv(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue().encode()


def _summary(manifest: Manifest) -> bytes:
    rows = [manifest.summary(run) for run in range(len(manifest.runs))]
    return as_csv([rows[0], *map(dict.values, rows)])


def _header(manifest: Manifest) -> bytes:
    return as_csv([[*manifest.identity(0), "step", *manifest.columns]])


def metric_lines(manifest: Manifest, rows: Iterable[Row]) -> bytes:
    names = ["step", *manifest.columns]
    return as_csv([*manifest.identity(row["run"]).values(), *map(row.get, names)] for row in rows)


def _has_known_prefix(content: bytes, manifest: Manifest) -> bool:
    return manifest.table.size > 0 and content.startswith(_header(manifest)) and manifest.table.fits(content)


def write_summary(directory: Path, manifest: Manifest) -> None:
    replace_file(directory / SUMMARY, _summary(manifest))


def write_metrics(directory: Path, manifest: Manifest) -> TablePrefix:
    """Writes metrics.csv by run and step. A prefix whose CRC matches is kept, so adding runs does not redo old ones."""
    old, prefix = read_if_there(directory / METRICS), manifest.table
    start, first = (old[: prefix.size], prefix.runs) if _has_known_prefix(old, manifest) else (_header(manifest), 0)
    history = RecordedRows(directory, manifest, range(first, len(manifest.runs)))
    content = start + metric_lines(manifest, (row for rows in history.rows.values() for row in rows))
    if content != old:
        replace_file(directory / METRICS, content)
    return TablePrefix(runs=len(manifest.runs), size=len(content), crc=zlib.crc32(content))


def runs_in_place(directory: Path, manifest: Manifest) -> int:
    """The number of leading runs whose rows in metrics.csv are unchanged since they were written."""
    return manifest.table.runs if _has_known_prefix(read_if_there(directory / METRICS), manifest) else 0


def are_current(directory: Path, manifest: Manifest) -> bool:
    metrics, prefix = read_if_there(directory / METRICS), manifest.table
    is_whole = (prefix.runs, prefix.size) == (len(manifest.runs), len(metrics)) and _has_known_prefix(metrics, manifest)
    return is_whole and read_if_there(directory / SUMMARY) == _summary(manifest)

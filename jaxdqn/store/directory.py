"""Writes to a run directory, in an order that leaves it readable after a kill at any moment."""

import errno
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from jaxdqn.errors import InputError, RunError
from jaxdqn.store import journal, lock, policies, tables
from jaxdqn.store.files import PARTIAL, read_if_there, replace_file
from jaxdqn.store.journal import METRICS, RECORD, RecordedRows, Row, journal_path
from jaxdqn.store.manifest import NAME, Manifest, Prefix, TablePrefix
from jaxdqn.store.migrations import IMPORTED

CONFIG = "config.toml"


def peek(path: Path) -> bytes | None:
    """The manifest's bytes, or None if a new experiment may start at `path`."""
    if (path / NAME).exists():
        return (path / NAME).read_bytes()
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Use another --out (or out=).")
    if others := sorted(
        p.name for p in path.glob("*") if not p.name.startswith((lock.LOCK, lock.LEASE, NAME + PARTIAL))
    ):
        raise InputError(
            f"{path} holds files that are not jaxdqn's, such as {others[0]}. Use a new or empty --out (or out=)."
        )
    return None


def is_whole(path: Path, manifest: Manifest, runs: Collection[int]) -> bool:
    """Whether the record is sound, and the tables and policies that people use agree with it."""
    has_policies = all(policies.is_in_place(path, run) for run in runs)
    has_record = not RecordedRows(path, manifest, runs).unrecorded
    return has_policies and has_record and (path / CONFIG).exists() and tables.are_current(path, manifest)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into a RunError with advice. Wrap only jaxdqn's writes in it, and no user code."""
    try:
        yield
    except OSError as error:
        advice = "Make room, then run" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Run"
        raise RunError(f"cannot write to {path}: {error}. {advice} the same command to resume.") from error


class Directory:
    """A run directory whose lock is held. The constructor writes nothing, and refuses an unreadable record."""

    def __init__(self, path: Path, manifest: Manifest, held: filelock.BaseFileLock, runs: Collection[int]) -> None:
        """`runs` are the runs to be trained or repaired."""
        self.path, self.manifest, self._lock = path, manifest, held
        in_place = tables.runs_in_place(path, manifest)
        self._first = in_place if min(runs) >= in_place else 0  # metrics.csv keeps the rows of earlier runs
        history = RecordedRows(path, manifest, range(self._first, len(manifest.runs)))
        rows = history.rows
        self._imported = {run: rows[run] for run in history.unrecorded}
        self._journal = 1 + max((number for run in manifest.runs for number in run.journals), default=IMPORTED)
        self._written = Prefix()  # what this start has appended to its journal

    def incomplete(self) -> list[int]:
        """The runs without a sound journal whose rows in metrics.csv stop short of the step that they reached."""

        def is_cut(run: int, rows: list[Row]) -> bool:
            step, values = self.manifest.runs[run].step or 0, self.manifest.values(run)
            is_logged = self.manifest.runs[run].scores or step >= values["log"]["every_steps"]
            return bool(is_logged) and not (rows and rows[-1]["step"] > step - values["log"]["every_steps"])

        return [run for run, rows in self._imported.items() if is_cut(run, rows)]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if lock.was_taken_over(self._lock):
            raise RunError(f"another process took over {self.path} while this one was paused.")
        with writing(self.path):
            yield

    def begin(self, config: Mapping[str, Any], columns: Iterable[str], going_on: Mapping[int, int]) -> None:
        """Records a start. Each run in `going_on` keeps its rows, and its policies, up to the step given there."""
        manifest = self.manifest
        with self._writing():
            if not (self.path / NAME).exists():
                manifest.write(self.path)  # a folder without a manifest is taken for someone else's
            (self.path / RECORD).mkdir(exist_ok=True)
            if self._imported:
                self._import()
            manifest.columns = list(dict.fromkeys([*manifest.columns, *columns]))
            if going_on:
                journal_path(self.path, self._journal).write_bytes(b"")
            for run, step in going_on.items():
                manifest.runs[run].journals = manifest.runs[run].journals | {self._journal: step}
                if manifest.values(run)["eval"]["keep"] != "last":
                    kept = policies.Kept(self.path, run)
                    kept.discard(later for later in kept.steps() if later > step)
            if not self._first:
                manifest.table = TablePrefix()
            self.write_results()
            replace_file(self.path / CONFIG, tomli_w.dumps(config).encode())
            tables.write_metrics(self.path, manifest)

    def _import(self) -> None:
        """Writes a journal from metrics.csv for the runs that have none, and keeps a backup of that table."""
        rows = [row for run_rows in self._imported.values() for row in run_rows]
        replace_file(self.path / RECORD / f"imported-{self._journal}.csv", read_if_there(self.path / METRICS))
        line = journal.encode(rows)
        replace_file(journal_path(self.path, self._journal), line)
        self.manifest.journals[self._journal] = Prefix().followed_by(line)
        for run in self._imported:
            self.manifest.runs[run].journals = {self._journal: 0}
        names = dict.fromkeys([*self.manifest.columns, *(name for row in rows for name in row)])
        self.manifest.columns = [name for name in names if name not in ("run", "step")]
        self.mend_policies(self._imported)
        self._journal += 1

    def mend_policies(self, runs: Collection[int]) -> None:
        with self._writing():
            for run in runs:
                policies.mend(self.path, run)

    def append(self, rows: list[Row]) -> None:
        with self._writing(), journal_path(self.path, self._journal).open("ab") as file:
            file.write(line := journal.encode(rows))
        self._written = self._written.followed_by(line)
        known = {"run", "step", journal.SINCE, *self.manifest.columns}
        if new := [name for row in rows for name in row if name not in known]:  # a host environment's metrics
            self.manifest.columns = [*self.manifest.columns, *dict.fromkeys(new)]
            with suppress(OSError):
                tables.write_metrics(self.path, self.manifest)
            return self.write_results()
        # metrics.csv is only for watching. A spreadsheet may have it open, and `finish` rewrites it.
        with suppress(OSError), (self.path / METRICS).open("ab") as file:
            file.write(tables.metric_lines(self.manifest, rows))

    def sync(self) -> None:
        """Flushes the journal. Rows must reach the disk before any checkpoint or result that comes after them."""
        with self._writing(), journal_path(self.path, self._journal).open("ab") as file:
            os.fsync(file.fileno())
        self.manifest.journals[self._journal] = self._written

    def write_results(self) -> None:
        with self._writing():
            self.manifest.write(self.path)
            tables.write_summary(self.path, self.manifest)

    def finish(self) -> None:
        try:
            with self._writing():
                self.manifest.table = tables.write_metrics(self.path, self.manifest)
        finally:
            self.write_results()

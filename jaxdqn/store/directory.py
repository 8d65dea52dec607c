"""The run directory's lock and its tables."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from jaxdqn.errors import InputError
from jaxdqn.store import manifest as manifests
from jaxdqn.store.files import PARTIAL, replacing
from jaxdqn.store.manifest import Manifest
from jaxdqn.store.text import cell

METRICS = "metrics.csv"
_LOCK = ".lock"

Row = dict[str, Any]


def peek(path: Path) -> Manifest:
    """The manifest at `path`, or an empty one if an experiment may start there."""
    if (path / manifests.NAME).exists():
        return manifests.read_manifest(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Use another --out.")
    if others := sorted(p.name for p in path.glob("*") if p.name not in (_LOCK, manifests.NAME + PARTIAL)):
        raise InputError(f"{path} holds files that are not jaxdqn's, such as {others[0]}. Use a new or empty --out.")
    return Manifest()


def read_metrics(path: Path) -> str:
    """The whole lines of metrics.csv. Its last may be half written, by a live or a killed process."""
    data = (path / METRICS).read_bytes() if (path / METRICS).exists() else b""
    return data[: data.rfind(b"\n") + 1].decode("utf-8-sig")


class Directory:
    """Held by one process at a time. The lock is the operating system's, so it dies with its holder."""

    def __init__(self, path: Path) -> None:
        self.path, self.columns = path, list[str]()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(path / _LOCK)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"{path} is in use by another live process. Wait for it, or use another --out.") from None
        except OSError as error:
            raise InputError(f"cannot write to {path} ({error.strerror}). Use another --out.") from None

    def close(self) -> None:
        self._lock.release()

    def write_config(self, table: Mapping[str, Any]) -> None:
        with replacing(self.path / "config.toml", binary=True) as file:
            tomli_w.dump(table, file)

    def write_manifest(self, manifest: Manifest) -> None:
        """The summary goes first, so that it is never behind a manifest that says all is done."""
        if not (self.path / manifests.NAME).exists():
            manifest.write(self.path)  # a folder without one is taken for someone else's
        rows = [manifest.summary(run) for run in range(len(manifest.runs))]
        with replacing(self.path / "summary.csv") as file:
            csv.writer(file, lineterminator="\n").writerows(
                map(cell, row) for row in [rows[0], *map(dict.values, rows)]
            )
        manifest.write(self.path)

    def _stored_rows(self) -> tuple[list[str], Iterator[Row]]:
        reader = csv.DictReader(io.StringIO(read_metrics(self.path)))
        header = list(reader.fieldnames or ["step"])
        if "step" not in header:
            raise InputError(f"{self.path / METRICS} was saved by another program. Restore it, or use another --out.")
        return header[header.index("step") :], reader

    def rewind_metrics(self, manifest: Manifest, metrics: Iterable[str], resume_at: Mapping[int, int]) -> None:
        """Drops each run's rows from its step in `resume_at` on, and sorts the rest by run and step."""
        stored, rows = self._stored_rows()
        self.columns = list(dict.fromkeys([*manifest.identity(0), *stored, *metrics]))
        kept = (row for row in rows if int(row["step"]) < resume_at.get(int(row["run"]), float("inf")))
        with replacing(self.path / METRICS) as file:
            writer = csv.DictWriter(file, self.columns, lineterminator="\n")
            writer.writeheader()
            for run, own in itertools.groupby(
                sorted(kept, key=lambda row: int(row["run"])), lambda row: int(row["run"])
            ):
                identity = {key: cell(value) for key, value in manifest.identity(run).items()}
                writer.writerows(row | identity for row in own)

    def append_metrics(self, rows: Iterable[Row]) -> None:
        with open(self.path / METRICS, "a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [cell(row.get(key)) for key in self.columns] for row in rows
            )

    def sync_metrics(self) -> None:
        """Rows must reach the disk before any checkpoint or result that comes after them."""
        with open(self.path / METRICS, "ab") as file:
            os.fsync(file.fileno())

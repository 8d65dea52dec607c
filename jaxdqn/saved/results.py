"""A run directory's tables, for pandas. Reading them imports nothing that the directory names."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxdqn.store.journal import RecordedRows
from jaxdqn.store.manifest import Manifest, read_manifest


@dataclasses.dataclass(frozen=True)
class Result:
    """The tables of some runs of a directory. A `Result` can be passed wherever that directory can.

    A `Result` from `run` also holds your unimportable objects, such as a notebook's classes. Pickling drops them.
    """

    path: Path  # the directory
    runs: list[int]  # the runs' numbers
    manifest: Manifest = dataclasses.field(repr=False)
    _history: RecordedRows = dataclasses.field(repr=False)
    _objects: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict, repr=False)  # by point, then by key

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_objects": {}}

    def __fspath__(self) -> str:
        return str(self.path)

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each run, as in summary.csv."""
        table = pd.DataFrame(map(self.manifest.summary, self.runs))
        return table.astype({name: float for name in ("eval_return", "best_return") if name in table})

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each run and logging point, as in metrics.csv. Empty cells are NaN."""
        rows = [row for run_rows in self._history.rows.values() for row in run_rows]
        names = dict.fromkeys(["run", "step", *self.manifest.columns, *(name for row in rows for name in row)])
        table = pd.DataFrame(rows, columns=list(names))
        table = table.astype({name: float for name in table if table[name].dtype == object})
        return pd.DataFrame(map(self.manifest.identity, self.runs)).merge(table, on="run")


def manifest_with_objects(directory: str | os.PathLike[str]) -> Manifest:
    """Reads the current manifest. If `directory` is a `Result`, its live objects are attached to the points."""
    manifest = read_manifest(directory)
    if isinstance(directory, Result):
        for index, point in enumerate(manifest.settings):
            point.objects = directory._objects.get(index, {})
    return manifest


def load_result(directory: str | os.PathLike[str], runs: Sequence[int] | None = None) -> Result:
    """Loads the current tables of `runs`, or of all runs. Training may still be going on."""
    path = Path(directory).expanduser()
    manifest = read_manifest(path)
    chosen = list(range(len(manifest.runs))) if runs is None else [manifest.check_number(run, path) for run in runs]
    return Result(path, chosen, manifest, RecordedRows(path, manifest, chosen))

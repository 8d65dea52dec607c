"""A run directory's tables, for pandas. Reading them imports nothing that the directory names."""

import dataclasses
import functools
import io
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from jaxdqn.store.directory import read_metrics
from jaxdqn.store.manifest import Manifest, read_manifest


@dataclasses.dataclass(frozen=True)
class Result:
    path: Path
    runs: list[int]
    manifest: Manifest = dataclasses.field(repr=False)
    _csv: str = dataclasses.field(repr=False)

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """One row for each run, as in summary.csv."""
        return pd.DataFrame(map(self.manifest.summary, self.runs)).astype({"eval_return": float})

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """One row for each run and logging point, as in metrics.csv. Empty cells are NaN."""
        rows = pd.read_csv(io.StringIO(self._csv or "run,step\n"), low_memory=False)
        # The manifest has the swept values as they were, where the file has them made safe for spreadsheets.
        identities = pd.DataFrame(map(self.manifest.identity, self.runs))
        return identities.merge(rows[["run", *rows.columns[rows.columns.get_loc("step") :]]], on="run")


def load_result(directory: str | os.PathLike[str], runs: Sequence[int] | None = None) -> Result:
    """The tables of `runs`, or of all, as they stand now. Training may be going on."""
    path = Path(directory).expanduser()
    manifest = read_manifest(path)
    return Result(path, list(range(len(manifest.runs)) if runs is None else runs), manifest, read_metrics(path))

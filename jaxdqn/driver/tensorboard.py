"""A callback that mirrors metrics.csv to TensorBoard."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdqn.driver.callbacks import LoggedRow
from jaxdqn.errors import missing_extra
from jaxdqn.store.journal import Row


def _metrics(row: Row) -> dict[str, Any]:
    names = list(row)
    return {name: row[name] for name in names[names.index("step") + 1 :]}


class TensorBoard:
    """Writes each run's metrics and settings to `directory`/GROUP/run-N. Needs the `tensorboard` extra."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            import tensorboardX
        except ImportError:
            raise missing_extra("TensorBoard", "tensorboard") from None
        self._library, self._directory = tensorboardX, Path(directory).expanduser()
        self._writers: dict[int, Any] = {}
        self._described: set[int] = set()

    def _open(self, row: Row) -> Any:
        """A callback of the user's may pass on rows that it has made itself, which have no settings."""
        group, settings = (row.group, row.settings) if isinstance(row, LoggedRow) else ("", {})
        group = re.sub(r"[^\w=.,+() -]+", "_", group).encode()[:200].decode(errors="ignore").strip(". ")
        folder = self._directory / group / f"run-{row['run']}"
        # Files are named by the second, so without a suffix a quick reopening would overwrite one.
        writer = self._library.SummaryWriter(str(folder), purge_step=row["step"], filename_suffix=f".{row['step']:020}")
        if settings and row["run"] not in self._described:
            self._described.add(row["run"])
            plain = {key: x if isinstance(x, int | float) else str(x) for key, x in settings.items()}
            # Only the start of a session. TensorBoard then finds the settings and metrics of all the runs by itself.
            _, start, _ = self._library.summary.hparams(plain, {})
            writer.file_writer.add_summary(start)
        return writer

    def __call__(self, rows: Sequence[Row]) -> None:
        # Each writer holds a thread and a file, so those of earlier waves are closed.
        for run in self._writers.keys() - {row["run"] for row in rows}:
            self._writers.pop(run).close()
        for row in rows:
            if row["run"] not in self._writers:
                self._writers[row["run"]] = self._open(row)
            for name, value in _metrics(row).items():
                if value is not None:
                    self._writers[row["run"]].add_scalar(name, value, row["step"])

    def close(self) -> None:
        self._described.clear()
        while self._writers:
            self._writers.popitem()[1].close()

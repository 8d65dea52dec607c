"""A callback that mirrors metrics.csv to TensorBoard."""

import os
from pathlib import Path
from typing import Any

from jaxdqn.errors import InputError


class TensorBoard:
    """Writes each run's metrics under `directory`/run-N. Needs the `tensorboard` extra."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise InputError(
                'TensorBoard needs its extra. In the jaxdqn checkout: pip install ".[tensorboard]"'
            ) from None
        self._open, self._directory = SummaryWriter, Path(directory)
        self._writers: dict[int, Any] = {}

    def __call__(self, rows: list[dict[str, Any]]) -> None:
        # Each writer holds a thread and a file, so those of earlier waves are closed.
        for run in self._writers.keys() - {row["run"] for row in rows}:
            self._writers.pop(run).close()
        for row in rows:
            if row["run"] not in self._writers:
                # Files are named by the second, so without a suffix a quick reopening would overwrite one.
                self._writers[row["run"]] = self._open(
                    str(self._directory / f"run-{row['run']}"),
                    purge_step=row["step"],
                    filename_suffix=f".{row['step']:020}",
                )
            names = list(row)
            for name in names[names.index("step") + 1 :]:
                if row[name] is not None:
                    self._writers[row["run"]].add_scalar(name, row[name], row["step"])

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

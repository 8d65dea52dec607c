"""A callback that mirrors metrics.csv to TensorBoard.

tensorboardX's writer holds two threads and three file descriptors per run, too many for a wave of a thousand runs.
So this module appends the events itself, and keeps no file open between calls.
"""

import dataclasses
import itertools
import os
import re
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdqn.driver.callbacks import LoggedRow
from jaxdqn.errors import missing_extra
from jaxdqn.store.journal import Row


def _metrics(row: Row) -> dict[str, Any]:
    names = list(row)
    return {name: row[name] for name in names[names.index("step") + 1 :] if row[name] is not None}


def _record(**fields: Any) -> bytes:
    """Encodes an event as a TFRecord: its length and its bytes, each followed by a checksum."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    data = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(data)), data))


@dataclasses.dataclass
class _EventFile:
    path: Path
    last_step: int | None = None

    def _records(self, row: Row) -> Iterator[bytes]:
        from tensorboardX.proto.event_pb2 import SessionLog
        from tensorboardX.summary import hparams, scalar

        step = row["step"]
        if self.last_step is None:
            yield _record(file_version="brain.Event:2")
        if self.last_step is None or step <= self.last_step:
            # A resumed run repeats the rows since its checkpoint. This makes TensorBoard drop the earlier copies.
            yield _record(step=step, session_log=SessionLog(status=SessionLog.START))
        if self.last_step is None and isinstance(row, LoggedRow):
            plain = {key: x if isinstance(x, int | float) else str(x) for key, x in row.settings.items()}
            # Only the session-start summary is needed. TensorBoard infers the settings and metrics from the runs.
            _, start, _ = hparams(plain, {})
            yield _record(summary=start)
        yield _record(step=step, summary={"value": [scalar(name, x).value[0] for name, x in _metrics(row).items()]})
        self.last_step = step

    def append(self, rows: Sequence[Row]) -> None:
        with self.path.open("ab") as file:
            file.write(b"".join(record for row in rows for record in self._records(row)))


class TensorBoard:
    """Writes each run's metrics and settings to `directory`/GROUP/run-N. Needs the `tensorboard` extra."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError:
            raise missing_extra("TensorBoard", "tensorboard") from None
        self._directory = Path(directory).expanduser()
        self._files: dict[int, _EventFile] = {}

    def _new_file(self, row: Row) -> _EventFile:
        """Chooses a run's event file. A row that a user's callback built is a plain dictionary, and has no group."""
        group = row.group if isinstance(row, LoggedRow) else ""
        group = re.sub(r"[^\w=.,+() -]+", "_", group).encode()[:200].decode(errors="ignore").strip(". ")
        folder = self._directory / group / f"run-{row['run']}"
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a run's files in the order of their names.
        return _EventFile(folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}")

    def __call__(self, rows: Sequence[Row]) -> None:
        for run, group in itertools.groupby(rows, lambda row: row["run"]):
            own = list(group)
            if run not in self._files or not self._files[run].path.exists():  # users clear old logs while training
                self._files[run] = self._new_file(own[0])
            self._files[run].append(own)

    def close(self) -> None:
        self._files.clear()

"""Writes checkpoints in the background. Each host writes its share, and host 0 commits once all have succeeded."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax

from jaxdqn.driver.wave import Wave
from jaxdqn.runtime import cluster
from jaxdqn.store.checkpoints import Catalog, Checkpoint, Share, layout_of, root_of, write_share

Status = dict[str, Any] | None
"""A host's progress in the current save: None while writing, then its `share` or `error`, or {} if it has no runs."""


class Saver:
    """Saves one wave at a time, so that the host holds only one copy. Every process must make the same calls."""

    def __init__(self, path: Path, catalog: Catalog | None, keep: int, warn: Callable[[str], None]) -> None:
        self._path, self._catalog, self._keep, self._warn = path, catalog, keep, warn
        self._number = cluster.from_leader(catalog and catalog.next_number)
        self._thread = ThreadPoolExecutor(1)
        self._under_way: Checkpoint | None = None
        self._writing: Future[Status] = self._thread.submit(dict)

    def save(self, wave: Wave) -> None:
        """Starts a checkpoint of `wave`, and returns once the arrays are copied off the device."""
        self.finish()
        arrays = wave.snapshot()  # copied first, so that running out of memory leaves no save half begun
        program, folder = wave.program, f"{self._number:06}"
        self._number += 1
        layout = layout_of(program.by_name(program.carry))
        self._under_way = Checkpoint(folder=folder, iteration=wave.iteration, arrays=layout, metrics=program.tallied)
        self._writing = self._thread.submit(self._write, folder, [run.number for run in wave.resumable], arrays)

    def _write(self, folder: str, runs: list[int], arrays: dict[str, Any]) -> Status:
        if not runs:
            return {}
        try:
            return {"share": write_share(self._path, folder, jax.process_index(), runs, arrays).model_dump()}
        except Exception as error:  # Orbax and TensorStore report a full disk in several types
            return {"error": str(error)[:300]}

    def status(self) -> Status:
        return self._writing.result() if self._under_way and self._writing.done() else None

    def settle(self, statuses: list[Any]) -> None:
        """Once every host's `status` shows that its write has ended, commits the checkpoint or discards it."""
        if self._under_way is None or None in statuses:
            return
        checkpoint, self._under_way = self._under_way, None
        if self._catalog is None:
            return
        errors = [status["error"] for status in statuses if "error" in status]
        if not errors:
            checkpoint.shares = [Share(**status["share"]) for status in statuses if "share" in status]
            try:
                self._catalog.commit(checkpoint, self._keep)
            except OSError as error:
                errors.append(str(error))
        if errors:
            self._catalog.discard(checkpoint.folder)
            self._warn(f"Could not save a checkpoint in {root_of(self._path)}; the last good one is kept. {errors[0]}")

    def finish(self) -> None:
        if self._under_way:
            self.settle(cluster.gather(self._writing.result()))

    def finish_after_failure(self) -> None:
        """Waits for the write to end. Commits only in a single process, since a failure leaves hosts out of step."""
        if jax.process_count() == 1:
            self.finish()
        wait([self._writing])

"""Checkpoints of whole waves, written by Orbax in the background.

Each is a numbered folder: Orbax's `state`, then `index.json`, whose appearance commits it. The index
names the runs and holds every file's checksum, since Orbax does not notice a changed byte of data.
"""

import dataclasses
import json
import shutil
import zlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxdqn.errors import InputError
from jaxdqn.runtime import cluster
from jaxdqn.runtime.program import TALLY, Arrays, Program
from jaxdqn.runtime.spread import Spread
from jaxdqn.store.files import replacing

_INDEX = "index.json"


@dataclasses.dataclass(frozen=True)
class Saved:
    folder: str
    iteration: int
    runs: list[int]  # in the order of the arrays' leading axis, which may have spare slots after them
    slots: int
    arrays: dict[str, list[Any]]  # each array's name, to its type and its shape for one run
    metrics: list[str]  # what the tally's entries are


def _layout(program: Program) -> dict[str, list[Any]]:
    """Orbax cannot save an empty array, and would cast a changed type silently."""
    pairs = zip(program.names, program.shapes, strict=True)
    return {name: [like.dtype.name, list(like.shape)] for name, like in pairs if like.size}


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(path for path in (folder / "state").rglob("*") if path.is_file()):
        crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                crc = zlib.crc32(block, crc)
        sums[path.relative_to(folder).as_posix()] = crc
    return sums


class Checkpoints:
    def __init__(self, directory: Path, keep: int, warn: Callable[[str], None]) -> None:
        self.root, self.keep, self.warn = directory.resolve() / "checkpoints", keep, warn
        self._saved: dict[int, list[Saved]] = {}  # of each run, oldest first
        self._writer, self._pending = ThreadPoolExecutor(1), list[Future]()
        self._next_number = 0

    def newest(self, run: int) -> Saved | None:
        return self._saved[run][-1] if self._saved.get(run) else None

    def _remember(self, saved: Saved) -> None:
        for run in saved.runs:
            self._saved.setdefault(run, []).append(saved)

    def _forget(self, saved: Saved) -> None:
        for run in saved.runs:
            self._saved[run].remove(saved)

    def listing(self) -> Any:
        """What `survey` found, as plain data for the other processes to `adopt`."""
        distinct = {saved.folder: saved for own in self._saved.values() for saved in own}
        return self._next_number, [dataclasses.asdict(distinct[name]) for name in sorted(distinct, key=int)]

    def adopt(self, listing: Any) -> None:
        self._next_number, self._saved = listing[0], {}
        for entry in listing[1]:
            self._remember(Saved(**entry))

    def survey(self, runs: Collection[int]) -> None:
        """Clears away unfinished saves, and makes sure that the newest checkpoint of each of `runs` is sound."""
        folders = [path for path in self.root.glob("*") if path.name.partition(".")[0].isdigit()]
        self._next_number = 1 + max((int(path.name.partition(".")[0]) for path in folders), default=-1)
        indexes = {}
        for folder in sorted((path for path in folders if path.name.isdigit()), key=lambda path: int(path.name)):
            try:
                index = json.loads((folder / _INDEX).read_bytes())
                indexes[folder.name] = index.pop("checksums")
                self._remember(Saved(folder.name, **index))
            except FileNotFoundError:
                shutil.rmtree(folder)
            except (ValueError, KeyError, TypeError, AttributeError):
                self._set_aside(folder)
        for run in runs:
            while (saved := self.newest(run)) and saved.folder in indexes:
                if not indexes.pop(saved.folder).items() <= _checksums(self.root / saved.folder).items():
                    self._forget(saved)
                    self._set_aside(self.root / saved.folder)

    def _set_aside(self, folder: Path) -> None:
        self.warn(
            f"Checkpoint {folder} is damaged. Going on from the one before it, or from the start if there is none."
        )
        folder.rename(folder.with_suffix(".damaged"))

    def save(self, spread: Spread, runs: list[int], iteration: int, carry: Arrays) -> None:
        """Returns once the arrays are off the device. Every process must call this."""
        self.wait()
        program = spread.program
        saved = Saved(f"{self._next_number:06}", iteration, runs, spread.saved_slots, _layout(program), program.tallied)
        self._next_number += 1
        named = zip(program.names, carry, program.shapes, strict=True)
        arrays: Any = {name: spread.to_sharded(x, like) for name, x, like in named if name in saved.arrays}
        try:
            finish = ocp.save_async(self.root / saved.folder / "state", arrays).result
        except Exception as error:  # Orbax and TensorStore report a full disk in several types
            self._failed(saved, error)
        else:
            self._pending.append(self._writer.submit(self._commit, saved, finish))

    def _commit(self, saved: Saved, finish: Callable[[], Any]) -> None:
        folder = self.root / saved.folder
        try:
            finish()
            if not cluster.is_leader():
                return
            index = dataclasses.asdict(saved) | {"checksums": _checksums(folder)}
            with replacing(folder / _INDEX) as file:
                json.dump({key: value for key, value in index.items() if key != "folder"}, file)
        except Exception as error:
            return self._failed(saved, error)
        self._remember(saved)
        for old in {old.folder: old for run in saved.runs for old in self._saved[run][: -self.keep]}.values():
            if all(old not in self._saved[run][-self.keep :] for run in old.runs):
                (self.root / old.folder / _INDEX).unlink(missing_ok=True)
                shutil.rmtree(self.root / old.folder, ignore_errors=True)
                self._forget(old)

    def _failed(self, saved: Saved, error: Exception) -> None:
        shutil.rmtree(self.root / saved.folder, ignore_errors=True)
        self.warn(f"Could not save a checkpoint in {self.root}; the last good one is kept. {str(error)[:300]}")

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().result()

    def check(self, saved: Saved, program: Program) -> None:
        """Refuses a checkpoint that `program` cannot go on from."""
        layout, folder = _layout(program), self.root / saved.folder
        names = sorted((layout.keys() | saved.arrays.keys()) - set(TALLY))
        if changed := [name for name in names if layout.get(name) != saved.arrays.get(name)]:
            reason = f"its arrays differ from this code's ({', '.join(changed[:4])})"
            raise InputError(f"cannot go on from {folder}: {reason}. Use another --out.")
        if saved.iteration > program.loop.iterations:
            reached = saved.iteration * program.loop.steps_per_iteration
            raise InputError(f"{folder} is already at step {reached}. Ask for that many steps, or more.")

    def load(self, spread: Spread, runs: Sequence[int]) -> Arrays:
        """The newest carry of `runs`, which may have been saved on other devices. Every process must call this."""
        program, sources = spread.program, {run: self._saved[run][-1] for run in runs}
        likes = dict(zip(program.names, program.shapes, strict=True))
        first, *others = {saved.folder: saved for saved in sources.values()}.values()
        same = (first.runs, first.slots, first.metrics) == (list(runs), spread.slots, program.tallied)
        if same and spread.slots == spread.saved_slots and not others:
            loaded = ocp.load(self.root / first.folder / "state", spread.abstract({k: likes[k] for k in first.arrays}))
            arrays = {name: spread.from_sharded(array) for name, array in loaded.items()}
        else:
            rows = {}
            for saved in (first, *others):
                empty = {k: np.empty((saved.slots, *shape), dtype) for k, (dtype, shape) in saved.arrays.items()}
                whole = ocp.load(self.root / saved.folder / "state", empty)
                if saved.metrics != program.tallied:  # the sums of other metrics are of no use
                    whole |= {name: np.zeros((saved.slots, *likes[name].shape), np.float32) for name in TALLY}
                for slot, run in enumerate(saved.runs):
                    if sources.get(run) is saved:
                        rows[run] = {name: array[slot] for name, array in whole.items()}
            if not spread.is_local:
                return [None] * len(likes)
            arrays = spread.place([rows[run] for run in runs])
        return [arrays[k] if x.size else spread.place([np.empty(x.shape, x.dtype)]) for k, x in likes.items()]

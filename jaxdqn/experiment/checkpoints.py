"""Checkpoints of whole waves, written by Orbax in the background.

Each is a numbered folder: Orbax's `state`, then `index.json`, whose appearance commits it. The index
names the runs and holds every file's checksum, since Orbax does not notice a changed byte of data.
"""

import dataclasses
import json
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from orbax.checkpoint import v1 as ocp

from jaxdqn.errors import InputError
from jaxdqn.experiment import cluster
from jaxdqn.experiment.files import replacing
from jaxdqn.experiment.program import Arrays
from jaxdqn.experiment.spread import Spread

_INDEX = "index.json"


@dataclasses.dataclass(frozen=True)
class Saved:
    folder: str
    iteration: int
    runs: list[int]  # in the order of the arrays' leading axis, which may have spare slots after them
    slots: int
    arrays: dict[str, str]  # each array's name, to its type and its shape for one run


def _layout(spread: Spread) -> dict[str, str]:
    """Orbax cannot save an empty array, and would cast a changed type silently."""
    pairs = zip(spread.program.names, spread.program.shapes, strict=True)
    return {name: f"{like.dtype}{list(like.shape)}" for name, like in pairs if like.size}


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
        self._saved: list[Saved] = []
        self._writer, self._pending = ThreadPoolExecutor(1), list[Future]()
        self.next_number = 0

    def survey(self, runs: Collection[int]) -> list[Saved]:
        """Clears away unfinished saves, and returns sound checkpoints, newest first, that cover `runs`."""
        folders = [path for path in self.root.glob("*") if path.name.partition(".")[0].isdigit()]
        self.next_number = 1 + max((int(path.name.partition(".")[0]) for path in folders), default=-1)
        indexes = {}
        for folder in (path for path in folders if path.name.isdigit()):
            try:
                index = json.loads((folder / _INDEX).read_bytes())
                indexes[folder.name] = index.pop("checksums")
                self._saved.append(Saved(folder.name, **index))
            except FileNotFoundError:
                shutil.rmtree(folder)
            except (ValueError, KeyError, TypeError, AttributeError):
                self._set_aside(folder)
        chosen, wanted = [], set(runs)
        for saved in self._newest_first():
            if wanted.isdisjoint(saved.runs):
                continue
            if indexes[saved.folder].items() <= _checksums(self.root / saved.folder).items():
                chosen.append(saved)
                wanted -= set(saved.runs)
            else:
                self._saved.remove(saved)
                self._set_aside(self.root / saved.folder)
        return chosen

    def _newest_first(self) -> list[Saved]:
        return sorted(self._saved, key=lambda saved: (saved.iteration, int(saved.folder)), reverse=True)

    def _set_aside(self, folder: Path) -> None:
        self.warn(
            f"Checkpoint {folder} is damaged. Going on from the one before it, or from the start if there is none."
        )
        folder.rename(folder.with_suffix(".damaged"))

    def save(self, spread: Spread, runs: list[int], iteration: int, carry: Arrays) -> None:
        """Returns once the arrays are off the device. Every process must call this."""
        self.wait()
        saved = Saved(f"{self.next_number:06}", iteration, runs, spread.slots, _layout(spread))
        self.next_number += 1
        named = zip(spread.program.names, carry, spread.program.shapes, strict=True)
        arrays = {name: spread.to_sharded(x, like) for name, x, like in named if name in saved.arrays}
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
        self._saved.append(saved)
        newer: Counter[int] = Counter()
        for old in self._newest_first():
            if all(newer[run] >= self.keep for run in old.runs):
                (self.root / old.folder / _INDEX).unlink()
                shutil.rmtree(self.root / old.folder)
                self._saved.remove(old)
            newer.update(old.runs)

    def _failed(self, saved: Saved, error: Exception) -> None:
        shutil.rmtree(self.root / saved.folder, ignore_errors=True)
        self.warn(f"Could not save a checkpoint in {self.root}; the last good one is kept. {str(error)[:300]}")

    def wait(self) -> None:
        while self._pending:
            self._pending.pop().result()

    def load(self, spread: Spread, runs: Sequence[int], sources: dict[int, Saved]) -> Arrays:
        """The carry of `runs`, which may have been saved in other waves, on other devices."""
        program, layout = spread.program, _layout(spread)
        likes = dict(zip(program.names, program.shapes, strict=True))
        distinct = list({sources[run].folder: sources[run] for run in runs}.values())
        for saved in distinct:
            if changed := sorted(name for name, _ in saved.arrays.items() ^ layout.items()):
                reason = f"its arrays differ from this code's ({', '.join(dict.fromkeys(changed[:4]))})"
                raise InputError(f"cannot go on from {self.root / saved.folder}: {reason}. Use another --out.")

        first = distinct[0]
        if first.runs == list(runs) and first.slots == spread.slots and len(distinct) == 1:
            arrays = ocp.load(
                self.root / first.folder / "state", spread.abstract({name: likes[name] for name in layout})
            )
            arrays = {name: spread.from_sharded(array) for name, array in arrays.items()}
        else:
            rows = {}
            for saved in distinct:
                empty = {name: np.empty((saved.slots, *likes[name].shape), likes[name].dtype) for name in layout}
                whole = ocp.load(self.root / saved.folder / "state", empty)
                for slot, run in enumerate(saved.runs):
                    if run in runs and sources[run] is saved:
                        rows[run] = {name: array[slot] for name, array in whole.items()}
            arrays = spread.place([rows[run] for run in runs])
        return [
            arrays[name] if name in layout else spread.place([np.empty(x.shape, x.dtype)]) for name, x in likes.items()
        ]

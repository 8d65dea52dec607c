"""Checkpoints of whole waves.

Each is a numbered folder with a share from every host that had runs in the wave, and `index.json`. It is written under
another name and renamed once whole. The index has every file's checksum, since Orbax does not notice a changed byte.
"""

import contextlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from jaxdqn.errors import RunError
from jaxdqn.store import arrays, migrations
from jaxdqn.store.files import replace_file

_INDEX = "index.json"
_UNFINISHED = ".jaxdqn-unfinished"
_NUMBERED = re.compile(r"([0-9]{6,})(\..*)?")

Layout = dict[str, tuple[str, tuple[int, ...]]]
"""Maps each array's name to its dtype and its shape for one run."""


def layout_of(named: Mapping[str, Any]) -> Layout:
    return {name: (x.dtype.name, tuple(x.shape)) for name, x in named.items()}


class Share(pydantic.BaseModel):
    """The part of a checkpoint that one host wrote."""

    name: str = pydantic.Field(pattern=r"^state(-\d+)?$")
    runs: list[int]  # in the order of the arrays' leading axis
    checksums: dict[str, int]


class Checkpoint(pydantic.BaseModel):
    folder: str  # the folder's name when written, so that a user's copy under another name is ignored
    iteration: int
    arrays: Layout
    metrics: list[str]  # the names of the tally's entries
    shares: list[Share] = []

    @property
    def runs(self) -> list[int]:
        return [run for share in self.shares for run in share.runs]

    @property
    def layout(self) -> Layout:
        """`arrays`, with old array names migrated to the current ones."""
        return {migrations.array_name(name): like for name, like in self.arrays.items()}


def _checksums(share: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(path for path in share.rglob("*") if path.is_file()):
        crc = 0
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                crc = zlib.crc32(block, crc)
        sums[path.relative_to(share.parent).as_posix()] = crc
    return sums


def root_of(directory: Path) -> Path:
    return directory / "checkpoints"


def write_share(directory: Path, folder: str, host: int, runs: list[int], named: Mapping[str, np.ndarray]) -> Share:
    path = root_of(directory) / (folder + _UNFINISHED) / (f"state-{host}" if host else "state")
    arrays.write(path, named, host)
    return Share(name=path.name, runs=runs, checksums=_checksums(path))


def read_runs(directory: Path, checkpoint: Checkpoint, runs: Collection[int]) -> dict[int, dict[str, np.ndarray]]:
    """Reads the arrays, under their current names, of each of `runs` that is in `checkpoint`."""
    found = {}
    for share in checkpoint.shares:
        if slots := [slot for slot, run in enumerate(share.runs) if run in runs]:
            path = root_of(directory) / checkpoint.folder / share.name
            try:
                whole = arrays.read(path, list(checkpoint.arrays), slice(slots[0], slots[-1] + 1))
            except (OSError, ValueError) as error:
                reason = str(error)[:300]
                raise RunError(f"cannot read {path}: {reason}\nMove it away to go on from the one before.") from error
            for slot in slots:
                found[share.runs[slot]] = {migrations.array_name(k): x[slot - slots[0]] for k, x in whole.items()}
    return found


@contextlib.contextmanager
def opened(directory: Path, checkpoint: Checkpoint, run: int) -> Iterator[dict[str, Any]]:
    """Yields a run's arrays under their current names, as TensorStores, which read lazily."""
    share = next(share for share in checkpoint.shares if run in share.runs)
    with arrays.reading(root_of(directory) / checkpoint.folder / share.name, list(checkpoint.arrays)) as stored:
        yield {migrations.array_name(name): array[share.runs.index(run)] for name, array in stored.items()}


class Catalog:
    """The checkpoints of a directory whose lock is held. It changes no folder that jaxdqn did not write."""

    def __init__(self, directory: Path) -> None:
        self.root = root_of(directory)
        self._names = os.listdir(self.root) if self.root.is_dir() else []
        self.next_number = 1 + max((int(m[1]) for m in map(_NUMBERED.fullmatch, self._names) if m), default=-1)
        self.damaged: list[Path] = []
        self._of_run: dict[int, list[Checkpoint]] = {}  # oldest first

    def _remember(self, checkpoint: Checkpoint) -> None:
        for run in checkpoint.runs:
            self._of_run.setdefault(run, []).append(checkpoint)

    def _forget(self, checkpoint: Checkpoint) -> None:
        for run in checkpoint.runs:
            self._of_run[run].remove(checkpoint)

    def is_sound(self, checkpoint: Checkpoint) -> bool:
        paths = [self.root / checkpoint.folder / share.name for share in checkpoint.shares]
        return all(
            share.checksums.items() <= _checksums(path).items() and migrations.array_stores(path)
            for share, path in zip(checkpoint.shares, paths, strict=True)
        )

    def _read_index(self, name: str) -> Checkpoint | None:
        try:
            index = json.loads((self.root / name / _INDEX).read_bytes())
        except OSError:
            return None
        except ValueError:
            self.damaged += [self.root / name] if migrations.array_stores(self.root / name / "state") else []
            return None
        with contextlib.suppress(ValueError, KeyError, TypeError):  # an index.json that is not jaxdqn's
            return Checkpoint.model_validate(migrations.index(index, name))
        return None

    def _read_indexes(self) -> None:
        contents = set()
        for name in sorted((name for name in self._names if re.fullmatch("[0-9]{6,}", name)), key=int):
            checkpoint = self._read_index(name)
            # A copy has the original's name in its index or, in format 1, the very same files.
            if checkpoint and checkpoint.folder == name and (content := repr(checkpoint.shares)) not in contents:
                contents.add(content)
                self._remember(checkpoint)

    def of_run(self, run: int) -> list[Checkpoint]:
        """Lists a run's checkpoints, oldest first, without verifying their checksums. This needs no lock."""
        self._read_indexes()
        return self._of_run.get(run, [])

    def survey(self, runs: Sequence[int]) -> dict[int, Checkpoint]:
        """The newest sound checkpoint of each of `runs` that has one. Nothing is written."""
        if runs:
            self._read_indexes()
        newest, sound = {}, set()
        for run in runs:
            while run not in newest and self._of_run.get(run):
                checkpoint = self._of_run[run][-1]
                if checkpoint.folder in sound or self.is_sound(checkpoint):
                    sound.add(checkpoint.folder)
                    newest[run] = checkpoint
                else:
                    self._forget(checkpoint)
                    self.damaged.append(self.root / checkpoint.folder)
        return newest

    def tidy(self) -> None:
        """Deletes saves that a kill left unfinished, and renames those that `survey` found damaged to `*.damaged`."""
        for name in self._names:
            if name.endswith(_UNFINISHED):
                self.discard(name.removesuffix(_UNFINISHED))
        for folder in self.damaged:
            folder.rename(folder.with_suffix(".damaged"))

    def discard(self, folder: str) -> None:
        shutil.rmtree(self.root / (folder + _UNFINISHED), ignore_errors=True)

    def commit(self, checkpoint: Checkpoint, keep: int) -> None:
        """Completes a checkpoint once every share is written, and deletes those that are among no run's last `keep`."""
        unfinished = self.root / (checkpoint.folder + _UNFINISHED)
        replace_file(unfinished / _INDEX, checkpoint.model_dump_json().encode())
        unfinished.rename(self.root / checkpoint.folder)
        self._remember(checkpoint)
        for old in {old.folder: old for run in checkpoint.runs for old in self._of_run[run][:-keep]}.values():
            if all(old not in self._of_run[run][-keep:] for run in old.runs):
                self._delete(old)

    def _delete(self, checkpoint: Checkpoint) -> None:
        folder = self.root / checkpoint.folder
        self._forget(checkpoint)
        for share in checkpoint.shares:
            shutil.rmtree(folder / share.name, ignore_errors=True)
        with contextlib.suppress(OSError):  # it stays if the user has put something there
            (folder / _INDEX).unlink()
            folder.rmdir()

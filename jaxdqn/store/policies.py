"""Saves and finds policies. The record holds every saved policy, and `policies/` a copy of each run's last."""

import math
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxdqn.errors import InputError, bad_value
from jaxdqn.settings import is_whole_number
from jaxdqn.store import policy_file
from jaxdqn.store.files import read_if_there, replace_file
from jaxdqn.store.journal import RECORD
from jaxdqn.store.manifest import Manifest
from jaxdqn.store.policy_file import SavedPolicy

At = int | str
"""Selects one of a run's policies: "last", "best", or a step."""


def _paths(directory: Path, run: int) -> tuple[Path, Path]:
    """The two paths of a run's last policy: the record's copy, and the copy that people use."""
    return directory / RECORD / "policies" / f"{run}.npz", directory / "policies" / f"{run}.npz"


def _is_sound(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as file:
            return file.testzip() is None
    except (OSError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile):
        return False


def _sound_copy(directory: Path, run: int) -> Path | None:
    return next(filter(_is_sound, _paths(directory, run)), None)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)


def is_in_place(directory: Path, run: int) -> bool:
    recorded, used = map(read_if_there, _paths(directory, run))
    return bool(used) and used == recorded


def is_lost(directory: Path, run: int) -> bool:
    return _sound_copy(directory, run) is None


def mend(directory: Path, run: int) -> None:
    """Restores both copies of a run's last policy from a sound copy, preferring the record's."""
    if source := _sound_copy(directory, run):
        for path in _paths(directory, run):
            if read_if_there(path) != source.read_bytes():
                _write(path, source.read_bytes())


def save(directory: Path, run: int, policy: SavedPolicy) -> None:
    content = policy_file.encode(policy)
    for path in _paths(directory, run):
        _write(path, content)


class Kept:
    """The policies kept from a run's evaluations. Each file holds its score, so a kill cannot separate the two."""

    def __init__(self, directory: Path, run: int) -> None:
        self._folder = directory / RECORD / "policies" / str(run)

    def path(self, step: int) -> Path:
        return self._folder / f"{step}.npz"

    def steps(self) -> list[int]:
        return sorted(int(path.stem) for path in self._folder.glob("*.npz") if path.stem.isdecimal())

    def scores(self, before: float = math.inf) -> dict[int, float]:
        """The scores by step, with NaN for a damaged file. A file that training has just deleted is left out."""
        scores = {}
        for step in (step for step in self.steps() if step < before):
            try:
                scores[step] = policy_file.read_score(self.path(step))
            except InputError as error:
                warnings.warn(f"{error} It is passed over.", stacklevel=1)
                scores[step] = math.nan
            except FileNotFoundError:
                continue
        return scores

    def add(self, step: int, policy: SavedPolicy, score: float) -> None:
        _write(self.path(step), policy_file.encode(policy, score))

    def discard(self, steps: Iterable[int]) -> None:
        for step in steps:
            self.path(step).unlink(missing_ok=True)


def best_of(scores: Mapping[int, float]) -> int | None:
    """The step with the highest finite score. The latest step wins a tie."""
    finite = [step for step, score in scores.items() if math.isfinite(score)]
    return max(finite, key=lambda step: (scores[step], step), default=None)


def _last(directory: Path, manifest: Manifest, run: int) -> Path:
    stored = manifest.runs[run]
    if path := _sound_copy(directory, run):
        if stored.status in ("diverged", "failed"):
            ending = f"run {run} of {directory} {stored.status} at step {stored.step}: {stored.cause}."
            warnings.warn(f"{ending} Its last policy is from step {stored.policy_step}.", stacklevel=1)
        return path
    if stored.status == "pending":
        raise InputError(f"run {run} has no policy yet in {directory}.")
    advice = "Train it again with the same command, which restores it from its last checkpoint."
    raise InputError(f"{_paths(directory, run)[1]} is missing or damaged. {advice}")


def _best(directory: Path, manifest: Manifest, run: int) -> Path:
    if manifest.values(run)["eval"]["keep"] == "last":
        raise InputError(f"run {run} of {directory} kept only its last policy. Train with eval.keep=best or all.")
    kept, stored = Kept(directory, run), manifest.runs[run]
    step = stored.best_step if manifest.is_done(run) else best_of(kept.scores())
    if step is None:
        raise InputError(f"run {run} has no evaluation with a score in {directory}.")
    if manifest.is_done(run) and not kept.path(step).exists():
        raise InputError(f"{kept.path(step)}, the best policy of run {run}, is missing.")
    return kept.path(step)


def _at_step(directory: Path, manifest: Manifest, run: int, asked: int) -> Path:
    kept, last, keep = Kept(directory, run), manifest.runs[run].policy_step, manifest.values(run)["eval"]["keep"]
    steps = kept.steps() if keep == "all" else [step for step in [best_of(kept.scores())] if step]
    step = manifest.reached(run, asked)
    if step == last:
        return _last(directory, manifest, run)
    if step in steps:
        return kept.path(step)
    nearest = sorted({*steps, last or 0} - {0}, key=lambda step: abs(step - asked))[:6]
    others = f"The nearest are at {', '.join(map(str, sorted(nearest)))}." if nearest else "It has none yet."
    advice = "" if keep == "all" else " With eval.keep=all, every evaluation's is saved."
    raise InputError(f"run {run} of {directory} has no policy from step {asked}. {others}{advice}")


def load(directory: Path, manifest: Manifest, run: int, at: At = "last") -> SavedPolicy:
    manifest.check_number(run, directory)
    if at in ("last", "best"):
        path = (_last if at == "last" else _best)(directory, manifest, run)
    elif is_whole_number(at):
        path = _at_step(directory, manifest, run, int(at))
    else:
        raise bad_value("at", at, "expected 'last', 'best' or a step.")
    try:
        return policy_file.read(path, manifest.values(run)["agent"])
    except FileNotFoundError:  # training has just replaced the file with a better policy
        return load(directory, manifest, run, at)


def file_name(run: int, at: At) -> str:
    """The name, without a suffix, of a file made from a policy, such as a GIF or an ONNX model."""
    return f"run-{run}" if at == "last" else f"run-{run}-{int(at) if is_whole_number(at) else at}"

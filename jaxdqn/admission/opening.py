"""What process 0 does before training: check the directory, record the start, and restore missing files."""

import datetime
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from jaxdqn.admission.admit import Admitted
from jaxdqn.admission.config import config_table
from jaxdqn.admission.resumption import find_checkpoints, furthest_step
from jaxdqn.errors import InputError
from jaxdqn.identity import fingerprint
from jaxdqn.request.request import Run
from jaxdqn.runtime import cluster, devices
from jaxdqn.snapshots import changed_arrays, read_carries, save_policy
from jaxdqn.store import lock, policies
from jaxdqn.store.checkpoints import Catalog, Checkpoint
from jaxdqn.store.directory import Directory, is_whole, writing

Warn = Callable[[str], None]


class Opened(NamedTuple):
    directory: Directory
    catalog: Catalog
    checkpoints: dict[int, Checkpoint]  # the checkpoint of each pending run that has one


def _listed(runs: list[int]) -> str:
    return ", ".join(map(str, runs[:8])) + (f" and {len(runs) - 8} more" if len(runs) > 8 else "")


def _note_start(admitted: Admitted) -> None:
    admitted.manifest.history.append(
        {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "versions": {"python": platform.python_version(), **fingerprint.versions()},
            "hardware": devices.describe(),
            "notes": admitted.notes,
        }
    )


def _recover_policy(admitted: Admitted, run: Run, checkpoint: Checkpoint | None) -> bool:
    """Restores a lost policy from `checkpoint`, if that checkpoint is at the policy's step. Returns whether it did."""
    program, step = admitted.programs[run], admitted.manifest.runs[run.number].policy_step
    if (
        not checkpoint
        or checkpoint.iteration * program.loop.steps_per_iteration != step
        or changed_arrays(checkpoint, program)
    ):
        return False
    carry = read_carries(admitted.path, program, {run.number: checkpoint})[run.number]
    save_policy(admitted.path, run, program, program.policy(carry))
    return True


def _warn_of_losses(admitted: Admitted, opened: Opened, warn: Warn) -> None:
    for folder in opened.catalog.damaged:
        warn(f"Checkpoint {folder} is damaged. Going on from the one before it, or else from the start.")
    if runs := opened.directory.incomplete():
        warn(f"metrics.csv was the only record of run {_listed(runs)}, and it has lost rows.")
    has_result = [run.number for run in admitted.pending if admitted.manifest.runs[run.number].step]
    if runs := [run for run in has_result if run not in opened.checkpoints]:
        warn(f"Run {_listed(runs)} has no checkpoint, and trains from the start. Its results stay meanwhile.")


def _furthest_steps(admitted: Admitted, checkpoints: Mapping[int, Checkpoint]) -> dict[int, int]:
    return {run.number: furthest_step(admitted, run, checkpoints.get(run.number)) for run in admitted.pending}


@contextmanager
def opening(admitted: Admitted, warn: Warn) -> Iterator[Opened]:
    path, manifest, pending = admitted.path, admitted.manifest, admitted.pending
    with lock.holding(path) as held:
        concluded = [run for run in admitted.programs if manifest.runs[run.number].status != "pending"]
        without_policy = [run for run in concluded if policies.is_lost(path, run.number)]
        catalog = Catalog(path)
        checkpoints = find_checkpoints(admitted, catalog, [*pending, *without_policy])
        directory = Directory(path, manifest, held, [run.number for run in pending or admitted.programs])
        opened = Opened(
            directory, catalog, {r.number: checkpoints[r.number] for r in pending if r.number in checkpoints}
        )

        # Nothing has been written so far, and nothing is refused from here on.
        _warn_of_losses(admitted, opened, warn)
        if pending or admitted.notes:
            _note_start(admitted)
        metrics = [name for program in dict.fromkeys(admitted.programs.values()) for name in program.columns]
        directory.begin(config_table(admitted.base, manifest), metrics, _furthest_steps(admitted, checkpoints))
        with writing(path):
            catalog.tidy()
        directory.mend_policies([run.number for run in concluded])
        if runs := [
            run.number for run in without_policy if not _recover_policy(admitted, run, checkpoints.get(run.number))
        ]:
            warn(f"The policy of run {_listed(runs)} is missing, and no checkpoint has it.")
        yield opened


def mend(admitted: Admitted, warn: Warn) -> None:
    """Rewrites a finished directory's files, but only if its manifest has changed or a file is missing or edited."""
    runs = [run.number for run in admitted.programs]
    if admitted.is_resized or admitted.is_unverified or not is_whole(admitted.path, admitted.manifest, runs):
        # The directory may be read-only, or locked by other runs. Its results can still be read.
        with suppress(InputError), opening(admitted, warn) as opened:
            opened.directory.finish()


def share_checkpoints(opened: Opened | None) -> dict[int, Checkpoint]:
    """Broadcasts the checkpoints that process 0 found, by run. A checkpoint that holds many runs is sent once."""
    own = opened.checkpoints if opened else {}
    distinct = {checkpoint.folder: checkpoint for checkpoint in own.values()}
    indexes = {folder: checkpoint.model_dump() for folder, checkpoint in distinct.items()}
    indexes, folders = cluster.from_leader([indexes, [(run, checkpoint.folder) for run, checkpoint in own.items()]])
    checkpoints = {folder: Checkpoint(**index) for folder, index in indexes.items()}
    return {run: checkpoints[folder] for run, folder in folders}

"""`jaxdqn.run`: from a request to a finished run directory."""

import dataclasses
import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import jax

from jaxdqn.admission.admit import Admitted, admit
from jaxdqn.admission.advice import announcements, warnings_for
from jaxdqn.admission.opening import mend, opening, share_checkpoints
from jaxdqn.admission.origins import initial_weights
from jaxdqn.driver.callbacks import Callback
from jaxdqn.driver.faults import divergences, listed
from jaxdqn.driver.job import Job
from jaxdqn.driver.progress import Display
from jaxdqn.driver.signals import Signals, exit_for
from jaxdqn.driver.training import train
from jaxdqn.envs.config import one_call
from jaxdqn.identity import fingerprint
from jaxdqn.objects.dotted import flatten
from jaxdqn.request.request import Config, Request, make_request
from jaxdqn.request.sweep import Sweep, point_table
from jaxdqn.runtime import cluster, plan
from jaxdqn.runtime.fallbacks import Fallback, Recoverable
from jaxdqn.saved.objects import unnamed_objects
from jaxdqn.saved.results import Result, load_result
from jaxdqn.settings import to_table


@one_call()
def run(
    config: Config,
    *,
    steps: int | None = None,
    seeds: int | Iterable[int] | None = None,
    sweep: Sweep | None = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    allow_code_change: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> Result:
    """Trains every setting of `sweep` for every seed, or resumes that training where it stopped.

    Args:
        config: A `Trainer`, a TOML file or a preset's name.
        steps: Environment steps in each run.
        seeds: A count N, for seeds 0 to N-1, or the seeds themselves.
        sweep: A grid, `{key: values}`, or a list of settings, `[{key: value}]`.
        out: The run directory. By default one under `runs/` that is named after the settings.
        overrides: Other settings by dotted key, such as `{"checkpoint.seconds": 60}`.
        callbacks: Each gets the new rows of metrics.csv as dictionaries, and returns True to stop.
        quiet: Show only warnings.
        allow_code_change: Resume in a directory that was trained with different code.
        coordinator, num_processes, process_id: How to join other hosts, if Slurm or Open MPI does not say.

    Returns:
        The requested runs' tables.

    Raises:
        InputError: The request is refused, before anything is compiled or written.
        RunError: Training failed, or an environment gave a NaN or an infinity. The same call resumes it.
        KeyboardInterrupt, SystemExit: Ctrl-C or another signal came, and a checkpoint was saved.
        Exception: Whatever a callback raised, after a checkpoint was saved.
    """
    cluster.join(cluster.Launch(coordinator, num_processes, process_id))
    display = Display(quiet or not cluster.is_leader())
    with cluster.together():
        changes = {**(overrides or {}), **({} if steps is None else {"steps": steps})}
        request = make_request(config, changes, seeds, sweep)
        path = None if out is None else Path(out).expanduser()
        cluster.check_agreement(_facts(request, path))
        admitted = _admit(request, path, allow_code_change)
    with ExitStack() as closing:
        for callback in callbacks:
            closing.callback(getattr(callback, "close", lambda: None))
        for host_code in admitted.host_code:
            closing.callback(host_code.note_changes)
        signals = Signals()
        while isinstance(ending := _train(admitted, callbacks, display, signals), Fallback):
            gc.collect()  # frees the failed wave's arrays
            # Once this gather returns, process 0 has written the directory and released its lock.
            signal = max(cluster.gather(signals.received))
            if cluster.is_leader():
                then = "Stopped by a signal" if signal else f"Trying again from any checkpoint: {ending.describe()}"
                display.warn(f"{ending.error}\n{then}.")
            if signal:
                raise exit_for(signal)
            with cluster.together():
                admitted = _admit(request, admitted.path, allow_code_change)
            admitted.fall_back(ending)
    if ending:
        raise exit_for(ending)
    return _result(admitted)


def _admit(request: Request, path: Path | None, allow_code_change: bool) -> Admitted:
    admitted = admit(request, path, allow_code_change)
    cluster.check_agreement(admitted.facts())
    return admitted


def _train(admitted: Admitted, callbacks: Sequence[Callback], display: Display, signals: Signals) -> int | Fallback:
    """Trains. Returns the signal that stopped training, or 0, or the fallback to resume with if a device failed."""
    try:
        with cluster.together():
            return _open_and_train(admitted, callbacks, display, signals)
    except Recoverable as error:
        return error.fallback


def _open_and_train(admitted: Admitted, callbacks: Sequence[Callback], display: Display, signals: Signals) -> int:
    path, manifest = admitted.path, admitted.manifest
    for remark in admitted.remarks:
        display.say(f"{path} {remark}.")
    if admitted.is_unverified:
        display.warn(
            f"{path} was trained by an earlier version, so only the environment's source text is compared this once. "
            "If you have changed a value or a file that it uses, train in another directory."
        )
    diverged = divergences(manifest, [run.number for run in admitted.programs])
    if diverged and cluster.is_leader():
        display.warn(listed(diverged))
    if not admitted.pending:
        display.say(f"{path} has no run left to train." if diverged else f"{path} is already finished.")
        if cluster.is_leader():
            mend(admitted, display.warn)
        return 0

    programs = {run: admitted.programs[run] for run in admitted.pending}
    capacities = plan.capacities(list(dict.fromkeys(programs.values())), manifest.fallbacks.widths)
    with opening(admitted, display.warn) if cluster.is_leader() else nullcontext() as opened:
        job = Job(
            path=path,
            manifest=manifest,
            programs=programs,
            capacities=capacities,
            checkpoints=share_checkpoints(opened),
            initial_weights=initial_weights,
            saving=admitted.base.checkpoint,
            directory=opened.directory if opened else None,
            catalog=opened.catalog if opened else None,
        )
        for line in announcements(admitted, resumed=len(job.checkpoints)):
            display.say(line)
        for warning in warnings_for(admitted) if opened else ():
            display.warn(warning)
        return train(job, callbacks, display, signals)


def _result(admitted: Admitted) -> Result:
    manifest = admitted.manifest
    points = {manifest.runs[run.number].setting: run.settings for run in admitted.programs}
    objects = {index: unnamed_objects(settings, manifest.settings[index].values) for index, settings in points.items()}
    result = load_result(admitted.path, [run.number for run in admitted.programs])
    return dataclasses.replace(result, _objects=objects)


def _facts(request: Request, path: Path | None) -> dict[str, Any]:
    """Returns the request, the versions and the hardware, on which all hosts must agree."""
    asked = {"seeds": request.seeds, "sweep": list(map(point_table, request.points)), "out": path and str(path)}
    hardware = {"devices": [jax.local_device_count(), jax.default_backend()]}
    return flatten(to_table(request.base)) | asked | fingerprint.versions() | hardware

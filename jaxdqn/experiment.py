"""`jaxdqn.run`: from a request to a finished run directory."""

import dataclasses
import datetime
import hashlib
import os
import platform
import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import jax

from jaxdqn.admission.admit import Admitted, admit
from jaxdqn.admission.reconcile import Run, config_table
from jaxdqn.analysis.results import Result, load_result
from jaxdqn.driver.driver import Callback, Driver
from jaxdqn.driver.progress import Display
from jaxdqn.driver.wave import columns
from jaxdqn.envs.config import forget_sources
from jaxdqn.errors import InputError, RunError
from jaxdqn.request.config import make_request
from jaxdqn.request.sweep import Sweep
from jaxdqn.runtime import cluster, devices, fingerprint, plan
from jaxdqn.runtime.program import Program
from jaxdqn.settings import flatten, to_table
from jaxdqn.store.checkpoints import Checkpoints
from jaxdqn.store.directory import Directory, peek
from jaxdqn.trainer import Trainer


def run(
    config: Trainer | str | os.PathLike[str],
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
    """Trains every setting of `sweep` for every seed, or goes on from where that stopped.

    Args:
        config: A `Trainer`, a TOML file or a preset's name.
        steps: Environment steps in each run.
        seeds: A count N, for seeds 0 to N-1, or the seeds themselves.
        sweep: A grid, `{key: values}`, or a list of settings, `[{key: value}]`.
        out: The run directory. By default one under `runs/` that is named after the settings.
        overrides: Other settings by dotted key, such as `{"checkpoint.seconds": 60}`.
        callbacks: Each gets the new rows of metrics.csv as dictionaries, and returns True to stop.
        quiet: Show only warnings.
        allow_code_change: Go on in a directory that was trained with different code.
        coordinator, num_processes, process_id: Join other hosts, where no launcher says how.

    Returns:
        The requested runs' tables.

    Raises:
        InputError: The request is refused, before anything is compiled or written.
        RunError: Training failed. The same call resumes it.
        KeyboardInterrupt, SystemExit: Ctrl-C or SIGTERM came, and a checkpoint was saved.
    """
    request = make_request(config, {**(overrides or {}), **({} if steps is None else {"steps": steps})}, seeds, sweep)
    cluster.join(cluster.Launch(coordinator, num_processes, process_id))
    forget_sources()
    display = Display(quiet or not cluster.is_leader())
    asked = {"seeds": request.seeds, "sweep": to_table(request.points), "out": out and str(out)}
    hardware = {"devices": [jax.local_device_count(), jax.default_backend()]}
    cluster.check_agreement(flatten(to_table(request.base)) | asked | fingerprint.versions() | hardware)

    with cluster.together():
        admitted = admit(request, None if out is None else Path(out).expanduser(), allow_code_change)
    programs = dict.fromkeys(admitted.programs.values())
    found = hashlib.sha256(admitted.before.model_dump_json().encode()).hexdigest()[:16]
    cluster.check_agreement({"code": [p.code["program"] for p in programs], "directory": found})
    if pending := [run for run in admitted.programs if not admitted.manifest.runs[run.number].is_done]:
        _train(admitted, pending, callbacks, display)
    else:
        display.say(f"{admitted.path} is already finished.")
    cluster.gather(None)  # no process reads the tables before the first has written them
    return load_result(admitted.path, [run.number for run in admitted.programs])


def _open(admitted: Admitted, pending: list[Run], directory: Directory, checkpoints: Checkpoints) -> None:
    """Records this start, and takes the tables back to the checkpoints that the runs go on from."""
    manifest = admitted.manifest
    if peek(admitted.path) != admitted.before:
        raise InputError(f"{admitted.path} was just changed by another process. Run the command again.")
    checkpoints.survey([run.number for run in pending])
    resume_at = {run.number: 0 for run in pending}
    for run in pending:
        if saved := checkpoints.newest(run.number):
            checkpoints.check(saved, admitted.programs[run])
            resume_at[run.number] = saved.iteration * admitted.programs[run].loop.steps_per_iteration
    manifest.history.append(
        {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "versions": {"python": platform.python_version(), **fingerprint.versions()},
            "hardware": devices.describe(),
            "notes": admitted.notes,
        }
    )
    directory.write_manifest(manifest)
    directory.write_config(config_table(admitted.base, manifest))
    metrics = [name for program in dict.fromkeys(admitted.programs.values()) for name in columns(program)]
    directory.rewind_metrics(manifest, metrics, resume_at)


def _train(admitted: Admitted, pending: list[Run], callbacks: Sequence[Callback], display: Display) -> None:
    path, settings = admitted.path, admitted.base.checkpoint
    programs = list(dict.fromkeys(admitted.programs[run] for run in pending))
    with cluster.together():
        own = [dataclasses.astuple(plan.capacity(program)) for program in programs]
    limits = cluster.gather(own)
    capacities = {program: plan.Capacity(*min(hosts)) for program, *hosts in zip(programs, *limits, strict=True)}
    checkpoints = Checkpoints(path, settings.keep, display.warn)
    with ExitStack() as stack:
        for callback in callbacks:
            stack.callback(getattr(callback, "close", lambda: None))
        directory = None
        with cluster.together():
            if cluster.is_leader():
                directory = stack.enter_context(closing(Directory(path)))
                _open(admitted, pending, directory, checkpoints)
        checkpoints.adopt(cluster.gather(checkpoints.listing())[0])
        sources = {run.number: saved for run in pending if (saved := checkpoints.newest(run.number))}
        groups: dict[tuple[Program, int], list[Run]] = {}
        for run in pending:
            iteration = sources[run.number].iteration if run.number in sources else 0
            groups.setdefault((admitted.programs[run], iteration), []).append(run)
        rounds = plan.make_rounds([(program, runs, capacities[program]) for (program, _), runs in groups.items()])

        resumed = sum(run.number in sources for run in pending)
        counts = f"{len(pending)} of {len(admitted.programs)} runs" + (
            f", {resumed} from checkpoints," if resumed else ""
        )
        for line in (f"Training {counts} on {devices.describe()}, in {path}", devices.unused_gpu_advice()):
            if line:
                display.say(line)
        for note in admitted.notes:
            display.say(f"Recorded: {note}.")
        total = sum(
            (p.loop.iterations - done) * p.loop.steps_per_iteration * len(runs) for (p, done), runs in groups.items()
        )
        driver = Driver(path, directory, admitted.manifest, checkpoints, settings.seconds, callbacks, display)
        try:
            with display.training(total):
                driver.train(rounds)
        except OSError as error:
            raise RunError(
                f"cannot write to {path}: {error}. Make room, then run the same command to resume."
            ) from error
    if driver.signal:
        cluster.gather(None)
        if cluster.is_leader():
            display.warn(
                f"Stopped by a signal. Run the same command again to go on from the last checkpoint in {path}."
            )
        raise KeyboardInterrupt if driver.signal == signal.SIGINT else SystemExit(128 + driver.signal)

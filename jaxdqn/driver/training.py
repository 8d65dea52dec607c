"""From an admitted request to a finished directory: open it, plan the waves, and drive them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from jaxdqn.admission.admit import Admitted
from jaxdqn.admission.advice import warnings_for
from jaxdqn.driver.callbacks import Callback
from jaxdqn.driver.driver import Driver
from jaxdqn.driver.opening import Opened, opening
from jaxdqn.driver.progress import Display
from jaxdqn.driver.saver import Saver
from jaxdqn.driver.signals import Signals
from jaxdqn.errors import InputError
from jaxdqn.request.request import Run
from jaxdqn.runtime import cluster, devices, plan
from jaxdqn.runtime.program import Program
from jaxdqn.store.checkpoints import Checkpoint
from jaxdqn.store.directory import is_whole


def _mend(admitted: Admitted, display: Display) -> None:
    """With nothing to train, the directory is left alone unless a file that people use is missing or changed."""
    runs = [run.number for run in admitted.programs]
    if admitted.is_resized or not is_whole(admitted.path, admitted.manifest, runs):
        # It may be read-only, or in use for other runs. The results can be read all the same.
        with suppress(InputError), opening(admitted, display) as opened:
            opened.directory.finish()


def _share_sources(opened: Opened | None) -> dict[int, Checkpoint]:
    """The first process's, for all. A checkpoint of many runs is sent once."""
    own = opened.sources if opened else {}
    distinct = {source.folder: source for source in own.values()}
    indexes = {folder: source.model_dump() for folder, source in distinct.items()}
    indexes, folders = cluster.from_leader([indexes, [(run, source.folder) for run, source in own.items()]])
    checkpoints = {folder: Checkpoint(**index) for folder, index in indexes.items()}
    return {run: checkpoints[folder] for run, folder in folders}


def _cohorts(
    admitted: Admitted, sources: Mapping[int, Checkpoint], capacities: Mapping[Program, plan.Capacity]
) -> list[plan.Cohort]:
    """Runs of one program at one iteration. A program's cohorts come together."""
    found: dict[Program, dict[int | None, list[Run]]] = {}
    for run in admitted.pending:
        iteration = sources[run.number].iteration if run.number in sources else None
        found.setdefault(admitted.programs[run], {}).setdefault(iteration, []).append(run)
    return [plan.Cohort(program, runs, capacities[program]) for program, own in found.items() for runs in own.values()]


def _steps_left(admitted: Admitted, sources: Mapping[int, Checkpoint]) -> int:
    total = 0
    for run in admitted.pending:
        program = admitted.programs[run]
        done = sources[run.number].iteration if run.number in sources else program.first_iteration
        total += (program.loop.iterations - done) * program.loop.steps_per_iteration
    return total


def _announce(admitted: Admitted, resumed: int, display: Display) -> None:
    counts = f"{len(admitted.pending)} of {len(admitted.programs)} runs"
    counts += f", {resumed} from checkpoints," if resumed else ""
    display.say(f"Training {counts} on {devices.describe()}, in {admitted.path}")
    if advice := devices.unused_gpu_advice():
        display.say(advice)
    kept = admitted.manifest.fallbacks
    if not kept.cuda_graphs:
        display.say("CUDA graphs are off, since one has failed in this directory.")
    if kept.widths:
        display.say(f"A device takes as few as {min(kept.widths.values())} runs at a time, since memory has run out.")
    if kept.widths or not kept.cuda_graphs:
        display.say(f"To try without that, delete 'fallbacks' from {admitted.path / 'manifest.json'}.")
    for note in admitted.notes:
        display.say(f"Recorded: {note}.")


def train(admitted: Admitted, callbacks: Sequence[Callback], display: Display, signals: Signals) -> int:
    """Returns the signal that stopped it, or 0. What a callback raised is raised here, once the runs are saved."""
    path, saving = admitted.path, admitted.base.checkpoint
    for remark in admitted.remarks:
        display.say(f"{path} {remark}.")
    if not admitted.pending:
        display.say(f"{path} is already finished.")
        if cluster.is_leader():
            _mend(admitted, display)
        return 0

    programs = list(dict.fromkeys(admitted.programs[run] for run in admitted.pending))
    capacities = plan.capacities(programs, admitted.manifest.fallbacks.widths)
    with ExitStack() as stack:
        opened = stack.enter_context(opening(admitted, display)) if cluster.is_leader() else None
        directory, catalog = (opened.directory, opened.catalog) if opened else (None, None)
        sources = _share_sources(opened)
        rounds = plan.make_rounds(_cohorts(admitted, sources, capacities))
        _announce(admitted, len(sources), display)
        for warning in warnings_for(admitted) if opened else ():
            display.warn(warning)

        saver = Saver(path, catalog, saving.keep, display.warn)
        driver = Driver(path, admitted.manifest, directory, sources, saver, saving, callbacks, display, signals)
        with display.training(_steps_left(admitted, sources)):
            driver.train(rounds)

    if opened and (driver.halt.signal or driver.halt.failed):
        cause = "a signal" if driver.halt.signal else "an exception"
        display.warn(f"Stopped by {cause}. Run the same command again to go on from the last checkpoint in {path}.")
    if driver.error:
        raise driver.error
    return driver.halt.signal

"""`jaxdqn.load_checkpoint`: a run's whole training state."""

import os
import warnings
from pathlib import Path
from typing import NamedTuple

from jaxdqn.envs.config import one_call
from jaxdqn.errors import InputError, bad_value
from jaxdqn.objects.dotted import flatten, nest
from jaxdqn.objects.naming import is_unnamed
from jaxdqn.policy import Policy
from jaxdqn.request.request import experiment_of
from jaxdqn.runtime.program import Program
from jaxdqn.saved.objects import Overrides, with_objects
from jaxdqn.saved.policies import edited
from jaxdqn.saved.results import manifest_with_objects
from jaxdqn.settings import is_whole_number
from jaxdqn.snapshots import changed_arrays, read_carries
from jaxdqn.store import policies
from jaxdqn.store.checkpoints import Catalog, Checkpoint
from jaxdqn.store.manifest import Manifest
from jaxdqn.store.policies import At
from jaxdqn.training.loop import TrainState

_NO_FINAL_HINT = "A run saves none at its end under checkpoint.final=false."


class Snapshot(NamedTuple):
    """A run's training state at one checkpoint."""

    step: int  # the environment steps so far
    iteration: int  # the next iteration to pass to `Trainer.step`; negative during the warm-up
    state: TrainState  # its leaves are NumPy arrays
    policy: Policy


def find_checkpoint(directory: Path, manifest: Manifest, run: int, at: At) -> Checkpoint:
    if at != "last" and not is_whole_number(at):
        raise bad_value("at", at, "expected 'last' or the step of a checkpoint.")
    catalog, size = Catalog(directory), manifest.steps_per_iteration(manifest.check_number(run, directory))
    saved = catalog.of_run(run)
    for checkpoint in reversed(saved):
        if at == "last" or checkpoint.iteration * size == manifest.reached(run, int(at)):
            if catalog.is_sound(checkpoint):
                step, end = checkpoint.iteration * size, manifest.runs[run].step or 0
                if at == "last" and checkpoint is saved[-1] and step < end:
                    why = "A NaN or an infinity stopped it." if manifest.runs[run].fault else _NO_FINAL_HINT
                    message = f"run {run} reached step {end}, but its last checkpoint is from step {step}. {why}"
                    warnings.warn(message, stacklevel=3)
                return checkpoint
            warnings.warn(f"{catalog.root / checkpoint.folder} is damaged, and is passed over.", stacklevel=3)
    if at == "last" or not saved:
        hint = "" if saved or manifest.runs[run].fault else _NO_FINAL_HINT
        raise InputError(f"run {run} has no sound checkpoint in {directory}. {hint}".strip())
    steps = ", ".join(map(str, sorted({checkpoint.iteration * size for checkpoint in saved})[-20:]))
    raise InputError(f"run {run} has no sound checkpoint from step {at}. The latest are from {steps}.")


def _program(manifest: Manifest, run: int, overrides: Overrides) -> Program:
    point = manifest.point(run)
    table = with_objects(point.values, point, flatten(nest(overrides or {})))
    # The evaluation's measure and the loss hold no state, so the user need not pass them again.
    table = table | {"eval": table["eval"] | {"measure": None}}
    if any(map(is_unnamed, flatten(table["agent"]["loss"]).values())):
        table["agent"] = table["agent"] | {"loss": "auto"}
    return Program(experiment_of(table).resolve())


def _is_edited(directory: Path, manifest: Manifest, run: int, program: Program) -> bool:
    """Whether the network disagrees with the saved policy's probe. With no policy yet, only shapes can be checked."""
    if policies.is_lost(directory, run):
        return False
    saved = policies.load(directory, manifest, run)
    probe = saved.probe
    return bool(probe and not probe.agrees_with(program.probe(program.settings, saved.weights, probe.observations)))


@one_call()
def load_checkpoint(
    directory: str | os.PathLike[str],
    run: int = 0,
    overrides: Overrides = None,
    *,
    at: At = "last",
    allow_code_change: bool = False,
) -> Snapshot:
    """Loads a run's newest checkpoint, or the one `at` a step: both networks, the optimiser, replay and environments.

    `overrides` supplies any of your own objects that cannot be imported, as for `load_policy`.
    """
    path = Path(directory).expanduser()
    manifest = manifest_with_objects(directory)
    checkpoint = find_checkpoint(path, manifest, run, at)
    program = _program(manifest, run, overrides)
    if changed := changed_arrays(checkpoint, program):
        raise InputError(f"run {run} was saved with other arrays than this code has ({', '.join(changed[:4])}).")
    if not allow_code_change and _is_edited(path, manifest, run, program):
        raise edited(path, run)
    loop, state = program.loop, program.typed(read_carries(path, program, {run: checkpoint})[run].state)
    return Snapshot(
        step=checkpoint.iteration * loop.steps_per_iteration,
        iteration=checkpoint.iteration - loop.warmup,
        state=state,
        policy=Policy(loop.agent.q_function(loop.spec), loop.policy(state)),
    )

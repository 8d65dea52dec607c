"""Finds the checkpoints that runs resume from. The caller must hold the directory's lock."""

from collections.abc import Sequence

from jaxdqn.admission.admit import Admitted
from jaxdqn.errors import InputError
from jaxdqn.request.request import Run
from jaxdqn.snapshots import changed_arrays
from jaxdqn.store.checkpoints import Catalog, Checkpoint
from jaxdqn.store.directory import peek


def find_checkpoints(admitted: Admitted, catalog: Catalog, runs: Sequence[Run]) -> dict[int, Checkpoint]:
    """Returns each run's newest checkpoint, if it has one. Raises an InputError if a pending run cannot resume."""
    manifest = admitted.manifest
    if peek(admitted.path) != admitted.found:
        raise InputError(f"{admitted.path} was just changed by another process. Run the command again.")
    checkpoints = catalog.survey([run.number for run in runs if manifest.runs[run.number].journals])
    fitting = set()
    for run in admitted.pending:
        program, checkpoint = admitted.programs[run], checkpoints.get(run.number)
        if checkpoint and (checkpoint.folder, program) not in fitting:
            if changed := changed_arrays(checkpoint, program):
                reason = f"its arrays differ from this code's ({', '.join(changed[:4])})"
                raise InputError(
                    f"cannot go on from {catalog.root / checkpoint.folder}: {reason}. Use another --out (or out=)."
                )
            fitting.add((checkpoint.folder, program))
        reached = furthest_step(admitted, run, checkpoint)
        if reached > program.loop.iterations * program.loop.steps_per_iteration:
            raise InputError(f"run {run.number} is already at step {reached}. Ask for that many steps, or more.")
    return checkpoints


def furthest_step(admitted: Admitted, run: Run, checkpoint: Checkpoint | None) -> int:
    """Returns the last step with a checkpoint or a result. Rows up to that step stay until newer ones replace them."""
    saved = checkpoint.iteration * admitted.programs[run].loop.steps_per_iteration if checkpoint else 0
    return max(saved, admitted.manifest.runs[run.number].step or 0)

"""Finds the checkpoints that runs resume from. The caller must hold the directory's lock."""

from collections.abc import Sequence

from jaxdqn.admission.admit import Admitted
from jaxdqn.errors import InputError
from jaxdqn.request.request import Run
from jaxdqn.snapshots import changed_arrays
from jaxdqn.store.checkpoints import Catalog, Checkpoint
from jaxdqn.store.directory import peek


def find_sources(admitted: Admitted, catalog: Catalog, runs: Sequence[Run]) -> dict[int, Checkpoint]:
    """Returns each run's newest checkpoint, if it has one. Raises an InputError if a pending run cannot resume."""
    manifest = admitted.manifest
    if peek(admitted.path) != admitted.found:
        raise InputError(f"{admitted.path} was just changed by another process. Run the command again.")
    sources = catalog.survey([run.number for run in runs if manifest.runs[run.number].journals])
    fitting = set()
    for run in admitted.pending:
        program, source = admitted.programs[run], sources.get(run.number)
        if source and (source.folder, program) not in fitting:
            if changed := changed_arrays(source, program):
                reason = f"its arrays differ from this code's ({', '.join(changed[:4])})"
                raise InputError(
                    f"cannot go on from {catalog.root / source.folder}: {reason}. Use another --out (or out=)."
                )
            fitting.add((source.folder, program))
        reached = furthest_step(admitted, run, source)
        if reached > program.loop.iterations * program.loop.steps_per_iteration:
            raise InputError(f"run {run.number} is already at step {reached}. Ask for that many steps, or more.")
    return sources


def furthest_step(admitted: Admitted, run: Run, source: Checkpoint | None) -> int:
    """Returns the last step with a checkpoint or a result. Rows up to that step stay until newer ones replace them."""
    saved = source.iteration * admitted.programs[run].loop.steps_per_iteration if source else 0
    return max(saved, admitted.manifest.runs[run.number].step or 0)

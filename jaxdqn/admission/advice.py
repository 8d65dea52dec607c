"""Messages shown before training: where it runs, and which runs are likely to learn less than the user expects."""

from collections.abc import Iterator

from jaxdqn.admission.admit import Admitted
from jaxdqn.admission.reconcile import stops_learning
from jaxdqn.runtime import devices
from jaxdqn.runtime.program import Program


def _program_warnings(program: Program, is_older: bool) -> Iterator[str]:
    settings, loop = program.settings, program.loop
    steps = max(settings.steps, int(settings.horizon))  # a run that is trained in stages counts in full
    updates = (-(-steps // loop.steps_per_iteration) - loop.warmup) * loop.agent.updates()
    wants_advice = settings.follow_width or is_older  # in an older directory it is off, but not by choice
    if wants_advice and (shortfall := settings.tuned.shortfall(settings.env.num_envs, steps, updates)):
        yield shortfall
    if stops_learning(settings, after=0):
        yield "agent.lr_schedule reaches zero before the run ends, and nothing is learned from there on."


def warnings_for(admitted: Admitted) -> list[str]:
    """Returns the warnings about the pending runs, without duplicates."""
    programs = dict.fromkeys(admitted.programs[run] for run in admitted.pending)
    is_older = any("follow_width" in stored.kept for stored in admitted.manifest.settings)
    return list(dict.fromkeys(warning for program in programs for warning in _program_warnings(program, is_older)))


def announcements(admitted: Admitted, resumed: int) -> Iterator[str]:
    """Yields the messages to show as training starts. `resumed` is the number of runs that resume from checkpoints."""
    counts = f"{len(admitted.pending)} of {len(admitted.programs)} runs"
    counts += f", {resumed} from checkpoints," if resumed else ""
    yield f"Training {counts} on {devices.describe()}, in {admitted.path}"
    if advice := devices.unused_gpu_advice():
        yield advice
    kept = admitted.manifest.fallbacks
    if not kept.cuda_graphs:
        yield "CUDA graphs are off, since one has failed in this directory."
    if kept.widths:
        yield f"A device takes as few as {min(kept.widths.values())} runs at a time, since memory has run out."
    if kept.widths or not kept.cuda_graphs:
        yield f"To try without that, delete 'fallbacks' from {admitted.path / 'manifest.json'}."
    for note in admitted.notes:
        yield f"Recorded: {note}."

"""Warnings about runs that are allowed, but are likely to learn less than the user expects."""

from collections.abc import Iterator

from jaxdqn.admission.admit import Admitted
from jaxdqn.admission.reconcile import stops_learning
from jaxdqn.runtime.program import Program


def _of_program(program: Program, is_older: bool) -> Iterator[str]:
    settings, loop = program.settings, program.loop
    steps = max(settings.steps, int(settings.horizon))  # a run that is trained in stages counts in full
    updates = (-(-steps // loop.steps_per_iteration) - loop.warmup) * loop.agent.updates()
    wants_advice = settings.follow_width or is_older  # an older directory has it off, but not by the user's choice
    if wants_advice and (shortfall := settings.tuned.shortfall(settings.env.num_envs, steps, updates)):
        yield shortfall
    if stops_learning(settings, after=0):
        yield "agent.lr_schedule reaches zero before the run ends, and nothing is learned from there on."


def warnings_for(admitted: Admitted) -> list[str]:
    """Of the runs that are still to be trained, each said once."""
    programs = dict.fromkeys(admitted.programs[run] for run in admitted.pending)
    is_older = "follow_width" in admitted.manifest.kept
    return list(dict.fromkeys(warning for program in programs for warning in _of_program(program, is_older)))

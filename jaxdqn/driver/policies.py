"""What is saved of a run as its policy, and which of its evaluated policies are kept."""

from collections.abc import Mapping
from pathlib import Path

import jax

from jaxdqn.driver.wave import Wave
from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.request import Run
from jaxdqn.snapshots import saved_policy
from jaxdqn.store import policy_file
from jaxdqn.store.directory import writing
from jaxdqn.store.manifest import Manifest, Outcome
from jaxdqn.store.policies import Kept, best_of


def keep_evaluated(path: Path, wave: Wave) -> None:
    """After each chunk, and before its rows are logged."""
    keep = wave.program.settings.eval.keep
    if keep == "last":
        return
    scores = wave.evaluated()
    weights = wave.policies() if scores else {}
    for run in wave.own if scores or wave.has_stood_still else ():
        kept = Kept(path, run.number)
        earlier = kept.scores(before=wave.step) if keep == "best" else {}
        is_wanted = run in scores and (keep == "all" or best_of(earlier | {wave.step: scores[run]}) == wave.step)
        saved = saved_policy(run, wave.program, weights[run]) if is_wanted else None
        with writing(path):
            if saved:
                kept.add(wave.step, saved, scores[run])
            else:  # the run may have ended here before, or taken another course
                kept.discard([wave.step])
            kept.discard(earlier.keys() - _still_needed(earlier, wave))


def _still_needed(earlier: Mapping[int, float], wave: Wave) -> set[int | None]:
    """The best before each step that the run may go on from: this one, and those of its last two checkpoints."""
    ends = [wave.step, *([] if wave.is_done else wave.saved_steps[-2:])]
    return {best_of({step: score for step, score in earlier.items() if step < end}) for end in ends}


def score_best(path: Path, manifest: Manifest, wave: Wave, outcomes: Mapping[Run, Outcome]) -> None:
    """Fills in each outcome's `best_step` and `best_return`."""
    if wave.program.settings.eval.keep == "last":
        return
    bests = {}
    for run, outcome in outcomes.items():
        kept = Kept(path, run.number)
        outcome.best_step = best_of(kept.scores())
        if outcome.best_step:
            weights = policy_file.read(kept.path(outcome.best_step), manifest.values(run.number)["agent"]).weights
            bests[run] = _arranged_as(wave.program.weights, weights)
    for run, score in wave.retried(bests).items():
        outcomes[run].best_return = score


def _arranged_as(like: Weights, weights: Weights) -> Weights:
    """A file has no place for the empty parts of a tree."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(weights))

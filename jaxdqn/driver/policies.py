"""Saves the evaluated policies that `eval.keep` asks for, and scores the best. A faulty run keeps its last good one."""

from collections.abc import Callable, Mapping
from pathlib import Path

import jax

from jaxdqn.driver.wave import Wave, mean_return
from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.request import Run
from jaxdqn.snapshots import save_policy, saved_policy
from jaxdqn.store import policy_file
from jaxdqn.store.directory import writing
from jaxdqn.store.manifest import Manifest, Outcome, StoredRun
from jaxdqn.store.policies import Kept, best_of, is_lost


def keep_evaluated(path: Path, wave: Wave) -> None:
    """Saves or discards evaluated policies as `eval.keep` says. Call it after each chunk, before logging the rows."""
    keep = wave.program.settings.eval.keep
    if keep == "last":
        return
    scores = wave.evaluated()
    weights = wave.policies() if scores else {}
    for run in wave.going if scores or wave.took_no_steps else ():
        kept = Kept(path, run.number)
        earlier = kept.scores(before=wave.step) if keep == "best" else {}
        is_wanted = run in scores and (keep == "all" or best_of(earlier | {wave.step: scores[run]}) == wave.step)
        saved = saved_policy(run, wave.program, weights[run]) if is_wanted else None
        with writing(path):
            if saved:
                kept.add(wave.step, saved, scores[run])
            else:  # an earlier attempt may have saved a policy at this step
                kept.discard([wave.step])
            kept.discard(earlier.keys() - _still_needed(earlier, wave))


def _still_needed(earlier: Mapping[int, float], wave: Wave) -> set[int | None]:
    """Returns the steps of the best policies as of now and as of the last two checkpoints, where a run may resume."""
    ends = [wave.step, *([] if wave.is_done else wave.saved_steps[-2:])]
    return {best_of({step: score for step, score in earlier.items() if step < end}) for end in ends}


def keep_last_good(path: Path, stored: StoredRun, wave: Wave, run: Run) -> int:
    """Saves the last good policy of a run with a fault, and returns the step of the policy that the run then has.

    A finished result's policy stays, and so does one from a later step.
    """
    good, saved_step = wave.good[run], stored.policy_step or 0
    is_better = not stored.scores and good.step >= saved_step and good.weights.are_finite()
    if not (is_better or is_lost(path, run.number)):
        return saved_step
    save_policy(path, run, wave.program, good.weights)
    return good.step


def score_best(
    path: Path, manifest: Manifest, wave: Wave, outcomes: Mapping[Run, Outcome], warn: Callable[[str], None]
) -> None:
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
    for run, played in wave.rescored(bests).items():
        if cause := played.describe_fault(wave.loop.spec):
            warn(f"The best policy of run {run.number} has no `best_return`: in its evaluation, {cause}.")
        else:
            outcomes[run].best_return = mean_return(played.episodes)


def _arranged_as(like: Weights, weights: Weights) -> Weights:
    """Gives `weights` the tree structure of `like`, since a policy file drops empty subtrees."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(weights))

"""What is saved of a run as its policy, and which of its evaluated policies are kept."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

from jaxdqn.agents import Agent
from jaxdqn.driver.wave import Wave
from jaxdqn.networks.qfunction import Weights
from jaxdqn.probes import Probe, probe_observations
from jaxdqn.request.request import Run
from jaxdqn.runtime.program import Program
from jaxdqn.settings import to_table
from jaxdqn.store import policies, policy_file
from jaxdqn.store.directory import writing
from jaxdqn.store.manifest import Manifest, Outcome
from jaxdqn.store.policies import Kept, best_of
from jaxdqn.store.policy_file import SavedPolicy


def _saved(run: Run, program: Program, weights: Weights) -> SavedPolicy:
    agent, spec = run.settings.agent, program.loop.spec
    has_own_function = type(agent).q_function is not Agent.q_function
    deciding = ["network", "head", "reward_scale"]
    deciding += ["core", "reward_clip"] if agent.has_core else []
    deciding += ["ensemble"] if agent.ensemble.members > 1 else []
    table = to_table(agent if has_own_function else {name: getattr(agent, name) for name in deciding})
    parts = (agent.network, agent.core, agent.head)
    is_ours = all(type(part).__module__.startswith("jaxdqn.") and not hasattr(part, "module") for part in parts)
    probe = None
    if has_own_function or not is_ours:
        observations = probe_observations(spec, weights)
        q = np.asarray(program.probe(run.settings, weights, observations))
        probe = Probe(observations, q, jax.default_backend())
    return SavedPolicy(table, spec, weights, probe)


def save_policy(path: Path, run: Run, program: Program, weights: Weights) -> None:
    saved = _saved(run, program, weights)
    with writing(path):
        policies.save(path, run.number, saved)


def keep_evaluated(path: Path, wave: Wave) -> None:
    """Comes before the evaluation's rows are logged. Earlier bests stay, since a run may go on from before this one."""
    keep = wave.program.settings.eval.keep
    if keep == "last" or not wave.evaluated():
        return
    weights = wave.policies()
    for run, score in wave.evaluated().items():
        kept = Kept(path, run.number)
        is_wanted = keep == "all" or best_of(kept.scores(before=wave.step) | {wave.step: score}) == wave.step
        saved = _saved(run, wave.program, weights[run]) if is_wanted else None
        with writing(path):
            if saved:
                kept.add(wave.step, saved, score)
            else:
                kept.discard([wave.step])  # an earlier attempt may have had its best here


def drop_beaten(path: Path, runs: Sequence[Run], step: int) -> None:
    """Once a checkpoint has `step`. The evaluation there does not count, since going on from it repeats that."""
    for run in runs:
        if run.settings.eval.keep == "best":
            kept = Kept(path, run.number)
            with suppress(OSError):
                scores = kept.scores(before=step)
                kept.discard(scores.keys() - {best_of(scores)})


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

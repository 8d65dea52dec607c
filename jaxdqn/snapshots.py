"""Moves a program's arrays to and from the store: reads runs from checkpoints, and saves their policies."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from jaxdqn.identity.probes import Probe, probe_observations
from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.request import Run
from jaxdqn.runtime.program import TALLY, Program, RunState
from jaxdqn.store import policies
from jaxdqn.store.checkpoints import Checkpoint, layout_of, read_runs
from jaxdqn.store.directory import writing
from jaxdqn.store.policy_file import SavedPolicy


def changed_arrays(checkpoint: Checkpoint, program: Program) -> list[str]:
    """Names the arrays whose shape or dtype differs from the checkpoint's. Skips the tally, which can be reset."""
    old, new = checkpoint.layout, layout_of(program.by_name(program.carry))
    return sorted(name for name in (old.keys() | new.keys()) - set(TALLY) if old.get(name) != new.get(name))


def read_carries(path: Path, program: Program, checkpoints: Mapping[int, Checkpoint]) -> dict[int, RunState]:
    """Reads each run's carry from its checkpoint, which may have been saved on other devices."""
    carries = {}
    for checkpoint in {own.folder: own for own in checkpoints.values()}.values():
        runs = {run for run, own in checkpoints.items() if own.folder == checkpoint.folder}
        stale = () if checkpoint.metrics == program.tallied else TALLY  # drop a tally of different metrics
        for run, arrays in read_runs(path, checkpoint, runs).items():
            carries[run] = program.from_names({name: x for name, x in arrays.items() if name not in stale})
    return carries


def saved_policy(run: Run, program: Program, weights: Weights) -> SavedPolicy:
    model, spec, probe = run.settings.agent, program.loop.spec, None
    if model.runs_users_code():
        observations = probe_observations(spec, weights)
        q = np.asarray(program.probe(run.settings, weights, observations))
        probe = Probe(observations, q, jax.default_backend())
    return SavedPolicy(model.definition(), spec, weights, probe)


def save_policy(path: Path, run: Run, program: Program, weights: Weights) -> None:
    saved = saved_policy(run, program, weights)
    with writing(path):
        policies.save(path, run.number, saved)

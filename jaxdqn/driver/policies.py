"""What is saved of a run as its policy."""

from pathlib import Path

import jax
import numpy as np

from jaxdqn.agents import Agent
from jaxdqn.networks.qfunction import Weights
from jaxdqn.policy import Probe, probe_observations
from jaxdqn.request.request import Run
from jaxdqn.runtime.program import Program
from jaxdqn.settings import to_table
from jaxdqn.store import policies
from jaxdqn.store.directory import writing


def save_policy(path: Path, run: Run, program: Program, weights: Weights) -> None:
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
    with writing(path):
        policies.save(path, run.number, policies.SavedPolicy(table, spec, weights, probe))

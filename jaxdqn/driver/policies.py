"""What is saved of a run as its policy."""

from pathlib import Path

import jax
import numpy as np

from jaxdqn.agents import Agent
from jaxdqn.naming import is_reference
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
    table = to_table(agent if has_own_function else {k: getattr(agent, k) for k in ("network", "head", "reward_scale")})
    parts = (agent.network, agent.head)
    is_ours = all(type(part).__module__.startswith("jaxdqn.") for part in parts)
    probe = None
    if has_own_function or not is_ours or is_reference(table["network"].get("module")):
        observations = probe_observations(spec, weights)
        q = np.asarray(program.probe(run.settings, weights, observations))
        probe = Probe(observations, q, jax.default_backend())
    with writing(path):
        policies.save(path, run.number, policies.SavedPolicy(table, spec, weights, probe))

"""`jaxdqn.load_policy`: loads a saved policy, and checks that its network computes what it did in training."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import numpy as np

from jaxdqn.agents import DQN, Agent
from jaxdqn.agents.model import Model
from jaxdqn.errors import ALLOW_CODE_CHANGE, InputError, bad_value, under
from jaxdqn.identity.probes import probe_values
from jaxdqn.networks.qfunction import QFunction
from jaxdqn.networks.torsos import Custom
from jaxdqn.objects.dotted import flatten, nest
from jaxdqn.objects.naming import is_reference, is_unnamed, lookup
from jaxdqn.policy import Policy
from jaxdqn.saved.objects import Overrides, with_objects
from jaxdqn.saved.results import manifest_with_objects
from jaxdqn.settings import fields
from jaxdqn.store import policies
from jaxdqn.store.manifest import Manifest, StoredPoint
from jaxdqn.store.policies import At
from jaxdqn.store.policy_file import SavedPolicy


def _agent(table: Mapping[str, Any], point: StoredPoint, overrides: Mapping[str, Any]) -> Agent:
    settings = with_objects({"agent": table}, point, overrides)["agent"]
    # An agent that overrides `q_function` was saved whole, but can act without its loss or other unimportable extras.
    needed = {
        name: value
        for name, value in settings.items()
        if name in ("kind", *fields(Model))
        or not (name in ("loss", "optimizer") or any(map(is_unnamed, flatten({name: value}).values())))
    }
    with under("agent"):
        agent = _agent_class(needed.pop("kind", DQN)).of(needed)
        for name, module in agent.modules().items():
            with under(name):
                lookup(module)
    return agent


def _agent_class(kind: Any) -> type[Agent]:
    cls = lookup(kind) if is_reference(kind) else Agent.kinds.get(kind, kind)
    if not (isinstance(cls, type) and issubclass(cls, Agent)):
        raise bad_value("", kind, "expected the subclass of Agent that was trained. Import it, or pass it again.")
    return cls


def _rebuild(saved: SavedPolicy, point: StoredPoint, overrides: Mapping[str, Any]) -> Agent:
    if saved.possible_agent:
        try:
            return _agent(saved.possible_agent, point, overrides)
        except InputError as error:
            if error.key != "agent" or "agent" in overrides:
                raise
            name = saved.possible_agent["kind"]
            warnings.warn(f"{name} is not at hand. If it has its own q_function, pass it as 'agent'.", stacklevel=4)
    return _agent(saved.agent, point, overrides)


def _in_trained_form(agent: Agent, saved: SavedPolicy) -> Agent:
    """Converts a Linen class to an instance, or the reverse, to match training: the two name weights differently."""
    if not isinstance(agent.network, Custom):
        return agent
    module, was_instance = lookup(agent.network.module), "_Adopt_0" in saved.weights.params.get("torso", {})
    if was_instance and isinstance(module, type) and issubclass(module, nn.Module):
        return agent.update({"network.module": module()})
    if isinstance(module, nn.Module) and not was_instance:
        arguments = {
            x.name: getattr(module, x.name) for x in dataclasses.fields(module) if x.init and x.name != "parent"
        }
        return agent.update({"network.module": functools.partial(type(module), **arguments)})
    return agent


def _is_edited(saved: SavedPolicy, q_function: QFunction) -> bool:
    """Whether the network disagrees with the saved probe. Format 1 has none, so weight shapes are compared."""
    try:
        if saved.probe:
            values = jax.jit(lambda *arguments: probe_values(q_function, saved.spec, *arguments))
            return not saved.probe.agrees_with(values(saved.weights, saved.probe.observations))
        if isinstance(q_function.network, Custom) and len(saved.spec.leaves) == 1:
            spec = dataclasses.replace(saved.spec, structure=jax.tree.structure(0))
            fresh = jax.eval_shape(dataclasses.replace(q_function, spec=spec).init, jax.random.key(0))
            return jax.tree.map(lambda x: x.shape, fresh.params) != jax.tree.map(np.shape, saved.weights.params)
    except flax.errors.FlaxError:  # the network asks for weights that the policy does not have
        return True
    except (AttributeError, TypeError, KeyError):  # the network needs the environment's observation class
        return False
    return False


def edited(directory: Path, run: int) -> InputError:
    return InputError(
        f"run {run} of {directory} was trained with different code: its network no longer gives the values that it "
        f"gave then. Restore the code or pass the object again, or use the new code by {ALLOW_CODE_CHANGE}."
    )


def open_policy(
    directory: Path, manifest: Manifest, run: int, at: At, overrides: Overrides, allow_code_change: bool
) -> Policy:
    """Loads a policy and checks its code. `overrides` outside `agent` are left to the caller."""
    saved, point = policies.load(directory, manifest, run, at), manifest.point(run)
    given = flatten({"agent": nest(overrides or {}).get("agent", {})})
    q_function = _in_trained_form(_rebuild(saved, point, given), saved).q_function(saved.spec)
    if not allow_code_change and saved.weights.are_finite() and _is_edited(saved, q_function):
        raise edited(directory, run)
    return Policy(q_function, saved.weights)


def load_policy(
    directory: str | os.PathLike[str],
    run: int = 0,
    overrides: Overrides = None,
    *,
    at: At = "last",
    allow_code_change: bool = False,
) -> Policy:
    """Loads a run's last policy or, if `eval.keep` saved it, the one `at="best"` or at a step.

    Your own network, core, head or agent is imported. If it cannot be, as with a class in a notebook, give the `Result`
    of `run` as `directory`, or pass the object again, as in `overrides={"agent.network": MyNet()}`. The policy is
    refused unless it computes what it did in training.
    """
    for key in flatten(nest(overrides or {})):
        # `env.id` is allowed so that the same overrides work for `score`, which may need an unimportable environment.
        if key.partition(".")[0] != "agent" and key != "env.id":
            raise InputError("has no effect on a saved policy.", key)
    path = Path(directory).expanduser()
    return open_policy(path, manifest_with_objects(directory), run, at, overrides, allow_code_change)

"""`jaxdqn.load_policy`: a saved policy, with the very network that it was trained as."""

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
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.naming import is_reference, is_unnamed, lookup
from jaxdqn.networks.cores import Cell, Core
from jaxdqn.networks.heads import Head
from jaxdqn.networks.qfunction import QFunction
from jaxdqn.networks.torsos import Custom, Network
from jaxdqn.policy import Policy, probe_values
from jaxdqn.settings import Part, flatten, nest, to_table
from jaxdqn.store import policies
from jaxdqn.store.manifest import Manifest, read_manifest
from jaxdqn.store.policies import SavedPolicy

Overrides = Mapping[str, Any] | None

_DECIDING = ("agent.network", "agent.core", "agent.head")
_FAMILIES: dict[str, type[Part]] = {
    "agent.kind": Agent,
    "agent.network.kind": Network,
    "agent.core.kind": Core,
    "agent.head.kind": Head,
}


def _is_users(key: str, saved: Any) -> bool:
    """Whether the saved value stands for code of the user's, which may have to be passed again."""
    if key not in _FAMILIES:
        return is_reference(saved)
    registered = _FAMILIES[key].kinds.get(saved)
    return registered is None or not registered.__module__.startswith("jaxdqn.")


def _from_instance(key: str, part: Part, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The code that a part brings. Its other settings must be the saved ones, where they were given."""
    code: dict[str, Any] = {f"{key}.kind": type(part)} if f"{key}.kind" in saved else {}
    for name, value in vars(part).items():
        inner = f"{key}.{name}"
        if inner in _DECIDING and isinstance(value, Part) and name in part.given():
            code |= _from_instance(inner, value, saved)
        elif is_reference(saved.get(inner)):
            code[inner] = value
        elif inner in saved and name in part.given() and to_table(value) not in (saved[inner], "auto"):
            raise InputError(f"was {saved[inner]!r} in training, and cannot be changed in a saved policy.", inner)
    return code


def _passed_again(overrides: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The user's objects, by the dotted key that each fills. Any other override of the agent is refused."""
    code: dict[str, Any] = {}
    for key, value in overrides.items():
        places = [f"{key}.kind"] if isinstance(value, Part) else [f"{key}.module", f"{key}.kind", key]
        holds_code = any(_is_users(k, v) for k, v in saved.items() if k.startswith(f"{key}."))
        place = next((place for place in places if place in saved and _is_users(place, saved[place])), None)
        if isinstance(value, Part) and holds_code:
            code |= _from_instance(key.removesuffix(".kind"), value, saved)
        elif place:
            code[place] = value
        else:
            raise InputError(
                "cannot be changed in a saved policy. Only your own network or agent can be passed again.", key
            )
    return code


def _agent(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> Agent:
    saved = flatten(table, "agent.")
    settings = nest(saved | _passed_again(overrides, saved))["agent"]
    # An agent with a `q_function` of its own was saved whole, but a loss or the like that is not at hand is no matter.
    needed = {
        name: value
        for name, value in settings.items()
        if name in ("kind", "network", "core", "head")
        or not (name in ("loss", "optimizer") or any(map(is_unnamed, flatten({name: value}).values())))
    }
    with under("agent"):
        agent = _agent_class(needed.pop("kind", DQN)).of(needed)
        for name, part in (("network", agent.network), ("core", agent.core)):
            if isinstance(part, Custom | Cell):
                with under(name):
                    lookup(part.module)
    return agent


def _agent_class(kind: Any) -> type[Agent]:
    cls = lookup(kind) if is_reference(kind) else Agent.kinds.get(kind, kind)
    if not (isinstance(cls, type) and issubclass(cls, Agent)):
        raise bad_value("", kind, "expected the subclass of Agent that was trained. Import it, or pass it again.")
    return cls


def _rebuild(saved: SavedPolicy, overrides: Mapping[str, Any]) -> Agent:
    if saved.possible_agent:
        try:
            return _agent(saved.possible_agent, overrides)
        except InputError as error:
            if error.key != "agent" or "agent" in overrides:
                raise
            name = saved.possible_agent["kind"]
            warnings.warn(f"{name} is not at hand. If it has its own q_function, pass it as 'agent'.", stacklevel=4)
    return _agent(saved.agent, overrides)


def _in_trained_form(agent: Agent, saved: SavedPolicy) -> Agent:
    """A Linen class and an instance of it name their weights differently, and either may be passed for the other."""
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
    """Format 1 has no probe. There, the shapes of the weights are all that can be compared."""
    try:
        if saved.probe:
            values = jax.jit(lambda *arguments: probe_values(q_function, saved.spec, *arguments))
            return not saved.probe.agrees_with(values(saved.weights, saved.probe.observations))
        if isinstance(q_function.network, Custom) and len(saved.spec.leaves) == 1:
            spec = dataclasses.replace(saved.spec, structure=jax.tree.structure(0))
            fresh = jax.eval_shape(dataclasses.replace(q_function, spec=spec).init, jax.random.key(0))
            return jax.tree.map(lambda x: x.shape, fresh.params) != jax.tree.map(np.shape, saved.weights.params)
    except flax.errors.FlaxError:  # it asks for weights that the policy does not have
        return True
    except (AttributeError, TypeError, KeyError):  # it needs the environment's own class of observations
        return False
    return False


def open_policy(directory: Path, manifest: Manifest, run: int, overrides: Overrides, allow_code_change: bool) -> Policy:
    """`overrides` outside `agent` are left to the caller."""
    saved = policies.load(directory, manifest, run)
    given = flatten({"agent": nest(overrides or {}).get("agent", {})})
    q_function = _in_trained_form(_rebuild(saved, given), saved).q_function(saved.spec)
    if not allow_code_change and _is_edited(saved, q_function):
        raise InputError(
            f"run {run} of {directory} was trained with different code: its network no longer gives the values that it "
            "gave then. Restore the code, or pass --allow-code-change to use the weights with the new one."
        )
    return Policy(q_function, saved.weights)


def load_policy(
    directory: str | os.PathLike[str], run: int = 0, overrides: Overrides = None, *, allow_code_change: bool = False
) -> Policy:
    """The final policy of a run.

    A network, core, head or agent named as `package.module:name` is imported. One that had no name must be passed
    again, as in `overrides={"agent.network": MyNet()}`. It is refused unless it computes what it did in training.
    """
    for key in flatten(nest(overrides or {})):
        # `env.id` is how `score` is given an unnamed environment, and the same overrides may serve both.
        if key.partition(".")[0] != "agent" and key != "env.id":
            raise InputError("has no effect on a saved policy.", key)
    path = Path(directory).expanduser()
    return open_policy(path, read_manifest(path), run, overrides, allow_code_change)

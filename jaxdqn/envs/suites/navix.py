"""Navix: MiniGrid in JAX (Pignatelli et al. 2024)."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import navix

from jaxdqn.envs.device.game import Game, GameStep, check_override_is_used, raw_key
from jaxdqn.envs.device.source import OnDevice
from jaxdqn.envs.encoding import Range, range_of
from jaxdqn.envs.source import Source
from jaxdqn.errors import bad_value, fitting_options, suggest
from jaxdqn.spec import PyTree
from jaxdqn.spec.actions import Actions

_FUNCTIONS = {"observation_fn": navix.observations, "reward_fn": navix.rewards, "termination_fn": navix.terminations}
"""The options that take a function, and the module in which a config's name for that function is looked up."""

# Navix declares 9 values or 256, and uses 11.
_VALUES = {"symbolic": Range(0, 10), "categorical": Range(-1, 10)}


class Navix(Game):
    def __init__(self, env: Any) -> None:
        self.env = env

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        timestep = self.env.reset(raw_key(key))
        return timestep.observation, timestep

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        timestep = self.env._step(state, action)  # `step` adds a reset that comes one step late
        return GameStep(
            timestep.observation, timestep, timestep.reward, timestep.is_termination(), timestep.is_truncation()
        )

    def actions(self, params: Any) -> Actions:
        return Actions.single(len(self.env.action_set))

    def time_limit(self, params: Any) -> int:
        return int(self.env.max_steps)

    def values(self, params: Any, path: Sequence[Any]) -> Range | None:
        name, space = getattr(self.env.observation_fn, "__name__", ""), self.env.observation_space
        declared = range_of(space.minimum, space.maximum)
        return _VALUES.get(name.removesuffix("_first_person"), declared)

    def film(self, states: Sequence[PyTree]) -> list[Any]:
        draw = jax.jit(navix.observations.rgb)
        return [draw(timestep.state) for timestep in states]


def adopt(env: Any, factory: Any = None) -> Source:
    check_override_is_used(env, step="_step")
    return OnDevice(Navix(env))


def from_id(name: str, options: Mapping[str, Any]) -> Source:
    if name not in navix.registry():
        raise bad_value("id", f"navix:{name}", f"unknown environment. {suggest(name, navix.registry())}")
    arguments = dict(options)
    for key, module in _FUNCTIONS.items():
        if isinstance(named := options.get(key), str):
            if not hasattr(module, named):
                raise bad_value(f"options.{key}", named, f"is not in {module.__name__}.")
            arguments[key] = getattr(module, named)
    with fitting_options(options, name):
        return adopt(navix.make(name, **arguments))

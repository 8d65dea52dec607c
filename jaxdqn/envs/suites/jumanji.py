"""Jumanji's tasks for one player (Bonnet et al. 2024)."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jumanji
import matplotlib.pyplot as plt
import numpy as np
from jumanji import specs, wrappers
from PIL import Image, ImageSequence

from jaxdqn.envs.device.game import NO_LIMIT, Game, GameStep, copy_chain, raw_key, several_players
from jaxdqn.envs.device.source import OnDevice
from jaxdqn.envs.encoding import Range, range_of
from jaxdqn.envs.source import Source
from jaxdqn.errors import InputError, bad_value, fitting_options, suggest
from jaxdqn.spec import PyTree
from jaxdqn.spec.actions import ActionPart, Actions

_REDUNDANT_WRAPPERS = (wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper)
_UNDECLARED: dict[tuple[Any, ...], Range] = {("Game2048", "board"): Range(0, 17)}  # the tiles' exponents


def _as_dicts(obs: Any) -> PyTree:
    """Converts an observation's named tuples and dataclasses to dicts, so that `action_mask` is found by key."""
    if dataclasses.is_dataclass(obs):
        obs = {field.name: getattr(obs, field.name) for field in dataclasses.fields(obs)}
    obs = obs._asdict() if hasattr(obs, "_asdict") else obs
    return {name: _as_dicts(value) for name, value in obs.items()} if isinstance(obs, Mapping) else obs


class Jumanji(Game):
    def __init__(self, env: Any) -> None:
        self.env = copy_chain(env, without=_REDUNDANT_WRAPPERS)
        self.is_users = not type(env.unwrapped).__module__.startswith("jumanji.")
        self._limit = getattr(env.unwrapped, "time_limit", None)
        self._unlimited = copy_chain(self.env)
        self._unlimited.unwrapped.time_limit = NO_LIMIT if self._limit else None

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        state, timestep = self.env.reset(raw_key(key))
        return _as_dicts(timestep.observation), state

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        """Also steps a copy with no time limit to detect termination, since most tasks set discount 0 at the limit."""
        action = action.astype(self.env.action_spec.dtype)
        following, timestep = self.env.step(state, action)
        unlimited = self._unlimited.step(state, action)[1] if self._limit else timestep
        terminated = timestep.last() & unlimited.last() & jnp.all(unlimited.discount == 0)
        extras = {name: x for name, x in (timestep.extras or {}).items() if getattr(x, "shape", None) == ()}
        obs = _as_dicts(timestep.observation)
        return GameStep(
            obs, following, timestep.reward, terminated, timestep.last() & ~terminated, episode_metrics=extras
        )

    def actions(self, params: Any) -> Actions:
        spec = self.env.action_spec
        if not (isinstance(spec, specs.BoundedArray) and jnp.issubdtype(spec.dtype, jnp.integer)):
            raise InputError("has continuous actions, and DQN needs discrete ones.", "id")
        low, high = (np.broadcast_to(x, spec.shape).ravel() for x in (spec.minimum, spec.maximum))
        return Actions((ActionPart(spec.shape, tuple((high - low + 1).tolist()), tuple(low.tolist())),))

    def time_limit(self, params: Any) -> int:
        is_known = not self.is_users and self.env is self.env.unwrapped
        return int(self._limit or NO_LIMIT) if is_known else 1

    def values(self, params: Any, path: Sequence[Any]) -> Range | None:
        if undeclared := _UNDECLARED.get((type(self.env.unwrapped).__name__, *path)):
            return undeclared
        spec = self.env.observation_spec
        for label in path:
            spec = getattr(spec, "_specs", {}).get(label)
        if not isinstance(spec, specs.BoundedArray):
            return None
        is_index = isinstance(spec, specs.DiscreteArray) and "step_count" not in path
        return range_of(spec.minimum, spec.maximum)._replace(is_index=is_index)

    def film(self, states: Sequence[PyTree]) -> list[Any]:
        before = set(plt.get_fignums())
        with tempfile.TemporaryDirectory() as scratch, plt.ioff():
            self.env.unwrapped.animate(states).save(Path(scratch, "film.gif"), writer="pillow", dpi=40)
            for number in set(plt.get_fignums()) - before:
                plt.close(number)
            with Image.open(Path(scratch, "film.gif")) as film:
                return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(film)]


def adopt(env: Any, factory: Any = None) -> Source:
    players = getattr(env.unwrapped, "num_agents", getattr(env.unwrapped, "_num_vehicles", 1))
    if players > 1:
        raise several_players(players)
    return OnDevice(Jumanji(env))


def from_id(name: str, options: Mapping[str, Any]) -> Source:
    known = sorted(jumanji.registered_environments())
    if name not in known:
        raise bad_value("id", f"jumanji:{name}", f"unknown environment. {suggest(name, known)}")
    with fitting_options(options, name):
        env = jumanji.make(name, **options)
    return adopt(env)

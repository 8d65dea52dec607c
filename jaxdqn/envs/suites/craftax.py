"""Craftax and Craftax-Classic (Matthews et al. 2024)."""

import dataclasses
import importlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import platformdirs
from craftax.craftax_env import make_craftax_env_from_name

from jaxdqn.envs.device.game import NO_LIMIT, Game, GameStep, check_override_is_used, copy_chain
from jaxdqn.envs.device.source import OnDevice
from jaxdqn.envs.source import Source
from jaxdqn.errors import bad_value, suggest
from jaxdqn.spec import PyTree
from jaxdqn.spec.actions import Actions

IDS = [f"Craftax-{game}{view}-v1" for game in ("Classic-", "") for view in ("Symbolic", "Pixels")]


def _package(is_classic: bool) -> str:
    """Returns the game's package name. Moves its texture cache to the user's cache if the package is read-only."""
    package = "craftax.craftax_classic" if is_classic else "craftax.craftax"
    constants: Any = importlib.import_module(f"{package}.constants")
    folder, name = os.path.split(constants.TEXTURE_CACHE_FILE)
    if not (os.path.exists(constants.TEXTURE_CACHE_FILE) or os.access(folder, os.W_OK)):
        constants.TEXTURE_CACHE_FILE = os.path.join(platformdirs.user_cache_dir("jaxdqn", ensure_exists=True), name)
    return package


class Craftax(Game):
    limit = "max_timesteps"

    def __init__(self, env: Any, params: Any, map_shape: tuple[int, ...] | None = None) -> None:
        """Given a `map_shape`, the symbolic observation is split into a "map" of that shape and a "status" vector."""
        self.env, self.defaults, self._map_shape = env, params, map_shape

    def _observation(self, obs: jax.Array) -> PyTree:
        if self._map_shape is None:
            return obs
        cells = math.prod(self._map_shape)
        return {"map": obs[:cells].reshape(self._map_shape) > 0, "status": obs[cells:]}

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset_env(key, params)
        return self._observation(obs), state

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        """Separates the time limit from Craftax's `done`. Achievements are percentages, and 0 until the end."""
        obs, state, reward, done, info = self.env.step_env(key, state, action, params)
        truncated = state.timestep >= params.max_timesteps
        terminated = done & (~truncated | self.env.is_terminal(state, params.replace(max_timesteps=NO_LIMIT)))
        achievements = {name: value for name, value in info.items() if name.startswith("Achievements/")}
        episode_metrics = achievements | info.get("episode_metrics", {})
        obs, metrics = self._observation(obs), info.get("metrics", {})
        return GameStep(obs, state, reward, terminated, truncated, metrics, episode_metrics)

    def actions(self, params: Any) -> Actions:
        return Actions.single(int(self.env.action_space(params).n))

    def space(self, params: Any) -> Any:
        return self.env.observation_space(params)

    def film(self, states: Sequence[PyTree]) -> list[Any]:
        renderer = importlib.import_module(_package("classic" in type(states[0]).__module__) + ".renderer")
        draw = jax.jit(renderer.make_craftax_pixel_renderer(renderer.BLOCK_PIXEL_SIZE_IMG))
        return [np.asarray(draw(state)).astype(np.uint8) for state in states]


def adopt(thing: Any, factory: Any = None) -> Source:
    env, params = thing if isinstance(thing, tuple) else (thing, thing.default_params)
    check_override_is_used(env, step="step_env", reset="reset_env")
    return OnDevice(Craftax(copy_chain(env), params))


def from_id(name: str, options: Mapping[str, Any]) -> Source:
    """Builds the game `name`. `options` may hold `split` and fields of the game's `StaticEnvParams`."""
    if name.replace("-AutoReset", "") not in IDS:
        raise bad_value("id", f"craftax:{name}", f"unknown environment. {suggest(name, IDS)}")
    _package("Classic" in name)
    env = make_craftax_env_from_name(name, auto_reset=True)  # only its `step_env` is called
    known = ["split", *(field.name for field in dataclasses.fields(env.static_env_params))]
    for key in options.keys() - known:
        raise bad_value(f"options.{key}", options[key], f"unknown option. {suggest(key, known)}")
    static = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
    split = static.pop("split", False)
    if not isinstance(split, bool) or (split and "Symbolic" not in name):
        raise bad_value("options.split", split, "expected true or false, and only a symbolic game can be split.")
    env = type(env)(env.static_env_params.replace(**static)) if static else env
    map_shape = importlib.import_module(type(env).__module__).get_map_obs_shape() if split else None
    return OnDevice(Craftax(env, env.default_params, map_shape))

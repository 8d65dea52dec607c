"""Gymnasium environments stepped one after another, each reset in the step that ends its episode."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxdqn import words
from jaxdqn.envs.host.stepping.generators import Generators, borrowed, seeded
from jaxdqn.objects.content import generators_in

Sums = dict[str, list[float]]
"""Each metric's total, and how many values went into it."""


class Field(NamedTuple):
    """One array of an observation."""

    path: tuple[Any, ...]  # the keys and positions that lead to it
    size: int
    dtype: str
    is_text: bool = False


class Recipe(NamedTuple):
    make: Callable[[], gymnasium.Env]
    fields: tuple[Field, ...]
    idle_action: Any  # action 0, in the action space's type
    frame_skip: int = 1
    repeats: bool = True  # whether skipped frames repeat the action, or take `idle_action`
    sticky: float = 0.0
    uses_globals: bool = True  # whether it may draw from global generators, and not only from its `np_random`
    has_generators: bool = False  # whether its copies share generators of the user's, such as a module's global
    films: bool = False


class Arrays(NamedTuple):
    """The buffers for one step of N environments. Results are copied at once, as environments may reuse arrays."""

    outcome: np.ndarray  # [3, N] rewards, terminated, truncated
    observations: Sequence[np.ndarray]  # [2, N, size] per field: `TimeStep.obs`, then `TimeStep.final_obs`

    @property
    def all(self) -> list[np.ndarray]:
        return [self.outcome, *self.observations]

    @classmethod
    def empty(cls, fields: Sequence[Field], count: int) -> "Arrays":
        return cls(np.zeros((3, count), np.float32), [np.empty((2, count, x.size), x.dtype) for x in fields])


class _IntAction(int):
    """A Python int that also has `np.int64`'s attributes, since Gymnasium's vector environments pass that type."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(np.int64(self), name)


def layers_of(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Returns `env` and each environment that it wraps, outermost first."""
    return [env, *layers_of(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def packages_of(env: gymnasium.Env) -> set[str]:
    """Returns the packages that define `env` and its wrappers. Their code counts as the user's, even if installed."""
    packages = {cls.__module__.partition(".")[0] for layer in layers_of(env) for cls in type(layer).__mro__}
    return packages - {"gymnasium", "builtins", "typing", "abc"}


def shared_generators(make: Callable[[], gymnasium.Env], env: gymnasium.Env) -> tuple[Any, ...]:
    """Returns the user's random generators that all of `make`'s environments share. `env` is one such environment."""
    return generators_in([make, tuple(map(type, layers_of(env)))], packages_of(env))


def first_observation(env: gymnasium.Env, seed: int) -> Any:
    """Seeds `env` and its spaces, in case its `reset` ignores the seed, and returns the first observation."""
    env.unwrapped.np_random = np.random.default_rng(seed)
    for space in (env.action_space, env.observation_space):
        space.seed(seed + 1)
    return _reset(env, seed=seed, options=None)


def rendering(make: Callable[[], gymnasium.Env]) -> gymnasium.Env:
    """Builds an environment, and switches it to `rgb_array` rendering if it supports that mode."""
    env = make()
    if env.render_mode != "rgb_array" and "rgb_array" in (env.metadata.get("render_modes") or ()):
        env.unwrapped.render_mode = "rgb_array"
    return env


def _renderer(env: Any) -> gymnasium.Env:
    """Returns the layer to render. It skips Gymnasium's checks, which need a `render_mode` that is often missing."""
    has_own_render = type(env).render is not gymnasium.Wrapper.render
    is_check = isinstance(env, gymnasium.wrappers.PassiveEnvChecker | gymnasium.wrappers.OrderEnforcing)
    return _renderer(env.env) if isinstance(env, gymnasium.Wrapper) and (is_check or not has_own_render) else env


def _reset(env: gymnasium.Env, **arguments: Any) -> Any:
    result = env.reset(**arguments)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{env.unwrapped}'s reset must return (observation, info).")
    return result[0]


def _scalar(value: Any, name: str) -> float:
    if isinstance(value, float | int):
        return value
    if np.size(value) != 1 or value is None:
        raise TypeError(f"the environment's {name} must be one number, not {value!r}.")
    return float(np.asarray(value).item())


def _add(sums: Sums, metrics: Any, prefix: str = "") -> None:
    """Adds the numbers in the nested `metrics` to `sums`. Other values are skipped, as `info` may hold anything."""
    for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
        _add(sums, value, f"{prefix}{name}/")
        with contextlib.suppress(TypeError, ValueError):
            number = _scalar(None if isinstance(value, str) else value, name)
            total = sums.setdefault(f"{prefix}{name}", [0.0, 0])
            total[0], total[1] = total[0] + number, total[1] + 1


class Group:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._sums = recipe, Sums()
        self._envs: list[gymnasium.Env] = []
        self._generators: list[Any] = []
        self._last_actions: list[Any] = []
        self._shared: tuple[Any, ...] = ()
        if recipe.has_generators:  # a worker process has different objects, so each process finds the generators itself
            with seeded(0), contextlib.closing(recipe.make()) as env:
                self._shared = shared_generators(recipe.make, env)
        self.film: list[Any] = []  # what the first environment rendered, up to the end of its first episode

    def _borrow_generators(self) -> contextlib.AbstractContextManager[None]:
        return borrowed(self._shared) if self._recipe.uses_globals else contextlib.nullcontext()

    def _write(self, obs: Any, arrays: Arrays, rows: Any, index: int) -> None:
        for field, array in zip(self._recipe.fields, arrays.observations, strict=True):
            value = functools.reduce(operator.getitem, field.path, obs)
            flat = words.encode(value) if field.is_text else np.asarray(value).reshape(-1)
            if flat.size != field.size:
                where = "".join(f"[{step!r}]" for step in field.path)
                raise ValueError(f"observation{where} has {flat.size} entries, and its space declares {field.size}.")
            array[rows, index] = flat

    def _record_frame(self, env: gymnasium.Env) -> None:
        if self._recipe.films:
            try:
                self.film.append(copy.copy(_renderer(env).render()))
            except (NotImplementedError, gymnasium.error.DependencyNotInstalled):
                self.film.append(None)

    def open(self, seeds: Sequence[int], arrays: Arrays) -> None:
        with self._borrow_generators():
            for index, seed in enumerate(seeds):
                is_shared = self._recipe.uses_globals
                self._generators.append(Generators(seed, self._shared) if is_shared else contextlib.nullcontext())
                with self._generators[index]:
                    env = self._recipe.make()
                    if any(env.unwrapped is other.unwrapped for other in self._envs[-1:]):
                        raise ValueError("the function returns one environment every time. It must build a new one.")
                    self._envs.append(env)
                    self._write(first_observation(env, seed), arrays, slice(None), index)
                    self._record_frame(env)
        self._last_actions = [self._recipe.idle_action] * len(seeds)

    def _act(self, index: int, action: Any) -> tuple[Any, float, bool, bool]:
        """Steps one environment, with sticky actions and frame skip as in `envs.wrappers`."""
        env, recipe, total = self._envs[index], self._recipe, 0.0
        for frame in range(recipe.frame_skip):
            if not (recipe.sticky and env.np_random.random() < recipe.sticky):
                self._last_actions[index] = action if recipe.repeats or frame == 0 else recipe.idle_action
            taken = self._last_actions[index]
            obs, reward, terminated, truncated, info = env.step(_IntAction(taken) if type(taken) is int else taken)
            total += _scalar(reward, "reward")
            is_over = bool(terminated or truncated)
            if info and isinstance(info, Mapping):
                _add(self._sums, info.get("metrics"))
                _add(self._sums, info.get("episode_metrics") if is_over else None)
            if is_over:
                break
        return obs, total, bool(terminated), bool(truncated)

    def step(self, actions: Sequence[Any], arrays: Arrays) -> None:
        outcomes = []
        with self._borrow_generators():
            for index, (env, action) in enumerate(zip(self._envs, actions, strict=True)):
                with self._generators[index]:
                    obs, reward, terminated, truncated = self._act(index, action)
                    self._write(obs, arrays, slice(None), index)
                    self._record_frame(env)
                    if terminated or truncated:
                        self._last_actions[index] = self._recipe.idle_action
                        self._write(_reset(env), arrays, 0, index)
                outcomes.append((reward, terminated, truncated))
        arrays.outcome.T[:] = outcomes

    def take_metrics(self) -> Sums:
        """Returns the metrics' sums since the last call, and clears them."""
        sums, self._sums = self._sums, {}
        return sums

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()

"""Gymnasium environments: by id, from a function, or copied from an object."""

import copy
import dataclasses
import functools
import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle

from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.host import atari, spaces, trials, wrapper_check
from jaxdqn.envs.host.env import HostEnv, Session
from jaxdqn.envs.host.source import OnHost
from jaxdqn.envs.host.stepping.group import Group, Recipe, rendering, shared_generators
from jaxdqn.envs.host.stepping.workers import Worker, Workers
from jaxdqn.envs.settings import EnvSettings
from jaxdqn.envs.source import MINIGRID_IDS, Source, require
from jaxdqn.errors import InputError, bad_value, suggest, under
from jaxdqn.identity.host_code import HostCode
from jaxdqn.objects.content import digest_of, generators_in
from jaxdqn.objects.naming import import_from_here, lookup
from jaxdqn.spec import PyTree, Spec


class Gymnasium(OnHost):
    def __init__(self, make: trials.Make, origin: Any, options: Mapping[str, Any]) -> None:
        """`origin` is what `make` came from: a registration, a function, or None if `make` copies an object."""
        self._make, self._origin, self._options = make, origin, options
        self._specs: dict[str, tuple[Spec, Callable[[np.ndarray], Any]]] = {}
        self._has_generators = False
        self._limit: Any = None
        self._idle: list[Worker] = []  # kept between a run's evaluations, since a worker takes 0.3 s to start
        self._open, self._counting = 0, threading.Lock()

    def _spec(self, encoding: str) -> tuple[Spec, Callable[[np.ndarray], Any]]:
        if encoding not in self._specs:
            with trials.built(self._make) as env:
                spec = spaces.spec_of(env, encoding)
                self._specs[encoding] = spec, spaces.translator(env.action_space, spec.action_parts)
                self._has_generators = bool(shared_generators(self._make, env))
                # MiniGrid keeps its own limit.
                self._limit = getattr(env.spec, "max_episode_steps", None) or getattr(env.unwrapped, "max_steps", None)
            if encoding == "auto":
                wrapper_check.check_wrappers(self._make, env)
        return self._specs[encoding]

    def resolve(self, settings: EnvSettings) -> dict[str, Any]:
        if settings.workers:
            try:
                cloudpickle.dumps(self._make)
            except Exception as error:
                raise bad_value(
                    "workers", settings.workers, f"the environment cannot be sent to one: {error}."
                ) from None
        return super().resolve(settings)

    def _begin(self, recipe: Recipe, workers: int) -> Session:
        with self._counting:
            self._open += 1
        return Session(Workers(recipe, workers, self._idle) if workers else Group(recipe), self._end)

    def _end(self) -> None:
        with self._counting:
            self._open -= 1
            while self._idle and not self._open:
                self._idle.pop().stop()

    def _is_gymnasiums_own(self) -> bool:
        if not isinstance(self._origin, EnvSpec) or self._origin.additional_wrappers:
            return False
        return getattr(self._origin.entry_point, "__module__", "").startswith("gymnasium.")

    def build(self, settings: EnvSettings, num_envs: int, filming: bool = False) -> VectorEnv:
        spec, translate = self._spec(settings.encoding)
        recipe = Recipe(
            make=functools.partial(rendering, self._make) if filming else self._make,
            fields=spaces.fields_of(spec),
            idle_action=translate(np.zeros(1, np.int32))[0],
            frame_skip=settings.frame_skip,
            repeats=settings.skip_mode == "repeat",
            sticky=settings.sticky_actions,
            uses_globals=self._has_generators or not self._is_gymnasiums_own(),
            has_generators=self._has_generators,
            films=filming,
        )
        begin = functools.partial(self._begin, recipe, 0 if filming else settings.workers)
        return HostEnv(begin, translate, self.sized(spec, num_envs))

    def usual_limit(self, settings: EnvSettings) -> int | None:
        self._spec(settings.encoding)
        return -(-self._limit // settings.frame_skip) if isinstance(self._limit, int) and self._limit > 0 else None

    def film(self, states: Sequence[PyTree]) -> list[Any] | None:
        group = Session.of(states[0]).simulators
        assert isinstance(group, Group)
        return group.film if all(np.ndim(frame) in (2, 3) for frame in group.film) else None

    def frame_rate(self) -> float | None:
        with trials.built(self._make) as env:
            return env.metadata.get("render_fps")

    def host_code(self) -> HostCode:
        entry_point = self._origin.entry_point if isinstance(self._origin, EnvSpec) else None
        return HostCode(trials.trials(self._make, self._origin, self._options), self._options, entry_point)


def _copy(env: gymnasium.Env, generators: Sequence[Any]) -> gymnasium.Env:
    """Deep-copies `env` but shares its `generators`, which are seeded per environment. Copies would draw alike."""
    return copy.deepcopy(env, {id(generator): generator for generator in generators})


def _attributes(env: gymnasium.Env) -> str:
    return digest_of({name: value for name, value in vars(env.unwrapped).items() if name != "spec"}).value


def adopt(env: Any, factory: trials.Make | None) -> Source:
    if not isinstance(env, gymnasium.Env):
        raise InputError("is already a vector of environments. Pass the function that builds one of them.", "id")
    if factory:
        env.close()
        return Gymnasium(factory, factory, getattr(factory, "keywords", {}))
    make, advice = functools.partial(_copy, env, generators_in([env])), "Pass a function that builds it."
    try:
        twin = make()
    except Exception as error:
        raise InputError(f"cannot be copied ({error}). {advice}", "id") from None
    # An `EzPickle` is copied by calling its constructor again, which loses attributes that were set later.
    if isinstance(env.unwrapped, EzPickle) and _attributes(twin) != _attributes(env):
        raise InputError(f"has been changed or used in a way that its copies would lose. {advice}", "id")
    return Gymnasium(make, None, {})


def registration(name: str) -> EnvSpec:
    """Returns the registration of `name`, after importing what registers it. `name` may be `module:Name-v0`."""
    module, _, plain = name.rpartition(":")
    if module == "ale_py" or plain.startswith("ALE/"):
        require("ale_py", "atari", f"gymnasium:{name}")
    if plain.startswith(MINIGRID_IDS) and plain not in gymnasium.registry:
        require("minigrid", "minigrid", f"gymnasium:{name}")
    import_from_here()
    try:
        if module:
            importlib.import_module(module)
        if plain not in gymnasium.registry and importlib.util.find_spec("ale_py"):
            importlib.import_module("ale_py")  # its older ids have no namespace
    except ImportError as error:
        raise bad_value("id", f"gymnasium:{name}", str(error)) from None
    if plain not in gymnasium.registry:
        # `gymnasium.make` would take whichever version is the newest.
        versions = [known for known in gymnasium.registry if known.startswith(f"{plain}-v")]
        reason = f"needs its version, as in {versions[-1]!r}." if versions else suggest(plain, gymnasium.registry)
        raise bad_value("id", f"gymnasium:{name}", f"is not registered. {reason if len(reason) < 200 else ''}".strip())
    return gymnasium.registry[plain]


def by_registration(spec: EnvSpec, options: Mapping[str, Any]) -> Gymnasium:
    """Builds a source. The entry point is resolved here, since workers cannot import from a notebook or script."""
    try:
        with under("id"):
            spec = dataclasses.replace(spec, entry_point=lookup(spec.entry_point))
        make = functools.partial(gymnasium.make, spec, **options)
        with trials.built(make):
            return Gymnasium(make, spec, options)
    except (gymnasium.error.Error, ImportError) as error:
        raise bad_value("id", f"gymnasium:{spec.id}", str(error)) from None
    except TypeError as error:
        raise bad_value("options", dict(options), f"do not fit {spec.id}: {error}") from None


def from_id(name: str, options: Mapping[str, Any]) -> Source:
    spec = registration(name)
    if spec.entry_point == atari.ENTRY_POINT and not spec.additional_wrappers:
        return atari.Atari(
            spec, options, raw=None if name.startswith("ALE/") else lambda: by_registration(spec, options)
        )
    return by_registration(spec, options)

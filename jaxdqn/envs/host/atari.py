"""Runs any Atari id through ale-py's vector environment: 84×84 grey frames, max-pooled over two frames."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.host.env import HostEnv, Session
from jaxdqn.envs.host.source import OnHost
from jaxdqn.envs.host.stepping.group import Arrays, Sums
from jaxdqn.envs.settings import EnvSettings
from jaxdqn.envs.source import Source
from jaxdqn.errors import InputError, bad_value, fitting_options
from jaxdqn.identity.host_code import HostCode, trial_of
from jaxdqn.objects.naming import lookup
from jaxdqn.settings import AUTOMATIC
from jaxdqn.spec import Leaf, Spec

ENTRY_POINT = "ale_py.env:AtariEnv"

_SETTINGS = {"frameskip": "frame_skip", "repeat_action_probability": "sticky_actions"}
"""Maps the emulator's arguments to the `env` settings that replace them."""


class _Emulators:
    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make
        self._envs: Any = None

    def open(self, seeds: Sequence[int], arrays: Arrays) -> None:
        self._envs = self._make(len(seeds))
        arrays.observations[0][:] = self._envs.reset(seed=np.array(seeds, np.int32))[0].reshape(len(seeds), -1)

    def step(self, actions: np.ndarray, arrays: Arrays) -> None:
        obs, reward, terminated, truncated, info = self._envs.step(actions)
        (screens,) = arrays.observations
        arrays.outcome[:], screens[:] = (reward, terminated, truncated), obs.reshape(len(obs), -1)
        for env in np.flatnonzero(terminated | truncated):
            screens[1, env] = info["final_obs"][env].reshape(-1)

    def take_metrics(self) -> Sums:
        return {}

    def close(self) -> None:
        if self._envs:
            self._envs.close()


class Atari(OnHost):
    def __init__(self, registration: EnvSpec, options: Mapping[str, Any], raw: Callable[[], Source] | None) -> None:
        """`raw` builds the game without preprocessing, for `env.encoding = "raw"`. It is None for `ALE/` ids."""
        self._id, self._options, self._raw = registration.id, options, raw and functools.cache(raw)
        self._arguments = {"noop_max": 0, "use_fire_reset": False, **registration.kwargs, **options}

    def _uses_emulator(self, settings: EnvSettings) -> bool:
        return not (self._raw and settings.encoding == "raw")

    def frame_defaults(self, settings: EnvSettings) -> dict[str, Any]:
        if not self._uses_emulator(settings):
            return super().frame_defaults(settings)
        skip = self._arguments.get("frameskip", 4)
        if settings.frame_skip == AUTOMATIC and not isinstance(skip, int):
            reason = "skips a random number of frames, which the vector emulator cannot. Set env.frame_skip"
            raise InputError(f"{self._id} {reason}, or use its ALE/...-v5.", "id")
        return {"frame_skip": skip, "sticky_actions": self._arguments.get("repeat_action_probability", 0.25)}

    def resolve(self, settings: EnvSettings) -> dict[str, Any]:
        if self._raw and not self._uses_emulator(settings):
            return self._raw().resolve(settings)
        if settings.skip_mode != "repeat":
            raise bad_value("skip_mode", "noop", "Atari's emulator can only repeat the action. Use 'repeat'.")
        for argument, name in _SETTINGS.items():
            if self._options.get(argument, getattr(settings, name)) != getattr(settings, name):
                raise bad_value(
                    f"options.{argument}", self._options[argument], f"differs from env.{name}. Set only that."
                )
        return super().resolve(settings)

    def _make(self, settings: EnvSettings, num_envs: int) -> Any:
        from ale_py.vector_env import AtariVectorEnv

        arguments = {"maxpool": settings.frame_skip > 1, "num_threads": settings.workers, **self._arguments}
        arguments |= {argument: getattr(settings, name) for argument, name in _SETTINGS.items()}
        return AtariVectorEnv(
            num_envs=num_envs, stack_num=1, reward_clipping=False, autoreset_mode=AutoresetMode.SAME_STEP, **arguments
        )

    @functools.cached_property
    def _screen_and_actions(self) -> tuple[Leaf, int]:
        with fitting_options(self._options, self._id):
            envs = self._make(EnvSettings(frame_skip=1, sticky_actions=0), 1)
        envs.close()
        if not hasattr(envs.single_action_space, "n"):
            raise InputError("has continuous actions, and DQN needs discrete ones.", "id")
        _, height, width, *colours = envs.single_observation_space.shape
        return Leaf((height, width, *(colours or [1])), "uint8"), int(envs.single_action_space.n)

    def build(self, settings: EnvSettings, num_envs: int, filming: bool = False) -> VectorEnv:
        if self._raw and not self._uses_emulator(settings):
            return self._raw().build(settings, num_envs)
        screen, actions = self._screen_and_actions
        frames = self._arguments.get("max_num_frames_per_episode") or 108_000
        spec = Spec((screen,), actions, time_limit=max(1, frames // settings.frame_skip))

        def begin() -> Session:
            return Session(_Emulators(functools.partial(self._make, settings)), lambda: None)

        return HostEnv(begin, np.asarray, self.sized(spec, num_envs))

    def host_code(self) -> HostCode:
        return HostCode(trial_of({"env.options": self._arguments}), entry_point=lookup(ENTRY_POINT))

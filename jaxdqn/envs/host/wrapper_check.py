"""Plays a Gymnasium wrapper over a scripted environment, for `envs.wrapper_check`."""

import contextlib
import copy
import functools
import random
from typing import Any

import gymnasium
from gymnasium import wrappers

from jaxdqn.envs.host.stepping.group import first_observation, layers_of
from jaxdqn.envs.host.trials import Make, built, is_gymnasiums
from jaxdqn.envs.wrapper_check import check_wrapper, learns_statistics

_EPISODE_STEPS, _EARLY_EPISODES, _LATE_EPISODES = 16, 16, 3


class _Script(gymnasium.Wrapper):
    """Replaces a wrapper's inner environment. It gives a fixed observation and reward 1, or random if `is_varied`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        first_observation(env, 0)
        self._usual, self._rewards, self.is_varied = env.observation_space.sample(), random.Random(0), False

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self._time = 0
        return self.observation_space.sample() if self.is_varied else copy.deepcopy(self._usual), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        time, obs = self._time + 1, self.reset()[0]
        self._time = time
        return obs, self._rewards.uniform(0, 10) if self.is_varied else 1.0, time >= _EPISODE_STEPS, False, {}


def _last_episode(make: Make, depth: int, past: int) -> list[Any] | None:
    """Returns the last episode's (obs, reward) pairs, or None if the wrapper at `depth` cannot run on `_Script`."""
    with contextlib.suppress(Exception), built(make) as env:
        wrapper: Any = layers_of(env)[depth]
        wrapper.env = script = _Script(wrapper.env)
        action = wrapper.action_space.sample()
        for episode in range(_EARLY_EPISODES + _LATE_EPISODES):
            script.is_varied = bool(past) and episode < _EARLY_EPISODES
            wrapper.reset()
            seen = [copy.deepcopy(wrapper.step(action)[:2]) for _ in range(_EPISODE_STEPS)]
        return seen
    return None


def check_wrappers(make: Make, env: gymnasium.Env) -> None:
    for depth, layer in enumerate(layers_of(env)[:-1]):
        if isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward) and layer.update_running_mean:
            raise learns_statistics(type(layer).__name__)
        if not is_gymnasiums(layer):
            check_wrapper(type(layer).__name__, functools.partial(_last_episode, make, depth))

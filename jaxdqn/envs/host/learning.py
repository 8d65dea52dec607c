"""Finds the Gymnasium wrappers that learn statistics, which evaluation and saved policies would not have."""

import copy
import random
from typing import Any

import gymnasium
from gymnasium import wrappers

from jaxdqn.content import digest_of
from jaxdqn.envs.base import learns_statistics
from jaxdqn.envs.host.behaviour import Make, is_gymnasiums, trial
from jaxdqn.stepping.group import first_observation, layers_of

_EPISODE_STEPS, _EARLY_EPISODES, _LATE_EPISODES = 16, 16, 3


class _Script(gymnasium.Wrapper):
    """Stands in for what a wrapper wraps. It shows one observation and pays 1, unless it is `varied`."""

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


def _last_episode(make: Make, depth: int, has_varied_past: bool) -> str:
    with trial(make) as env:
        wrapper: Any = layers_of(env)[depth]
        wrapper.env = script = _Script(wrapper.env)
        action = wrapper.action_space.sample()
        for episode in range(_EARLY_EPISODES + _LATE_EPISODES):
            script.is_varied = has_varied_past and episode < _EARLY_EPISODES
            wrapper.reset()
            seen = [copy.deepcopy(wrapper.step(action)[:2]) for _ in range(_EPISODE_STEPS)]
        return digest_of(seen).value


def _learns(make: Make, depth: int) -> bool:
    """Whether an episode looks different for what was seen or earned several episodes before."""
    try:
        plain = _last_episode(make, depth, False)
        return plain != _last_episode(make, depth, True) and plain == _last_episode(make, depth, False)
    except Exception:  # it needs more of its environment than a script gives
        return False


def check_wrappers(make: Make, env: gymnasium.Env) -> None:
    for depth, layer in enumerate(layers_of(env)[:-1]):
        if isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward):
            learns = layer.update_running_mean
        else:
            learns = not is_gymnasiums(layer) and _learns(make, depth)
        if learns:
            raise learns_statistics(type(layer).__name__)

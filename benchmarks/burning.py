"""A slow Gymnasium environment."""

import time
from typing import Any

import gymnasium


class Burning(gymnasium.Wrapper):
    def step(self, action: Any) -> Any:
        until = time.thread_time() + 1e-3
        while time.thread_time() < until:
            pass
        return self.env.step(action)


def make() -> gymnasium.Env:
    return Burning(gymnasium.make("CartPole-v1"))

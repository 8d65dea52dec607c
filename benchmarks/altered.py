"""Classic tasks with their rewards multiplied, a part of the state hidden, or a glitch."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces
from gymnax.environments.classic_control import Acrobot, CartPole


class _Scaled:
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def step_env(self, *arguments: Any) -> Any:
        obs, state, reward, terminated, info = super().step_env(*arguments)
        return obs, state, self.factor * reward, terminated, info


class ScaledCartPole(_Scaled, CartPole):
    pass


class ScaledAcrobot(_Scaled, Acrobot):
    pass


class BlindCartPole(CartPole):
    """Shows the position and the angle, without their velocities."""

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> jax.Array:
        return jnp.array([state.x, state.theta])

    def observation_space(self, params: Any) -> spaces.Box:
        high = 2 * jnp.array([params.x_threshold, params.theta_threshold_radians])
        return spaces.Box(-high, high, (2,), jnp.float32)


class Glitch(gymnasium.Wrapper):
    """Gymnasium's CartPole, whose `where` ("reward" or "observation") reads 1e9 at each copy's `at`th step."""

    def __init__(self, where: str, at: int = 510) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.where, self.steps_left = where, at

    def step(self, action: Any) -> Any:
        obs, reward, *rest = super().step(action)
        self.steps_left -= 1
        if self.steps_left == 0 and self.where == "reward":
            reward = 1e9
        elif self.steps_left == 0:
            obs = obs + np.float32([0, 0, 1e9, 0])
        return obs, reward, *rest

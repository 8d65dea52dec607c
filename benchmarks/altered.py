"""Classic tasks with their rewards multiplied, or a part of the state hidden."""

from typing import Any

import jax
import jax.numpy as jnp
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

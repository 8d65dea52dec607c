"""84×84 frames for the `nature` workload: Runner, with a border."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxdqn.envs.runner import Runner


class Screens(Runner):
    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> jax.Array:
        return jnp.pad(super().get_obs(state), ((2, 2), (2, 2), (0, 0)))


def make() -> tuple[Screens, Any]:
    env = Screens()
    return env, env.default_params

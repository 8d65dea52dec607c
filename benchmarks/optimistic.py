"""The baseline's Craftax, with optimistic resets: each step draws one world for every 16 environments, to be shared."""

from typing import Any

import jax
import jax.numpy as jnp
from craftax.craftax_env import make_craftax_env_from_name

RATIO = 16


class Optimistic:
    def __init__(self, name: str) -> None:
        self.env = make_craftax_env_from_name(name, auto_reset=False)
        self.reset, self.num_actions = self.env.reset, self.env.num_actions

    def step_all(self, keys: jax.Array, state: Any, action: jax.Array, params: Any) -> tuple[Any, ...]:
        obs, state, reward, done, info = jax.vmap(self.env.step, (0, 0, 0, None))(keys, state, action, params)
        count = max(1, len(keys) // RATIO)
        worlds = jax.vmap(self.env.reset, (0, None))(jax.random.split(keys[0], count), params)
        chosen = jnp.cumsum(done) % count

        def begin(fresh: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(done.reshape(-1, *[1] * (old.ndim - 1)), fresh[chosen], old)

        return *jax.tree.map(begin, worlds, (obs, state)), reward, done, jnp.zeros_like(done), info

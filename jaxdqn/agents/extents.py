"""Finding the extent of a run's returns, which sets the network's unit and an automatic support. It only grows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.spec import PyTree, Transition

MARGIN = 1.25
"""The extent is kept this far beyond the returns and the values seen."""

GROWTH = 0.002
"""In each update, while values press on a support's end. It is slow, since values stretch with their support."""


class Evidence(NamedTuple):
    running: jax.Array  # [N] each episode's rewards so far, with the older ones discounted
    largest: jax.Array  # [] in size, of those sums and of single rewards
    bound: jax.Array  # [] which no return can pass, with such rewards as have been seen
    pressure: jax.Array  # [] the largest greedy value since the last update, as a share of the extent

    @classmethod
    def none(cls, num_envs: int) -> "Evidence":
        return cls(jnp.zeros(num_envs), jnp.zeros(()), jnp.zeros(()), jnp.zeros(()))

    def with_step(self, step: Transition, gamma: Any) -> "Evidence":
        running, size = gamma * self.running + step.reward, jnp.abs(step.reward)
        for_ever = jnp.where(step.terminated, size, size / jnp.maximum(1 - gamma, 1e-9))
        largest, bound = jnp.stack([jnp.maximum(jnp.abs(running), size), for_ever]).max(axis=1)
        running = jnp.where(step.terminated | step.truncated, 0, running)
        return Evidence(running, jnp.maximum(self.largest, largest), jnp.maximum(self.bound, bound), self.pressure)

    def with_values(self, shares: jax.Array) -> "Evidence":
        """A greedy policy, or one that outlives a time limit, may earn more than any episode has."""
        return self._replace(pressure=jnp.maximum(self.pressure, jnp.abs(shares).max()))

    def extent(self, old: jax.Array, updates: int) -> jax.Array:
        pressed = jnp.where(self.pressure * MARGIN > 1, old * min((1 + GROWTH) ** min(updates, 1000), MARGIN), old)
        return jnp.maximum(old, jnp.minimum(self.bound, jnp.maximum(pressed, MARGIN * self.largest)))


def scale_layers(params: PyTree, layers: list[str], factor: jax.Array) -> PyTree:
    """Multiplies the outputs of the head's `layers`, as PopArt does (van Hasselt et al. 2016)."""
    scaled = {name: jax.tree.map(lambda x: x * factor, params["head"][name]) for name in layers}
    return params | {"head": params["head"] | scaled}

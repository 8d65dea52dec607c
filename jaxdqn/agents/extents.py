"""Finding the extent of a run's returns, which sets the network's unit and an automatic support. It only grows."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.spec import PyTree, Transition

MARGIN = 1.25
"""The extent is kept this far beyond the returns and the values seen."""

GROWTH = 0.002
"""In each update, while values press on a support's end. It is slow, since values stretch with their support."""


def _sides(x: jax.Array) -> jax.Array:
    """[N] to [2, N]: how far each entry lies below 0, and above."""
    return jnp.stack([-x, x])


class Evidence(NamedTuple):
    """Each pair is for the two sides of 0."""

    running: jax.Array  # [2, N] the largest sum of each episode's latest rewards, with the older ones discounted
    largest: jax.Array  # [2] of those sums
    bound: jax.Array  # [2] which no return can pass, with such rewards as have been seen
    pressure: jax.Array  # [2] the largest greedy value since the last update, as a share of the support's end

    @classmethod
    def none(cls, num_envs: int) -> "Evidence":
        return cls(jnp.zeros((2, num_envs)), jnp.zeros(2), jnp.zeros(2), jnp.zeros(2))

    def with_step(self, step: Transition, gamma: Any) -> "Evidence":
        running = gamma * jnp.maximum(self.running, 0) + _sides(step.reward)
        for_ever = jnp.where(step.terminated, step.reward, step.reward / jnp.maximum(1 - gamma, 1e-9))
        largest, bound = jnp.stack([running, _sides(for_ever)]).max(axis=-1)
        return self._replace(
            running=jnp.where(step.done, 0, running),
            largest=jnp.maximum(self.largest, largest),
            bound=jnp.maximum(self.bound, bound),
        )

    def with_values(self, values: jax.Array, reach: jax.Array) -> "Evidence":
        """A greedy policy, or one that outlives a time limit, may earn more than any episode has."""
        return self._replace(pressure=jnp.maximum(self.pressure, _sides(values).max(axis=-1) / reach))

    def extent(self, old: jax.Array, updates: int) -> jax.Array:
        pressed = jnp.where(self.pressure * MARGIN > 1, old * min((1 + GROWTH) ** min(updates, 1000), MARGIN), old)
        return jnp.maximum(old, jnp.minimum(self.bound, jnp.maximum(pressed, MARGIN * self.largest)))


def scale_layers(params: PyTree, layers: list[str], factor: jax.Array) -> PyTree:
    """Multiplies the outputs of the head's `layers`, as PopArt does (van Hasselt et al. 2016)."""
    scaled = {name: jax.tree.map(lambda x: x * factor, params["head"][name]) for name in layers}
    return params | {"head": params["head"] | scaled}

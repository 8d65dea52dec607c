"""Keeping a network able to learn, and measuring whether it is."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxdqn.settings import Fraction, Part, Percent, Steps, in_steps
from jaxdqn.spec import PyTree


class Resets(Part):
    every_steps: Steps | Percent | None = None
    """Mix fresh weights into both networks, and restart the optimiser, this often (Ash and Adams 2020)."""
    until_steps: Steps | Percent = "85%"
    """The last step at which that may happen, so that there is time to learn again."""
    keep: Fraction = 0.8
    """The share of the network's and the core's weights that stays."""
    keep_head: Fraction = 0.0
    """The same for the head."""

    def resolve(self, horizon: int) -> Self:
        if self.every_steps is None:
            return self
        return self.replace(
            every_steps=in_steps(self.every_steps, horizon), until_steps=in_steps(self.until_steps, horizon)
        )

    def is_due(self, iterations: jax.Array, steps_each: int) -> jax.Array:
        """After so many `iterations`. The period is rounded to whole ones."""
        assert isinstance(self.every_steps, int) and isinstance(self.until_steps, int), "call resolve() first"
        period, last = max(1, round(self.every_steps / steps_each)), self.until_steps // steps_each
        return (iterations > 0) & (iterations % min(period, 2**31 - 1) == 0) & (iterations <= min(last, 2**31 - 1))

    def mixed(self, params: PyTree, fresh: PyTree) -> PyTree:
        """Shrinks and perturbs."""
        shares = {name: self.keep_head if name == "head" else self.keep for name in params}
        return {name: optax.incremental_update(params[name], fresh[name], share) for name, share in shares.items()}


def dormant_share(layers: Sequence[jax.Array], threshold: Any) -> jax.Array:
    """Of the units of `layers` [..., units], those whose mean size is at most `threshold` times their layer's."""
    sizes = [jnp.abs(x).reshape(-1, x.shape[-1]).mean(0, dtype=jnp.float32) for x in layers]
    return jnp.concatenate([size <= threshold * size.mean() for size in sizes]).mean(dtype=jnp.float32)

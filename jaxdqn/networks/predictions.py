"""What a head gives. M is the number of atoms or quantiles."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.networks.kernels import best_action, over_actions
from jaxdqn.networks.rescaling import squash, unsquash


def pick(values: jax.Array, action: jax.Array) -> jax.Array:
    """values [B, A, ...] at action [B]. A masked sum, so that its gradient needs no scatter."""
    chosen = action[:, None] == jnp.arange(values.shape[1])
    return over_actions(jnp.where(chosen.reshape(chosen.shape + (1,) * (values.ndim - 2)), values, 0))


class Prediction(NamedTuple):
    """Values are in the units of a batch's rewards: the environment's, times any `reward_scale` that is set."""

    q: jax.Array  # [B, A] expected values
    mask: Any = None  # [B, A] legal actions, if the environment marks them
    logits: Any = None  # [B, A, M] categorical heads
    support: Any = None  # [M]
    quantiles: Any = None  # [B, A, M] quantile heads
    taus: Any = None  # [B, M]
    unit: Any = None  # [] under an automatic reward scale, the value that an output of 1 stands for
    is_rescaled: Any = None  # not None under value rescaling
    extra: Any = None  # [B, ...] whatever else a head of yours gives, as for an auxiliary loss

    @property
    def one(self) -> Any:
        """A value of moderate size. Thresholds and temperatures that are multiples of it suit any unit of reward."""
        return 1.0 if self.unit is None else self.unit

    def greedy(self) -> jax.Array:
        """[B] the best legal action."""
        return best_action(self._legal(self.q))

    def best(self) -> jax.Array:
        """[B] its value."""
        return pick(self.q, self.greedy())

    def log_softmax(self, temperature: jax.Array | float) -> jax.Array:
        """[B, A] the log of the softmax policy over the legal actions."""
        return jax.nn.log_softmax(self._legal(self.q / temperature))

    def squashed(self, values: jax.Array) -> jax.Array:
        """`values` in the space where errors are measured."""
        return values if self.is_rescaled is None else self.one * squash(values / self.one)

    def with_logits(self, logits: jax.Array) -> "Prediction":
        return self._replace(q=jnp.sum(jax.nn.softmax(logits) * self.support, axis=-1), logits=logits)

    def as_values(self, unit: jax.Array | None, is_rescaled: bool) -> "Prediction":
        """From a head's outputs, which are in `unit` and perhaps rescaled. A support's ends are values already."""
        if unit is None and not is_rescaled:
            return self
        marked = self._replace(unit=unit, is_rescaled=is_rescaled or None)

        def value(output: jax.Array) -> jax.Array:
            return marked.one * (unsquash(output) if is_rescaled else output)

        if self.quantiles is not None:
            return marked._replace(q=value(self.quantiles).mean(-1), quantiles=value(self.quantiles))
        if self.logits is None:
            return marked._replace(q=value(self.q))
        if not is_rescaled:
            return marked
        low, high = (squash(self.support[end] / marked.one) for end in (0, -1))
        return marked._replace(support=value(jnp.linspace(low, high, len(self.support)))).with_logits(self.logits)

    def _legal(self, values: jax.Array) -> jax.Array:
        # Finite, since a terminal state may have no legal action at all.
        return values if self.mask is None else jnp.where(self.mask, values, -1e30)

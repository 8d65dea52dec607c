"""A head's output. M is the number of atoms or quantiles."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.networks.kernels import best_action, over_actions
from jaxdqn.networks.rescaling import squash, unsquash


def pick(values: jax.Array, action: jax.Array) -> jax.Array:
    """Selects `action` [B] from `values` [B, A, ...], giving [B, ...]. A masked sum, so its gradient has no scatter."""
    chosen = action[:, None] == jnp.arange(values.shape[1])
    return over_actions(jnp.where(chosen.reshape(chosen.shape + (1,) * (values.ndim - 2)), values, 0))


class Prediction(NamedTuple):
    """A head's output, in the units of a batch's rewards: the environment's, times any `reward_scale` that is set."""

    q: jax.Array  # [B, A] expected values
    mask: Any = None  # [B, A] legal actions, if the environment marks them
    logits: Any = None  # [B, A, M] from a categorical head
    support: Any = None  # [M]
    quantiles: Any = None  # [B, A, M] from a quantile head
    taus: Any = None  # [B, M] the levels of the quantiles
    unit: Any = None  # [] under an automatic reward scale, the value that an output of 1 stands for
    is_rescaled: Any = None  # not None under value rescaling
    extra: Any = None  # [B, ...] any other output of a custom head, such as for an auxiliary loss

    @property
    def one(self) -> Any:
        """The `unit`, or 1 without one. Thresholds and temperatures that are multiples of it suit any reward scale."""
        return 1.0 if self.unit is None else self.unit

    def greedy(self) -> jax.Array:
        """The best legal action [B]."""
        return best_action(self._legal(self.q))

    def best(self) -> jax.Array:
        """The value [B] of the best legal action."""
        return pick(self.q, self.greedy())

    def log_softmax(self, temperature: jax.Array | float) -> jax.Array:
        """The log-probabilities [B, A] of the softmax policy over the legal actions."""
        return jax.nn.log_softmax(self._legal(self.q / temperature))

    def squashed(self, values: jax.Array) -> jax.Array:
        """Maps `values` to the space where errors are measured: squashed under value rescaling, or else unchanged."""
        return values if self.is_rescaled is None else self.one * squash(values / self.one)

    def with_logits(self, logits: jax.Array) -> "Prediction":
        return self._replace(q=jnp.sum(jax.nn.softmax(logits) * self.support, axis=-1), logits=logits)

    def as_values(self, unit: jax.Array | None, is_rescaled: bool) -> "Prediction":
        """Converts a head's outputs to values: undoes any rescaling, and multiplies by `unit`.

        The ends of a support are values already, so they do not move.
        """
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

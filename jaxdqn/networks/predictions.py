"""A head's output. M is the number of atoms or quantiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.networks import tails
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
    has_tails: Any = None  # not None under a robust scale, whose outputs are logarithmic beyond the usual returns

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

    def resolution(self, values: jax.Array) -> Any:
        """How much `values` change when the network's output changes by 1: `one`, or more beyond the usual returns."""
        return self.one if self.has_tails is None else self.one * tails.slope_at(values / self.one)

    def on_even_scale(self, values: jax.Array) -> jax.Array:
        """Maps `values` to the scale on which the support is evenly spaced."""
        if self.has_tails is None or self.is_rescaled is not None:
            return self.squashed(values)
        return self.one * tails.compressed(values / self.one)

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
        return marked._respaced(squash, unsquash) if is_rescaled else marked

    def with_tails(self, unit: jax.Array, is_rescaled: bool, expand: Callable[[jax.Array], jax.Array]) -> "Prediction":
        """Like `as_values`, under a robust scale. There, rescaling changes only the errors and a support's spacing."""
        marked = self._replace(unit=unit, is_rescaled=is_rescaled or None, has_tails=True)
        if self.quantiles is not None:
            quantiles = unit * expand(self.quantiles)
            return marked._replace(q=quantiles.mean(-1), quantiles=quantiles)
        if self.logits is None:
            return marked._replace(q=unit * expand(self.q))
        return marked._respaced(squash, unsquash) if is_rescaled else marked._respaced(tails.compressed, tails.expanded)

    def _respaced(self, onto: Callable[..., jax.Array], back: Callable[..., jax.Array]) -> "Prediction":
        """Moves the atoms between the support's ends, so that they are evenly spaced after `onto`."""
        low, high = (onto(self.support[end] / self.one) for end in (0, -1))
        support = self.one * back(jnp.linspace(low, high, len(self.support)))
        return self._replace(support=support).with_logits(self.logits)

    def _legal(self, values: jax.Array) -> jax.Array:
        # Finite, since a terminal state may have no legal action at all.
        return values if self.mask is None else jnp.where(self.mask, values, -1e30)

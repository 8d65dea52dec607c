"""TD losses. A loss takes the networks and a batch, and returns a `LossOutput` or a tuple like it."""

from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from pydantic import Field

from jaxdqn.bootstraps import Backup
from jaxdqn.errors import bad_value
from jaxdqn.networks import tails
from jaxdqn.networks.heads import Categorical, Head, HLGauss, Implicit, Quantile, Scalar
from jaxdqn.networks.kernels import over_actions
from jaxdqn.networks.nets import Nets
from jaxdqn.networks.predictions import Prediction, pick
from jaxdqn.objects.naming import lookup
from jaxdqn.settings import AUTOMATIC, OrAuto, Part, Positive, multiple_of
from jaxdqn.spec import Batch, Metrics


class LossOutput(NamedTuple):
    loss: jax.Array  # [B]
    priority: jax.Array  # [B], not negative
    metrics: Metrics  # each is averaged into a column of metrics.csv


def td_target(backup: Backup, discount: jax.Array) -> jax.Array:
    """The TD target [B]: r + γ^k Σ_a π(a|s') Q_target(s', a), where π is the bootstrap's policy."""
    if backup.values is None:
        return backup.reward
    return backup.reward + discount * over_actions(backup.policy * backup.values.q)


def project(atoms: jax.Array, probs: jax.Array, support: jax.Array) -> jax.Array:
    """Projects `probs` at `atoms` (both [B, M]) onto the evenly spaced `support` [M] (Bellemare et al. 2017, eq. 7)."""
    distance = jnp.abs(jnp.clip(atoms, support[0], support[-1])[:, None, :] - support[:, None])
    return jnp.sum(probs[:, None, :] * jnp.maximum(1 - distance / (support[1] - support[0]), 0), axis=-1)


def _project_unevenly(atoms: jax.Array, probs: jax.Array, support: jax.Array) -> jax.Array:
    """Like `project`, but for any increasing `support`. It also preserves the mean."""
    passed = jnp.clip((atoms[:, None, :] - support[:-1, None]) / jnp.diff(support)[:, None], 0, 1)
    above = jnp.sum(probs[:, None, :] * passed, axis=-1)  # [B, M - 1] the mass that goes beyond each atom
    return jnp.maximum(-jnp.diff(above, prepend=probs.sum(-1, keepdims=True), append=0), 0)


class Loss(Part):
    """The base of all losses. A plain function `loss(nets, batch)` is accepted wherever a Loss is."""

    heads: ClassVar[tuple[type[Head], ...]] = (Head,)

    def __call__(self, nets: Nets, batch: Batch) -> LossOutput:
        """The loss [B], a priority [B] that is not negative, and a dictionary of metrics to log."""
        raise NotImplementedError

    @classmethod
    def adopt(cls, thing: Any) -> Part:
        if not callable(lookup(thing)):
            raise bad_value("", thing, "expected a Loss, or a function of (nets, batch).")
        return Function(function=thing)


class Function(Loss, kind="function"):
    function: Any
    """A function of `(nets, batch)`, or its `package.module:name`."""

    def __call__(self, nets: Nets, batch: Batch) -> LossOutput:
        return lookup(self.function)(nets, batch)


class TD(Loss):
    """Compares the online network with the bootstrap's target."""

    def __call__(self, nets: Nets, batch: Batch) -> LossOutput:
        backup = jax.lax.stop_gradient(nets.bootstrap(nets, batch))
        online = nets.online(batch.obs)
        q = self.value_taken(online, batch.action)
        target = td_target(backup, batch.discount)
        loss, priority = self.compare(online, backup, batch, online.squashed(target) - online.squashed(q))
        return LossOutput(loss, priority, {"q_mean": q, "td_error": jnp.abs(target - q)})

    def value_taken(self, online: Prediction, action: jax.Array) -> jax.Array:
        """The Q-values [B] of the actions taken."""
        return pick(online.q, action)

    def compare(
        self, online: Prediction, backup: Backup, batch: Batch, error: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The loss and the priority, both [B]."""
        raise NotImplementedError


class Pointwise(TD):
    """A loss that is a function of the scalar TD error."""

    heads = (Scalar,)

    def of_error(self, error: jax.Array) -> jax.Array:
        """The loss [B] for the TD `error` [B], which is the target minus the prediction."""
        raise NotImplementedError

    def compare(
        self, online: Prediction, backup: Backup, batch: Batch, error: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return self.of_error(error), jnp.abs(error)


class Squared(Pointwise, kind="squared"):
    """Half the squared TD error."""

    def of_error(self, error: jax.Array) -> jax.Array:
        return 0.5 * error**2


class Huber(Pointwise, kind="huber"):
    delta: OrAuto[Positive] = AUTOMATIC
    """Errors beyond this are penalised linearly. By default one unit of the network's output."""

    def of_error(self, error: jax.Array) -> jax.Array:
        return optax.losses.huber_loss(error, delta=multiple_of(1.0, self.delta, default=1.0))

    def compare(
        self, online: Prediction, backup: Backup, batch: Batch, error: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        one = online.one if online.is_rescaled is not None else online.resolution(pick(online.q, batch.action))
        delta = multiple_of(jax.lax.stop_gradient(one), self.delta, default=1.0)
        return self.replace(delta=delta).of_error(error), jnp.abs(error)


class _LogitsTD(TD):
    def value_taken(self, online: Prediction, action: jax.Array) -> jax.Array:
        """The Q-values [B] of the actions taken, from their logits alone, to skip the other actions' softmax."""
        return jnp.sum(jax.nn.softmax(pick(online.logits, action)) * online.support, axis=-1)


class Histogram(_LogitsTD, kind="histogram"):
    """HL-Gauss's loss: cross-entropy with a normal distribution around the target. The priority is the TD error."""

    heads = (HLGauss,)

    sigma: Positive = 0.75
    """The standard deviation of the normal distribution around the target, in bins."""

    def compare(
        self, online: Prediction, backup: Backup, batch: Batch, error: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        centres, target = online.on_even_scale(online.support), online.on_even_scale(td_target(backup, batch.discount))
        bins = len(centres)
        if online.has_tails is not None and online.is_rescaled is None:
            deviation = (self.sigma**2 + 1 / 12) ** 0.5 * (centres[1] - centres[0]) / online.one
            target -= online.one * tails.smoothing_bias(target / online.one, deviation)
        place = jnp.clip((target - centres[0]) / (centres[-1] - centres[0]) * (bins - 1) + 0.5, 0, bins)  # in bins
        below = jax.lax.erf((jnp.arange(bins + 1) - place[:, None]) / (2**0.5 * self.sigma))
        probs = jax.lax.stop_gradient(jnp.diff(below) / (below[:, -1:] - below[:, :1]))
        return -jnp.sum(probs * jax.nn.log_softmax(pick(online.logits, batch.action)), axis=-1), jnp.abs(error)


class CrossEntropy(_LogitsTD, kind="cross_entropy"):
    """C51's loss. The priority is the KL divergence, as in Rainbow."""

    heads = (Categorical,)

    def compare(
        self, online: Prediction, backup: Backup, batch: Batch, error: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        probs = jnp.sum(backup.policy[:, :, None] * jax.nn.softmax(backup.values.logits), axis=1)
        support = jax.lax.stop_gradient(online.support)
        onto = project if online.is_rescaled is None and online.has_tails is None else _project_unevenly
        target = onto(backup.reward[:, None] + batch.discount[:, None] * support, probs, support)
        loss = -jnp.sum(target * jax.nn.log_softmax(pick(online.logits, batch.action)), axis=-1)
        return loss, jnp.maximum(loss - jax.scipy.special.entr(target).sum(-1), 0)


class QuantileHuber(TD, kind="quantile_huber"):
    """The quantile Huber loss: summed over online quantiles, averaged over targets (Dabney et al. 2018, IQN, eq. 3)."""

    heads = (Quantile, Implicit)

    kappa: OrAuto[Annotated[float, Field(ge=0)]] = AUTOMATIC
    """The Huber threshold, by default one unit of the network's output. At 0 the fixed point is the true quantiles."""

    def compare(
        self, online: Prediction, backup: Backup, batch: Batch, error: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        following = jnp.sum(backup.policy[:, :, None] * backup.values.quantiles, axis=1)
        target = backup.reward[:, None] + batch.discount[:, None] * following  # [B, M']
        taken = pick(online.quantiles, batch.action)
        gaps = online.squashed(target)[:, :, None] - online.squashed(taken)[:, None, :]  # [B, M', M]
        kappa = jnp.maximum(multiple_of(online.one, self.kappa, default=1.0), 1e-9 * online.one)
        # Huber(u)/κ = s·(u - κs/2) with s = clip(u/κ, ±1), and s is also its slope.
        slope = jax.lax.stop_gradient(jnp.clip(gaps / kappa, -1, 1))
        weight = jnp.abs(online.taus[:, None, :] - (gaps < 0))
        loss = jnp.sum(weight * slope * (gaps - 0.5 * kappa * slope), axis=(1, 2)) / target.shape[1]
        return loss, loss


def default_loss(head: Head) -> Loss:
    return next(
        (loss() for loss in (CrossEntropy, Histogram, QuantileHuber) if isinstance(head, loss.heads)), Squared()
    )

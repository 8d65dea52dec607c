"""Turns a batch into the scalar loss that an update minimises, in the same way for every agent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxdqn.agents.histories import History, WithHistory
from jaxdqn.losses import Loss, LossOutput
from jaxdqn.networks.ensembles import Members, as_member, member_heads
from jaxdqn.networks.nets import Nets
from jaxdqn.networks.passes import Role
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.spec import Batch, Metrics, PyTree


class Lesson(NamedTuple):
    """What one update learns from."""

    batch: Batch
    key: jax.Array  # for the networks' noise
    bootstrap: Callable[..., Any]
    gauges: Metrics
    history: History | None = None  # with a core: the sequences that the batch comes from
    masks: Any = None  # [K, B] with an ensemble: the transitions that each member learns from
    mask_share: Any = 1.0  # the probability that an entry of `masks` is true
    step: Any = None  # the environment steps so far; None until the parts' hooks have seen the lesson
    stored_reward: Any = None  # [B] `batch.reward` as a built-in agent read it from its memory, before any hook

    def _losses(self, loss: Loss, values: Callable[..., Prediction], online: Weights, target: Weights) -> LossOutput:
        nets = Nets(values, online, target, self.key, self.bootstrap, self.gauges, self.step)
        output = LossOutput(*loss(nets, self.batch))
        message = "a loss must return (loss [batch], priority [batch], metrics)"
        chex.assert_shape([output.loss, output.priority], self.batch.action.shape, custom_message=message)
        return output

    def _ensemble_losses(
        self, loss: Loss, members: Members, values: Callable[..., Prediction], online: Weights, target: Weights
    ) -> LossOutput:
        """The masked losses [B], averaged over an ensemble's members. Each bootstraps from its own target head."""

        def with_prior(weights: Weights, obs: PyTree, role: Role, key: jax.Array) -> Prediction:
            return members.with_prior(weights, obs, values(weights, obs, role, key))

        def member_losses(own_online: PyTree, own_target: PyTree) -> LossOutput:
            return self._losses(loss, with_prior, as_member(online, own_online), as_member(target, own_target))

        each = jax.vmap(member_losses)(member_heads(online), member_heads(target))
        masked = jnp.where(self.masks, each.loss, 0) / self.mask_share
        return jax.tree.map(lambda x: x.mean(0), LossOutput(masked, jnp.abs(each.priority), each.metrics))

    def objective(
        self, loss: Loss, q_function: QFunction, online: Weights, target: Weights
    ) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
        """The weighted mean of `loss`, with its priorities [B] and metrics."""
        values: Any = q_function.single
        values = WithHistory(values, self.history) if self.history else values
        if isinstance(q_function, Members):
            losses, priority, metrics = self._ensemble_losses(loss, q_function, values, online, target)
        else:
            losses, priority, metrics = self._losses(loss, values, online, target)
        if self.history:  # leave padding steps, whose weight is 0, out of the metrics
            valid = self.batch.weight > 0
            metrics = {k: jnp.mean(x, where=valid) if jnp.shape(x) == valid.shape else x for k, x in metrics.items()}
        return jnp.mean(self.batch.weight * losses), (priority, metrics)

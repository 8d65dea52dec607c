"""How the TD target values the next observation. Each bootstrap works with scalar and distributional heads alike."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.networks.nets import Nets
from jaxdqn.networks.predictions import Prediction, pick
from jaxdqn.settings import AUTOMATIC, Fraction, OrAuto, Part, Positive, multiple_of
from jaxdqn.spec import Batch


class Backup(NamedTuple):
    """The target is `reward + discount · Σ_a policy[a] · values[a]`, for Q-values or a distribution's atoms."""

    reward: jax.Array  # [B]
    policy: Any  # [B, A]. In PQN, this and `values` are None, since `reward` is the whole target
    values: Any  # the target network's `Prediction` at the next observation


class Bootstrap(Part):
    """How the TD target values the next observation."""

    def __call__(self, nets: Nets, batch: Batch) -> Backup:
        """The `reward` [B], the `policy` [B, A] at `batch.next_obs`, and the `Prediction` that the policy averages."""
        raise NotImplementedError


def _greedy(values: Prediction) -> jax.Array:
    return jax.nn.one_hot(values.greedy(), values.q.shape[-1])


class Max(Bootstrap, kind="max"):
    """Bootstraps from the target network's best action (Mnih et al. 2015)."""

    def __call__(self, nets: Nets, batch: Batch) -> Backup:
        values = nets.target(batch.next_obs)
        return Backup(batch.reward, _greedy(values), values)


class Double(Bootstrap, kind="double"):
    """The online network chooses the action and the target network values it (van Hasselt et al. 2016)."""

    def __call__(self, nets: Nets, batch: Batch) -> Backup:
        return Backup(batch.reward, _greedy(nets.frozen(batch.next_obs)), nets.target(batch.next_obs))


class Munchausen(Bootstrap, kind="munchausen"):
    """A soft bootstrap, with the scaled log-policy added to the reward (Vieillard et al. 2020, eq. 2)."""

    temperature: OrAuto[Positive] = AUTOMATIC
    """τ, in scaled reward units. By default 0.03 units of the network's output."""
    alpha: Fraction = 0.9
    """The weight of the log-policy bonus."""
    clip: OrAuto[Annotated[float, Field(le=0)]] = AUTOMATIC
    """The floor on τ·log π. By default -1, in the same units as τ."""

    def __call__(self, nets: Nets, batch: Batch) -> Backup:
        now = nets.target(batch.obs)
        temperature = multiple_of(now.one, self.temperature, default=0.03)
        log_taken = pick(now.log_softmax(temperature), batch.action)
        floor = multiple_of(now.one if isinstance(self.temperature, str) else 1.0, self.clip, default=-1.0)
        bonus = self.alpha * jnp.clip(temperature * log_taken, floor, 0)
        values = nets.target(batch.next_obs)
        policy = jnp.exp(values.log_softmax(temperature))
        entropy = temperature * jax.scipy.special.entr(policy).sum(-1)
        return Backup(batch.reward + bonus + batch.discount * entropy, policy, values)

"""How actions are drawn from Q-values during training."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxdqn.errors import under
from jaxdqn.networks.predictions import Prediction
from jaxdqn.schedules import Linear, Schedule
from jaxdqn.settings import AUTO, AUTOMATIC, Auto, OrAuto, Part, resolve_fields, settle
from jaxdqn.spec import Metrics


def epsilon_greedy(key: jax.Array, values: Prediction, epsilon: jax.Array | float) -> jax.Array:
    """ε-greedy actions [N] for Q-values [N, A]. Each row explores independently, among its legal actions only."""
    rows, actions = values.q.shape
    coin, draw = jax.random.uniform(key, (2, rows), jnp.float32)
    if values.mask is None:
        random = jnp.minimum((draw * actions).astype(jnp.int32), actions - 1)
    else:
        rank = jnp.cumsum(values.mask, axis=-1)
        random = jnp.argmax(rank > draw[:, None] * rank[:, -1:], axis=-1)
    return jnp.where(coin < epsilon, random, values.greedy())


class Explorer(Part):
    """How actions are drawn in training."""

    wait_for_warmup: bool = False
    """Hold the schedule at its start until the warm-up is over."""

    def __call__(self, key: jax.Array, values: Prediction, step: jax.Array) -> jax.Array:
        """Draws actions [N] at environment step `step`. The Q-values [N, A] are in the environment's reward units."""
        raise NotImplementedError

    def gauges(self, step: jax.Array) -> Metrics:
        """The scheduled values, for the log and for losses."""
        return {}


class EpsilonGreedy(Explorer, kind="epsilon_greedy"):
    epsilon: Schedule | Auto = AUTO
    """The chance of a random action. Linear from 1 to 0.01 over 20%; for IQN, to 0.02 over 100,000 steps."""

    def __call__(self, key: jax.Array, values: Prediction, step: jax.Array) -> jax.Array:
        return epsilon_greedy(key, values, self.gauges(step)["epsilon"])

    def resolve(self, horizon: int) -> Self:
        with under("epsilon"):
            epsilon = settle(self.epsilon, Linear(end=0.01))
            epsilon.check_range(0, 1)
        return resolve_fields(self.replace(epsilon=epsilon), horizon)

    def gauges(self, step: jax.Array) -> Metrics:
        assert isinstance(self.epsilon, Schedule), "call resolve() first, or give a schedule"
        return {"epsilon": self.epsilon(step)}


class Softmax(Explorer, kind="softmax"):
    """Draws actions with probability proportional to exp(Q / temperature)."""

    temperature: Schedule | Auto = AUTO
    """The temperature, in the environment's reward units. By default `relative`, and linear from 1 to 0.05 over 20%."""
    relative: OrAuto[bool] = AUTOMATIC
    """Under an automatic `reward_scale`, measure the temperature in units of the network's output instead."""

    def __call__(self, key: jax.Array, values: Prediction, step: jax.Array) -> jax.Array:
        temperature = jnp.maximum(self.gauges(step)["temperature"], 1e-8)
        return jax.random.categorical(
            key, values.log_softmax(temperature * (values.one if self.relative is True else 1))
        )

    def resolve(self, horizon: int) -> Self:
        is_unset = isinstance(self.temperature, Auto) and not self.temperature.changes.keys() - {"steps"}
        with under("temperature"):
            temperature = settle(self.temperature, Linear())
            temperature.check_range(0)
        relative = is_unset if self.relative == AUTOMATIC else self.relative
        return resolve_fields(self.replace(temperature=temperature, relative=relative), horizon)

    def gauges(self, step: jax.Array) -> Metrics:
        assert isinstance(self.temperature, Schedule), "call resolve() first, or give a schedule"
        return {"temperature": self.temperature(step)}

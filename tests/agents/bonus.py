"""A learned bonus, with parameters, state and a schedule, written with public names only."""

import jax
import jax.numpy as jnp

import jaxdqn
from jaxdqn.schedules import Linear, Schedule


class Novelty(jaxdqn.Addon):
    """Pays the error of a linear model that learns to predict a fixed random projection of the observation."""

    weight: Schedule = Linear(start=1.0, end=0.0, steps="50%")

    def init(self, key):
        return {"projection": jax.random.normal(key, self.spec.leaves[0].shape), "seen": jnp.int32(0)}

    def init_params(self, key):
        return jnp.zeros(self.spec.leaves[0].shape)

    def error(self, obs):
        return (obs @ (self.params - self.state["projection"])) ** 2

    def reward(self, step):
        return step.reward + self.weight(self.step) * self.error(step.next_obs)

    def observe(self, step):
        return self.state | {"seen": self.state["seen"] + len(step.reward)}

    def own_loss(self, batch):
        error = self.error(batch.obs)
        return error, {"error": error}

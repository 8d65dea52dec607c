"""Proportional prioritised replay (Schaul et al. 2016)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxdqn.errors import under
from jaxdqn.replay import sumtree
from jaxdqn.replay.ring import Replay, ReplayState
from jaxdqn.schedules import Linear, Schedule
from jaxdqn.settings import Fraction, Positive
from jaxdqn.spec import Spec, Transition


class Priorities(NamedTuple):
    tree: sumtree.Tree  # each leaf is a transition's priority ** alpha
    highest: jax.Array  # [] the largest leaf ever assigned, which new transitions get


class Prioritized(Replay, kind="prioritized"):
    """Stratified sampling in proportion to priority. Weights are divided by the largest in the batch."""

    alpha: Fraction = 0.5
    """The exponent on priorities."""
    beta: Schedule = Linear(start=0.4, end=1.0, steps="100%")
    """The exponent on importance weights."""
    floor: Positive = 1e-6
    """Added to every priority, so that every transition can still be drawn."""

    def resolve(self, horizon: int) -> Self:
        with under("beta"):
            self.beta.check_range(0, 1)
        return super().resolve(horizon)

    def init(self, spec: Spec) -> ReplayState:
        state = super().init(spec)
        return state._replace(priorities=Priorities(sumtree.init(len(state.rows)), jnp.ones(())))

    def add(self, spec: Spec, state: ReplayState, step: Transition, tick: jax.Array) -> ReplayState:
        tree, highest = state.priorities
        tree = sumtree.fill(tree, tick % self.length(spec) * spec.num_envs, spec.num_envs, highest)
        return super().add(spec, state, step, tick)._replace(priorities=Priorities(tree, highest))

    def draw(
        self, spec: Spec, state: ReplayState, key: jax.Array, ticks: jax.Array, size: int
    ) -> tuple[jax.Array, jax.Array]:
        share = (jnp.arange(size) + jax.random.uniform(key, (size,))) / size
        position, priority = sumtree.find(state.priorities.tree, share)
        return position, (priority.min() / priority) ** self.beta(jnp.asarray(ticks, jnp.float32) * spec.num_envs)

    def reprioritize(self, state: ReplayState, position: jax.Array, priority: jax.Array) -> ReplayState:
        tree, highest = state.priorities
        values = (priority + self.floor) ** self.alpha
        priorities = Priorities(sumtree.assign(tree, position, values), jnp.maximum(highest, values.max()))
        return state._replace(priorities=priorities)

"""Bootstrapped DQN (Osband et al. 2016, 2018): which member of an ensemble acts, and which ones learn.

K is the number of members, N of environments, and B the size of a batch.
"""

import dataclasses
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.agents.hooks import Hooks
from jaxdqn.agents.lessons import Lesson
from jaxdqn.networks.ensembles import Members
from jaxdqn.networks.qfunction import QFunction
from jaxdqn.settings import TRAINING_ONLY
from jaxdqn.spec import Transition

NO_MEMBER = -1


class EnsembleState(NamedTuple):
    member: jax.Array  # [N] the member that acts in each episode, or NO_MEMBER before the episode's first step
    mask_key: jax.Array  # the key that all bootstrap masks are drawn from


class Ensemble(Hooks):
    stream = 2**31 + 1

    members: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of heads on the shared network and core. One acts per training episode; evaluation uses their mean."""
    prior_scale: Annotated[float, Field(ge=0)] | None = 3.0
    """With several members, each adds an untrained prior network's output, times this. `none` means no prior."""
    share: Annotated[float, Field(gt=0, le=1), TRAINING_ONLY] = 0.5
    """With several members, the probability that a member learns from a given transition."""

    def is_on(self) -> bool:
        return self.members > 1

    def q_function(self, member: QFunction) -> QFunction:
        """Builds the whole ensemble's Q-function from one member's."""
        if self.members == 1:
            return member
        shared = member.spec, member.network, member.head, member.reward_scale
        return Members(*shared, member=member, count=self.members, prior_scale=self.prior_scale)

    def init(self, key: jax.Array) -> EnsembleState:
        return EnsembleState(jnp.full(self.spec.num_envs, NO_MEMBER), mask_key=key)

    def before_act(self, key: jax.Array, q_function: QFunction) -> tuple[EnsembleState, QFunction]:
        if not isinstance(q_function, Members):  # the agent overrides `q_function`
            return self.state, q_function
        drawn = jax.random.randint(key, (self.spec.num_envs,), 0, self.members)
        member = jnp.where(self.state.member == NO_MEMBER, drawn, self.state.member)
        return self.state._replace(member=member), dataclasses.replace(q_function, acting=member)

    def observe(self, step: Transition) -> EnsembleState:
        return self.state._replace(member=jnp.where(step.done, NO_MEMBER, self.state.member))

    def cut(self) -> EnsembleState:
        return self.state._replace(member=jnp.full_like(self.state.member, NO_MEMBER))

    def masks(self, key: jax.Array, tick: jax.Array, env: jax.Array) -> jax.Array:
        """Masks [K, B] of the members that learn from each transition, recomputed from its `tick` and `env` [B]."""

        def mask_of(tick: jax.Array, env: jax.Array) -> jax.Array:
            return jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, tick), env), (self.members,))

        return jax.vmap(mask_of, out_axes=1)(tick, env) < self.share

    def lesson(self, lesson: Lesson) -> Lesson:
        if lesson.masks is None:
            tick, env = self.agent.replay.locate(self.spec, lesson.batch.position, self.tick)
            lesson = lesson._replace(masks=self.masks(self.state.mask_key, tick, env))
        return lesson._replace(mask_share=self.share)

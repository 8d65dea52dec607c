"""Transitions, as an agent observes them and as a loss sees them. N is the number of environments."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.spec.trees import PyTree


class Transition(NamedTuple):
    """One step of every environment. `next_obs` is the true successor, never a new episode's start."""

    obs: PyTree  # [N, ...]
    action: jax.Array  # [N] int32
    reward: jax.Array  # [N] float32
    terminated: jax.Array  # [N] bool
    truncated: jax.Array  # [N] bool
    next_obs: PyTree  # [N, ...]

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class Batch(NamedTuple):
    """B transitions of k <= n steps each, as a loss sees them. The observations are not scaled.

    Under PQN, `reward` is the whole λ-return, `discount` is 0, and `next_obs` is the true successor one step later.
    """

    obs: PyTree  # [B, ...]
    action: jax.Array  # [B] int32
    reward: jax.Array  # [B] the discounted sum of the k rewards
    discount: jax.Array  # [B] γ^k, or 0 if the episode terminated
    next_obs: PyTree  # [B, ...] k steps later; zeros after a termination, where replay keeps single frames
    weight: jax.Array  # [B] importance weights
    position: jax.Array  # [B] int32, each transition's position in replay
    first_reward: jax.Array  # [B] the reward of the first step alone, which an auxiliary loss may predict
    terminated: jax.Array  # [B] bool, whether `next_obs` ends the episode, other than by a time limit


def shaped_reward(reward: jax.Array, clip: Any, scale: Any) -> jax.Array:
    return (reward if clip is None else jnp.clip(reward, -clip, clip)) * scale

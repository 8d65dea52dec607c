"""Scoring a policy on environments of its own."""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn import loops
from jaxdqn.envs import VectorEnv
from jaxdqn.explorers import epsilon_greedy
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.settings import Part, Percent, Steps
from jaxdqn.spec import PyTree


class Evaluation(Part):
    every_steps: Steps | Percent = "20%"
    """Environment steps between evaluations. There is always one at the end."""
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 16
    """Greedy episodes in each evaluation, each in an environment of its own."""
    max_steps: Annotated[int, Field(ge=1, lt=2**31)] = 30_000
    """Episodes are cut off at this length, and `eval_cut` counts those that were."""
    network: Literal["online", "target"] = "online"
    """Which network is evaluated and saved as the policy."""


class Episodes(NamedTuple):
    returns: jax.Array  # [episodes]
    lengths: jax.Array  # [episodes]
    cut: jax.Array  # [episodes] true where the step cap ended it


class _Playing(NamedTuple):
    time: jax.Array
    state: PyTree
    obs: PyTree
    carry: PyTree
    episodes: Episodes  # so far, with `cut` true for those still running


def evaluate(
    env: VectorEnv,
    q_function: QFunction,
    weights: Weights,
    key: jax.Array,
    max_steps: int,
    epsilon: float = 0.0,
    is_outside: bool = False,
) -> Episodes:
    """Plays each environment's first episode, whole, so that short episodes count no more than long ones.

    An environment that `is_outside`, on the host, takes no step more than it must.
    """

    def step(_: Any, now: _Playing) -> _Playing:
        act_key, env_key = jax.random.split(jax.random.fold_in(step_key, now.time))
        carry, values = q_function.step(weights, now.carry, now.obs)
        action = epsilon_greedy(act_key, values, epsilon) if epsilon else values.greedy()
        state, result = env.step(env_key, now.state, action.astype(jnp.int32))
        returns, lengths, running = now.episodes
        counts = running & (now.time < max_steps)
        episodes = Episodes(
            returns + jnp.where(counts, result.reward, 0), lengths + counts, running & ~(counts & result.done)
        )
        carry = q_function.after(carry, action, result.reward, result.done)
        return _Playing(now.time + 1, state, result.obs, carry, episodes)

    def goes_on(now: _Playing) -> jax.Array:
        return (now.time < max_steps) & now.episodes.cut.any()

    # An accelerator waits on the host to learn whether to go on, so it asks once a block. XLA folds this to a constant.
    block = 1 if is_outside else jax.lax.platform_dependent(cpu=lambda: 1, default=lambda: loops.BLOCK)
    reset_key, step_key = jax.random.split(key)
    zeros = jnp.zeros(env.spec.num_envs, jnp.float32)
    unplayed = Episodes(zeros, zeros.astype(jnp.int32), zeros == 0)
    start = _Playing(jnp.int32(0), *env.reset(reset_key), q_function.start(len(zeros)), unplayed)
    end = jax.lax.while_loop(goes_on, lambda now: jax.lax.fori_loop(0, block, step, now), start)
    env.close(end.state)
    return end.episodes

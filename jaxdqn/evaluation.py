"""Scoring a policy on environments of its own."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.envs import VectorEnv
from jaxdqn.explorers import epsilon_greedy
from jaxdqn.networks.heads import Prediction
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


def evaluate(
    env: VectorEnv,
    predict: Callable[[PyTree], Prediction],
    key: jax.Array,
    max_steps: int,
    epsilon: float = 0.0,
) -> Episodes:
    """Plays each environment's first episode, whole, so that short episodes count no more than long ones."""

    def step(carry: Any) -> Any:
        time, state, obs, so_far = carry
        act_key, env_key = jax.random.split(jax.random.fold_in(step_key, time))
        action = epsilon_greedy(act_key, predict(obs), epsilon) if epsilon else predict(obs).greedy()
        state, result = env.step(env_key, state, action.astype(jnp.int32))
        returns, lengths, running = so_far
        so_far = Episodes(returns + jnp.where(running, result.reward, 0), lengths + running, running & ~result.done)
        return time + 1, state, result.obs, so_far

    reset_key, step_key = jax.random.split(key)
    count = env.spec.num_envs
    start = (
        0,
        *env.reset(reset_key),
        Episodes(jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.int32), jnp.ones(count, bool)),
    )
    _, state, _, episodes = jax.lax.while_loop(lambda c: (c[0] < max_steps) & c[3].cut.any(), step, start)
    env.close(state)
    return episodes

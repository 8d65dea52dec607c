"""Scores a policy on environments separate from the training ones."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from jaxdqn.envs import Env, VectorEnv
from jaxdqn.explorers import epsilon_greedy
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.settings import AUTOMATIC, Count, Duration, OrAuto, Part
from jaxdqn.spec import PyTree, Spec
from jaxdqn.spec.trees import merge_leading
from jaxdqn.training import faults
from jaxdqn.xla import loops

FINAL_EPISODES, INTERIM_EPISODES = 100, 20
"""The most episodes that an automatic evaluation plays: at the end of training, and before it."""

UNPLAYED = -1


class Episodes(NamedTuple):
    returns: jax.Array  # [episodes], NaN where the environment gave a NaN or an infinity
    lengths: jax.Array  # [episodes], or UNPLAYED where an automatic evaluation ran out of steps before it
    cut: jax.Array  # [episodes] true where `max_steps` ended the episode


class Played(NamedTuple):
    episodes: Episodes
    fault: jax.Array  # [episodes] the code of the NaN or infinity that ended each episode, or 0. See `faults`

    def describe_fault(self, spec: Spec) -> str | None:
        """Names a NaN or an infinity that the episodes met, if there was one. It is called outside the trace."""
        if self.fault.any():
            return faults.describe(spec, int(self.fault.max()))
        returns = self.episodes.returns[self.episodes.lengths != UNPLAYED]
        return None if np.isfinite(returns).all() else "a return is not finite"


class EpisodeBudget(NamedTuple):
    """An evaluation plays `size` episodes side by side, and does so again while its `budget` of steps allows."""

    size: int
    budget: float | None = None  # the final evaluation's steps, or None to play exactly one round

    @property
    def fitting_episodes(self) -> int:
        """The number of episodes that a final evaluation can afford, even if each lasts to its time limit."""
        return self.size if self.budget is None else self.size * FINAL_EPISODES // INTERIM_EPISODES

    def play(self, one_round: Callable[[jax.Array], Played], key: jax.Array, is_final: Any) -> Played:
        if self.budget is None:
            return one_round(key)
        wanted = jnp.where(is_final, FINAL_EPISODES, INTERIM_EPISODES)
        budget, most_rounds = self.budget * wanted / FINAL_EPISODES, wanted // self.size

        def goes_on(so_far: tuple[jax.Array, Played]) -> jax.Array:
            count, played = so_far
            spent = self.size * jnp.maximum(played.episodes.lengths, 0).max(axis=1).sum(dtype=jnp.float32)
            return (count < most_rounds) & (spent * (count + 1) <= budget * count)  # one more average round fits

        def another(so_far: tuple[jax.Array, Played]) -> tuple[jax.Array, Played]:
            count, earlier = so_far
            played = one_round(jax.random.fold_in(key, count))
            return count + 1, jax.tree.map(lambda table, row: table.at[count].set(row), earlier, played)

        shape = FINAL_EPISODES // self.size, self.size
        zeros = jnp.zeros(shape, jnp.int32)
        empty = Played(Episodes(zeros.astype(jnp.float32), zeros + UNPLAYED, zeros.astype(bool)), fault=zeros)
        return merge_leading(jax.lax.while_loop(goes_on, another, (jnp.int32(0), empty))[1])


class Evaluation(Part):
    every_steps: Duration = "20%"
    """Environment steps between evaluations. There is always one at the end."""
    episodes: OrAuto[Annotated[int, Field(ge=1, le=100_000)]] = AUTOMATIC
    """Greedy episodes in an evaluation: 100 at the end and 20 before, or [fewer](reports.md#scores) if long."""
    max_steps: Annotated[int, Field(ge=1, lt=2**31)] = 30_000
    """Episodes are cut off at this length, and `eval_cut` counts those that were."""
    network: Literal["online", "target"] = "online"
    """Which network is evaluated and saved as the policy."""
    keep: Literal["last", "best", "all"] = "last"
    """Which evaluated policies [are saved](policies.md#the-best-and-earlier-ones): `last`, `best` too, or `all`."""
    measure: Any | None = None
    """A function of `(policy, batch)`, or its name, to [log at each evaluation](inside.md#a-measure-of-your-own)."""
    measure_size: Count = 1024
    """The number of transitions in the batch that `measure` gets."""

    def rounds(self, env: Env, horizon: int) -> EpisodeBudget:
        """Sizes a round to fit an interim evaluation's budget, even if every episode lasts to its time limit."""
        if self.episodes != AUTOMATIC:
            return EpisodeBudget(self.episodes)
        source = env.source()
        budget = max(horizon / 2, 10_000 if source.is_on_host else 50_000)
        longest = min(source.usual_limit(env) or self.max_steps, self.max_steps)
        fitting = max(budget * INTERIM_EPISODES / FINAL_EPISODES / longest, 1)
        return EpisodeBudget(max(size for size in (1, 2, 4, 5, 10, 20) if size <= fitting), budget)


class _Playing(NamedTuple):
    time: jax.Array
    state: PyTree
    obs: PyTree
    carry: PyTree
    episodes: Episodes  # the totals so far, with `cut` true for episodes that are still running
    fault: jax.Array


def play_episodes(
    env: VectorEnv,
    q_function: QFunction,
    weights: Weights,
    key: jax.Array,
    max_steps: int,
    epsilon: float = 0.0,
) -> Played:
    """Plays exactly one episode in each environment, so that short episodes count no more than long ones.

    Environments on the host stop as soon as the last episode ends.
    """

    def step(_: Any, now: _Playing) -> _Playing:
        act_key, env_key = jax.random.split(jax.random.fold_in(step_key, now.time))
        carry, values = q_function.step(weights, now.carry, now.obs)
        action = epsilon_greedy(act_key, values, epsilon) if epsilon else values.greedy()
        state, result = env.step(env_key, now.state, action.astype(jnp.int32))
        returns, lengths, running = now.episodes
        counts = running & (now.time < max_steps)
        fault = jnp.where(counts, faults.in_episodes(env.spec, result), now.fault)
        running &= ~(counts & result.done) & (fault == 0)
        episodes = Episodes(returns + jnp.where(counts, result.reward, 0), lengths + counts, running)
        carry = q_function.after(carry, action, result.reward, result.done)
        return _Playing(now.time + 1, state, result.obs, carry, episodes, fault)

    def goes_on(now: _Playing) -> jax.Array:
        return (now.time < max_steps) & now.episodes.cut.any()

    # On an accelerator the loop's condition waits for the host, so test it once per block. XLA makes `block` constant.
    block = 1 if env.spec.on_host else jax.lax.platform_dependent(cpu=lambda: 1, default=lambda: loops.BLOCK)
    reset_key, step_key = jax.random.split(key)
    zeros = jnp.zeros(env.spec.num_envs, jnp.float32)
    state, obs = env.reset(reset_key)
    fault = faults.in_reset(env.spec, obs)
    unplayed = Episodes(zeros, zeros.astype(jnp.int32), fault == 0)
    start = _Playing(jnp.int32(0), state, obs, q_function.start(len(zeros)), unplayed, fault)
    end = jax.lax.while_loop(goes_on, lambda now: jax.lax.fori_loop(0, block, step, now), start)
    env.close(end.state)
    returns = jnp.where(end.fault > 0, jnp.nan, end.episodes.returns)
    return Played(end.episodes._replace(returns=returns), end.fault)


def evaluate(
    env: VectorEnv, q_function: QFunction, weights: Weights, key: jax.Array, max_steps: int, epsilon: float = 0.0
) -> Episodes:
    """The episodes of `play_episodes`, for a caller that has no fault to name."""
    return play_episodes(env, q_function, weights, key, max_steps, epsilon).episodes

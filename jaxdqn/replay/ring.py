"""The circular buffer, n-step returns and uniform sampling.

The ring stores no write position. Its caller passes `tick`, the number of steps that each environment took
before this one, so the write head stays unbatched under `vmap`.
"""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from pydantic import Field

from jaxdqn.replay.storage import Located, choose_store, overwrite, take
from jaxdqn.settings import AUTOMATIC, ByWidth, Part
from jaxdqn.settings.width import unless_written
from jaxdqn.spec import Batch, Spec, Transition

USUAL_CAPACITY, MOST_CAPACITY = 100_000, 2**29

# A row is the reward's bits, then the action shifted above these two flags, then the store's words.
_TERMINATED, _TRUNCATED = 1, 2
_EXPLORED = np.uint32(2**31)  # a third flag, above the action


class Cuts(NamedTuple):
    """Where n-step returns stop early. The agent sets this before each `add`."""

    explored: jax.Array  # [N] whether returns stop before each of the actions about to be added
    everywhere: jax.Array  # [] whether every return stops after one step


class ReplayState(NamedTuple):
    rows: jax.Array  # [length·N, 2 + the store's width] uint32
    store: Any
    priorities: Any = None
    carries: Any = None  # a recurrent agent's carry at the start of each sequence
    cuts: Any = None  # `Cuts`, if returns stop before costly exploratory actions


class Read(NamedTuple):
    batch: Batch
    later: jax.Array  # [B] how many steps each n-step return covers after its first
    truncated: jax.Array  # [B] whether a time limit or a resumption ended the return's last step


class Replay(Part):
    """A circular buffer over time and environments. A subclass writes `draw`."""

    capacity: ByWidth[Annotated[int, Field(ge=1, le=MOST_CAPACITY)]] = AUTOMATIC
    """Transitions kept for each run, rounded up to a multiple of the environments: 100,000, or more in a wide run."""

    def length(self, spec: Spec) -> int:
        """The steps kept for each environment."""
        return -(-unless_written(self.capacity, USUAL_CAPACITY) // spec.num_envs)

    def _store(self, spec: Spec) -> Any:
        return choose_store(spec, self.length(spec))

    def init(self, spec: Spec) -> ReplayState:
        store = self._store(spec)
        return ReplayState(jnp.zeros((self.length(spec) * spec.num_envs, 2 + store.width), jnp.uint32), store.init())

    def add(self, spec: Spec, state: ReplayState, step: Transition, tick: jax.Array) -> ReplayState:
        store, words = self._store(spec).add(state.store, step, tick)
        flags = (step.action << 2 | step.terminated * _TERMINATED | step.truncated * _TRUNCATED).astype(jnp.uint32)
        if state.cuts:
            flags |= state.cuts.explored * _EXPLORED
        head = jnp.stack([lax.bitcast_convert_type(step.reward, jnp.uint32), flags], axis=1)
        start = tick % self.length(spec) * spec.num_envs
        rows = overwrite(state.rows, jnp.concatenate([head, *words], axis=1), start)
        return state._replace(rows=rows, store=store)

    def cut(self, spec: Spec, state: ReplayState, ticks: jax.Array) -> ReplayState:
        """Truncates every running episode after `ticks` steps, for environments that must start afresh."""
        newest = (ticks - 1) % self.length(spec) * spec.num_envs + jnp.arange(spec.num_envs)
        flags = state.rows[newest, 1]
        running = flags & 3 == 0
        rows = state.rows.at[newest, 1].set(jnp.where(running, flags | _TRUNCATED, flags))
        return state._replace(rows=rows, store=self._store(spec).cut(state.store, running))

    def draw(
        self, spec: Spec, state: ReplayState, key: jax.Array, ticks: jax.Array, size: int
    ) -> tuple[jax.Array, jax.Array]:
        """Draws positions [B] of stored transitions (slot·N + environment), with their importance weights [B]."""
        raise NotImplementedError

    def locate(self, spec: Spec, position: jax.Array, ticks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The tick [B] and the environment [B] of each position, once `ticks` steps are written."""
        slot, env = jnp.divmod(position, spec.num_envs)
        return ticks - 1 - (ticks - 1 - slot) % self.length(spec), env

    def reprioritize(self, state: ReplayState, position: jax.Array, priority: jax.Array) -> ReplayState:
        return state

    def sample(
        self,
        spec: Spec,
        state: ReplayState,
        key: jax.Array,
        ticks: jax.Array,
        size: int,
        n_step: int = 1,
        gamma: Any = 0.99,
    ) -> Batch:
        """Draws `size` n-step transitions after `ticks` steps. A return stops at an episode's end or the write head."""
        position, weight = self.draw(spec, state, key, ticks, size)
        return self.read(spec, state, position, weight, ticks, n_step, gamma).batch

    def read(
        self,
        spec: Spec,
        state: ReplayState,
        position: jax.Array,
        weight: jax.Array,
        ticks: jax.Array,
        n_step: int,
        gamma: Any,
    ) -> Read:
        """The n-step transitions that begin at `position` [B]."""
        length, store, size = self.length(spec), self._store(spec), len(position)
        slot, env = jnp.divmod(position, spec.num_envs)
        later = (ticks - 1 - slot) % length  # the steps written after this one

        def rows(ahead: Any) -> jax.Array:
            return take(state.rows, (slot + ahead) % length * spec.num_envs + env)

        first = last = take(state.rows, position)
        reward = first_reward = lax.bitcast_convert_type(first[:, 0], jnp.float32)
        discount, taken, flags = jnp.full(size, gamma, jnp.float32), jnp.zeros_like(slot), first[:, 1]
        if n_step > 1:
            ahead = jnp.arange(n_step)[:, None]
            window = rows(ahead)  # [n, B, width]
            stops = (window[..., 1] & 3 != 0) | (ahead >= later)
            if state.cuts:
                is_next_explored = jnp.roll(window[..., 1] >= _EXPLORED, -1, axis=0)  # the last step stops anyway
                stops |= is_next_explored | state.cuts.everywhere
            taken = jnp.min(jnp.where(stops, ahead, n_step - 1), axis=0)
            powers = jnp.asarray(gamma, jnp.float32) ** jnp.arange(n_step + 1)
            rewards = lax.bitcast_convert_type(window[..., 0], jnp.float32)
            reward = jnp.sum(jnp.where(ahead <= taken, powers[:-1, None] * rewards, 0), axis=0)
            discount, last = take(powers, taken + 1), rows(taken)
            flags = last[:, 1]

        tick = ticks - 1 - later
        truncated = flags & _TRUNCATED != 0
        is_final = truncated | (taken == later)
        terminated = flags & _TERMINATED != 0
        next_obs, intact = store.next_obs(state.store, Located(tick + taken, env, last[:, 2:]), is_final, terminated)
        batch = Batch(
            obs=store.obs(state.store, Located(tick, env, first[:, 2:])),
            action=((first[:, 1] & ~_EXPLORED) >> 2).astype(jnp.int32),
            reward=reward,
            discount=jnp.where(terminated, 0, discount),
            next_obs=next_obs,
            weight=jnp.where(intact, weight, 0),
            position=position,
            first_reward=first_reward,
            terminated=terminated,
        )
        return Read(batch, taken, truncated)


class Uniform(Replay, kind="uniform"):
    """Every stored transition is equally likely, with replacement."""

    def draw(
        self, spec: Spec, state: ReplayState, key: jax.Array, ticks: jax.Array, size: int
    ) -> tuple[jax.Array, jax.Array]:
        # Taking 32 random bits modulo the length is biased by at most length / 2^32, and costs a third of `randint`.
        slot, env = jax.random.bits(key, (2, size))
        written = jnp.minimum(ticks, self.length(spec)).astype(jnp.uint32)
        return (slot % written * spec.num_envs + env % spec.num_envs).astype(jnp.int32), jnp.ones(size)

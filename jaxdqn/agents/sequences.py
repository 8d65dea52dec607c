"""Replay read as sequences, for a DQN with a core (R2D2; Kapturowski et al. 2019).

Each environment's steps fall into sequences of L, which begin at multiples of L. One carry is stored per sequence,
at the start of its burn-in. A loss sees the L·B steps of B sequences as one flat batch, time first.
"""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.agents.histories import History, Successors, off_path_times
from jaxdqn.networks.recurrent import NO_ACTION, Carry, CoreInputs
from jaxdqn.replay import Replay, ReplayState
from jaxdqn.replay.storage import overwrite, take
from jaxdqn.settings import Fraction, Part
from jaxdqn.spec import Batch, Spec
from jaxdqn.spec.trees import merge_leading


class _Drawn(NamedTuple):
    number: jax.Array  # [B] the sequence's index within its environment, from 0
    env: jax.Array  # [B]
    weight: jax.Array  # [B]


class Sequences(Part):
    length: Annotated[int, Field(ge=1, le=10_000)] = 32
    """The steps of a sequence that are learned from. No gradient reaches further back."""
    burn_in: Annotated[int, Field(ge=0, le=10_000)] = 8
    """The steps unrolled before a sequence, only to refresh the core's stored state."""
    priority_mix: Fraction = 0.9
    """η: a sequence's priority is η times its largest error, plus 1 - η times its mean error."""

    def init(self, kept_steps: int, carry: Carry) -> Carry:
        """Allocates the carries [slots, N, ...] for a replay that keeps `kept_steps` steps of each environment."""
        slots = (kept_steps + self.burn_in) // self.length + 2
        return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), carry)

    def keep(self, stored: Carry, carry: Carry, tick: jax.Array) -> Carry:
        """Stores `carry` for the next burn-in to start. Every tick writes, to avoid a branch; the right one is last."""
        slot = -(-(tick + self.burn_in) // self.length) % len(stored.action)
        return jax.tree.map(lambda old, new: overwrite(old, new[None], slot), stored, carry)

    def _draw(
        self, spec: Spec, replay: Replay, memory: ReplayState, key: jax.Array, ticks: jax.Array, size: int
    ) -> _Drawn:
        """Draws steps from replay and returns their sequences. A sequence whose start is overwritten is redrawn."""
        draw_key, spare_key = jax.random.split(key)
        position, weight = replay.draw(spec, memory, draw_key, ticks, size)
        tick, env = replay.locate(spec, position, ticks)
        kept = replay.length(spec)
        oldest = jnp.where(ticks > kept, -(-(ticks - kept + self.burn_in) // self.length) * self.length, 0)
        spare = jax.random.bits(spare_key, (size,)) % (ticks - oldest).astype(jnp.uint32)
        return _Drawn(jnp.where(tick < oldest, oldest + spare.astype(jnp.int32), tick) // self.length, env, weight)

    def sample(
        self,
        spec: Spec,
        replay: Replay,
        memory: ReplayState,
        key: jax.Array,
        ticks: jax.Array,
        size: int,
        n_step: int,
        gamma: Any,
    ) -> tuple[Batch, History]:
        """A batch [L·B] of `size` sequences, and its history. Unwritten steps get weight 0, and the others more."""
        number, env, weight = self._draw(spec, replay, memory, key, ticks, size)
        length, burn_in, column = self.length, self.burn_in, jnp.arange(size)

        def read(tick: jax.Array, n_step: int = 1, gamma: Any = 1.0) -> Any:
            """Reads the transitions at `tick` [T, B]. An unwritten tick reads the nearest written one."""
            position = jnp.clip(tick, 0, ticks - 1) % replay.length(spec) * spec.num_envs + env
            found = replay.read(spec, memory, position.ravel(), jnp.ones(position.size), ticks, n_step, gamma)
            return jax.tree.map(lambda x: x.reshape(*tick.shape, *x.shape[1:]), found)

        tick = number * length + jnp.arange(-burn_in, length + n_step - 1)[:, None]
        steps, _, truncated = read(tick)
        stored = jax.tree.map(lambda x: take(x, (number % len(x), env)), memory.carries)
        goes_on = (steps.discount > 0) & ~truncated & (tick >= 0)
        last_action = jnp.concatenate([stored.action[None], jnp.where(goes_on, steps.action, NO_ACTION)[:-1]])
        seen = CoreInputs(steps.obs, last_action, jnp.concatenate([stored.reward[None], steps.reward[:-1]]))

        # From here on, times count from the end of the burn-in.
        tick, truncated = tick[burn_in:], truncated[burn_in:]
        is_off_path = (truncated | (tick == ticks - 1)).at[-1].set(True) & (tick < ticks)
        times = off_path_times(is_off_path, spec.time_limit)
        ends = read(tick[0] + times).batch
        batch, later, _ = read(tick[:length], n_step, gamma)
        last = jnp.arange(length)[:, None] + later
        # Every successor is known, unless many resumptions truncated more episodes than `times` has room for.
        is_known = (~is_off_path).at[times, column].set(True, unique_indices=True)
        is_valid = (tick[:length] < ticks) & is_known[last, column] & (batch.weight > 0)

        share = is_valid * (is_valid.size / jnp.maximum(is_valid.sum(), 1))
        batch = merge_leading(batch._replace(weight=weight * share))
        successors = Successors(last, times, CoreInputs(ends.next_obs, ends.action, ends.reward))
        return batch, History(batch, stored.state, seen, burn_in, length, successors)

    def priorities(self, batch: Batch, errors: jax.Array) -> jax.Array:
        """Priorities [L·B] from `errors` [L·B]. Each step gets its sequence's priority."""
        is_valid = batch.weight.reshape(self.length, -1) > 0
        errors = jnp.where(is_valid, errors.reshape(is_valid.shape), 0)
        mean = errors.sum(0) / jnp.maximum(is_valid.sum(0), 1)
        return jnp.tile(self.priority_mix * errors.max(0) + (1 - self.priority_mix) * mean, self.length)

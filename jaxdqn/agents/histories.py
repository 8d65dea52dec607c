"""The sequences that a recurrent network unrolls to value a batch. T is their length, and B their number."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.errors import InputError
from jaxdqn.networks.passes import Role
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import Weights
from jaxdqn.networks.recurrent import CoreInputs, Recurrent, Unrolled
from jaxdqn.settings.part import have_same_leaves
from jaxdqn.spec import Batch, PyTree
from jaxdqn.spec.trees import merge_leading


def off_path_times(is_off_path: jax.Array, time_limit: int) -> jax.Array:
    """Distinct time indices [count, B]: the steps marked in `is_off_path` [T, B], latest first, padded with others.

    A step is off the path if its successor is not the next step's observation. That happens at a time limit and at a
    sequence's last step, so `time_limit` bounds `count`.
    """
    length = len(is_off_path)
    count = min(-(-length // time_limit) + 1, length)
    return length - 1 - jnp.argsort(~is_off_path[::-1], axis=0, stable=True)[:count]


class Successors(NamedTuple):
    """Where to find the next observation of each TD target. Times count from the end of the burn-in."""

    last: jax.Array  # [L, B] the step whose successor each target bootstraps from
    times: jax.Array  # [count, B] the steps whose successor is not the next step's observation
    seen: CoreInputs  # [count, B, ...] those successors


class History(NamedTuple):
    batch: Batch  # [L·B] the batch as it was read, before any hook changed it
    state: PyTree  # [B, ...] the core's state before the first step
    seen: CoreInputs  # [T, B, ...]
    burn_in: int
    length: int  # L, the steps after the burn-in that are in the batch
    successors: Successors | None = None


@dataclasses.dataclass(frozen=True)
class WithHistory:
    """Makes a recurrent Q-function look feed-forward to `Nets`, so that losses and bootstraps work unchanged."""

    q_function: Recurrent
    history: History

    def __call__(self, weights: Weights, obs: PyTree, role: Role, key: jax.Array) -> Prediction:
        burn_key, path_key, end_key, head_key = jax.random.split(key, 4)
        batch, successors = self.history.batch, self.history.successors
        if have_same_leaves(obs, batch.obs):
            outputs = self._unroll(weights, self.history.length, role, burn_key, path_key).outputs
        elif successors and have_same_leaves(obs, batch.next_obs):
            path = self._unroll(weights, len(self.history.seen.last_action), role, burn_key, path_key)
            outputs = self._successors(weights, path, successors, role, end_key)
        else:
            known = "batch.obs and batch.next_obs themselves" if successors else "batch.obs itself"
            reason = f"with a core, the networks take only {known}, whose history is known. A `lesson` must keep them."
            raise InputError(reason, "agent.loss")
        return self.q_function.read_out(weights, merge_leading(outputs), obs, role, head_key)

    def _unroll(self, weights: Weights, length: int, role: Role, burn_key: jax.Array, key: jax.Array) -> Unrolled:
        """Unrolls the burn-in without gradients, and returns the unroll of up to `length` steps after it."""
        state, seen, burn_in = self.history.state, self.history.seen, self.history.burn_in
        if burn_in:
            early = jax.tree.map(lambda x: x[:burn_in], seen)
            burned = self.q_function.unroll(jax.lax.stop_gradient(weights), state, early, "target", burn_key)
            state = jax.tree.map(lambda x: x[-1], burned.states)
        later = jax.tree.map(lambda x: x[burn_in : burn_in + length], seen)
        return self.q_function.unroll(weights, state, later, role, key)

    def _successors(
        self, weights: Weights, path: Unrolled, wanted: Successors, role: Role, key: jax.Array
    ) -> jax.Array:
        """The core's outputs [L, B, W] at the successors. An off-path one takes an extra step from its step's state."""
        column = jnp.arange(wanted.times.shape[1])
        states = merge_leading(jax.tree.map(lambda x: x[wanted.times, column], path.states))
        seen = jax.tree.map(lambda x: x[None], merge_leading(wanted.seen))
        ends = self.q_function.unroll(weights, states, seen, role, key).outputs.reshape(*wanted.times.shape, -1)
        following = jnp.roll(path.outputs, -1, axis=0).at[wanted.times, column].set(ends, unique_indices=True)
        return following[wanted.last, column]

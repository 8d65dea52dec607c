"""A Q-function with a core. T is the length of a sequence, and B the number of sequences."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.errors import InputError
from jaxdqn.networks import inputs, units
from jaxdqn.networks.cores import Core
from jaxdqn.networks.passes import Pass, Role
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import QFunction, Scope, Weights
from jaxdqn.spec import PyTree
from jaxdqn.spec.transitions import shaped_reward
from jaxdqn.spec.trees import merge_leading
from jaxdqn.xla.precision import in_32_bits

NO_ACTION = -1
"""The previous action at an episode's first step. It makes the core reset its state."""


class Carry(NamedTuple):
    state: PyTree  # [B, ...] the core's state. Kept when an episode ends, so that a truncation can bootstrap from it
    action: jax.Array  # [B] int32, the previous action
    reward: jax.Array  # [B] the previous reward, clipped and scaled


class CoreInputs(NamedTuple):
    """The inputs of a recurrent Q-function at each step. All are [T, B, ...]."""

    obs: PyTree
    last_action: jax.Array
    last_reward: jax.Array


class Unrolled(NamedTuple):
    states: PyTree  # [T, B, ...] after each step
    outputs: jax.Array  # [T, B, W]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(QFunction):
    core: Core
    reward_clip: Any = None

    def _core_inputs(self, forward: Pass, x: PyTree, action: jax.Array, reward: jax.Array) -> jax.Array:
        """The core's inputs [T, B, F], from scaled observations [T·B, ...] and previous actions and rewards [T, B]."""
        parts = [self._features(forward, x).astype(jnp.float32).reshape(*action.shape, -1)]
        if self.core.sees_action:
            parts.append(jax.nn.one_hot(action, self.spec.num_actions))
        if self.core.sees_reward:
            parts.append(jnp.where(action == NO_ACTION, 0, jnp.sign(reward) * jnp.log1p(jnp.abs(reward)))[..., None])
        return jnp.concatenate(parts, axis=-1)

    def _unroll(self, forward: Pass, state: PyTree, x: PyTree, action: jax.Array, reward: jax.Array) -> Unrolled:
        features = self._core_inputs(forward, x, action, reward)
        state = self.core.initial(*features.shape[1:]) if state is None else state
        return Unrolled(*Scope(name="core")(self.core, state, features, action == NO_ACTION, forward))

    def _first_steps(self, forward: Pass, x: PyTree) -> Unrolled:
        shape = 1, len(jax.tree.leaves(x)[0])
        return self._unroll(forward, None, x, jnp.full(shape, NO_ACTION), jnp.zeros(shape))

    def _forward(self, forward: Pass, x: PyTree) -> Prediction:
        return self._values(forward, self._first_steps(forward, x).outputs[0])

    def _run_stateful_layers(self, forward: Pass, x: PyTree) -> Any:
        return self._features(forward, x)

    def init(self, key: jax.Array) -> Weights:
        weights = super().init(key)
        for part in ("core", "head"):
            if any(part in collection for collection in weights.state.values()):
                raise InputError("has running statistics. With a core, only the network may.", f"agent.{part}")
        return weights

    def __call__(self, weights: Weights, obs: PyTree, role: Role = "eval", key: jax.Array | None = None) -> Prediction:
        raise InputError(
            "has memory, so an observation alone has no value. Use `start`, `step` and `after`.", "agent.core"
        )

    @in_32_bits
    def unroll(self, weights: Weights, state: PyTree, seen: CoreInputs, role: Role, key: jax.Array | None) -> Unrolled:
        """Runs the network and the core along the sequences `seen`, from the core's `state` [B, ...]."""
        x = inputs.scale(self.spec, weights.stats, merge_leading(seen.obs))
        reward = units.in_units(seen.last_reward, weights.extent) if self._has_unit else seen.last_reward
        return self._apply(weights, self._pass(weights, role, key), self._unroll, state, x, seen.last_action, reward)[0]

    @in_32_bits
    def read_out(
        self, weights: Weights, outputs: jax.Array, obs: PyTree, role: Role, key: jax.Array | None
    ) -> Prediction:
        """Applies the head to the core's `outputs` [rows, W], and attaches the action mask of `obs`."""
        return self._masked(self._apply(weights, self._pass(weights, role, key), self._values, outputs)[0], obs)

    @in_32_bits
    def start(self, rows: int) -> Carry:
        def first_state(key: jax.Array) -> PyTree:
            x, weights = inputs.scale(self.spec, {}, self.spec.zeros(1)), self.init(key)
            return self._apply(weights, self._pass(weights, "eval", None), self._first_steps, x)[0].states

        likes = jax.eval_shape(first_state, jax.random.key(0))
        state = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[2:]), x.dtype), likes)
        return Carry(state, jnp.full(rows, NO_ACTION, jnp.int32), jnp.zeros(rows, jnp.float32))

    def step(
        self, weights: Weights, carry: Carry, obs: PyTree, role: Role = "eval", key: jax.Array | None = None
    ) -> tuple[Carry, Prediction]:
        seen = jax.tree.map(lambda x: x[None], CoreInputs(obs, carry.action, carry.reward))
        state, outputs = jax.tree.map(lambda x: x[0], self.unroll(weights, carry.state, seen, role, key))
        return carry._replace(state=state), self.read_out(weights, outputs, obs, role, key)

    def after(self, carry: Carry, action: jax.Array, reward: jax.Array, done: jax.Array) -> Carry:
        reward = shaped_reward(reward, self.reward_clip, self.scale).astype(jnp.float32)
        return Carry(carry.state, jnp.where(done, NO_ACTION, action).astype(jnp.int32), reward)

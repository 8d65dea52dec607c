"""Many copies of a `Game` as a `VectorEnv`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

from jaxdqn.envs.base import TimeStep
from jaxdqn.envs.device import resets
from jaxdqn.envs.device.game import Game, GameStep
from jaxdqn.errors import InputError
from jaxdqn.spec import PyTree, Spec
from jaxdqn.xla.precision import in_32_bits


def without_weak_types(tree: PyTree) -> PyTree:
    """Drops weak types, which would otherwise change between calls and cause a retrace."""
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, jax.tree.map(jnp.asarray, tree))


def typed_as(state: PyTree, before: PyTree) -> PyTree:
    """Casts `state` to the dtypes of `before`, as a loop requires. Under `jax_enable_x64` they often drift."""

    def cast(path: Any, x: jax.Array, old: jax.Array) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
            name = jax.tree_util.keystr(path)
            raise InputError(f"has state{name} as {old.dtype} after a reset, but {x.dtype} after a step.", "env.id")
        return x if x.dtype == old.dtype else x.astype(old.dtype)

    return jax.tree.map_with_path(cast, without_weak_types(state), before)


def in_own_precision(game: Game, function: Callable[..., Any]) -> Callable[..., Any]:
    return function if game.is_users else in_32_bits(function)


@dataclasses.dataclass
class Batched:
    game: Game
    params: Any
    spec: Spec
    auto_resets: bool = True

    def _observation(self, obs: PyTree) -> PyTree:
        """Converts one environment's observation to the spec's shapes and dtypes."""
        arrays = [jnp.asarray(x)[None] for x in jax.tree.leaves(obs)]
        return jax.tree.map(lambda x: x[0], self.spec.arrange(arrays))

    def _reset_one(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        obs, state = in_own_precision(self.game, self.game.reset)(key, self.params)
        return self._observation(obs), without_weak_types(state)

    def _step_one(self, key: jax.Array, state: PyTree, action: Any) -> GameStep:
        return self._conformed(in_own_precision(self.game, self.game.step)(key, state, action, self.params), state)

    def _conformed(self, move: GameStep, before: PyTree) -> GameStep:
        if jnp.size(move.reward) != 1:
            raise InputError(f"gives a reward shaped {jnp.shape(move.reward)}, and DQN needs one number.", "env.id")
        return move._replace(
            obs=self._observation(move.obs),
            state=typed_as(move.state, before),
            reward=jnp.asarray(move.reward).astype(jnp.float32).reshape(()),
            terminated=jnp.asarray(move.terminated).astype(bool).reshape(()),
            truncated=jnp.asarray(move.truncated).astype(bool).reshape(()),
        )

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        obs, state = jax.vmap(self._reset_one)(jax.random.split(key, self.spec.num_envs))
        return state, obs

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        keys = jax.vmap(jax.random.split)(jax.random.split(key, self.spec.num_envs))
        step_keys, reset_keys, arguments = keys[:, 0], keys[:, 1], (state, self.spec.decode(action))
        # `jit` caches each trace, so estimating its cost and calling it share one trace.
        step_one, reset_one = jax.jit(lambda *a: self._step_one(*a)), jax.jit(lambda key: self._reset_one(key))
        # On a GPU, the barriers keep XLA from recomputing the step, and copying the state, for each consumer.
        move = barrier(jax.vmap(step_one)(step_keys, *arguments))
        obs, state = move.obs, move.state
        if self.auto_resets:
            one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), (step_keys, *arguments))
            is_costly = not self.game.has_cheap_resets and resets.is_costly(
                reset_one.trace(one[0]).jaxpr, step_one.trace(*one).jaxpr
            )
            begin = resets.where_ended if is_costly else resets.everywhere
            obs, state = begin(reset_one, reset_keys, move.terminated | move.truncated, (obs, state))
        return barrier((state, time_step(move, obs)))

    def close(self, state: PyTree) -> None:
        pass


def time_step(move: GameStep, obs: PyTree) -> TimeStep:
    return TimeStep(obs, move.reward, move.terminated, move.truncated, move.obs, move.metrics, move.episode_metrics)

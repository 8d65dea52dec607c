"""gymnax environments that override `step` and reset themselves in it, as wrappers do.

Many transform the observation but not `info["final_observation"]`. So the observation before a reset is found by also
stepping a twin: a copy whose innermost environment never ends an episode. XLA computes their common work once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.environment import Environment, EnvState
from jax.interpreters.partial_eval import dce_jaxpr

from jaxdqn.envs.base import TimeStep
from jaxdqn.envs.device.batched import Batched, in_own_precision, time_step
from jaxdqn.envs.device.game import GameStep, copy_chain
from jaxdqn.envs.wrapper_check import check_wrapper
from jaxdqn.errors import InputError
from jaxdqn.spec import PyTree
from jaxdqn.spec.trees import where

_TRIAL_STEPS = 64


def inner(env: Any) -> Any:
    return next((x for x in vars(env).values() if hasattr(x, "step_env")), None)


def innermost(env: Any) -> Any:
    return env if isinstance(env, Environment) or inner(env) is None else innermost(inner(env))


def _result(obs: PyTree, state: PyTree, reward: Any, info: Any, terminated: bool) -> tuple[Any, ...]:
    flags = {"terminated": jnp.asarray(terminated), "truncated": jnp.asarray(False)}
    return obs, state, reward, *flags.values(), {**info, **flags, "final_observation": obs}


class _NeverEnds(Environment):
    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any = None) -> tuple[Any, ...]:
        params = self.default_params if params is None else params
        obs, state, reward, _, info = self.step_env(jax.random.split(key)[0], state, action, params)
        return _result(obs, state, reward, info, terminated=False)


class _AlwaysEnds(Environment):
    """Ends the episode at every step, with an observation and a reward that depend only on the key."""

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any = None) -> tuple[Any, ...]:
        params = self.default_params if params is None else params
        _, _, reward, _, info = self.step_env(key, state, action, params)
        obs, fresh = self.reset_env(key, params)
        noise = jax.random.uniform(key, maxval=4)
        obs = jax.tree.map(lambda x: (x + noise).astype(jnp.result_type(x)), obs)
        fresh = jax.tree.map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), fresh, state)
        return _result(obs, fresh, noise.astype(jnp.result_type(reward)), info, terminated=True)


def _twin(env: Any, behaviour: type) -> Any:
    """Returns a copy of `env` in which `behaviour.step` replaces the `step` of gymnax's base class."""
    twin = copy_chain(env)
    base = innermost(twin)
    if isinstance(base, Environment):
        base.__class__ = type(type(base).__name__, (type(base), behaviour), {})
    return twin


def _can_end(twin: Any, params: Any, action: Any) -> bool:
    """Whether something other than gymnax's base class ends episodes."""

    key = jax.random.key(0)
    state = jax.eval_shape(lambda: twin.reset(key, params)[1])
    traced = jax.make_jaxpr(lambda *arguments: twin.step(*arguments, params)[3:5])(key, state, action).jaxpr
    return any(dce_jaxpr(traced, [True] * len(traced.outvars))[1])


def _repeats(twin: Any, params: Any, action: Any) -> bool:
    """Whether a wrapper takes several inner steps per step. The twin would then run past an episode's end."""

    def clocks(state: PyTree) -> list[Any]:
        return [x.time for x in jax.tree.leaves(state, lambda x: isinstance(x, EnvState)) if isinstance(x, EnvState)]

    @jax.jit
    def elapsed(key: jax.Array) -> list[Any]:
        state = twin.reset(key, params)[1]
        following = twin.step(jax.random.fold_in(key, 1), state, jax.tree.map(jnp.asarray, action), params)[1]
        return jax.tree.map(jnp.subtract, clocks(following), clocks(state))

    return any(np.any(steps > 1) for steps in elapsed(jax.random.key(0)))


def _play(env: Any, params: Any, action: Any, keys: jax.Array, keep: Callable[..., PyTree]) -> PyTree:
    """Repeats `action` once for each of `keys` [T], and stacks what `keep` selects from each step's results."""

    def step(state: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
        obs, following, *rest = env.step(key, state, jax.tree.map(jnp.asarray, action), params)
        following = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), following, state)
        return following, keep(obs, *rest)

    return jax.lax.scan(step, jax.tree.map(jnp.asarray, env.reset(jax.random.key(0), params)[1]), keys)[1]


def _check_successors(env: Any, params: Any, action: Any) -> None:
    def keep(obs: PyTree, reward: Any, terminated: Any, truncated: Any, info: Any) -> PyTree:
        return obs, info.get("final_observation"), jnp.logical_or(terminated, truncated)

    keys = jax.random.split(jax.random.key(0), _TRIAL_STEPS)
    obs, final, ended = jax.device_get(jax.jit(lambda: _play(env, params, action, keys, keep))())
    going_on, pairs = ~ended.reshape(-1), zip(jax.tree.leaves(obs), jax.tree.leaves(final), strict=False)
    fits = jax.tree.map(np.shape, obs) == jax.tree.map(np.shape, final)
    if not (fits and all(np.allclose(a[going_on], b[going_on], equal_nan=True) for a, b in pairs)):
        reason = 'its info["final_observation"] is not the observation that it returns'
        raise InputError(f"ends episodes or repeats steps by itself, and {reason}. Change both in the same way.", "id")


def _check_learns_nothing(env: Any, params: Any, action: Any) -> None:
    twin = _twin(env, _AlwaysEnds)
    early, late = jax.random.split(jax.random.key(0), (2, 8)), jax.random.split(jax.random.key(1), _TRIAL_STEPS)

    @jax.jit
    def last_step(keys: jax.Array) -> list[jax.Array]:
        seen = _play(twin, params, action, jnp.concatenate([keys, late]), lambda obs, reward, *_: (obs, reward))
        return [x[-1] for x in jax.tree.leaves(seen)]

    check_wrapper(type(env).__name__, lambda past: jax.device_get(last_step(early[past])))


def check(game: Any, action: Any) -> None:
    """Refuses an environment whose final observations cannot be recovered, or whose wrappers learn statistics."""

    def trying(test: Callable[..., Any], env: Any) -> Any:
        return in_own_precision(game, test)(env, game.defaults, action)

    is_wrapped, base = innermost(game.env) is not game.env, innermost(game.env)
    game.twin = _twin(game.env, _NeverEnds)
    game.repeats = is_wrapped and trying(_repeats, game.twin)
    game.can_end = trying(_can_end, game.twin)
    if game.can_end or game.repeats:
        trying(_check_successors, game.env)
    if is_wrapped and getattr(type(base), "step", None) is Environment.step:
        trying(_check_learns_nothing, game.env)


@dataclasses.dataclass
class Wrapped(Batched):
    game: Any

    def _step_with_twin(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> tuple[GameStep, PyTree]:
        obs, following, reward, terminated, truncated, info = self.game.env.step(key, state, action, params)
        final, _, _, *flags, twins_info = self.game.twin.step(jax.random.clone(key), state, action, params)
        if self.game.repeats:
            final = info["final_observation"]
        elif self.game.can_end:
            final = where(jnp.logical_or(*flags).reshape(()), twins_info["final_observation"], final)
        metrics = info.get("metrics", {}), info.get("episode_metrics", {})
        return GameStep(final, following, reward, terminated, truncated, *metrics), obs

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        def one(key: jax.Array, state: PyTree, action: Any) -> tuple[GameStep, PyTree]:
            move, obs = in_own_precision(self.game, self._step_with_twin)(key, state, action, self.params)
            return self._conformed(move, state), self._observation(obs)

        move, obs = jax.vmap(one)(jax.random.split(key, self.spec.num_envs), state, self.spec.decode(action))
        final = where(move.terminated | move.truncated, move.obs, obs)
        return move.state, time_step(move._replace(obs=final), obs)

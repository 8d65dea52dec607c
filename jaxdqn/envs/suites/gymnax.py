"""gymnax's environments, and others that follow its interface."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxdqn.envs.device.batched import in_own_precision
from jaxdqn.envs.device.game import NO_LIMIT, Game, GameStep, check_override_is_used, copy_chain
from jaxdqn.envs.device.source import OnDevice
from jaxdqn.envs.encoding import Range, range_of
from jaxdqn.envs.source import Source, check_options
from jaxdqn.envs.suites import plotting, seaquest
from jaxdqn.errors import InputError, bad_value, fitting_options, suggest
from jaxdqn.spec import PyTree
from jaxdqn.spec.actions import ActionPart, Actions

with plotting.deferred():
    import gymnax
    from gymnax.environments.environment import Environment

    from jaxdqn.envs.runner import Runner
    from jaxdqn.envs.suites import gymnax_binary, gymnax_wrappers

_DOWNLOADS = "MNISTBandit-bsuite"
_BINARY = ("gymnax.environments.minatar.", "gymnax.environments.bsuite.catch", "gymnax.environments.bsuite.deep_sea")
_CARTPOLE = {
    "total_mass": lambda params: params.masscart + params.masspole,
    "polemass_length": lambda params: params.masspole * params.length,
}


def _overrides(env: Any, method: str) -> bool:
    return getattr(type(env), method, None) is not vars(Environment)[method]


def _tree(space: Any) -> PyTree:
    inner = getattr(space, "spaces", None)
    if isinstance(inner, Mapping):
        return {name: _tree(part) for name, part in inner.items()}
    return space if inner is None else tuple(map(_tree, inner))


def _move(
    obs: PyTree, state: PyTree, reward: Any, terminated: Any, truncated: Any, info: Mapping[str, Any]
) -> GameStep:
    return GameStep(obs, state, reward, terminated, truncated, info.get("metrics", {}), info.get("episode_metrics", {}))


class Gymnax(Game):
    limit = "max_steps_in_episode"

    def __init__(self, env: Any, params: Any) -> None:
        self.env, self.defaults = env, params
        module, base_module = type(env).__module__, type(gymnax_wrappers.innermost(env)).__module__
        self.has_cheap_resets = self.is_builtin = module.startswith(("gymnax.environments.", "jaxdqn."))
        self.is_users = not base_module.startswith(("gymnax.environments.", "jaxdqn."))
        self.is_binary = getattr(env, "binary_observations", module.startswith(_BINARY))
        # gymnax does not recompute CartPole's derived parameters when their inputs change.
        is_cartpole = type(params).__module__ == "gymnax.environments.classic_control.cartpole"
        fresh = type(params)() if is_cartpole else None
        self._derived = {k: f for k, f in _CARTPOLE.items() if fresh and getattr(params, k) == getattr(fresh, k)}

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        return self.env.reset_env(key, params)

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        obs, state, reward, terminated, info = self.env.step_env(key, state, action, params)
        return _move(obs, state, reward, terminated, self.env.is_truncated(state, params), info)

    def actions(self, params: Any) -> Actions:
        parts, structure = jax.tree.flatten(_tree(self.env.action_space(params)))
        if not all(hasattr(space, "n") for space in parts):
            raise InputError("has continuous actions, and DQN needs discrete ones. See `jaxdqn list`.", "id")
        return Actions(tuple(ActionPart((), (int(space.n),), (0,)) for space in parts), structure)

    def time_limit(self, params: Any) -> int:
        """Returns `max_steps_in_episode`, or 1 if the user's code might truncate an episode sooner."""
        is_standard = not (_overrides(self.env, "step") or _overrides(self.env, "is_truncated"))
        return super().time_limit(params) if is_standard or self.is_builtin else 1

    def lifted_limit(self) -> int:
        """Keeps Freeway's time limit, which is a rule of the game and the only way that it ends."""
        return self.defaults.max_steps_in_episode if type(self.env).__name__ == "MinFreeway" else NO_LIMIT

    def derived(self, params: Any) -> dict[str, Any]:
        return {name: derive(params) for name, derive in self._derived.items()}

    def space(self, params: Any) -> Any:
        with contextlib.suppress(NotImplementedError, AttributeError):  # declaring it is optional
            return self.env.observation_space(params)

    def values(self, params: Any, path: Sequence[Any]) -> Range | None:
        space = self.space(params)
        try:
            for label in path:
                space = space.spaces[label]
            return Range(0, int(space.n) - 1, is_index=True) if hasattr(space, "n") else range_of(space.low, space.high)
        except (AttributeError, LookupError, TypeError):
            return None


class OldStyle(Gymnax):
    """An environment with the older interface, whose single `done` flag covers both termination and truncation."""

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        obs, following, reward, done, info = self.env.step_env(key, state, action, params)
        if not hasattr(params, self.limit):
            return _move(obs, following, reward, done, False, info)
        # An episode terminated if it would have ended without its time limit too.
        unlimited = dataclasses.replace(params, **{self.limit: NO_LIMIT})
        terminated = done & self.env.step_env(jax.random.clone(key), state, action, unlimited)[3]
        truncated = done & ~terminated | (getattr(following, "time", 0) >= getattr(params, self.limit))
        return _move(obs, following, reward, terminated, truncated, info)

    def time_limit(self, params: Any) -> int:
        return Game.time_limit(self, params)


class SelfResetting(Gymnax):
    """A wrapper, or an environment that overrides `step` or `reset`. `gymnax_wrappers.Wrapped` steps it."""

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        return self.env.reset(key, params)


def _is_old_style(env: Any, params: Any, action: Any) -> bool:
    if not _overrides(env, "step"):
        return _overrides(env, "is_terminal") and not _overrides(env, "is_truncated")

    def first_step() -> Any:
        _, state = env.reset(jax.random.key(0), params)
        return env.step(jax.random.key(1), state, action, params)

    is_old = len(jax.eval_shape(first_step)) == 5
    if is_old and not hasattr(type(env), "step_env"):
        raise InputError("returns five values from `step` and has no `step_env`, so time limits are lost.", "id")
    return is_old


def adopt(thing: Any, factory: Any = None) -> Source:
    env, params = thing if isinstance(thing, tuple) else (thing, getattr(thing, "default_params", None))
    if params is None or not all(hasattr(env, name) for name in ("reset", "step", "action_space")):
        expected = "what gymnax.make returns, a Gymnasium environment, one of a JAX suite, or a VectorEnv"
        raise bad_value("id", thing, f"expected {expected}.")
    if type(gymnax_wrappers.innermost(env)).__module__.startswith("craftax."):
        raise InputError("is Craftax in a wrapper. Pass it bare: jaxdqn resets it, and logs its episodes.", "id")
    game = Gymnax(copy_chain(env), params)
    action = jax.tree.map(lambda x: x[0], game.actions(params).decode(np.zeros(1, np.int32)))
    if not game.is_builtin and in_own_precision(game, _is_old_style)(game.env, params, action):
        check_override_is_used(env, step="step_env")
        game = OldStyle(game.env, params)
    elif _overrides(env, "step") or _overrides(env, "reset"):
        game = SelfResetting(game.env, params)
        gymnax_wrappers.check(game, action)
    resets_itself = isinstance(game, SelfResetting)
    if game.is_binary and gymnax_binary.is_inherited(game.env):
        methods = gymnax_binary.WITH_RESETS if resets_itself else gymnax_binary.WITHOUT_RESETS
        game.is_binary = in_own_precision(game, gymnax_binary.is_passed_on)(game.env, params, action, methods)
    return OnDevice(game, gymnax_wrappers.Wrapped) if resets_itself else OnDevice(game)


def builtin_ids() -> list[str]:
    return [*(name for name in gymnax.registered_envs if name != _DOWNLOADS), "Runner"]


def discrete_ids() -> list[str]:
    made = {name: (Runner(), None) if name == "Runner" else gymnax.make(name) for name in builtin_ids()}
    return [name for name, (env, params) in made.items() if hasattr(env.action_space(params), "n")]


def from_id(name: str, options: Mapping[str, Any]) -> Source:
    if factory := {"Runner": Runner, seaquest.ID: seaquest.make}.get(name):
        check_options(factory, options)  # type: ignore[arg-type]
        return adopt(factory(**options))  # type: ignore[operator]
    if name not in gymnax.registered_envs:
        hint = f"Did you mean 'gymnasium:{name}'?" if name in gymnasium.registry else suggest(name, builtin_ids())
        raise bad_value("id", name, f"unknown environment. {hint}")
    with fitting_options(options, name):
        made = gymnax.make(name, **options)
    return adopt(made)

"""A gymnax-style environment as a `VectorEnv`."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.environment import Environment

from jaxdqn.envs.base import TimeStep
from jaxdqn.errors import InputError, bad_value, suggest
from jaxdqn.settings import Fixed
from jaxdqn.spec import ACTION_MASK, Leaf, PyTree, Spec, bounds_of, where

_LIMIT = "max_steps_in_episode"
_BINARY = (
    "gymnax.environments.minatar.",
    "gymnax.environments.bsuite.catch",
    "gymnax.environments.bsuite.deep_sea",
)
_CARTPOLE = {
    "total_mass": lambda params: params.masscart + params.masspole,
    "polemass_length": lambda params: params.masspole * params.length,
}


def _strong(tree: PyTree) -> PyTree:
    """Drops weak types, which would otherwise change between calls and cause a retrace."""
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, jax.tree.map(jnp.asarray, tree))


def _subspace(space: Any, entry: Any) -> Any:
    """The part of a Dict or Tuple space at one step of a tree's path, or None if it is not declared."""
    try:
        return space.spaces[entry.key if hasattr(entry, "key") else entry.idx]
    except (AttributeError, LookupError, TypeError):
        return None


class Gymnax:
    """What is known of an environment before its parameters are traced."""

    def __init__(self, env: Any, params: Any) -> None:
        self.env, self.defaults = env, params
        if not hasattr(env.action_space(params), "n"):
            raise InputError("has continuous actions, and DQN needs discrete ones. See `jaxdqn list`.", "id")
        # gymnax leaves CartPole's derived parameters as they were when their inputs change.
        is_cartpole = type(params).__module__ == "gymnax.environments.classic_control.cartpole"
        fresh = type(params)() if is_cartpole else None
        self.derived = {k: f for k, f in _CARTPOLE.items() if fresh and getattr(params, k) == getattr(fresh, k)}
        self.is_builtin = type(env).__module__.startswith(("gymnax.environments.", "jaxdqn."))
        self.is_old_style = not self.is_builtin and self._is_old_style()
        self._specs: dict[str, Spec] = {}

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.env), method, None) is not vars(Environment)[method]

    def _is_old_style(self) -> bool:
        """Whether one `done` flag stands for both termination and the time limit."""
        if self._overrides("is_terminal") and not self._overrides("step") and not self._overrides("is_truncated"):
            return True

        def first_step() -> Any:
            _, state = self.env.reset(jax.random.key(0), self.defaults)
            return self.env.step(jax.random.key(1), state, jnp.int32(0), self.defaults)

        is_old = len(jax.eval_shape(first_step)) == 5
        if is_old and not hasattr(type(self.env), "step_env"):
            raise InputError("returns five values from `step` and has no `step_env`, so time limits are lost.", "id")
        return is_old

    def resolve(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every numeric parameter, with `given` checked and laid over the defaults."""
        is_dataclass = dataclasses.is_dataclass(self.defaults)
        known = {field.name: field for field in dataclasses.fields(self.defaults)} if is_dataclass else {}
        defaults = {name: getattr(self.defaults, name) for name in known}
        defaults |= {k: float(v) for k, v in defaults.items() if type(v) is int and known[k].type in (float, "float")}
        values: dict[str, Any] = {
            k: v for k, v in defaults.items() if isinstance(v, int | float) and k not in self.derived
        }
        for name, value in given.items():
            if name not in known:
                raise bad_value(f"params.{name}", value, f"unknown parameter. {suggest(name, known)}")
            values[name] = _like(f"params.{name}", value.value if isinstance(value, Fixed) else value, defaults[name])
        if values.get(_LIMIT, 1) < 1:
            raise bad_value(f"params.{_LIMIT}", values[_LIMIT], "must be 1 or more.")
        for name, value in values.items():
            if name == _LIMIT or isinstance(value, tuple | str) or not known[name].metadata.get("pytree_node", True):
                values[name] = Fixed(value)
        values |= {name: value for name, value in given.items() if isinstance(value, Fixed)}
        # A parameter that moves the spaces, such as the size of a grid, cannot be traced.
        changed = {k: Fixed(v) for k, v in values.items() if isinstance(v, int | float) and v != defaults[k]}
        usual, actual = self.spec(values), self.spec(values | changed)
        moving = {k: v for k, v in changed.items() if actual != usual and self.spec(values | {k: v}) != usual}
        return values | (moving if self.spec(values | moving) == actual else changed)

    def _params(self, values: Mapping[str, Any]) -> Any:
        plain = {name: value.value if isinstance(value, Fixed) else value for name, value in values.items()}
        plain = {k: jnp.asarray(v) if hasattr(getattr(self.defaults, k), "shape") else v for k, v in plain.items()}
        params = dataclasses.replace(self.defaults, **plain) if plain else self.defaults
        derived = {name: derive(params) for name, derive in self.derived.items() if name not in plain}
        return dataclasses.replace(params, **derived) if derived else params

    def spec(self, values: Mapping[str, Any]) -> Spec:
        """Shapes and types come from tracing, since some environments declare them wrongly."""
        fixed = {name: value for name, value in values.items() if isinstance(value, Fixed)}
        if repr(fixed) not in self._specs:
            with jax.core.eval_context():
                params = self._params(fixed)
                actions, space = int(self.env.action_space(params).n), None
                with contextlib.suppress(NotImplementedError, AttributeError):  # declaring it is optional
                    space = self.env.observation_space(params)
            obs = jax.eval_shape(lambda: self.env.reset(jax.random.key(0), params)[0])
            if isinstance(obs, Mapping) and ACTION_MASK in obs and obs[ACTION_MASK].shape != (actions,):
                raise InputError(f"gives an {ACTION_MASK} shaped {obs[ACTION_MASK].shape}, not ({actions},).", "id")
            paths, structure = jax.tree.flatten_with_path(obs)
            leaves = tuple(self._leaf(x, functools.reduce(_subspace, path, space)) for path, x in paths)
            known = {
                "time_limit": self._time_limit(params),
                "structure": structure,
                "bounds": bounds_of(space, leaves),
            }
            self._specs[repr(fixed)] = Spec(leaves, actions, **known)
        return self._specs[repr(fixed)]

    def _leaf(self, x: jax.ShapeDtypeStruct, space: Any) -> Leaf:
        if getattr(self.env, "binary_observations", type(self.env).__module__.startswith(_BINARY)):
            return Leaf(x.shape or (1,), "bool")
        is_index = x.shape == () and jnp.issubdtype(x.dtype, jnp.integer)
        categories = int(getattr(space, "n", 0)) if is_index else 0
        return Leaf(
            x.shape or (1,),
            np.dtype(jax.dtypes.canonicalize_dtype(x.dtype)).name.replace("64", "32"),
            categories,
        )

    def _time_limit(self, params: Any) -> int:
        """The parameter's limit, where nothing else can truncate an episode."""
        standard = not (self._overrides("step") or self._overrides("is_truncated"))
        return int(getattr(params, _LIMIT, 1)) if standard or self.is_builtin or self.is_old_style else 1

    def build(self, values: Mapping[str, Any], num_envs: int) -> "GymnaxEnv":
        spec = dataclasses.replace(self.spec(values), num_envs=num_envs)
        return GymnaxEnv(self.env, self._params(values), spec, self.is_old_style)


def _like(key: str, value: Any, default: Any) -> Any:
    """`value` in the type of `default`."""
    if isinstance(value, jax.core.Tracer):
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if np.ndim(default):
        if np.shape(value) != np.shape(default):
            raise bad_value(key, value, f"expected an array shaped {np.shape(default)}.")
        return tuple(value)
    default = default.item() if hasattr(default, "item") else default
    if not isinstance(default, int | float):
        return value
    if not isinstance(value, int | float) or isinstance(value, bool) != isinstance(default, bool) or value != value:
        raise bad_value(key, value, f"expected a value like its default, {default!r}.")
    if isinstance(default, int) and not (abs(value) < 2**31 and value == int(value)):
        raise bad_value(key, value, "expected a whole number below 2^31.")
    return type(default)(value)


@dataclasses.dataclass
class GymnaxEnv:
    env: Any
    params: Any
    spec: Spec
    is_old_style: bool

    def _cast(self, obs: PyTree) -> PyTree:
        pairs = zip(self.spec.leaves, jax.tree.leaves(obs), strict=True)
        return self.spec.structure.unflatten([x.astype(leaf.dtype).reshape(-1, *leaf.shape) for leaf, x in pairs])

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        keys = jax.random.split(key, self.spec.num_envs)
        obs, state = jax.vmap(lambda key: self.env.reset(key, self.params))(keys)
        return _strong(state), self._cast(obs)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        one: Any = self._old_step if self.is_old_style else self.env.step
        keys = jax.random.split(key, self.spec.num_envs)
        obs, state, reward, terminated, truncated, info = jax.vmap(lambda *a: one(*a, self.params))(keys, state, action)
        reward, terminated, truncated = (x.reshape(action.shape) for x in (reward, terminated, truncated))
        flags = terminated.astype(bool), truncated.astype(bool)
        final = self._cast(info["final_observation"])
        return _strong(state), TimeStep(
            self._cast(obs), reward.astype(jnp.float32), *flags, final, info.get("metrics", {})
        )

    def _old_step(self, key: jax.Array, state: PyTree, action: jax.Array, params: Any) -> tuple[Any, ...]:
        step_key, reset_key = jax.random.split(key)
        final, following, reward, done, info = self.env.step_env(step_key, state, action, params)
        terminated, truncated = done, jnp.zeros((), bool)
        if hasattr(params, _LIMIT):
            # An episode terminated if it would have ended without its time limit too.
            unlimited = dataclasses.replace(params, **{_LIMIT: 2**31 - 1})
            terminated = done & self.env.step_env(jax.random.clone(step_key), state, action, unlimited)[3]
            truncated = done & ~terminated | (getattr(following, "time", 0) >= getattr(params, _LIMIT))
        fresh, current = _strong(self.env.reset_env(reset_key, params)), _strong((final, following))
        obs, state = where(jnp.asarray(terminated | truncated), fresh, current)
        return obs, state, reward, terminated, truncated, {**info, "final_observation": final}

    def close(self, state: PyTree) -> None:
        pass

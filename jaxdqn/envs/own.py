"""A user's own `VectorEnv`, as an object or as a class or function that takes `num_envs`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdqn.envs.base import TimeStep, VectorEnv
from jaxdqn.envs.settings import EnvSettings
from jaxdqn.envs.source import Source, with_frames
from jaxdqn.errors import InputError
from jaxdqn.spec import PyTree, Spec
from jaxdqn.xla.precision import narrow_type


def is_vector_env(thing: Any) -> bool:
    return isinstance(getattr(thing, "spec", None), Spec) and hasattr(thing, "reset") and hasattr(thing, "step")


class _Checked:
    """Checks the shapes that the user's environment returns, and casts them to the dtypes that the loop needs."""

    def __init__(self, env: Any) -> None:
        leaves = tuple(x._replace(dtype=narrow_type(x.dtype)) for x in env.spec.leaves)
        self.env, self.spec = env, dataclasses.replace(env.spec, leaves=leaves)

    def _observations(self, obs: PyTree) -> PyTree:
        arrays, structure = jax.tree.flatten(obs)
        shapes = [(self.spec.num_envs, *leaf.shape) for leaf in self.spec.leaves]
        if structure != self.spec.structure or [x.shape for x in arrays] != shapes:
            found = jax.tree.map(lambda x: x.shape, obs)
            raise InputError(
                f"gives observations shaped {found}, and its spec says {shapes} in {self.spec.structure}.", "env.id"
            )
        return self.spec.arrange(arrays)

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, obs = self.env.reset(key)
        return jax.tree.map(jnp.asarray, state), self._observations(obs)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        state, step = self.env.step(key, state, action)
        return state, step._replace(
            obs=self._observations(step.obs),
            final_obs=self._observations(step.final_obs),
            reward=jnp.asarray(step.reward, jnp.float32).reshape(action.shape),
            terminated=jnp.asarray(step.terminated, bool).reshape(action.shape),
            truncated=jnp.asarray(step.truncated, bool).reshape(action.shape),
        )

    def close(self, state: PyTree) -> None:
        if hasattr(self.env, "close"):
            self.env.close(state)


class _Resized:
    """Provides `count` environments by vectorising over copies of a `VectorEnv` that has a fixed size."""

    def __init__(self, env: VectorEnv, count: int) -> None:
        self.env, self.spec = env, dataclasses.replace(env.spec, num_envs=count)
        self._copies = -(-count // env.spec.num_envs)

    def _joined(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.spec.num_envs], tree)

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, obs = jax.vmap(self.env.reset)(jax.random.split(key, self._copies))
        return state, self._joined(obs)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        actions = jnp.resize(action, (self._copies, self.env.spec.num_envs))
        state, step = jax.vmap(self.env.step)(jax.random.split(key, self._copies), state, actions)
        return state, self._joined(step)

    def close(self, state: PyTree) -> None:
        jax.vmap(self.env.close, axis_size=self._copies)(state)


@dataclasses.dataclass
class UsersVectorEnv(Source):
    env: Any = None
    factory: Callable[..., Any] | None = None

    def resolve(self, settings: EnvSettings) -> dict[str, Any]:
        has_own_size = self.env is not None and "num_envs" not in settings.given()
        return super().resolve(settings) | ({"num_envs": self.env.spec.num_envs} if has_own_size else {})

    def build(self, settings: EnvSettings, num_envs: int, filming: bool = False) -> VectorEnv:
        env: VectorEnv = _Checked(self.factory(num_envs=num_envs) if self.factory else self.env)
        env = with_frames(env, settings)
        return env if env.spec.num_envs == num_envs else _Resized(env, num_envs)

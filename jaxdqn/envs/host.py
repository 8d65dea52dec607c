"""Gymnasium environments, which run on the host, as a `VectorEnv`.

The compiled loop calls out to them once a step, so acting, replay and learning stay on the device.
Their state is a handle into this module's table, and cannot be saved.
"""

import dataclasses
import functools
import importlib.util
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxdqn.envs.base import TimeStep, host_steps
from jaxdqn.errors import InputError, bad_value
from jaxdqn.naming import import_from_here, lookup
from jaxdqn.spec import Leaf, PyTree, Spec, bounds_of

_open: dict[int, gymnasium.vector.VectorEnv] = {}
_handles = itertools.count()


def close_all() -> None:
    while _open:
        _open.popitem()[1].close()


def _call_host(fill: Callable[..., None], shapes: list[jax.ShapeDtypeStruct], message: jax.Array) -> list[jax.Array]:
    """Calls `fill(message, *outputs)` on the host. A CPU lends its own buffers, which saves 0.1 ms a call."""

    def in_place(_: Any, outputs: Any, message: Any) -> None:
        try:
            fill(np.asarray(message), *map(np.asarray, outputs))
        except Exception:
            logging.getLogger(__name__).exception("The environment raised an error.")
            raise

    def copying(message: Any) -> list[np.ndarray]:
        outputs = [np.empty(like.shape, like.dtype) for like in shapes]
        fill(np.asarray(message), *outputs)
        return outputs

    return jax.lax.platform_dependent(
        message,
        cpu=buffer_callback(in_place, shapes, has_side_effect=True, vmap_method="sequential"),
        default=functools.partial(io_callback, copying, shapes),
    )


class _Frames(gymnasium.Wrapper):
    """Sticky actions and frame skipping, with the same rules as the pure wrappers."""

    def __init__(self, env: gymnasium.Env, skip: int, repeat: bool, sticky: float) -> None:
        super().__init__(env)
        self.skip, self.repeat, self.sticky = skip, repeat, sticky
        self.first = self.previous = int(getattr(env.action_space, "start", 0))

    def reset(self, **options: Any) -> Any:
        self.previous = self.first
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        total = 0.0
        for frame in range(self.skip):
            if not (self.sticky and self.np_random.random() < self.sticky):
                self.previous = self.first + (int(action) if self.repeat or frame == 0 else 0)
            obs, reward, terminated, truncated, _ = self.env.step(self.previous)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, {}


def _leaves(space: gymnasium.Space) -> PyTree:
    if isinstance(space, spaces.Dict):
        return {name: _leaves(inner) for name, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_leaves, space))
    if isinstance(space, spaces.Discrete):
        return Leaf((1,), "int32", int(space.start) + int(space.n) if int(space.start) >= 0 else 0)
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        raise InputError(f"has observations of type {type(space).__name__}, which are not arrays.", "id")
    dtype = "bool" if isinstance(space, spaces.MultiBinary) else np.dtype(space.dtype).name.replace("64", "32")
    is_grey = dtype == "uint8" and len(space.shape) == 2
    return Leaf((*space.shape, 1) if is_grey else space.shape or (1,), dtype)


@dataclasses.dataclass
class Gymnasium:
    name: str
    options: Mapping[str, Any]
    skip: int
    repeat: bool
    sticky: float

    @property
    def is_atari(self) -> bool:
        return self.name.startswith("ALE/")

    def open(self, num_envs: int) -> gymnasium.vector.VectorEnv:
        """Environments that reset in the step that ends an episode, so no reset step is ever stored."""
        if not self.is_atari:
            import_from_here()  # an id may be `module:Name-v0`

            def one() -> gymnasium.Env:
                return _Frames(gymnasium.make(self.name, **self.options), self.skip, self.repeat, self.sticky)

            return SyncVectorEnv([one] * num_envs, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
        if importlib.util.find_spec("ale_py") is None:
            raise bad_value("id", self.name, 'needs the atari extra. In the jaxdqn checkout: pip install ".[atari]"')
        if not self.repeat:
            raise bad_value("skip_mode", "noop", "Atari's emulator can only repeat the action. Use 'repeat'.")
        from ale_py.vector_env import AtariVectorEnv

        options = {"noop_max": 0, "use_fire_reset": False, "maxpool": self.skip > 1, **self.options}
        return AtariVectorEnv(
            gymnasium.spec(self.name).kwargs["game"],
            num_envs,
            frameskip=self.skip,
            repeat_action_probability=self.sticky,
            stack_num=1,
            reward_clipping=False,
            autoreset_mode=AutoresetMode.SAME_STEP,
            **options,
        )

    @functools.cached_property
    def spec(self) -> Spec:
        try:
            envs = self.open(1)
        except (gymnasium.error.Error, ImportError) as error:
            raise bad_value("id", f"gymnasium:{self.name}", str(error)) from None
        except TypeError as error:
            raise bad_value("options", dict(self.options), f"do not fit {self.name}: {error}") from None
        actions, space = envs.single_action_space, envs.single_observation_space
        envs.close()
        if self.name.rpartition(":")[2] not in gymnasium.registry:  # `make` would take whichever is the newest
            raise bad_value("id", f"gymnasium:{self.name}", "needs its version, as in 'gymnasium:CartPole-v1'.")
        if not isinstance(actions, spaces.Discrete):
            raise InputError(f"has actions in {actions}, and DQN needs one discrete choice.", "id")
        if self.is_atari:
            _, height, width, *colours = space.shape or ()
            limit = max(1, self.options.get("max_num_frames_per_episode", 108_000) // self.skip)
            return Spec((Leaf((height, width, *(colours or [1])), "uint8"),), int(actions.n), time_limit=limit)
        leaves, structure = jax.tree.flatten(_leaves(space), is_leaf=lambda x: isinstance(x, Leaf))
        return Spec(tuple(leaves), int(actions.n), structure=structure, bounds=bounds_of(space, leaves))

    def code(self) -> Any:
        """The class or function that implements the environment."""
        return lookup(gymnasium.spec(self.name.rpartition(":")[2]).entry_point)

    def build(self, num_envs: int) -> "HostEnv":
        return HostEnv(self, dataclasses.replace(self.spec, num_envs=num_envs))


@dataclasses.dataclass
class HostEnv:
    source: Gymnasium
    spec: Spec

    def _arrays(self, obs: Any) -> list[np.ndarray]:
        pairs = zip(self.spec.leaves, self.spec.structure.flatten_up_to(obs), strict=True)
        return [np.array(x, leaf.dtype).reshape(-1, *leaf.shape) for leaf, x in pairs]

    def _reset(self, seeds: np.ndarray) -> tuple[np.int32, list[np.ndarray]]:
        handle = next(_handles)
        _open[handle] = envs = self.source.open(self.spec.num_envs)
        chosen: Any = np.asarray(seeds) if self.source.is_atari else np.asarray(seeds).tolist()
        return np.int32(handle), self._arrays(envs.reset(seed=chosen)[0])

    def _step(self, message: np.ndarray, outcome: np.ndarray, *both: np.ndarray) -> None:
        """`message` is the handle and then the actions. Each array that crosses costs time, so few do."""
        obs, reward, terminated, truncated, info = _open[int(message[0])].step(message[1:])
        host_steps.count += 1
        outcome[:3], outcome[3] = (reward, terminated, truncated), message[0]
        for array, x in zip(both, self._arrays(obs), strict=True):
            array[:] = x
        for env in np.flatnonzero(terminated | truncated):
            for array, final in zip(both, self._arrays(info["final_obs"][env]), strict=True):
                array[1, env] = final[0]

    def _shapes(self, *batch: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(batch + leaf.shape, leaf.dtype) for leaf in self.spec.leaves]

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        seeds = jax.random.randint(key, (self.spec.num_envs,), 0, 2**31 - 1)
        shapes = jax.ShapeDtypeStruct((), np.int32), self._shapes(self.spec.num_envs)
        handle, obs = io_callback(self._reset, shapes, seeds)
        return handle, self.spec.structure.unflatten(obs)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        # Calls stay in order because each takes the handle that the last one returned.
        shapes = [jax.ShapeDtypeStruct((4, len(action)), np.float32), *self._shapes(2, len(action))]
        (reward, terminated, truncated, handle), *both = _call_host(self._step, shapes, jax.numpy.append(state, action))
        obs, final = (self.spec.structure.unflatten([x[i] for x in both]) for i in (0, 1))
        return handle[0].astype(np.int32), TimeStep(obs, reward, terminated > 0, truncated > 0, final, {})

    def close(self, state: PyTree) -> None:
        io_callback(lambda handle: _open.pop(int(handle)).close(), None, state)

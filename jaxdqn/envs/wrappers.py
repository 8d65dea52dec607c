"""Pure wrappers over any `VectorEnv`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxdqn.envs.base import TimeStep, VectorEnv
from jaxdqn.spec import PyTree
from jaxdqn.spec.trees import stack_frames, where


class _Wrapper:
    """A wrapper whose state is the pair (inner environment's state, wrapper's state)."""

    def __init__(self, env: VectorEnv) -> None:
        self.env, self.spec = env, env.spec

    def close(self, state: PyTree) -> None:
        self.env.close(state[0])


def inner_state(env: VectorEnv, state: PyTree) -> PyTree:
    """Returns the state of the innermost environment."""
    return inner_state(env.env, state[0]) if isinstance(env, _Wrapper) else state


class StickyActions(_Wrapper):
    """Repeats the last action with some probability (Machado et al. 2018). Episodes start from action 0."""

    def __init__(self, env: VectorEnv, probability: float) -> None:
        super().__init__(env)
        self.probability = probability

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        inner, obs = self.env.reset(key)
        return (inner, jnp.zeros(self.spec.num_envs, jnp.int32)), obs

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        (inner, previous), (coin, key) = state, jax.random.split(key)
        action = jnp.where(jax.random.uniform(coin, action.shape, jnp.float32) < self.probability, previous, action)
        inner, step = self.env.step(key, inner, action)
        return (inner, jnp.where(step.done, 0, action)), step


class FrameSkip(_Wrapper):
    """Acts every `frames` frames and sums their rewards. In between it repeats the action, or takes action 0."""

    def __init__(self, env: VectorEnv, frames: int, repeat: bool = True) -> None:
        super().__init__(env)
        self.frames, self.repeat = frames, repeat
        self.spec = dataclasses.replace(env.spec, time_limit=-(-env.spec.time_limit // frames))

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        inner, obs = self.env.reset(key)
        return (inner, None), obs

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        def held(ended: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            """Keeps `old` where the episode has ended. State with no N axis, such as a shared clock, advances."""
            return where(ended, old, new) if new.shape[:1] == ended.shape else new

        def frame(carry: tuple[PyTree, TimeStep], key: jax.Array) -> tuple[PyTree, Any]:
            inner, so_far = carry
            inner, step = self.env.step(key, inner, action if self.repeat else jnp.zeros_like(action))
            following = inner, step._replace(reward=so_far.reward + step.reward)
            return jax.tree.map(functools.partial(held, so_far.done), carry, following), (~so_far.done, step.metrics)

        keys = jax.random.split(key, self.frames)
        first = self.env.step(keys[0], state[0], action)
        (inner, step), (played, later) = jax.lax.scan(frame, first, keys[1:])
        sums = jax.tree.map(lambda x, rest: x + 1.0 * where(played, rest, 0 * rest).sum(0), first[1].metrics, later)
        return (inner, None), step._replace(metrics=jax.tree.map(lambda x: (x.T / (1 + played.sum(0))).T, sums))


class FrameStack(_Wrapper):
    """Joins the last `frames` observations on their last axis. A new episode repeats its first observation."""

    def __init__(self, env: VectorEnv, frames: int) -> None:
        super().__init__(env)
        self.frames = frames
        leaves = tuple(x._replace(shape=(*x.shape[:-1], x.shape[-1] * frames)) for x in env.spec.leaves)
        self.spec = dataclasses.replace(env.spec, leaves=leaves, frame_stack=frames, given=())

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        inner, obs = self.env.reset(key)
        return (inner, [obs] * (self.frames - 1)), stack_frames([obs] * self.frames)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        inner, history = state
        inner, step = self.env.step(key, inner, action)
        frames = [*(where(step.done, step.obs, frame) for frame in history), step.obs]
        final = stack_frames([*history, step.final_obs])
        return (inner, frames[1:]), step._replace(obs=stack_frames(frames), final_obs=final)

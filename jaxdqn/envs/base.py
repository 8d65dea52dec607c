"""The interface that the trainer steps. N is the number of parallel environments."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import jax

from jaxdqn.spec import Leaf as Leaf
from jaxdqn.spec import Metrics, PyTree, Spec


class TimeStep(NamedTuple):
    """The result of one step of all N environments."""

    obs: PyTree  # [N, ...] the observation to act on next. Where an episode ended, it is the next episode's first
    reward: jax.Array  # [N] float32
    terminated: jax.Array  # [N] bool
    truncated: jax.Array  # [N] bool
    final_obs: PyTree  # [N, ...] the observation before any reset. It differs from `obs` only where an episode ended
    metrics: Metrics = {}  # each [N], averaged over the steps
    episode_metrics: Metrics = {}  # each [N], averaged over the steps that end an episode

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class VectorEnv(Protocol):
    """`spec.num_envs` environments that reset themselves in the step that ends an episode."""

    spec: Spec

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Returns the state and the first observations [N, ...]."""

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        """Steps every environment. `action` [N] holds indexes from 0 to `spec.num_actions` - 1."""

    def close(self, state: PyTree) -> None:
        """Frees anything held outside `state`."""


class _UserCalls:
    """Tracks calls to the user's Python during a run: steps of host environments, and callbacks."""

    def __init__(self) -> None:
        self.count = 0  # calls that have finished
        self.began: dict[int, float] = {}  # the start time of each call in progress, by thread id

    @contextmanager
    def timed(self) -> Iterator[None]:
        self.began[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            self.count += 1
            self.began.pop(threading.get_ident(), None)


user_calls = _UserCalls()
"""Lets a cluster's watchdog tell a slow environment from one that is stuck in a call."""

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
    """What came of one step of every environment."""

    obs: PyTree  # [N, ...] what to act on next: a new episode's first, where one just ended
    reward: jax.Array  # [N] float32
    terminated: jax.Array  # [N] bool
    truncated: jax.Array  # [N] bool
    final_obs: PyTree  # [N, ...] the true successor, which differs from `obs` only where an episode ended
    metrics: Metrics = {}  # each [N], averaged over the steps
    episode_metrics: Metrics = {}  # each [N], averaged over the steps that end an episode

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class VectorEnv(Protocol):
    """`spec.num_envs` environments that reset themselves in the step that ends an episode."""

    spec: Spec

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """The state and the first observations."""

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        """`action` [N] has indexes from 0 to `spec.num_actions` - 1."""

    def close(self, state: PyTree) -> None:
        """Frees anything held outside `state`."""


class _UserCalls:
    """Calls of the user's Python in a run: steps of environments on the host, and callbacks."""

    def __init__(self) -> None:
        self.count = 0  # that have ended
        self.began: dict[int, float] = {}  # of those under way, by thread

    @contextmanager
    def timed(self) -> Iterator[None]:
        self.began[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            self.count += 1
            self.began.pop(threading.get_ident(), None)


user_calls = _UserCalls()
"""Shows a cluster's watchdog that a slow environment is not stuck, and that a spinning one is."""

"""The interface that the trainer steps. N is the number of parallel environments."""

from typing import NamedTuple, Protocol

import jax

from jaxdqn.spec import Metrics, PyTree, Spec


class TimeStep(NamedTuple):
    obs: PyTree  # [N, ...] what to act on next: a new episode's first, where one just ended
    reward: jax.Array  # [N] float32
    terminated: jax.Array  # [N] bool
    truncated: jax.Array  # [N] bool
    final_obs: PyTree  # [N, ...] the true successor, which differs from `obs` only where an episode ended
    metrics: Metrics  # each [N]

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class VectorEnv(Protocol):
    """`spec.num_envs` environments that reset themselves in the step that ends an episode."""

    spec: Spec

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """The state and the first observations."""

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]: ...

    def close(self, state: PyTree) -> None:
        """Frees anything held outside `state`."""


class _Counter:
    count = 0


host_steps = _Counter()
"""Goes up whenever an environment on the host takes a step, which shows that a slow one is not stuck."""

"""Environments on the host, as a `VectorEnv`.

The compiled loop calls out to them once a step, so acting, replay and learning stay on the device.
Their state is a handle into this module's table, and cannot be saved.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxdqn.envs.base import TimeStep, user_calls
from jaxdqn.envs.host.stepping.group import Arrays, Sums
from jaxdqn.errors import InputError
from jaxdqn.identity.fingerprint import OUR_CALLBACKS
from jaxdqn.spec import PyTree, Spec


class Simulators(Protocol):
    """A `Group`, `Workers`, or Atari's emulators."""

    def open(self, seeds: Sequence[int], arrays: Arrays) -> None: ...
    def step(self, actions: Any, arrays: Arrays) -> None: ...
    def take_metrics(self) -> Sums: ...
    def close(self) -> None: ...


_handles = itertools.count()
_sessions: dict[int, "Session"] = {}


class Session:
    """One batch of open environments. Only the run that opened it closes it."""

    def __init__(self, simulators: Simulators, on_close: Callable[[], None]) -> None:
        self.simulators, self._on_close, self.handle = simulators, on_close, next(_handles) % 2**24
        _sessions[self.handle] = self

    @staticmethod
    def of(state: Any) -> "Session":
        return _sessions[int(state)]

    def take_metrics(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self.simulators.take_metrics().items())}

    def close(self) -> None:
        if _sessions.pop(self.handle, None):
            try:
                self.simulators.close()
            finally:
                self._on_close()

    def call(self, method: Callable[..., None], *arguments: Any) -> None:
        """Calls `method`, and logs the traceback of any error, since XLA keeps only the last line of an exception."""
        try:
            method(*arguments)
        except Exception:
            logging.getLogger(__name__).exception("The environment raised an error.")
            self.close()
            raise


def keep_cpu_backend() -> None:
    """Appends the CPU, which callbacks need, to a list such as `JAX_PLATFORMS=cuda`. The default is unchanged."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(",") and not backends_are_initialized():
        jax.config.update("jax_platforms", f"{platforms},cpu")


def check_cpu_backend() -> None:
    keep_cpu_backend()
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        raise InputError(
            f"runs on the host, and JAX has started without a CPU. Set JAX_PLATFORMS={platforms},cpu.", "id"
        )


def _call_host(fill: Callable[..., None], shapes: list[jax.ShapeDtypeStruct], message: jax.Array) -> list[jax.Array]:
    """Calls `fill(message, *outputs)` on the host. On a CPU it fills XLA's buffers, which saves 0.1 ms a call."""

    def in_place(_: Any, outputs: Any, message: Any) -> None:
        fill(np.asarray(message), *map(np.asarray, outputs))

    def copying(message: Any) -> list[np.ndarray]:
        outputs = [np.empty(like.shape, like.dtype) for like in shapes]
        fill(np.asarray(message), *outputs)
        return outputs

    with jax.named_scope(OUR_CALLBACKS):
        return jax.lax.platform_dependent(
            message,
            cpu=buffer_callback(in_place, shapes, has_side_effect=True, vmap_method="sequential"),
            default=functools.partial(io_callback, copying, shapes),
        )


@dataclasses.dataclass
class HostEnv:
    begin: Callable[[], Session]
    translate: Callable[[np.ndarray], Any]  # converts action indexes [N] to the simulators' actions
    spec: Spec

    def _open(self, seeds: np.ndarray, outcome: np.ndarray, *observations: np.ndarray) -> None:
        session = self.begin()
        outcome[:3], outcome[3] = 0, session.handle
        session.call(session.simulators.open, seeds.tolist(), Arrays(outcome[:3], observations))

    def _step(self, message: np.ndarray, outcome: np.ndarray, *observations: np.ndarray) -> None:
        """`message` [1 + N] packs the handle and the actions, since each array sent to the host costs time."""
        session = Session.of(message[0])
        outcome[3] = session.handle
        with user_calls.timed():
            session.call(session.simulators.step, self.translate(message[1:]), Arrays(outcome[:3], observations))

    def _call(self, fill: Callable[..., None], message: jax.Array) -> tuple[PyTree, TimeStep]:
        count = self.spec.num_envs
        shapes = [jax.ShapeDtypeStruct((2, count, leaf.size), leaf.dtype) for leaf in self.spec.leaves]
        outcome, *both = _call_host(fill, [jax.ShapeDtypeStruct((4, count), np.float32), *shapes], message)
        reward, terminated, truncated, handle = outcome
        obs, final = (self.spec.arrange([x[i] for x in both]) for i in (0, 1))
        return handle[0].astype(np.int32), TimeStep(obs, reward, terminated > 0, truncated > 0, final)

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        handle, step = self._call(self._open, jax.random.randint(key, (self.spec.num_envs,), 0, 2**31 - 1, jnp.int32))
        return handle, step.obs

    def step(self, key: jax.Array, state: PyTree, action: jax.Array) -> tuple[PyTree, TimeStep]:
        # Calls stay in order because each takes the handle that the last one returned.
        return self._call(self._step, jnp.append(state, action))

    def close(self, state: PyTree) -> None:
        with jax.named_scope(OUR_CALLBACKS):
            io_callback(lambda handle: Session.of(handle).close(), None, state)

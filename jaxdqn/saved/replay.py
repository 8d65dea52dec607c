"""`jaxdqn.load_replay`: reads a checkpoint's replay buffer in pieces, with the same code that training uses."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.envs import Env
from jaxdqn.envs.config import one_call
from jaxdqn.errors import InputError, RunError, bad_value, under
from jaxdqn.networks.units import fixed_scale
from jaxdqn.objects.dotted import flatten, nest
from jaxdqn.replay import Uniform
from jaxdqn.replay.ring import ReplayState
from jaxdqn.runtime.program import array_names
from jaxdqn.saved.checkpoints import find_checkpoint
from jaxdqn.saved.objects import Overrides, with_objects
from jaxdqn.saved.results import manifest_with_objects
from jaxdqn.spec import PyTree, Spec
from jaxdqn.store import checkpoints
from jaxdqn.store.checkpoints import Checkpoint
from jaxdqn.store.manifest import Manifest
from jaxdqn.store.policies import At
from jaxdqn.xla import loops
from jaxdqn.xla.precision import in_32_bits

PIECE_BYTES = 1 << 26


class Transitions(NamedTuple):
    """One-step transitions, as NumPy arrays [rows, ...], in order of `time` and then of `env`."""

    time: np.ndarray  # the number of steps that the environment had taken before this one
    env: np.ndarray  # the environment's index within the run
    obs: PyTree  # as the agent saw it, with any stack of frames
    action: PyTree  # as the environment takes it
    action_index: np.ndarray  # the action's column in `policy.q`
    reward: np.ndarray  # in the environment's units, after any `agent.reward_clip`
    terminated: np.ndarray
    truncated: np.ndarray
    next_obs: PyTree  # the true next observation, before any reset
    has_next_obs: np.ndarray  # false where replay did not keep `next_obs`, which is then zeros


@dataclasses.dataclass(frozen=True)
class _OnDisk:
    """Stands in for an array in `replay.storage.take`, and reads only the requested rows from disk."""

    array: Any  # a TensorStore
    index: Any = None

    @property
    def at(self) -> "_OnDisk":
        return self

    def __getitem__(self, index: jax.Array) -> "_OnDisk":
        return _OnDisk(self.array, index)

    def get(self, **_: Any) -> jax.Array:
        like = jax.ShapeDtypeStruct((*self.index.shape, *self.array.shape[1:]), self.array.dtype.numpy_dtype)
        return jax.pure_callback(lambda rows: self.array[np.asarray(rows)].read().result(), like, self.index)


@dataclasses.dataclass(frozen=True)
class _Reader:
    spec: Spec
    replay: Uniform
    ticks: int  # the steps that each environment has taken
    reward_scale: float

    @functools.cached_property
    def _shapes(self) -> ReplayState:
        return jax.eval_shape(lambda: self.replay.init(self.spec))

    def layout(self) -> dict[str, Any]:
        tree = {"agent": {"memory": self._shapes}}
        return dict(zip(array_names(tree), jax.tree.leaves(tree), strict=True))

    def state(self, stored: dict[str, Any]) -> ReplayState:
        structure: Any = jax.tree.structure(self._shapes)
        return structure.unflatten(_OnDisk(stored[name]) for name in self.layout())

    def pieces(self, state: ReplayState, size: int) -> Iterator[Transitions]:
        length, count = self.replay.length(self.spec), self.spec.num_envs
        first, end = max(self.ticks - length, 0) * count, self.ticks * count
        size = min(size, max(end - first, 1))

        @jax.jit
        @in_32_bits
        def read(position: jax.Array) -> Any:
            return self.replay.read(self.spec, state, position, jnp.ones(size), jnp.int32(self.ticks), 1, 1.0)

        for start in range(first, end, size):
            rows = min(size, end - start)
            time, env = np.divmod(np.minimum(start + np.arange(size), end - 1), count)  # the last piece is padded
            found = read((time % length * count + env).astype(np.int32))
            batch, _, truncated = jax.tree.map(lambda x, rows=rows: np.array(x)[:rows], found)
            terminated = batch.terminated
            yield Transitions(
                time=time[:rows],
                env=env[:rows],
                obs=batch.obs,
                action=self.spec.decode(batch.action),
                action_index=batch.action,
                reward=batch.reward / np.float32(self.reward_scale),
                terminated=terminated,
                truncated=truncated,
                next_obs=batch.next_obs,
                has_next_obs=(batch.weight > 0) & ~(terminated & (state.store is not None)),
            )


def _reader(manifest: Manifest, run: int, checkpoint: Checkpoint, overrides: Overrides) -> _Reader:
    point = manifest.point(run)
    agent = point.values["agent"]
    if "replay" not in agent:
        raise InputError(f"run {run} has no replay. `load_checkpoint` gives all that its agent keeps.")
    # The agent's overrides are ignored, not refused, so that the same overrides work for `load_checkpoint`.
    given = {key: value for key, value in flatten(nest(overrides or {})).items() if key.partition(".")[0] != "agent"}
    settings = with_objects({"env": point.values["env"]}, point, given)["env"]
    with under("env"):
        spec = Env.of(settings).resolve().build().spec
    ticks, scale = checkpoint.iteration * agent["rollout_steps"], fixed_scale(agent["reward_scale"])
    reader = _Reader(spec, Uniform(capacity=agent["replay"]["capacity"]), ticks, scale)
    if not checkpoints.layout_of(reader.layout()).items() <= checkpoint.layout.items():
        raise InputError(f"the replay of run {run} does not fit this environment, or is stored in a way of its own.")
    return reader


@one_call()
def load_replay(
    directory: str | os.PathLike[str],
    run: int = 0,
    overrides: Overrides = None,
    *,
    at: At = "last",
    rows: int | None = None,
) -> Iterator[Transitions]:
    """Yields the transitions in the replay of a run's newest checkpoint, or of the one `at` a step, oldest first.

    Each piece has `rows` transitions, by default about 64 MB, so memory does not grow with the replay's capacity.
    `overrides={"env.id": ...}` supplies an environment that cannot be imported.
    """
    if rows is not None and not (isinstance(rows, int | np.integer) and rows >= 1):
        raise bad_value("rows", rows, "expected a count of 1 or more.")
    path = Path(directory).expanduser()
    manifest = manifest_with_objects(directory)
    checkpoint = find_checkpoint(path, manifest, run, at)
    reader = _reader(manifest, run, checkpoint, overrides)
    row_bytes = 2 * loops.nbytes(jax.eval_shape(reader.spec.zeros)) + 32

    def pieces() -> Iterator[Transitions]:
        try:
            with checkpoints.opened(path, checkpoint, run) as stored:
                yield from reader.pieces(reader.state(stored), int(rows or max(PIECE_BYTES // row_bytes, 1)))
        except (OSError, ValueError, jax.errors.JaxRuntimeError) as error:
            folder = checkpoints.root_of(path) / checkpoint.folder
            raise RunError(f"cannot read {folder}. If training goes on, it may just have been replaced.") from error

    return pieces()

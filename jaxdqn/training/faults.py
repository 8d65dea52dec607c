"""Finds NaNs and infinities inside the compiled loop, and puts them into words outside it.

A fault is one positive integer, its code, so that a single `max` finds it among N environments. 0 means no fault.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.envs.base import TimeStep
from jaxdqn.spec import Leaf, Metrics, PyTree, Spec

# A code is `place * len(_VALUES) + value`. Each entry of an observation has a place for each of the `_MOMENTS`.
_VALUES = ("NaN", "inf", "-inf")
_GRADIENT, _LOSS, _REWARD, _FIRST_ENTRY = range(1, 5)
_MOMENTS = (" at the start of an episode", "", " at the end of an episode")
_AT_START, _MIDWAY, _AT_END = range(len(_MOMENTS))

_LARGEST = np.finfo(np.float32).max


def _codes(x: jax.Array, is_sound: jax.Array, place: jax.Array | int) -> jax.Array:
    value = jnp.where(x > 0, 1, jnp.where(x < 0, 2, 0))
    return jnp.where(is_sound, 0, place * len(_VALUES) + value).astype(jnp.int32)


def _scalar_if_uniform(x: np.ndarray) -> np.ndarray:
    return x[0] if (x == x[0]).all() else x


def _sound_range(spec: Spec, index: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest sound value [size] of a leaf. An infinity is sound where a bound declares it."""
    low, high = (end.ravel() for end in spec.declared(index))
    infinity = np.float32(np.inf)
    lowest = np.where(low <= -_LARGEST, -infinity, -_LARGEST)  # gymnax declares `_LARGEST` for infinity
    highest = np.where(high >= _LARGEST, infinity, _LARGEST)
    return _scalar_if_uniform(lowest), _scalar_if_uniform(highest)


def _in_observations(spec: Spec, obs: PyTree, moment: jax.Array | int) -> list[jax.Array]:
    """The codes [N, size] of each leaf of floats in `obs` [N, ...]. `moment` is a scalar, or [N, 1]."""
    sizes = [leaf.size for leaf in spec.leaves]
    tables = []
    for index, array in enumerate(jax.tree.leaves(obs)):
        if array.size and jnp.issubdtype(array.dtype, jnp.floating):
            x = array.reshape(len(array), -1).astype(jnp.float32)
            lowest, highest = _sound_range(spec, index)
            first = _FIRST_ENTRY + moment * sum(sizes) + sum(sizes[:index])
            tables.append(_codes(x, (lowest <= x) & (x <= highest), first + jnp.arange(sizes[index])))
    return tables


def _highest(tables: list[jax.Array], axis: int | None) -> jax.Array:
    return functools.reduce(jnp.maximum, [table.max(axis) for table in tables]) if tables else jnp.int32(0)


def in_reset(spec: Spec, obs: PyTree) -> jax.Array:
    """The codes [N] of the first observations [N, ...] of episodes."""
    return jnp.broadcast_to(_highest(_in_observations(spec, obs, _AT_START), axis=1), spec.num_envs)


def _in_outcomes(spec: Spec, step: TimeStep) -> list[jax.Array]:
    """The codes [N, size] of the true successors. The reward's are merged in, which saves a kernel."""
    reward = _codes(step.reward, jnp.isfinite(step.reward), _REWARD)[:, None]
    moment = jnp.where(step.done, _AT_END, _MIDWAY)[:, None]
    return [jnp.maximum(table, reward) for table in _in_observations(spec, step.final_obs, moment)] or [reward]


def in_episodes(spec: Spec, step: TimeStep) -> jax.Array:
    """The codes [N] of a step's rewards and true successors, without the episodes that the step begins."""
    return _highest(_in_outcomes(spec, step), axis=1)


def in_step(spec: Spec, step: TimeStep) -> jax.Array:
    """The code [] of all that a step gives, in any environment."""
    outcomes = _in_outcomes(spec, step)
    starts = _in_observations(spec, step.obs, _AT_START)
    return _highest(list(map(jnp.maximum, outcomes, starts)) or outcomes, axis=None)


def in_updates(metrics: Metrics) -> jax.Array:
    """The code [] of an iteration's updates, from the metrics that the agent reports."""
    places = {"loss": _LOSS, "grad_norm": _GRADIENT}
    reported = {place: jnp.asarray(metrics[name]) for name, place in places.items() if name in metrics}
    return _highest([_codes(x, jnp.isfinite(x), place) for place, x in reported.items()], axis=None)


def none_yet() -> jax.Array:
    return jnp.zeros(2, jnp.int32)


def first(so_far: jax.Array, code: jax.Array, tick: jax.Array | int) -> jax.Array:
    """A run's first fault [2], given the one `so_far` and the `code` [] at `tick`. `code_and_tick` reads it.

    The tick is stored plus 1, so that each entry shows by itself whether it is set. XLA then updates them in place.
    """
    entries = jnp.where(jnp.arange(2) == 0, code, tick + 1)
    return jnp.where((so_far == 0) & (code > 0), entries, so_far).astype(jnp.int32)


def code_and_tick(fault: np.ndarray) -> tuple[int, int]:
    return int(fault[0]), int(fault[1]) - 1


def is_from_environment(code: int) -> bool:
    return code // len(_VALUES) >= _REWARD


def _subscript(leaf: Leaf, frame: Leaf, entry: int) -> str:
    """The position of a `leaf`'s flat `entry` within one `frame`, unless that would say nothing or mislead."""
    if frame.size == 1 or leaf.trailing:  # a screen's axes are no longer in the environment's order
        return ""
    position = np.mod(np.unravel_index(entry, leaf.shape), frame.shape)
    return str(position.tolist())


def describe(spec: Spec, code: int) -> str:
    """Names a fault, as in "the environment's observation['arm'][2] is NaN"."""
    place, value = divmod(code, len(_VALUES))
    if not is_from_environment(code):
        return f"the {'loss' if place == _LOSS else 'norm of the gradient'} is {_VALUES[value]}"
    too_large = ", or too large for float32" if value else ""
    if place == _REWARD:
        return f"the environment's reward is {_VALUES[value]}{too_large}"

    starts = np.cumsum([0, *(leaf.size for leaf in spec.leaves)])
    moment, entry = divmod(place - _FIRST_ENTRY, starts[-1])
    index = int(np.searchsorted(starts, entry, side="right")) - 1
    keys = "".join(f"[{key!r}]" for key in spec.paths[index])
    subscript = _subscript(spec.leaves[index], spec.frame_leaves[index], entry - starts[index])
    undeclared = ", and its space declares no such bound" if value else ""
    subject = f"the environment's observation{keys}{subscript}{_MOMENTS[moment]}"
    return f"{subject} is {_VALUES[value]}{too_large}{undeclared}"

"""Converts Gymnasium's spaces to a `Spec`."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from jaxdqn import words
from jaxdqn.envs.encoding import Range, bounds_for, encoded, range_of
from jaxdqn.envs.host.stepping.group import Field, first_observation
from jaxdqn.errors import InputError
from jaxdqn.spec import ACTION_MASK, Leaf, PyTree, Spec
from jaxdqn.spec.actions import ActionPart, Actions
from jaxdqn.spec.observations import as_given, bounds_of
from jaxdqn.spec.trees import labels_of
from jaxdqn.xla.precision import narrow_type


def _tree(space: gymnasium.Space) -> PyTree:
    """Returns `space` as a pytree of array spaces, without a MiniGrid mission that never changes."""
    if isinstance(space, spaces.Dict):
        if len({isinstance(name, str) for name in space}) > 1:
            raise InputError(f"has a Dict space with the keys {list(space)}. Make them all strings.", "id")
        return {name: _tree(inner) for name, inner in space.items() if not _is_constant_mission(inner)}
    return tuple(map(_tree, space)) if isinstance(space, spaces.Tuple) else space


def _is_constant_mission(space: gymnasium.Space) -> bool:
    return type(space).__name__ == "MissionSpace" and vars(space).get("ordered_placeholders") is None


def _action_part(space: Any) -> ActionPart:
    if isinstance(space, spaces.Discrete):
        return ActionPart((), (int(space.n),), (int(space.start),))
    if isinstance(space, spaces.MultiDiscrete):
        return ActionPart(space.shape, tuple(space.nvec.ravel().tolist()), tuple(space.start.ravel().tolist()))
    if isinstance(space, spaces.MultiBinary):
        return ActionPart(space.shape, (2,) * math.prod(space.shape), (0,) * math.prod(space.shape))
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer) and space.is_bounded():
        low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
        return ActionPart(space.shape, tuple(b - a + 1 for a, b in zip(low, high, strict=True)), tuple(low))
    raise InputError(f"has actions in {space}, and DQN needs discrete choices.", "id")


def translator(space: gymnasium.Space, actions: Actions) -> Callable[[np.ndarray], list[Any]]:
    """Returns a function from action indexes [N] to a list of N actions, in the types that `space` uses."""
    if isinstance(space, spaces.Discrete):
        return lambda index: actions.decode(index.astype(np.int64)).tolist()
    dtypes = [part.dtype for part in jax.tree.leaves(_tree(space))]

    def translate(index: np.ndarray) -> list[Any]:
        parts = [x.astype(dtype) for x, dtype in zip(jax.tree.leaves(actions.decode(index)), dtypes, strict=True)]
        return [actions.structure.unflatten(row) for row in zip(*parts, strict=True)]

    return translate


def _plain_leaf(space: Any) -> Leaf:
    if isinstance(space, spaces.Discrete):
        if abs(int(space.start)) + int(space.n) > 2**31:
            raise InputError(f"has observations in {space}, which do not fit 32 bits.", "id")
        return Leaf((1,), "int32", int(space.start) + int(space.n) if int(space.start) >= 0 else 0)
    if isinstance(space, spaces.Text) or type(space).__name__.endswith("MissionSpace"):
        return Leaf((words.BITS,), "bool", is_text=True)
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        raise InputError(f"has observations of type {type(space).__name__}, which have no fixed size.", "id")
    dtype = "bool" if isinstance(space, spaces.MultiBinary) else narrow_type(space.dtype)
    is_grey = dtype == "uint8" and len(space.shape) == 2
    return Leaf((*space.shape, 1) if is_grey else space.shape or (1,), dtype)


def _values(space: Any) -> Range | None:
    if isinstance(space, spaces.Discrete):
        return Range(int(space.start), int(space.start) + int(space.n) - 1, is_index=True)
    if isinstance(space, spaces.MultiDiscrete):
        return range_of(space.start, space.start + space.nvec - 1)._replace(is_index=len(space.shape) == 1)
    return range_of(space.low, space.high) if isinstance(space, spaces.Box) and space.low.size else None


def _minigrid_values(env: gymnasium.Env, x: np.ndarray) -> Range | None:
    """Infers the range from an observation `x`, since MiniGrid declares 0 to 255 for both grids and pictures."""
    minigrid = sys.modules.get("minigrid.minigrid_env")
    if not (minigrid and isinstance(env.unwrapped, minigrid.MiniGridEnv) and x.dtype == np.uint8):
        return None
    highest = max(sys.modules["minigrid.core.constants"].OBJECT_TO_IDX.values())
    return Range(0, 1 if x.max() == 1 and x.shape[-1] > 3 else highest) if x.max() <= highest else None


def _encoded(env: gymnasium.Env, space: Any, observe: Callable[[], np.ndarray]) -> Leaf:
    leaf = _plain_leaf(space)
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer)):
        return encoded(leaf, _values(space))
    x = observe()
    leaf = encoded(leaf, _minigrid_values(env, x) or _values(space))
    if np.can_cast(x.dtype, np.dtype(space.dtype), "same_kind"):
        return leaf
    # The array does not have its declared dtype. Gymnasium only warns, but a cast would lose fractions or the sign.
    is_pixels = leaf.dtype == "uint8" and not (leaf.top or leaf.categories)
    return leaf._replace(dtype="float32", top=255 if is_pixels else leaf.top)


def _given(leaf: Leaf, space: Any) -> Leaf:
    if leaf.is_text:
        return leaf
    return as_given(space)._replace(dtype="float32") if leaf.dtype == "float32" else as_given(space)


def _check_mask_order(actions: gymnasium.Space, mask: Any) -> None:
    """Refuses a mask whose order is ambiguous: action parts are numbered by sorted key, not as they were declared."""
    keys = [list(space) if isinstance(space, spaces.Dict) else None for space in (actions, mask)]
    is_by_key = all(keys) and set(keys[0] or ()) == set(keys[1] or ())
    if not is_by_key and any(names and names != sorted(names) for names in keys):
        advice = "Make both a Dict with the same keys, or neither."
        raise InputError(f"has actions in {actions}, and it is unclear how its action_mask fits them. {advice}", "id")


def spec_of(env: gymnasium.Env, encoding: str) -> Spec:
    parts, action_structure = jax.tree.flatten(_tree(env.action_space))
    actions = Actions(tuple(map(_action_part, parts)), action_structure)
    if isinstance(env.observation_space, spaces.Dict) and ACTION_MASK in env.observation_space.spaces:
        _check_mask_order(env.action_space, env.observation_space[ACTION_MASK])
    found, structure = jax.tree.flatten_with_path(_tree(env.observation_space))
    first = functools.cache(lambda: first_observation(env, 0))

    def leaf(path: tuple[Any, ...], space: Any) -> Leaf:
        if encoding == "raw":
            return _plain_leaf(space)
        if ACTION_MASK in path[:1]:
            return Leaf(space.shape, "bool") if space.shape else _plain_leaf(space)
        return _encoded(env, space, lambda: np.asarray(functools.reduce(operator.getitem, path, first())))

    leaves = tuple(leaf(labels_of(path), space) for path, space in found)
    given = tuple(map(_given, leaves, (space for _, space in found)))
    bounds = bounds_of(env.observation_space, leaves)
    ranges = tuple(bounds_for(x, space.shape, _values(space)) for x, (_, space) in zip(leaves, found, strict=True))
    return Spec(leaves, actions.count, structure=structure, bounds=bounds, actions=actions, given=given, ranges=ranges)


def fields_of(spec: Spec) -> tuple[Field, ...]:
    return tuple(Field(path, x.size, x.dtype, x.is_text) for path, x in zip(spec.paths, spec.leaves, strict=True))

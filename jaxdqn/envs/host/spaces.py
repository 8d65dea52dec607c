"""Gymnasium's spaces, as a `Spec`."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from jaxdqn import words
from jaxdqn.actions import ActionPart, Actions
from jaxdqn.envs.encoding import Range, encoded, range_of
from jaxdqn.errors import InputError
from jaxdqn.spec import ACTION_MASK, Leaf, PyTree, Spec, bounds_of, labels_of
from jaxdqn.stepping.group import Field, first_observation


def _tree(space: gymnasium.Space) -> PyTree:
    """Its arrays' spaces. A MiniGrid mission that never changes says nothing, and is left out."""
    if isinstance(space, spaces.Dict):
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
    raise InputError(f"has actions in {space}, and DQN needs discrete choices.", "id")


def translator(space: gymnasium.Space, actions: Actions) -> Callable[[np.ndarray], list[Any]]:
    """From indexes [N] to each environment's action, in the types of its space."""
    if isinstance(space, spaces.Discrete):
        return lambda index: actions.decode(index.astype(np.int64)).tolist()
    dtypes = [part.dtype for part in jax.tree.leaves(_tree(space))]

    def translate(index: np.ndarray) -> list[Any]:
        parts = [x.astype(dtype) for x, dtype in zip(jax.tree.leaves(actions.decode(index)), dtypes, strict=True)]
        return [actions.structure.unflatten(row) for row in zip(*parts, strict=True)]

    return translate


def _plain_leaf(space: Any) -> Leaf:
    if isinstance(space, spaces.Discrete):
        return Leaf((1,), "int32", int(space.start) + int(space.n) if int(space.start) >= 0 else 0)
    if isinstance(space, spaces.Text) or type(space).__name__.endswith("MissionSpace"):
        return Leaf((words.BITS,), "bool", is_text=True)
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        raise InputError(f"has observations of type {type(space).__name__}, which have no fixed size.", "id")
    dtype = "bool" if isinstance(space, spaces.MultiBinary) else np.dtype(space.dtype).name.replace("64", "32")
    is_grey = dtype == "uint8" and len(space.shape) == 2
    return Leaf((*space.shape, 1) if is_grey else space.shape or (1,), dtype)


def _values(space: Any) -> Range | None:
    if isinstance(space, spaces.Discrete):
        return Range(int(space.start), int(space.start) + int(space.n) - 1, is_index=True)
    if isinstance(space, spaces.MultiDiscrete):
        return range_of(space.start, space.start + space.nvec - 1)._replace(is_index=len(space.shape) == 1)
    return range_of(space.low, space.high) if isinstance(space, spaces.Box) and space.low.size else None


def _minigrid_values(env: gymnasium.Env, paths: list[tuple[Any, ...]]) -> dict[tuple[Any, ...], Range]:
    """MiniGrid declares 0 to 255 for its grids of small integers and for its pictures. An observation tells which."""
    minigrid = sys.modules.get("minigrid.minigrid_env")
    if not (minigrid and isinstance(env.unwrapped, minigrid.MiniGridEnv)):
        return {}
    highest, found = max(sys.modules["minigrid.core.constants"].OBJECT_TO_IDX.values()), {}
    obs = first_observation(env, 0)
    for path in paths:
        x = obs
        for label in path:
            x = x[label]
        if getattr(x, "dtype", None) == np.uint8 and x.max() <= highest:
            found[path] = Range(0, 1 if x.max() == 1 and x.shape[-1] > 3 else highest)
    return found


def spec_of(env: gymnasium.Env, encoding: str) -> Spec:
    parts, action_structure = jax.tree.flatten(_tree(env.action_space))
    actions = Actions(tuple(map(_action_part, parts)), action_structure)
    found, structure = jax.tree.flatten_with_path(_tree(env.observation_space))
    arrays: Mapping[tuple[Any, ...], Any] = {labels_of(path): space for path, space in found}
    leaves = {path: _plain_leaf(space) for path, space in arrays.items()}
    if encoding == "auto":
        known = _minigrid_values(env, list(arrays))
        for path, space in arrays.items():
            if ACTION_MASK not in path[:1]:
                leaves[path] = encoded(leaves[path], known.get(path) or _values(space))
            elif space.shape:
                leaves[path] = Leaf(space.shape, "bool")
    bounds = bounds_of(env.observation_space, list(leaves.values()))
    return Spec(tuple(leaves.values()), actions.count, structure=structure, bounds=bounds, actions=actions)


def fields_of(spec: Spec) -> tuple[Field, ...]:
    return tuple(Field(path, x.size, x.dtype, x.is_text) for path, x in zip(spec.paths, spec.leaves, strict=True))

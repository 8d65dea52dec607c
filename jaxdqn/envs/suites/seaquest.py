"""gymnax's Seaquest, with entity buffers no longer than the game can fill.

gymnax keeps 100 rows of each entity and compares all pairs, which is most of a step's cost. With the
default timings an enemy appears at most once a step and is gone in 30, so 32 rows play the same game.
"""

import functools
import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

ID = "Seaquest-MinAtar"
_PACKAGE = "gymnax.environments.minatar"
_SHORT, _FULL = 32, 100
_TIMINGS = (
    "init_spawn_speed",
    "init_move_interval",
    "diver_spawn_speed",
    "diver_move_interval",
    "shot_cool_down",
    "enemy_shot_interval",
)


def _private_copy(name: str, rows: int) -> ModuleType:
    found = importlib.util.find_spec(f"{_PACKAGE}.{name}")
    spec = importlib.util.spec_from_file_location(f"{_PACKAGE}.{name}_{rows}", found.origin if found else None)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _game(rows: int) -> Any:
    helpers, game = _private_copy("seaquest_helpers", rows), _private_copy("seaquest", rows)
    vars(helpers)["MAX_ENTITIES"] = rows
    vars(game).update({name: value for name, value in vars(helpers).items() if name in vars(game) and name[0] != "_"})
    return game


def make(max_entities: int = _FULL, use_minimal_action_set: bool = True) -> tuple[Any, Any]:
    env = _game(max_entities).MinSeaquest(use_minimal_action_set)
    return env, env.default_params


def max_entities(params: Mapping[str, Any], options: Mapping[str, Any]) -> int:
    """Returns the buffer length: short unless a timing was changed. If timings are traced, `options` decides."""
    defaults, timings = _game(_SHORT).EnvParams(), {name: params[name] for name in _TIMINGS if name in params}
    if not all(isinstance(value, int | float) for value in timings.values()):
        return options.get("max_entities", _FULL)
    return _SHORT if all(value == getattr(defaults, name) for name, value in timings.items()) else _FULL

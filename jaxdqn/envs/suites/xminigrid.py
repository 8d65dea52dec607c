"""XLand-MiniGrid (Nikulin et al. 2024)."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xminigrid
from xminigrid import wrappers
from xminigrid.core.constants import NUM_COLORS, NUM_TILES

from jaxdqn.envs.device.game import Game, GameStep, copy_chain, raw_key
from jaxdqn.envs.device.source import OnDevice
from jaxdqn.envs.encoding import Range
from jaxdqn.envs.source import Source
from jaxdqn.errors import bad_value, fitting_options, suggest
from jaxdqn.spec import PyTree
from jaxdqn.spec.actions import Actions


class XMiniGrid(Game):
    limit = "max_steps"

    def __init__(self, env: Any, params: Any) -> None:
        self.env = copy_chain(env, without=(wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper))
        self.defaults = params

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        timestep = self.env.reset(params, raw_key(key))
        return timestep.observation, timestep

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        """XLand marks truncation as a last step with discount 1."""
        timestep = self.env.step(params, state, action)
        terminated = timestep.last() & (timestep.discount == 0)
        return GameStep(timestep.observation, timestep, timestep.reward, terminated, timestep.last() & ~terminated)

    def actions(self, params: Any) -> Actions:
        return Actions.single(self.env.num_actions(params))

    def values(self, params: Any, path: Sequence[Any]) -> Range | None:
        """Returns the range of a grid of (tile, colour) pairs, or of the rule and goal codes that a wrapper adds."""
        shape = self.env.observation_shape(params)
        shape = shape.get(path[0]) if path and isinstance(shape, Mapping) else shape
        if path and path[0] in ("goal_encoding", "rule_encoding"):
            return Range(0, 15, is_index=True)
        is_grid = isinstance(shape, tuple) and shape[-1] == 2
        return Range(0, max(NUM_TILES, NUM_COLORS) - 1) if is_grid else None

    def film(self, states: Sequence[PyTree]) -> list[Any]:
        params = self.defaults.replace(render_mode="rgb_array")
        return [self.env.render(params, timestep) for timestep in states]


def adopt(thing: Any, factory: Any = None) -> Source:
    env, params = thing if isinstance(thing, tuple) else (thing, thing.default_params())
    if hasattr(params, "ruleset") and not np.any(params.ruleset.goal):
        advice = "Pass one of its benchmarks' as env.options.ruleset."
        warnings.warn(f"This XLand environment has no ruleset, so it has no goal and no reward. {advice}", stacklevel=1)
    return OnDevice(XMiniGrid(env, params))


def from_id(name: str, options: Mapping[str, Any]) -> Source:
    known = xminigrid.registered_environments()
    if name not in known:
        raise bad_value("id", f"xminigrid:{name}", f"unknown environment. {suggest(name, known)}")
    with fitting_options(options, name):
        made = xminigrid.make(name, **options)
    return adopt(made)

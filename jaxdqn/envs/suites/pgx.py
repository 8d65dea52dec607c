"""pgx's games for one player (Koyamada et al. 2023): 2048 and MinAtar."""

from collections.abc import Mapping
from typing import Any

import jax
import pgx

from jaxdqn.envs.device.game import NO_LIMIT, Game, GameStep, raw_key, several_players
from jaxdqn.envs.device.source import OnDevice
from jaxdqn.envs.source import Source, check_options
from jaxdqn.errors import bad_value, suggest
from jaxdqn.spec import ACTION_MASK, PyTree
from jaxdqn.spec.actions import Actions


class Pgx(Game):
    def __init__(self, env: Any) -> None:
        self.env, module = env, type(env).__module__
        self.is_users = not module.startswith("pgx.")
        self._has_mask = not module.startswith("pgx.minatar.")  # in MinAtar, every action is always legal

    def _observe(self, state: Any) -> PyTree:
        if not self._has_mask:
            return state.observation
        return {"observation": state.observation, ACTION_MASK: state.legal_action_mask}

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        state = self.env.init(raw_key(key))
        return self._observe(state), state

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        state = self.env.step(state, action, raw_key(key))
        return GameStep(self._observe(state), state, state.rewards, state.terminated, state.truncated)

    def actions(self, params: Any) -> Actions:
        state = jax.eval_shape(lambda: self.reset(jax.random.key(0), params)[1])
        return Actions.single(len(state.legal_action_mask))

    def time_limit(self, params: Any) -> int:
        return 1 if self.is_users else NO_LIMIT


def adopt(env: Any, factory: Any = None) -> Source:
    if env.num_players > 1:
        raise several_players(env.num_players)
    return OnDevice(Pgx(env))


def from_id(name: str, options: Mapping[str, Any]) -> Source:
    if name not in pgx.available_envs():
        raise bad_value("id", f"pgx:{name}", f"unknown environment. {suggest(name, pgx.available_envs())}")
    env = pgx.make(name)  # type: ignore[arg-type]
    check_options(type(env), options)
    return adopt(type(env)(**options) if options else env)

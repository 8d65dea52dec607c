"""One environment on the device, as a suite's file describes it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxdqn.envs.encoding import Range
from jaxdqn.errors import InputError
from jaxdqn.spec import Metrics, PyTree
from jaxdqn.spec.actions import Actions

NO_LIMIT = 2**31 - 1


class Move(NamedTuple):
    """One step of one environment, with no reset."""

    obs: PyTree
    state: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    metrics: Metrics = {}
    episode_metrics: Metrics = {}


class Game:
    """Subclasses give `reset`, `step` and `actions`. The rest has defaults."""

    defaults: Any = None
    """Its parameters, as a dataclass that `env.params` can change, if it has any."""
    limit = ""
    """The parameter that limits an episode's length."""
    is_users = False
    """Whether it is the user's code. A suite's own is written for 32 bits, and is traced so under `jax_enable_x64`."""
    has_cheap_resets = False
    """Whether that is known. Otherwise the traces of `reset` and `step` are compared."""
    is_binary = False
    """Whether its observations are only ever 0 or 1, whatever their type."""

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        """The first observation, and the state."""
        raise NotImplementedError

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> Move:
        raise NotImplementedError

    def actions(self, params: Any) -> Actions:
        raise NotImplementedError

    def time_limit(self, params: Any) -> int:
        """No episode is truncated in fewer steps than this."""
        return int(getattr(params, self.limit, 1))

    def lifted_limit(self) -> int:
        """What a limit of "none" stands for."""
        return NO_LIMIT

    def derived(self, params: Any) -> dict[str, Any]:
        """The parameters that follow from others, unless they are set."""
        return {}

    def space(self, params: Any) -> Any:
        """The observations' declared space, if it is a box in gymnax's style."""
        return None

    def values(self, params: Any, path: Sequence[Any]) -> Range | None:
        """What the array at `path` in an observation can hold, where that is known."""
        return None

    def film(self, states: Sequence[PyTree]) -> list[Any] | None:
        """Its own pictures [H, W, 3] of an episode's states."""
        return None


def copy_chain(env: Any, without: tuple[type, ...] = ()) -> Any:
    """A copy of a wrapped environment, less the wrappers of some types. `copy.copy` recurses for ever on wrappers.

    Suites cache traces by an object's identity. A copy is traced afresh, so edits to its code are seen.
    """
    if isinstance(env, without):
        return copy_chain(env._env, without)  # type: ignore[attr-defined]
    fresh = object.__new__(type(env))
    inner = {name: copy_chain(x, without) for name, x in vars(env).items() if name == "_env" or hasattr(x, "step_env")}
    vars(fresh).update(vars(env) | inner)
    return fresh


def check_not_passed_over(env: Any, **called_instead: str) -> None:
    """Refuses a subclass that changes a method which is never called, such as `step` where `step_env` is."""
    for method, instead in called_instead.items():
        owners = [[name for name in (instead, method) if name in vars(cls)] for cls in type(env).__mro__]
        last = next(i for i, names in enumerate(owners) if names)
        is_users = not type(env).__mro__[last].__module__.startswith(("gymnax.", "craftax.", "navix."))
        if owners[last] == [method] and is_users and any(instead in names for names in owners):
            reason = f"has its own `{method}`, which cannot be used since it hides each episode's last observation"
            raise InputError(f"{reason}. Make the change in `{instead}`.", "id")


def several_players(count: int) -> InputError:
    return InputError(f"is a game for {count} players, and DQN learns for one.", "id")


def raw_key(key: jax.Array) -> jax.Array:
    """Some suites keep a key in their state, and expect two plain words."""
    return jax.random.key_data(key)

"""`Game`: the interface to a single JAX environment, which each module in `suites` implements."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxdqn.envs.encoding import Range
from jaxdqn.errors import InputError
from jaxdqn.spec import Metrics, PyTree
from jaxdqn.spec.actions import Actions

NO_LIMIT = 2**31 - 1


class GameStep(NamedTuple):
    """One step of one environment, with no reset."""

    obs: PyTree
    state: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    metrics: Metrics = {}
    episode_metrics: Metrics = {}


class Game:
    """A single environment. Subclasses implement `reset`, `step` and `actions`; the other methods are optional."""

    defaults: Any = None
    """The default parameters, as a dataclass whose fields `env.params` can override, or None."""
    limit = ""
    """The name of the parameter that limits an episode's length."""
    is_users = False
    """Whether this is the user's code. A suite's code assumes 32 bits, and is traced so even under `jax_enable_x64`."""
    has_cheap_resets = False
    """Whether `reset` is known to be cheap. If not, its cost is estimated from the jaxprs of `reset` and `step`."""
    is_binary = False
    """Whether observations hold only 0 and 1, whatever their dtype."""

    def reset(self, key: jax.Array, params: Any) -> tuple[PyTree, PyTree]:
        """Returns the first observation and the state."""
        raise NotImplementedError

    def step(self, key: jax.Array, state: PyTree, action: Any, params: Any) -> GameStep:
        raise NotImplementedError

    def actions(self, params: Any) -> Actions:
        raise NotImplementedError

    def time_limit(self, params: Any) -> int:
        """Returns a lower bound on the number of steps before an episode is truncated."""
        return int(getattr(params, self.limit, 1))

    def lifted_limit(self) -> int:
        """Returns the time limit to use when the user sets it to "none"."""
        return NO_LIMIT

    def derived(self, params: Any) -> dict[str, Any]:
        """Returns the parameters that are computed from others. A value that the user sets takes precedence."""
        return {}

    def space(self, params: Any) -> Any:
        """Returns the declared observation space, if it is a gymnax-style box."""
        return None

    def values(self, params: Any, path: Sequence[Any]) -> Range | None:
        """Returns the range of the observation's array at `path`, or None if it is unknown."""
        return None

    def film(self, states: Sequence[PyTree]) -> list[Any] | None:
        """Renders each state of an episode as [H, W, 3]. Returns None if the game has no renderer."""
        return None


def copy_chain(env: Any, without: tuple[type, ...] = ()) -> Any:
    """Copies an environment and its wrappers, except those of the types `without`. `copy.copy` would recurse for ever.

    Suites cache traces by an object's identity. A copy is traced afresh, so edits to its code are seen.
    """
    if isinstance(env, without):
        return copy_chain(env._env, without)  # type: ignore[attr-defined]
    fresh = object.__new__(type(env))
    inner = {name: copy_chain(x, without) for name, x in vars(env).items() if name == "_env" or hasattr(x, "step_env")}
    vars(fresh).update(vars(env) | inner)
    return fresh


def check_override_is_used(env: Any, **called_instead: str) -> None:
    """Refuses a subclass that overrides a method that jaxdqn never calls, such as `step` when it calls `step_env`."""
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
    """Returns the key as raw uint32 data, which some suites expect because they store it in their state."""
    return jax.random.key_data(key)

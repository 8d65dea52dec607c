"""`Source`, the interface between `env.id` and the training loop. `catalog` finds the source of an id or object."""

import importlib.util
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Protocol

from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.settings import EnvSettings
from jaxdqn.envs.wrappers import FrameSkip, StickyActions
from jaxdqn.errors import bad_value, fitting_options, how_to_install
from jaxdqn.identity.host_code import HostCode
from jaxdqn.objects.naming import name_of
from jaxdqn.spec import PyTree

MINIGRID_IDS = ("MiniGrid-", "BabyAI-")


class OpenEnvs(Protocol):
    """A handle on one run's host environments, for use outside the compiled loop."""

    def take_metrics(self) -> dict[str, float]:
        """Returns each metric's mean since the last call."""

    def close(self) -> None: ...


class Source:
    """One kind of environment with its options. Each method gets the `env` settings that named it."""

    is_on_host = False
    """Whether the environments' state is outside the loop's. If so, it cannot be saved or vectorised over runs."""

    def frame_defaults(self, settings: EnvSettings) -> dict[str, Any]:
        """Returns the values that "auto" stands for in `frame_skip` and `sticky_actions`."""
        return {"frame_skip": 1, "sticky_actions": 0.0}

    def resolve(self, settings: EnvSettings) -> dict[str, Any]:
        """Returns the changes that complete `settings`. Raises InputError if they do not suit this environment."""
        if settings.workers and not self.is_on_host:
            raise bad_value("workers", settings.workers, "are for Gymnasium environments. This one is on the device.")
        return {"params": self.resolve_params(settings)}

    def resolve_params(self, settings: EnvSettings) -> dict[str, Any]:
        if settings.params:
            raise bad_value(
                "params", settings.params, "this environment has none. Its constructor takes `env.options`."
            )
        return {}

    def build(self, settings: EnvSettings, num_envs: int, filming: bool = False) -> VectorEnv:
        """Builds environments with sticky actions and frame skip. With `filming`, they need not auto-reset."""
        raise NotImplementedError

    def usual_limit(self, settings: EnvSettings) -> int | None:
        """Returns the episode time limit in steps, or None if unknown. It is used only to size evaluations."""
        limit = self.build(settings, 1).spec.time_limit
        return limit if limit > 1 else None

    def film(self, states: Sequence[PyTree]) -> list[Any] | None:
        """Renders an episode from its successive states [1, ...]. Returns None if the environment has no renderer."""
        return None

    def frame_rate(self) -> float | None:
        """Returns the frames per second at which `film` should be played, if the environment declares it."""
        return None

    def host_code(self) -> HostCode:
        """Describes the Python code that runs at each step and so appears in no jaxpr."""
        return HostCode()

    def live(self, state: PyTree) -> OpenEnvs:
        """Returns a handle on the environments behind `state`. It is called only if `is_on_host`."""
        raise NotImplementedError


def with_frames(env: VectorEnv, settings: EnvSettings) -> VectorEnv:
    if settings.sticky_actions:
        env = StickyActions(env, settings.sticky_actions)
    return FrameSkip(env, settings.frame_skip, settings.skip_mode == "repeat") if settings.frame_skip > 1 else env


def require(package: str, extra: str, reference: Any) -> ModuleType:
    if importlib.util.find_spec(package) is None:
        raise bad_value("id", reference, f"needs the {extra} extra. {how_to_install(extra)}")
    return importlib.import_module(package)


def check_options(function: Callable[..., Any], options: Mapping[str, Any], *arguments: Any) -> None:
    with fitting_options(options, name_of(function)):
        inspect.signature(function).bind(*arguments, **options)

"""The seam between `env.id` and the loop. `catalog` has the table that finds the source of an id or an object."""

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


class Live(Protocol):
    """One run's environments, outside the compiled loop."""

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call."""

    def close(self) -> None: ...


class Source:
    """One kind of environment with its options. Each method gets the `env` settings that named it."""

    is_outside = False
    """Whether the environments live outside the loop's state. They then cannot be saved, or batched over runs."""

    def frame_defaults(self, settings: EnvSettings) -> dict[str, Any]:
        """What "auto" stands for in `frame_skip` and `sticky_actions`."""
        return {"frame_skip": 1, "sticky_actions": 0.0}

    def resolve(self, settings: EnvSettings) -> dict[str, Any]:
        """The changes that settle `settings`, or an InputError if they do not fit."""
        if settings.workers and not self.is_outside:
            raise bad_value("workers", settings.workers, "are for Gymnasium environments. This one is on the device.")
        return {"params": self.resolve_params(settings)}

    def resolve_params(self, settings: EnvSettings) -> dict[str, Any]:
        if settings.params:
            raise bad_value(
                "params", settings.params, "this environment has none. Its constructor takes `env.options`."
            )
        return {}

    def build(self, settings: EnvSettings, num_envs: int, filming: bool = False) -> VectorEnv:
        """With sticky actions and frame skip. One built for `filming` need not begin a second episode."""
        raise NotImplementedError

    def usual_limit(self, settings: EnvSettings) -> int | None:
        """The steps after which episodes are truncated, if that is known. It only sizes evaluations."""
        limit = self.build(settings, 1).spec.time_limit
        return limit if limit > 1 else None

    def film(self, states: Sequence[PyTree]) -> list[Any] | None:
        """The environment's own pictures of an episode, from its successive states [1, ...], or None if it has none."""
        return None

    def frame_rate(self) -> float | None:
        """The frames a second at which those pictures are meant to be seen, if it says."""
        return None

    def host_code(self) -> HostCode:
        """The Python that runs as the environment steps, which no trace shows."""
        return HostCode()

    def live(self, state: PyTree) -> Live:
        """Only where `is_outside`."""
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

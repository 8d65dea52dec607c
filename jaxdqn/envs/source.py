"""The seam between `env.id` and the loop. `catalog` has the table that finds the source of an id or an object."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.wrappers import FrameSkip, StickyActions
from jaxdqn.errors import bad_value
from jaxdqn.spec import PyTree

if TYPE_CHECKING:
    from jaxdqn.envs.config import Env


class Behaviour(NamedTuple):
    """Digests of what decides an environment's behaviour, beyond the traced program."""

    whole: str = ""
    own: str = ""  # leaves out the libraries' insides, so it can be compared after they are upgraded
    code: Any = None  # the class or function whose module's text is compared, if Python too has been upgraded


class Live(Protocol):
    """One run's environments, outside the compiled loop."""

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call."""

    def close(self) -> None: ...


class Source:
    """One kind of environment with its options. Each method gets the `env` settings that named it."""

    is_outside = False
    """Whether the environments live outside the loop's state. They then cannot be saved, or batched over runs."""

    def resolve(self, settings: "Env") -> dict[str, Any]:
        """The changes that settle `settings`, or an InputError if they do not fit."""
        if settings.workers and not self.is_outside:
            raise bad_value("workers", settings.workers, "are for Gymnasium environments. This one is on the device.")
        return {"params": self.resolve_params(settings)}

    def resolve_params(self, settings: "Env") -> dict[str, Any]:
        if settings.params:
            raise bad_value(
                "params", settings.params, "this environment has none. Its constructor takes `env.options`."
            )
        return {}

    def build(self, settings: "Env", num_envs: int, filming: bool = False) -> VectorEnv:
        """With sticky actions and frame skip. One built for `filming` need not begin a second episode."""
        raise NotImplementedError

    def usual_limit(self, settings: "Env") -> int | None:
        """The steps after which episodes are truncated, if that is known. It only sizes evaluations."""
        limit = self.build(settings, 1).spec.time_limit
        return limit if limit > 1 else None

    def film(self, states: Sequence[PyTree]) -> list[Any] | None:
        """The environment's own pictures of an episode, from its successive states [1, ...], or None if it has none."""
        return None

    def frame_rate(self) -> float | None:
        """The frames a second at which those pictures are meant to be seen, if it says."""
        return None

    def behaviour(self) -> Behaviour:
        return Behaviour()

    def live(self, state: PyTree) -> Live:
        """Only where `is_outside`."""
        raise NotImplementedError


def with_frames(env: VectorEnv, settings: "Env") -> VectorEnv:
    if settings.sticky_actions:
        env = StickyActions(env, settings.sticky_actions)
    return FrameSkip(env, settings.frame_skip, settings.skip_mode == "repeat") if settings.frame_skip > 1 else env

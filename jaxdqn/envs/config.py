"""The `env` settings, and the environment that they build."""

from typing import Annotated, Any, Literal, Self

import jax
from pydantic import Field

from jaxdqn.envs import catalog, seaquest
from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.wrappers import FrameSkip, FrameStack, StickyActions
from jaxdqn.errors import InputError, bad_value
from jaxdqn.settings import STATIC, TRACED, Part

HOST_PREFIX = "gymnasium:"

_sources: dict[Any, tuple[Any, Any]] = {}


def forget_sources() -> None:
    """Makes the next build construct and trace its environment afresh."""
    _sources.clear()


class Env(Part):
    id: Any = None
    """A gymnax id, `Runner`, `gymnasium:ID` or `package.module:factory`. In Python, also an object or a factory."""
    num_envs: Annotated[int, Field(ge=1, le=2**24)] = 16
    """Parallel environments in each run."""
    params: Annotated[dict[str, Any], TRACED] = {}
    """Changes to a gymnax environment's parameters, such as `gravity`. `max_steps_in_episode` is static."""
    options: dict[str, Any] = {}
    """Arguments of the environment's constructor, such as `use_minimal_action_set`."""
    frame_stack: Annotated[int, Field(ge=1, le=256)] = 1
    """Observations joined along their last axis."""
    frame_skip: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Act every this many frames. `steps` counts actions."""
    skip_mode: Literal["repeat", "noop"] = "repeat"
    """What happens on skipped frames: the same action, or action 0."""
    sticky_actions: Annotated[float, Field(ge=0, lt=1), STATIC] = 0.0
    """The chance, each frame, that the last action is taken instead of the chosen one."""

    @property
    def on_host(self) -> bool:
        return isinstance(self.id, str) and self.id.startswith(HOST_PREFIX)

    def source(self) -> Any:
        """The `Gymnax` or `Gymnasium` behind this, shared by all settings that name the same one."""
        frames = (self.frame_skip, self.skip_mode == "repeat", self.sticky_actions)
        key = (
            self.id if isinstance(self.id, str) else id(self.id),
            repr(self.options),
            self.on_host and frames,
        )
        if key not in _sources:
            if self.on_host:
                from jaxdqn.envs.host import Gymnasium

                made: Any = Gymnasium(self.id.removeprefix(HOST_PREFIX), self.options, *frames)
            else:
                from jaxdqn.envs.gymnax_env import Gymnax

                with jax.core.eval_context():  # the first build may come inside a caller's `jit`
                    made = Gymnax(*catalog.make(self.id, self.options))
            _sources[key] = made, self.id  # holding the object keeps its id() from being reused
        return _sources[key][0]

    def resolve(self) -> Self:
        if self.id is None:
            raise InputError("needs a value, such as 'CartPole-v1'. See `jaxdqn list`.", "id")
        if not self.on_host:
            sizes = {"max_entities": seaquest.max_entities(self.params, self.options)} if self.id == seaquest.ID else {}
            env = self.replace(options=sizes)
            return env.replace(params=env.source().resolve(self.params))
        if self.params:
            raise bad_value("params", self.params, "are for gymnax environments. Gymnasium's take `env.options`.")
        return self

    def build(self, num_envs: int | None = None) -> VectorEnv:
        """The wrapped environments. Call `resolve` first."""
        count = num_envs or self.num_envs
        env: VectorEnv
        if self.on_host:
            env = self.source().build(count)
        else:
            env = self.source().build(self.params, count)
            if self.sticky_actions:
                env = StickyActions(env, self.sticky_actions)
            if self.frame_skip > 1:
                env = FrameSkip(env, self.frame_skip, self.skip_mode == "repeat")
        if env.spec.has_mask and (self.sticky_actions or self.frame_skip > 1):
            raise InputError("sticky actions and frame skip would play illegal actions here. Leave both off.")
        return FrameStack(env, self.frame_stack) if self.frame_stack > 1 else env

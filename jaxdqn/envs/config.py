"""The `env` settings, and the environment that they build."""

from typing import Annotated, Any, Literal, Self

import jax
from pydantic import Field

from jaxdqn.content import digest_of
from jaxdqn.envs import catalog
from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.source import Source
from jaxdqn.envs.suites import seaquest
from jaxdqn.envs.wrappers import FrameStack
from jaxdqn.errors import InputError
from jaxdqn.settings import EXACT, STATIC, TRACED, Part

_sources: dict[Any, tuple[Source, Any]] = {}


def forget_sources() -> None:
    """Makes the next build construct and trace its environment afresh."""
    _sources.clear()


class Env(Part):
    """Which environment, how many copies of it, and its wrappers."""

    id: Any = None
    """A gymnax id, `Runner`, `SUITE:ID`, `gymnasium:ID` or `module:factory`. In Python, also an object or a factory."""
    num_envs: Annotated[int, Field(ge=1, le=2**24)] = 16
    """Parallel environments in each run."""
    params: Annotated[dict[str, Any], TRACED] = {}
    """Changes to the environment's parameters, such as `gravity`. Its time limit is static, and `none` lifts it."""
    options: Annotated[dict[str, Any], EXACT] = {}
    """Arguments of the environment's constructor, such as `use_minimal_action_set`."""
    frame_stack: Annotated[int, Field(ge=1, le=256)] = 1
    """Observations joined along their last axis."""
    frame_skip: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Act every this many frames. `steps` counts actions. Unless this is set, an Atari id has its own."""
    skip_mode: Literal["repeat", "noop"] = "repeat"
    """What happens on skipped frames: the same action, or action 0."""
    sticky_actions: Annotated[float, Field(ge=0, lt=1), STATIC] = 0.0
    """The chance, each frame, that the last action is taken instead. Unless this is set, an Atari id has its own."""
    encoding: Literal["auto", "raw"] = "auto"
    """`auto` moves channels last and makes small integers one-hot. `raw` takes arrays as they come."""
    workers: Annotated[int, Field(ge=0, le=1024)] = 0
    """Processes that step each run's Gymnasium environments. It changes no result."""

    def source(self) -> Source:
        """Shared by all settings that name the same environment with the same options."""
        if self.id is None:
            raise InputError("needs a value, such as 'CartPole-v1'. See `jaxdqn list`.", "id")
        options = digest_of(self.options)
        unseen = () if options.is_whole else tuple(map(id, self.options.values()))
        named = catalog.named_by(self.id)
        key = self.id if isinstance(self.id, str) else None, id(named), options.value, unseen
        if not (found := _sources.get(key)):
            with jax.core.eval_context():  # the first build may come inside a caller's `jit`
                # Holding the objects keeps their id() from being reused.
                found = _sources[key] = catalog.find(self.id, self.options), (named, self.options)
        return found[0]

    def resolve(self) -> Self:
        is_seaquest = isinstance(self.id, str) and self.id == seaquest.ID
        env = (
            self.replace(options={"max_entities": seaquest.max_entities(self.params, self.options)})
            if is_seaquest
            else self
        )
        return env.update(env.source().resolve(env))

    def build(self, num_envs: int | None = None, filming: bool = False) -> VectorEnv:
        """The wrapped environments. Call `resolve` first."""
        env = self.source().build(self, num_envs or self.num_envs, filming)
        env.spec.check_mask()
        if env.spec.has_mask and (self.sticky_actions or self.frame_skip > 1):
            raise InputError("sticky actions and frame skip would play illegal actions here. Leave both off.")
        return FrameStack(env, self.frame_stack) if self.frame_stack > 1 else env

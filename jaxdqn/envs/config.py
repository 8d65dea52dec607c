"""`Env`, which builds the environment that the `env` settings name."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Self

import jax

from jaxdqn.envs import catalog
from jaxdqn.envs.base import VectorEnv
from jaxdqn.envs.settings import EnvSettings
from jaxdqn.envs.source import Source
from jaxdqn.envs.suites import seaquest
from jaxdqn.envs.wrappers import FrameStack
from jaxdqn.errors import InputError
from jaxdqn.identity.inventory import Inventory, changed, inventory
from jaxdqn.objects.content import digest_of
from jaxdqn.objects.naming import is_reference, lookup
from jaxdqn.settings import AUTOMATIC

_Sources = dict[Any, tuple[Source, Any]]
_sources: contextvars.ContextVar[_Sources | None] = contextvars.ContextVar("sources", default=None)


@contextlib.contextmanager
def one_call(within_another: bool = False) -> Iterator[None]:
    """Caches each environment for the length of this block only, since the user may edit it afterwards.

    With `within_another`, the cache of an enclosing block is reused.
    """
    outer = _sources.get()
    token = _sources.set(outer if within_another and outer is not None else {})
    try:
        yield
    finally:
        _sources.reset(token)


class KeptEnv:
    """Keeps what a factory built between the calls of a user's own loop, since it may differ each time it is built.

    It is built anew once the factory's code, or a value that the factory uses, has been edited.
    """

    def __init__(self, settings: EnvSettings) -> None:
        self._origin, self._options = settings.id, settings.options
        self._sources: _Sources = {}
        self._last_seen = Inventory()

    def _inventory(self) -> Inventory:
        return inventory({"env.id": lookup(self._origin), "env.options": self._options})

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Like `one_call(within_another=True)`, but with the environment of the last call if nothing was edited."""
        is_factory = callable(self._origin) or (is_reference(self._origin) and not catalog.prefix_of(self._origin))
        with one_call(within_another=True):
            sources = _sources.get()
            assert sources is not None
            keeps = is_factory and not sources
            if keeps and self._sources and not changed(self._last_seen, self._inventory()):
                sources |= self._sources
            yield
            if keeps:
                self._sources, self._last_seen = sources, self._inventory()


class Env(EnvSettings):
    """Which environment, how many copies of it, and its wrappers."""

    @one_call(within_another=True)
    def source(self) -> Source:
        if self.id is None:
            raise InputError("needs a value, such as 'CartPole-v1'. See `jaxdqn list`.", "id")
        sources, options = _sources.get(), digest_of(self.options)
        assert sources is not None
        key = self.id if isinstance(self.id, str) else id(self.id), options.value, *map(id, options.unread)
        if key not in sources:
            with jax.core.eval_context():  # the first build may come inside a caller's `jit`
                sources[key] = catalog.find(self.id, self.options), self  # `self` keeps those ids from being reused
        return sources[key][0]

    @one_call(within_another=True)
    def resolve(self) -> Self:  # type: ignore[override]
        env = self
        if isinstance(self.id, str) and self.id == seaquest.ID:
            env = self.replace(options={"max_entities": seaquest.max_entities(self.params, self.options)})
        env = env._with_frames()
        return env.update(env.source().resolve(env))

    def _with_frames(self) -> Self:
        """Returns these settings with an automatic `frame_skip` or `sticky_actions` replaced by its default."""
        defaults = self.source().frame_defaults(self)
        return self.update({name: value for name, value in defaults.items() if getattr(self, name) == AUTOMATIC})

    @one_call(within_another=True)
    def build(self, num_envs: int | None = None, filming: bool = False) -> VectorEnv:
        """Builds the batch of environments with its wrappers. Call `resolve` first."""
        settings = self._with_frames()
        env = self.source().build(settings, num_envs or self.num_envs, filming)
        env.spec.check_mask()
        if env.spec.has_mask and (settings.sticky_actions or settings.frame_skip > 1):
            raise InputError("sticky actions and frame skip would play illegal actions here. Leave both off.")
        return FrameStack(env, self.frame_stack) if self.frame_stack > 1 else env

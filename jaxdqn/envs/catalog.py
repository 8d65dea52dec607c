"""Finds the `Source` of an id, a factory or an object."""

import copy
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxdqn.envs import own
from jaxdqn.envs.host.stepping.generators import seeded
from jaxdqn.envs.source import MINIGRID_IDS, Source, check_options, require
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.objects.naming import is_unnamed, lookup

SOURCES = {
    "gymnasium": "jaxdqn.envs.host.gymnasium",
    "craftax": "jaxdqn.envs.suites.craftax",
    "pgx": "jaxdqn.envs.suites.pgx",
    "jumanji": "jaxdqn.envs.suites.jumanji",
    "navix": "jaxdqn.envs.suites.navix",
    "xminigrid": "jaxdqn.envs.suites.xminigrid",
}
"""The module for each prefix of `env.id`. A prefix also names the package and our extra. No prefix means gymnax."""

_GYMNAX = "jaxdqn.envs.suites.gymnax"


def prefix_of(reference: Any) -> str | None:
    if not isinstance(reference, str):
        return None
    prefix, colon, _ = reference.partition(":")
    return prefix if colon and prefix in SOURCES else "gymnasium" if reference.startswith(MINIGRID_IDS) else None


def _adopt(thing: Any, factory: Callable[[], Any] | None) -> Source:
    """Returns the source for `thing`, an environment or an (environment, params) pair. `factory` builds another."""
    env = thing[0] if isinstance(thing, tuple) and thing else thing
    if own.is_vector_env(env):
        return own.UsersVectorEnv(copy.copy(env))  # `jit` caches traces by an object's identity
    packages = {cls.__module__.partition(".")[0] for cls in type(env).__mro__}
    module = next((module for package, module in SOURCES.items() if package in packages), _GYMNAX)
    return importlib.import_module(module).adopt(thing, factory)


def find(reference: Any, options: Mapping[str, Any]) -> Source:
    options = dict(sorted(options.items()))  # a file may give them in another order
    for name, value in options.items():
        if is_unnamed(value):
            reason = f"{value} could not be stored. Pass it again from Python (as `overrides={{KEY: object}}`)."
            raise InputError(reason, f"options.{name}")
    if prefix := prefix_of(reference):
        if prefix != "gymnasium":  # Gymnasium is always installed
            require(prefix, prefix, reference)
        return importlib.import_module(SOURCES[prefix]).from_id(reference.removeprefix(f"{prefix}:"), options)
    if isinstance(reference, str) and ":" not in reference and not is_unnamed(reference):
        return importlib.import_module(_GYMNAX).from_id(reference, options)

    with under("id"):
        thing = tuple(map(lookup, reference)) if isinstance(reference, tuple | list) else lookup(reference)
    if not callable(thing) or (hasattr(thing, "step") and not isinstance(thing, type)):
        if options:
            raise bad_value("options", dict(options), "are arguments of a factory, but env.id is already built.")
        return _adopt(thing, None)
    if "num_envs" in inspect.signature(thing).parameters.keys() - options.keys():
        check_options(thing, {**options, "num_envs": 1})
        if own.is_vector_env(thing(num_envs=1, **options)):
            return own.UsersVectorEnv(factory=functools.partial(thing, **options))
    check_options(thing, options)
    factory = functools.partial(thing, **options)
    with seeded(0):
        made = factory()
    return _adopt(made, factory)

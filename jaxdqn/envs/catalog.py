"""Finds the gymnax-style environment that `env.id` names."""

import inspect
from collections.abc import Mapping
from typing import Any

from jaxdqn.envs import seaquest
from jaxdqn.errors import bad_value, suggest, under
from jaxdqn.naming import is_unnamed, lookup, name_of

_DOWNLOADS = "MNISTBandit-bsuite"


def builtin_ids() -> list[str]:
    import gymnax

    return [*(name for name in gymnax.registered_envs if name != _DOWNLOADS), "Runner"]


def discrete_ids() -> list[str]:
    made = {name: make(name, {}) for name in builtin_ids()}
    return [name for name, (env, params) in made.items() if hasattr(env.action_space(params), "n")]


def make(reference: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """A new environment and its default parameters, from an id, a factory, its name, or an object."""
    import gymnax

    given = reference
    if reference == "Runner":
        from jaxdqn.envs.runner import Runner

        reference = Runner
    elif reference == seaquest.ID:
        reference = seaquest.make
    with under("id"):
        if isinstance(reference, tuple | list):
            reference = tuple(map(lookup, reference))
        elif isinstance(reference, str) and reference not in gymnax.registered_envs:
            if ":" not in reference and not is_unnamed(reference):
                raise bad_value("", reference, f"unknown environment. {suggest(reference, builtin_ids())}")
            reference = lookup(reference)
    if isinstance(reference, str):
        try:
            return gymnax.make(reference, **options)
        except TypeError as error:
            raise bad_value("options", dict(options), f"do not fit {reference}: {error}.") from None
    if callable(reference):
        try:
            inspect.signature(reference).bind(**options)
        except TypeError as error:
            raise bad_value("options", dict(options), f"do not fit {name_of(reference)}: {error}.") from None
        reference = reference(**options)
    elif options:
        raise bad_value("options", dict(options), "are arguments of a factory, but env.id is already built.")
    env, params = reference if isinstance(reference, tuple) else (reference, getattr(reference, "default_params", None))
    if params is None or not all(hasattr(env, name) for name in ("reset", "step", "action_space")):
        raise bad_value("id", given, "expected what gymnax.make returns. For Gymnasium, use 'gymnasium:ID'.")
    return _copy(env), params


def _copy(env: Any) -> Any:
    """gymnax caches traces by an object's identity. A copy is traced afresh, so edits to its code are seen."""
    fresh = object.__new__(type(env))  # `copy.copy` recurses for ever on gymnax's wrappers
    vars(fresh).update({name: _copy(x) if hasattr(x, "step_env") else x for name, x in vars(env).items()})
    return fresh

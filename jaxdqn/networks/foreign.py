"""Wraps a user's Flax module, Linen or NNX, so that it can be called as a Linen module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxdqn.errors import InputError, bad_value
from jaxdqn.networks.passes import Pass


def streams(key: jax.Array | None) -> dict[str, jax.Array]:
    """Flax's RNG streams, fixed if `key` is None. For other streams, Linen uses "params" and NNX uses "default"."""
    key = jax.random.key(0) if key is None else key
    return {"params": key, "default": jax.random.fold_in(key, 2**31)}  # a head folds in small numbers


def _is_nnx_class(thing: Any) -> bool:
    """Whether `thing` is an NNX module's class, or a `partial` of such a class."""
    from flax import nnx

    cls = thing.func if isinstance(thing, functools.partial) else thing
    return isinstance(cls, type) and issubclass(cls, nnx.Module)


def _missing_arguments(thing: Any) -> set[str]:
    """The names of the required arguments of a class or function that no `partial` has supplied."""
    given: Any = functools.partial(thing)  # a `partial` of a `partial` is flattened
    if _is_nnx_class(thing):  # its metaclass hides the signature
        given = functools.partial(given.func.__init__, "self", *given.args, **given.keywords)
    parameters = inspect.signature(given).parameters.values()
    return {x.name for x in parameters if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}


def as_linen(thing: Any, key: str, **on_request: Any) -> nn.Module:
    """Converts a Linen module, a function that returns one, or an NNX class to a Linen module.

    An NNX class is passed whichever of `on_request` it requires. `key` names the setting in error messages.
    """
    if isinstance(thing, nn.Module):
        return thing
    from flax import nnx

    if isinstance(thing, nnx.Module) or not callable(thing):
        reason = "pass a Linen module, or an NNX class (not an instance: each seed needs its own weights)."
        raise bad_value(key, type(thing).__name__, reason)
    missing, is_nnx = _missing_arguments(thing), _is_nnx_class(thing)
    if unknown := sorted(missing - ({"rngs", *on_request} if is_nnx else set())):
        advice = "Pass a Linen instance, or `functools.partial` of an NNX class."
        raise InputError(f"needs values for {', '.join(unknown)}. {advice}", key)
    return nnx.bridge.to_linen(thing, **{k: v for k, v in on_request.items() if k in missing}) if is_nnx else thing()


def rngs_for(method: Callable[..., Any], key: jax.Array | None) -> dict[str, Any]:
    """The keyword argument `rngs` if this method of an NNX module takes it, or else an empty dict."""
    from flax import nnx

    return {"rngs": nnx.Rngs(streams(key)["default"])} if "rngs" in inspect.signature(method).parameters else {}


def is_bridged(module: nn.Module) -> bool:
    return hasattr(module, "nnx_class")


def call(module: nn.Module, forward: Pass, *arguments: Any) -> Any:
    """Calls a bound module in training or evaluation mode, as `forward` requires."""

    def in_nnx_mode(inner: Any, *arguments: Any) -> Any:
        if not forward.is_learning:
            inner.eval()
        return inner(*arguments, **forward.arguments_for(inner.__call__), **rngs_for(inner.__call__, forward.key))

    if is_bridged(module):
        return module(*arguments, nnx_method=in_nnx_mode)
    return module(*arguments, **forward.arguments_for(module.__call__))

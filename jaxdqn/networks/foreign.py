"""A user's Flax module, in Linen or NNX, as a Linen one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxdqn.errors import bad_value
from jaxdqn.networks.passes import Pass


def streams(key: jax.Array | None) -> dict[str, jax.Array]:
    """Linen draws any stream that it is not given from "params", and NNX from "default". Evaluation's are fixed."""
    key = jax.random.key(0) if key is None else key
    return {"params": key, "default": jax.random.fold_in(key, 2**31)}  # a head folds in small numbers


def _is_nnx_class(thing: Any) -> bool:
    """Or a `partial` of one."""
    from flax import nnx

    cls = thing.func if isinstance(thing, functools.partial) else thing
    return isinstance(cls, type) and issubclass(cls, nnx.Module)


def missing_arguments(thing: Any) -> set[str]:
    """Those that an NNX class needs, and that no `partial` has given."""
    if not _is_nnx_class(thing):
        return set()
    given = functools.partial(thing)  # a `partial` of a `partial` is flattened
    signature = inspect.signature(given.func.__init__)  # type: ignore[misc]
    bound = signature.bind_partial("self", *given.args, **given.keywords).arguments
    return {name for name, x in signature.parameters.items() if name not in bound and x.default is x.empty}


def as_linen(thing: Any, key: str, **nnx_arguments: Any) -> nn.Module:
    """From a Linen module, a function that returns one, or an NNX class. `key` is the setting that gave it."""
    if isinstance(thing, nn.Module):
        return thing
    from flax import nnx

    if isinstance(thing, nnx.Module) or not callable(thing):
        reason = "pass a Linen module, or an NNX class (not an instance: each seed needs its own weights)."
        raise bad_value(key, type(thing).__name__, reason)
    return nnx.bridge.to_linen(thing, **nnx_arguments) if _is_nnx_class(thing) else thing()


def is_bridged(module: nn.Module) -> bool:
    return hasattr(module, "nnx_class")


def call(module: nn.Module, forward: Pass, *arguments: Any) -> Any:
    """Calls a bound module in the mode of `forward`."""

    def in_mode(inner: Callable[..., Any], *arguments: Any) -> Any:
        return inner(*arguments, **forward.arguments_for(inner.__call__))  # type: ignore[operator]

    def in_nnx_mode(inner: Any, *arguments: Any) -> Any:
        if not forward.is_learning:
            inner.eval()
        return in_mode(inner, *arguments)

    return module(*arguments, nnx_method=in_nnx_mode) if is_bridged(module) else in_mode(module, *arguments)

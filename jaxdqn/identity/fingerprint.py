"""Fingerprints of code, so that an edited loss, network or environment counts as a changed setting."""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxdqn.objects.naming import is_reference, lookup
from jaxdqn.settings import Part

OUR_CALLBACKS = "jaxdqn_host_env"
"""The `jax.named_scope` of the callbacks through which jaxdqn steps a host environment."""

_PACKAGES = (
    "jaxdqn",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "gymnax",
    "gymnasium",
    "chex",
    "orbax-checkpoint",
    "numpy",
)


@functools.cache
def versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in _PACKAGES}


def runtime() -> str:
    """Returns the package versions as one string. Jaxpr hashes are comparable only if these strings match."""
    return " ".join(f"{name}={version}" for name, version in versions().items())


def _array(value: Any) -> bytes:
    if jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()


def _tokens(item: Any) -> Iterator[Any]:
    """Yields everything that decides what `item` computes, and nothing that varies between processes."""
    if isinstance(item, ClosedJaxpr) and item.jaxpr is not item:
        item, consts = item.jaxpr, item.consts
    else:
        consts = getattr(item, "consts", ()) if isinstance(item, Jaxpr) else ()
    yield from map(_array, consts)
    if isinstance(item, Jaxpr):
        names = {var: i for i, var in enumerate([*item.constvars, *item.invars])}
        for equation in item.eqns:
            yield equation.primitive.name
            yield from (_array(var.val) if isinstance(var, Literal) else names[var] for var in equation.invars)
            for var in equation.outvars:
                names[var] = len(names)
                yield var.aval.str_short()
            yield from _tokens([value for name, value in sorted(equation.params.items()) if name != "name"])
        yield from (_array(var.val) if isinstance(var, Literal) else names[var] for var in item.outvars)
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _tokens(part)
    elif isinstance(item, str | int | float | np.dtype | None):
        yield item
    elif not callable(item) and not hasattr(item, "call_wrapped"):
        yield re.sub(r"0x[0-9a-f]+", "", repr(item))


def _hash(tokens: Iterable[Any]) -> str:
    sha = hashlib.sha256()
    for token in tokens:
        sha.update(token if isinstance(token, bytes) else f"{token};".encode())
    return sha.hexdigest()[:16]


def of_program(*items: Any) -> str:
    """Hashes jaxprs, including their constants."""
    return _hash(_tokens(items))


def callbacks_in(jaxpr: Any) -> Iterator[Any]:
    """Yields the user's Python callbacks in a jaxpr. The jaxpr's hash covers the calls, but not their code."""
    for equation in jaxpr.eqns:
        if OUR_CALLBACKS in str(equation.source_info.name_stack):
            continue
        if equation.primitive.name in ("pure_callback", "io_callback", "buffer_callback"):
            yield getattr(equation.params["callback"], "callback_func", equation.params["callback"])
        for inner in jaxprs_in_params(equation.params):
            yield from callbacks_in(inner)


def of_arrays(tree: Any) -> str:
    return _hash(map(_array, jax.tree.leaves(tree)))


def _sources(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if is_reference(value) and value.partition(":")[0] in sys.modules:
            with contextlib.suppress(ValueError):
                yield from _sources(lookup(value))
        return
    if isinstance(value, Part | Mapping | tuple | list):
        children = (
            vars(value).values() if isinstance(value, Part) else value.values() if isinstance(value, Mapping) else value
        )
        for child in children:
            yield from _sources(child)
    thing = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    if thing.__module__.partition(".")[0] not in (*_PACKAGES, "builtins"):
        # A script also holds the call that starts training, so only the object's source is hashed, not the file.
        with contextlib.suppress(OSError, TypeError, KeyError):
            yield inspect.getsource(thing if thing.__module__ == "__main__" else sys.modules[thing.__module__])


def of_source(*values: Any) -> str:
    """Hashes the source of the modules that define the user's parts in `values`. Upgrades do not change this hash."""
    return _hash(sorted(set(_sources(values))))

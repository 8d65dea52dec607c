"""Serialises a user's Linen instance, or `partial` of a class, so that another process can rebuild it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from jaxdqn.errors import InputError
from jaxdqn.objects import literals


class _NotImportable(Exception):
    pass


def _fields(module: nn.Module) -> dict[str, Any]:
    """Serialises a module's fields, skipping any that cannot be imported but is a default or an optional initialiser.

    Initialisers are often closures, and the saved weights make them unnecessary.
    """
    found = {}
    for field in dataclasses.fields(module):
        if field.init and field.name != "parent":
            value = getattr(module, field.name)
            draws_weights = field.name.endswith("_init") and field.name != "carry_init"
            is_initialiser = draws_weights and field.default is not dataclasses.MISSING
            try:
                found[field.name] = _serialised(value)
            except _NotImportable:
                if not (is_initialiser or value is field.default):
                    raise
    return found


def _serialised(value: Any) -> dict[str, Any]:
    if isinstance(value, nn.Module):
        return {"module": _serialised(type(value)), "fields": _fields(value)}
    if isinstance(value, functools.partial):
        return {"partial": _serialised((value.func, *value.args)), "fields": _serialised(value.keywords)["fields"]}
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {"fields": {name: _serialised(item) for name, item in value.items()}}
    if type(value) in (list, tuple):
        return {type(value).__name__: list(map(_serialised, value))}
    literal = literals.write_if_possible(value)
    if literal is None:
        raise _NotImportable
    return {"value": literal}


def write(thing: Any) -> dict[str, Any] | None:
    """The recipe for a Linen module or a `partial`. None for anything else, or if a part has no importable name."""
    try:
        return _serialised(thing) if isinstance(thing, nn.Module | functools.partial) else None
    except _NotImportable:
        return None


def read(recipe: Mapping[str, Any]) -> Any:
    fields = {name: read(item) for name, item in recipe.get("fields", {}).items()}
    match recipe:
        case {"module": named}:
            cls = read(named)
            try:
                return cls(**fields)
            except TypeError as error:
                raise InputError(f"{cls.__name__} no longer takes the fields that it had ({error}).") from error
        case {"partial": parts}:
            return functools.partial(*read(parts), **fields)
        case {"list": items}:
            return list(map(read, items))
        case {"tuple": items}:
            return tuple(map(read, items))
        case {"value": literal}:
            return literals.read(literal)
    return fields

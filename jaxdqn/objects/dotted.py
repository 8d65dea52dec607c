"""Nested tables, and the dotted keys that name their entries."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxdqn.errors import InputError

MAX_DEPTH = 32
"""How deeply tables, lists and dotted keys may nest."""


def nest(changes: Mapping[str, Any], base: Mapping[str, Any] | None = None, within: str = "") -> dict[str, Any]:
    """Turns dotted keys into nested tables, merged over `base`. Keys of a table inside `options` are not split."""
    nested = dict(base or {})
    for path in sorted(changes, key=lambda path: str(path).count(".")):
        name, _, rest = str(path).partition(".")
        value = {rest: changes[path]} if rest else changes[path]
        if isinstance(value, Mapping) and (rest or within != "options"):
            old = nested.get(name, {})
            value = nest(value, old if isinstance(old, Mapping) else {"kind": old}, name)
        nested[name] = value
    return nested


def check_depth(value: Any, depth: int = 0) -> None:
    """Refuses nesting that would exhaust the stack."""
    if depth > MAX_DEPTH:
        raise InputError(f"tables, lists or dotted keys are nested more than {MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        for key, item in value.items():
            check_depth(item, depth + 1 + str(key).count("."))
    elif isinstance(value, list | tuple):
        for item in value:
            check_depth(item, depth + 1)


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    """Whether the dotted `key` is one of `prefixes`, or lies under one."""
    return f"{key}.".startswith(tuple(f"{prefix}." for prefix in prefixes))


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns nested tables into dotted keys."""
    flat = {}
    for name, value in table.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value})
    return flat

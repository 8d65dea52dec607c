"""An inventory of the user's objects: a digest of their code, and a named digest of each value that they use.

A nested value is named by a path, such as `PRICES/apple`.
"""

import functools
import os
import re
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxdqn.objects.clocks import has_timestamp, is_clock_reading
from jaxdqn.objects.content import GENERATOR_ATTRIBUTES, Reader, joined

Inventory = dict[str, str]
VARIES = "varies"
"""Replaces the digest of a value that changes by itself, such as a log, a counter or a timestamp."""
CODE = "the code"
"""The entry for the compiled code of all the user's functions together."""
NO_CODE = joined([])
_ITEM = "["  # begins the name of a list's item, as in `PRICES/[0]`

_MAX_DEPTH, _MAX_ENTRIES = 4, 100  # a value that is deeper or has more entries gets a single digest


def _is_plain_key(key: Any) -> bool:
    return type(key) in (str, int, bool, float) or (type(key) is tuple and all(map(_is_plain_key, key)))


def _entries(value: Any) -> Mapping[str, Any] | None:
    """Returns the children of `value` to digest separately, so that one that varies cannot hide another's edit."""
    if isinstance(value, functools.partial):
        return {"function": value.func, **{str(i): x for i, x in enumerate(value.args)}, **value.keywords}
    if isinstance(value, types.MethodType):
        return {"function": value.__func__, "self": value.__self__}
    if isinstance(value, dict | list | tuple) and len(value) > _MAX_ENTRIES:
        return None
    if type(value) in (list, tuple):
        return {f"{_ITEM}{index}]": x for index, x in enumerate(value)}
    if isinstance(value, dict):
        attributes = {f".{name}": x for name, x in getattr(value, "__dict__", {}).items()}
        return {str(key): x for key, x in value.items()} | attributes if all(map(_is_plain_key, value)) else None
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    is_plain = type(value).__reduce_ex__ is object.__reduce_ex__ and type(value).__reduce__ is object.__reduce__
    is_plain = is_plain and type(value).__getstate__ is object.__getstate__ and type(value).__base__ is not None
    holds_items = isinstance(value, Iterable | type | types.FunctionType | types.ModuleType)
    return vars(value) if is_plain and not holds_items and hasattr(value, "__dict__") else None


def inventory(
    objects: Mapping[str, Any], packages: Collection[str] = (), skip: Iterable[Any] = (), logs: Collection[str] = ()
) -> Inventory:
    """Returns the inventory of the named `objects`, and of everything that their code refers to.

    Installed `packages` count as the user's code, and objects in `skip` are not read. `logs` are the paths of files
    that the code writes to. They count as `VARIES`, since such names often hold a time.
    """
    skipped = list(skip)
    reader, listed, found = Reader(packages, skipped, lists_all=True), set(map(id, skipped)), Inventory()

    def add(name: str, value: Any, depth: int = 0) -> None:
        entries = _entries(value) if depth < _MAX_DEPTH and id(value) not in listed else None
        text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
        if is_clock_reading(value) or has_timestamp(text) or os.path.normpath(text) in logs:
            found[name] = VARIES
        elif entries is None or len(entries) > _MAX_ENTRIES:
            found[name] = joined([reader(value)])
        else:
            entries = {key: x for key, x in entries.items() if key not in GENERATOR_ATTRIBUTES}
            is_gymnasiums = type(value).__module__.startswith("gymnasium.")  # its attributes differ between versions
            found[name] = joined([reader(type(value)), *(() if is_gymnasiums else entries)])
            for key, entry in entries.items():
                add(f"{name}/{key}", entry, depth + 1)

    for name, value in objects.items():
        add(name, value)
    owners: dict[str, list[int]] = {}
    for name, owner, value in reader.variables:  # reading a variable may append more
        if owner not in owners.setdefault(name, []):
            owners[name].append(owner)
            add(name + "'" * (len(owners[name]) - 1), value)  # two modules may have globals with the same name
    return found | {CODE: joined(sorted(reader.functions))}


def changed(old: Inventory, new: Inventory) -> list[str]:
    """Returns the names whose digests differ. An added or removed nested value shows only in its parent's digest."""

    def differs(name: str) -> bool:
        both = old.get(name), new.get(name)
        return both[0] != both[1] and VARIES not in both and not ("/" in name and None in both)

    def is_in_varying_list(name: str) -> bool:
        lists = [name[: item.start()] for item in re.finditer(re.escape(f"/{_ITEM}"), name)]
        return any(VARIES in (old.get(path), new.get(path)) for path in lists)

    return [name for name in old | new if differs(name) and not is_in_varying_list(name)]

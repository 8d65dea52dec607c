"""Converts users' objects to and from `package.module:name` strings."""

import functools
import importlib
import os
import re
import sys
from typing import Any

from jaxdqn.errors import InputError, bad_value

UNNAMED = "<python "
WITHOUT_GLOBALS = "code:"
"""The prefix of a digest that is incomplete, because the object's code refers to data in globals."""


def is_unnamed(value: object) -> bool:
    """Whether `value` is the placeholder that is stored for an object with no importable name."""
    return isinstance(value, str) and value.startswith(UNNAMED)


def is_reference(value: object) -> bool:
    """Whether `value` stands for a user's object, as a `module:name` string or as a placeholder."""
    return is_unnamed(value) or (isinstance(value, str) and bool(re.fullmatch(r"[\w.]+:[\w.]+", value)))


def import_from_here() -> None:
    """Adds the working directory to `sys.path`, which omits it when Python starts from an installed command."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def lookup(reference: Any) -> Any:
    """Imports the object that `package.module:name` names. A value that is not a string is returned unchanged."""
    if not isinstance(reference, str):
        return reference
    if is_unnamed(reference):
        raise InputError(
            f"{reference} was a Python object with no importable name. Give the result of `run` in place of its path, "
            "pass the object again (in `overrides`, under this key), or set this key to 'package.module:name'."
        )
    module, _, name = reference.partition(":")
    if not all(word.isidentifier() for word in f"{module}.{name}".split(".")):
        raise bad_value("", reference, "expected 'package.module:name'.")
    import_from_here()
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise bad_value("", reference, f"cannot be imported from here ({error}).") from error


def name_of(thing: Any) -> str:
    """Returns `package.module:name` if another process could import `thing`, and otherwise a stable placeholder."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    if name and module != "__main__" and getattr(sys.modules.get(module or ""), name, None) is thing:
        return f"{module}:{name}"
    if not name and type(thing).__repr__ is object.__repr__:
        name = f"{type(thing).__module__}:{type(thing).__qualname__}"
    text = re.sub(r"\x1b\[[\d;]*m|# attributes| at 0x\w+", "", name or repr(thing))
    return f"{UNNAMED}{' '.join(text.split())}>"

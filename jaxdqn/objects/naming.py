"""Users' own objects, to and from `package.module:name`."""

import functools
import importlib
import os
import re
import sys
from typing import Any

from jaxdqn.errors import InputError, bad_value

UNNAMED = "<python "
WITHOUT_GLOBALS = "code:"
"""Comes before the digest of an object whose code refers to data in globals, which the digest leaves out."""


def is_unnamed(value: object) -> bool:
    """Whether `value` is the record of an object that could not be named."""
    return isinstance(value, str) and value.startswith(UNNAMED)


def is_reference(value: object) -> bool:
    """Whether `value` stands for a user's object, by name or not."""
    return is_unnamed(value) or (isinstance(value, str) and bool(re.fullmatch(r"[\w.]+:[\w.]+", value)))


def import_from_here() -> None:
    """Makes the working directory importable, as it is not under an installed command."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def lookup(reference: Any) -> Any:
    """The object that `package.module:name` names. Anything but a string is already the object."""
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
    """`package.module:name` if another process could import `thing`, else a stable description."""
    module, name = getattr(thing, "__module__", None), getattr(thing, "__qualname__", None)
    if name and module != "__main__" and getattr(sys.modules.get(module or ""), name, None) is thing:
        return f"{module}:{name}"
    if not name and type(thing).__repr__ is object.__repr__:
        name = f"{type(thing).__module__}:{type(thing).__qualname__}"
    text = re.sub(r"\x1b\[[\d;]*m|# attributes| at 0x\w+", "", name or repr(thing))
    return f"{UNNAMED}{' '.join(text.split())}>"

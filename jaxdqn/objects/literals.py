"""Writes an environment's options as TOML or JSON data that reads back with the same types and keys.

What those formats cannot hold is written as `<value PYTHON>`, such as `<value (84, 84)>`. It is parsed, never run.
"""

import ast
import enum
import math
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np

from jaxdqn.errors import bad_value
from jaxdqn.objects.content import digest_of
from jaxdqn.objects.naming import UNNAMED, WITHOUT_GLOBALS, is_unnamed, lookup, name_of

PREFIX = "<value "
_MAX_ELEMENTS = 100_000  # a larger array is recorded by its digest, and must be passed again
_CALLS: dict[str, Any] = {
    "array": lambda items, dtype, shape: np.array(items, dtype).reshape(shape),
    "jax_array": lambda items, dtype, shape: jax.numpy.array(items, dtype).reshape(shape),
    "number": lambda value, dtype: np.dtype(dtype).type(value),
    "Path": Path,
    "named": lookup,
    "float": float,
    "set": set,
    "frozenset": frozenset,
    "range": range,
}


class _NoLiteral(Exception):
    pass


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        has_plain_keys = all(type(key) is str and key and "." not in key for key in value)
        is_table = [type(item) is dict or (type(item) is list and dict in map(type, item)) for item in value.values()]
        keeps_its_order = is_table == sorted(is_table)  # TOML writes tables last
        return bool(value) and has_plain_keys and keeps_its_order and all(map(_is_plain, value.values()))
    if type(value) is list:
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float) or (type(value) is str and not value.startswith(PREFIX))


def _python(value: Any) -> str:
    def listed(items: Any) -> str:
        return ", ".join(map(_python, items))

    kind = type(value)
    if isinstance(value, np.number | np.bool_):
        return f"number({_python(value.item())}, {value.dtype.name!r})"
    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or kind in (bool, int, float, str, bytes, range):
        return repr(value)
    if kind is list:
        return f"[{listed(value)}]"
    if kind is tuple:
        return f"({listed(value)}{',' * (len(value) == 1)})"
    if kind is dict:
        return "{" + ", ".join(f"{_python(key)}: {_python(item)}" for key, item in value.items()) + "}"
    if kind in (set, frozenset):
        return f"{kind.__name__}([{', '.join(sorted(map(_python, value)))}])"
    if isinstance(value, PurePath):
        return f"Path({str(value)!r})"
    is_array = kind is np.ndarray or (isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype))
    if is_array and value.dtype.kind in "biufU" and value.size <= _MAX_ELEMENTS:
        call = "array" if kind is np.ndarray else "jax_array"
        return f"{call}({_python(value.tolist())}, {str(value.dtype)!r}, {value.shape})"
    name = f"{name_of(kind)}.{value.name}" if isinstance(value, enum.Enum) else name_of(value)
    if is_unnamed(name):
        raise _NoLiteral
    return f"named({name!r})"


def write_if_possible(value: Any) -> Any:
    """Returns `value` as TOML or JSON data, or None if it could not be read back."""
    if value is None:
        return "none"
    if _is_plain(value) and value != "none":
        return value
    try:
        return f"{PREFIX}{_python(value)}>"
    except _NoLiteral:
        return None


def write(value: Any) -> Any:
    if (written := write_if_possible(value)) is not None:
        return written
    name, digest = getattr(value, "__name__", type(value).__name__), digest_of(value)
    return f"{UNNAMED}{name} {WITHOUT_GLOBALS * digest.uses_globals}{digest.value}>"


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return _CALLS[name](*map(_evaluate, arguments))
        case ast.List(elts=items):
            return list(map(_evaluate, items))
        case ast.Tuple(elts=items):
            return tuple(map(_evaluate, items))
        case ast.Dict(keys=keys, values=values):
            return {_evaluate(key): _evaluate(item) for key, item in zip(keys, values, strict=True) if key}
    return ast.literal_eval(node)


def _read_literals(value: Any) -> Any:
    if type(value) is dict:
        items = {key: _read_literals(item) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in value) else items
    if not (isinstance(value, str) and value.startswith(PREFIX)):
        return value
    try:
        return _evaluate(ast.parse(value[len(PREFIX) : -1], mode="eval").body)
    except (SyntaxError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise bad_value("", value, f"cannot be read ({error}).") from None


def read(value: Any) -> Any:
    return None if isinstance(value, str) and value == "none" else _read_literals(value)

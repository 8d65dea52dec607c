"""Digests of Python objects: their data, and the compiled code of the user's classes and functions.

Objects are read from memory, so classes defined in a notebook work too. Library code is hashed by its name only.
"""

import dis
import functools
import hashlib
import importlib.util
import io
import random
import sys
import sysconfig
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from jaxdqn.objects.clocks import is_clock_reading

_SIMPLE = (types.NoneType, bool, int, float, complex, str, bytes, types.EllipsisType)
_CODE = (type, types.FunctionType, types.ModuleType, property, functools.cached_property, classmethod, staticmethod)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen ")
GENERATOR_ATTRIBUTES = ("_np_random", "_np_random_seed")
"""The attributes that hold Gymnasium's random generator. It is reseeded before use, so digests ignore it."""


def joined(parts: Iterable[str]) -> str:
    return hashlib.sha256(";".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "-packages" in file


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType, *operations: str) -> frozenset[str]:
    """Returns the names that `code`, or a function nested in it, passes to the bytecode `operations`."""
    return frozenset(x.argval for x in _instructions(code) if x.opname in operations and x.argval)


def _public_names(module: types.ModuleType) -> frozenset[str]:
    """The names of a module's public members, except other modules. A script has none, since it holds the call too."""
    members = {} if module.__name__ == "__main__" else vars(module)
    return frozenset(name for name, x in members.items() if name[0] != "_" and not isinstance(x, types.ModuleType))


def _imports(code: types.CodeType, in_globals: Mapping[str, Any]) -> set[str]:
    """Returns the full names of what `code` imports. `from a import b` gives `a` and `a.b`, which may be a module."""
    found, constants = set(), [0, None]
    for instruction in _instructions(code):
        if instruction.opname == "IMPORT_NAME":
            level, members = constants[-2:]
            module = importlib.util.resolve_name("." * (level or 0) + instruction.argval, in_globals.get("__package__"))
            found |= {module, *(f"{module}.{member}" for member in cast(Any, members) or ())}
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(instruction.argval)
    return found


class Variable(NamedTuple):
    """Data that the user's code refers to by name: a global, a class attribute, or a closure variable."""

    name: str
    owner: int  # the id of the module's globals, the class or the function
    value: Any


class Reader:
    """Digests values that may share code. Data in globals is left out of the digests, and listed in `variables`."""

    def __init__(self, packages: Collection[str] = (), skip: Iterable[Any] = (), lists_all: bool = False) -> None:
        """Installed `packages` count as user code. `lists_all` treats class and closure data like data in globals."""
        self._packages, self._lists_all = tuple(f"{name}." for name in packages), lists_all
        shared = random._inst, np.random.mtrand._rand  # type: ignore[attr-defined]
        self._seen: dict[int, tuple[Any, str]] = {id(value): (value, "skipped") for value in (*skip, *shared)}
        self.variables: list[Variable] = []
        self.functions: set[str] = set()  # the digests of the user's functions found so far
        self.generators: list[Any] = []  # the `random.Random`s and NumPy bit generators found so far
        self.unread: list[Any] = []  # objects whose contents cannot be read, such as a database connection

    def __call__(self, value: Any) -> str:
        if type(value) in _SIMPLE:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            if isinstance(value, np.random.BitGenerator) or type(value) is random.Random:
                self.generators.append(value)
            try:
                parts = list(map(str, self._parts(value)))
            except Exception:  # inspecting an arbitrary object can raise any exception
                parts, is_log = [], isinstance(value, io.IOBase) and (value.closed or value.writable())
                self.unread += [] if is_log else [value]
            self._seen[id(value)] = value, joined([type(value).__name__, *parts])
        return self._seen[id(value)][1]

    def _is_own(self, module: str | None, file: str | None) -> bool:
        is_named = f"{module}.".startswith(self._packages) or module == "__main__"
        return is_named or (file is not None and not is_library_file(file))

    def _named(self, values: Mapping[str, Any], owner: Any, in_globals: Mapping[str, Any] = {}) -> list[str]:
        """Returns names and digests of `owner`'s `values` and of its globals, except those put in `variables`."""
        parts = []
        for name, value in sorted({**values, **in_globals}.items()):
            if isinstance(value, _CODE) or not (name in in_globals or self._lists_all):
                parts += [] if is_clock_reading(value) else [name, self(value)]
            elif name in in_globals:
                self.variables.append(Variable(name, id(owner.__globals__), value))
            else:
                self.variables.append(Variable(f"{owner.__qualname__}.{name}", id(owner), value))
        return parts

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), value.co_names, value.co_argcount, *map(self, value.co_consts)]
        if isinstance(value, types.ModuleType | types.BuiltinFunctionType):
            return [value.__name__]
        if isinstance(value, types.MethodType):
            return [self(value.__func__), self(value.__self__)]
        if isinstance(value, property):
            return [self(value.fget), self(value.fset)]
        if isinstance(value, functools.cached_property):
            return [self(value.func)]
        if isinstance(value, staticmethod | classmethod) or (callable(value) and hasattr(value, "__wrapped__")):
            return [self(value.__wrapped__)]
        return self._data(value)

    def _data(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            is_bulk = len(value) > 256 and set(map(type, value)) <= set(_SIMPLE)
            return [joined([repr(value)])] if is_bulk else list(map(self, value))
        if type(value) in (set, frozenset):
            return sorted(map(self, value))
        if type(value) in (dict, types.MappingProxyType):
            return [self(x) for pair in value.items() if pair[0] not in GENERATOR_ATTRIBUTES for x in pair]
        if type(value).__module__.startswith("pandas") and hasattr(value, "axes"):
            columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
            return [self(np.asarray(x)) for x in (*value.axes, *columns)]
        if type(value) is np.ndarray:
            items = self(value.tolist()) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
            return [value.dtype, value.shape, items]
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):  # JAX, PyTorch and the like
            return [self(np.asarray(value.detach() if hasattr(value, "detach") else value))]
        if isinstance(value, np.random.RandomState):
            return [self(value._bit_generator)]
        recipe = value.__reduce_ex__(4)  # how pickle would rebuild it
        if isinstance(recipe, str):
            return [recipe]
        return [self(type(value)), *map(self, recipe[:3]), *(self(list(items or ())) for items in recipe[3:5])]

    def _class(self, cls: type) -> list[Any]:
        module = sys.modules.get(cls.__module__)
        is_from_text = cls.__module__ == "builtins" and getattr(module, cls.__name__, None) is not cls
        has_methods = any(isinstance(item, types.FunctionType) for item in vars(cls).values())
        if not (
            self._is_own(cls.__module__, getattr(module, "__file__", None))
            or module is None
            or (is_from_text and has_methods)
        ):
            return [cls.__module__, cls.__qualname__]
        members = {
            name: item
            for name, item in vars(cls).items()
            if isinstance(item, types.FunctionType) or not (name.startswith("__") or name == "_abc_impl")
        }
        return [*map(self, cls.__bases__), *self._named(members, cls)]

    def _function(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        enclosed = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if not self._is_own(function.__module__, code.co_filename):
            return [function.__module__, function.__qualname__, *self._named(enclosed, function)]

        self.functions.add(self(code))
        used = _names(code, "LOAD_GLOBAL", "LOAD_NAME") & function.__globals__.keys()
        in_globals = {name: function.__globals__[name] for name in used}
        for name, module in (enclosed | in_globals).items():
            members = self._members(name, module, _names(code, "LOAD_ATTR", "LOAD_METHOD"))
            if self._lists_all and not members and isinstance(module, types.ModuleType):  # it is passed on whole
                members = self._members(name, module, _public_names(module))
            in_globals |= members
        defaults = [function.__defaults__, function.__kwdefaults__]
        if self._lists_all and any(defaults):
            by_position = {str(index): value for index, value in enumerate(function.__defaults__ or ())}
            enclosed, defaults = enclosed | {"defaults": by_position | (function.__kwdefaults__ or {})}, []
        named = [*map(self, defaults), *self._named(enclosed, function, in_globals)]
        imported = _imports(code, function.__globals__) if self._lists_all else _names(code, "IMPORT_NAME")
        return [self(code), *named, *map(self._imported, sorted(imported))]

    def _members(self, name: str, module: Any, attributes: frozenset[str]) -> dict[str, Any]:
        """Returns the members of a user's `module`, and of its submodules, whose names are in `attributes`."""
        if not isinstance(module, types.ModuleType) or not self._is_own(
            module.__name__, getattr(module, "__file__", None)
        ):
            return {}
        found = {}
        for attribute in attributes & vars(module).keys():
            found[f"{name}.{attribute}"] = item = vars(module)[attribute]
            found |= self._members(f"{name}.{attribute}", item, attributes - {attribute})
        return found

    def _imported(self, name: str) -> str:
        """Digests the file of a user's module that a function imports, since it may not be loaded yet."""
        package = importlib.util.find_spec(name.partition(".")[0])
        if not (package and self._is_own(None, package.origin if package.has_location else None)):
            return name
        parent = importlib.util.find_spec(name.rpartition(".")[0] or name)
        if "." in name and not (parent and parent.submodule_search_locations):  # a member of a module
            return name
        found = importlib.util.find_spec(name)
        return self(Path(found.origin).read_bytes()) if found and found.origin else name


class Digest(NamedTuple):
    value: str
    unread: list[Any]  # the nested objects whose contents cannot be read
    uses_globals: bool  # whether the object's code refers to data in globals, which `value` leaves out


def digest_of(value: Any) -> Digest:
    reader = Reader()
    return Digest(reader([value]), reader.unread, bool(reader.variables))


def generators_in(values: Iterable[Any], packages: Collection[str] = ()) -> tuple[Any, ...]:
    """Returns the random generators that `values` hold, or that their code refers to."""
    reader = Reader(packages)
    reader(list(values))
    for variable in reader.variables:  # reading a variable may append more
        reader(variable.value)
    return tuple(reader.generators)

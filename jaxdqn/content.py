"""A digest of what a Python object is and does: its data, and the user's own code with all that the code refers to.

It reads the objects in memory, so it sees a class in a notebook as well as one in a file. Libraries count by name.
"""

import functools
import hashlib
import importlib.util
import random
import sys
import sysconfig
import time
import types
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from jaxdqn import bytecode

_SIMPLE = (types.NoneType, bool, int, float, complex, str, bytes, types.EllipsisType)
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parent), "<frozen ")
_STARTED = psutil.Process().create_time()
_GENERATOR_ATTRIBUTES = ("_np_random", "_np_random_seed")  # Gymnasium's, which are seeded anew before any use


class Digest(NamedTuple):
    value: str
    is_whole: bool  # false if it met an object that keeps its contents to itself, such as a connection


def _joined(parts: Iterable[str]) -> str:
    return hashlib.sha256(";".join(parts).encode(errors="backslashreplace")).hexdigest()[:16]


def _is_clock_reading(value: Any) -> bool:
    """Such as a global `START = time.time()`. The process's start is known only to a second or so."""
    return type(value) is float and _STARTED - 2 <= value <= time.time()


class Survey(NamedTuple):
    """Of some code, and all that it refers to."""

    packages: Collection[str]
    changed: set[str]  # the names that it writes to
    read: set[str]  # those that it reads, other than to write to them or to check a count
    changing_values: list[Any]  # what stands under the names that are both
    generators: tuple[Any, ...]  # Python's generators and NumPy's bit generators


class Reader:
    """Digests of several values that share code.

    `packages` count as the user's although they are installed. Data under the names in `changing` is passed over.
    `tree` gets the parts of each digest, for `steady`.
    """

    def __init__(
        self,
        packages: Collection[str] = (),
        changing: Collection[str] = (),
        skip: Iterable[Any] = (),
        tree: dict[str, Any] | None = None,
    ) -> None:
        self._packages, self._changing = tuple(f"{name}." for name in packages), changing
        shared = random._inst, np.random.mtrand._rand  # type: ignore[attr-defined]
        self._seen: dict[int, tuple[Any, str]] = {id(value): (value, "skipped") for value in (*skip, *shared)}
        self._tree = {} if tree is None else tree
        self.uses: list[bytecode.Uses] = []  # of the user's functions read so far
        self.named: list[tuple[str, Any]] = []  # the globals and class attributes among what was read
        self.generators: list[Any] = []
        self.is_whole = True

    def __call__(self, value: Any) -> str:
        if type(value) in _SIMPLE:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "cycle"
            if isinstance(value, np.random.BitGenerator) or type(value) is random.Random:
                self.generators.append(value)
            try:
                parts = [type(value).__name__, *map(str, self._parts(value))]
            except Exception:  # an object may refuse to be looked into in any way it likes
                parts, self.is_whole = [type(value).__name__], False
            self._seen[id(value)] = value, _joined(parts)
            self._tree[self._seen[id(value)][1]] = parts
        return self._seen[id(value)][1]

    def _is_own(self, module: str | None, file: str | None) -> bool:
        if f"{module}.".startswith(self._packages) or module == "__main__":
            return True
        return file is not None and not (file.startswith(_LIBRARY_FOLDERS) or "-packages" in file)

    def _named(self, values: Mapping[str, Any]) -> list[str]:
        parts = []
        for name, value in sorted(values.items()):
            is_data = not (callable(value) or isinstance(value, types.ModuleType | property | classmethod))
            if is_data:
                self.named.append((name, value))
            if not ((is_data and name in self._changing) or _is_clock_reading(value)):
                parts += [name, self(value)]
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
            return [_joined([repr(value)])] if is_bulk else list(map(self, value))
        if type(value) in (set, frozenset):
            return sorted(map(self, value))
        if type(value) in (dict, types.MappingProxyType):
            return [self(x) for pair in value.items() if pair[0] not in _GENERATOR_ATTRIBUTES for x in pair]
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
        return [*map(self, cls.__bases__), *self._named(members)]

    def _function(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        enclosed = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
        if not self._is_own(function.__module__, code.co_filename):
            return [function.__module__, function.__qualname__, *self._named(enclosed)]
        uses = bytecode.uses_of(code)
        self.uses.append(uses)
        referred = enclosed | {name: function.__globals__[name] for name in uses.globals & function.__globals__.keys()}
        for name, module in list(referred.items()):
            referred |= self._members(name, module, uses.attributes)
        defaults = self(function.__defaults__), self(function.__kwdefaults__)
        return [self(code), *defaults, *self._named(referred), *map(self._imported, sorted(uses.imports))]

    def _members(self, name: str, module: Any, attributes: set[str]) -> dict[str, Any]:
        """What code that has these `attributes` in it can reach through a module of the user's."""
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
        """A module that a function imports as it runs may not be loaded yet, so its file counts."""
        package = importlib.util.find_spec(name.partition(".")[0])
        if not (package and self._is_own(None, package.origin if package.has_location else None)):
            return name
        found = importlib.util.find_spec(name)
        return self(Path(found.origin).read_bytes()) if found and found.origin else name


def survey(values: Iterable[Any], packages: Collection[str] = ()) -> Survey:
    reader = Reader(packages)
    reader(list(values))
    uses = bytecode.merged(reader.uses)
    changed, read = uses.changed, uses.read | (uses.compared - uses.counted)
    changing = [(name, value) for name, value in reader.named if name in changed and name in read]
    return Survey(packages, changed, read, changing, tuple(reader.generators))


def steady(first: str, second: str, tree: Mapping[str, Any]) -> str:
    """A digest of what two values have in common, however deep their differences lie."""

    @functools.cache
    def common(a: str, b: str) -> str:
        if a == b:
            return a
        is_alike = a in tree and b in tree and len(tree[a]) == len(tree[b])
        return _joined(map(common, tree[a], tree[b])) if is_alike else "unsteady"

    return common(first, second)


def digest_of(value: Any) -> Digest:
    """What its code only ever writes to, such as a log or a count of steps, is no part of what it is."""
    found = survey([value])
    reader = Reader(changing=found.changed - found.read)
    return Digest(reader([value]), reader.is_whole)

"""`Part`: the immutable, validated pytree that every setting lives in.

The same objects serve the config file, the command line and Python. Float fields are pytree leaves,
so a sweep over them compiles once; other fields are static unless marked `TRACED`.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import numpy as np
import pydantic

from jaxdqn.errors import InputError, bad_value, suggest, under
from jaxdqn.objects import literals
from jaxdqn.objects.dotted import flatten, nest
from jaxdqn.objects.naming import is_unnamed, lookup, name_of
from jaxdqn.settings.hints import (
    EXACT,
    FOLLOWS_WIDTH,
    Setting,
    is_relative,
    read_settings,
    relative_number,
)

P = TypeVar("P", bound="Part")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fixed:
    """Keeps one entry of a traced table static."""

    value: Any


@jax.tree_util.register_static
class Auto:
    """A placeholder for a part that is chosen once the environment is known, with the changes to apply to it."""

    def __init__(self, changes: Mapping[str, Any] | None = None) -> None:
        self.changes = dict(changes or {})

    def __repr__(self) -> str:
        return "auto"


AUTO: Any = Auto()


def settle(value: P | Auto, chosen: P) -> P:
    """Returns `value`, or if that is `Auto`, `chosen` with the `Auto`'s changes applied."""
    return chosen.update(value.changes) if isinstance(value, Auto) else value


class _Statics(dict):
    """A part's static fields, hashable so that they can sit in a tree's structure."""

    # Equality ignores these two.
    given: frozenset[str]  # the fields that were set
    children: dict[str, Any]  # the other fields that hold leaves, to tell later whether a leaf was replaced

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and _are_equal(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _are_equal(a: dict[str, Any], b: dict[str, Any]) -> bool:
    try:
        return dict.__eq__(a, b)
    except (ValueError, TypeError):  # two distinct arrays or tables, somewhere within
        return False


def have_same_leaves(a: Any, b: Any) -> bool:
    """Whether the two trees hold the very same objects."""
    return list(map(id, jax.tree.leaves(a))) == list(map(id, jax.tree.leaves(b)))


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Part:
    """Base of all settings. Subclass it with annotated fields, as you would write a dataclass."""

    __slots__ = ("__dict__", "_given")  # the names that were set, as opposed to left at their defaults

    kind: ClassVar[str | None] = None
    kinds: ClassVar[dict[str, type[Any]]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls.kind = kind
        if Part in cls.__bases__:
            cls.kinds = {}
        if kind:
            cls.kinds[kind] = cls
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __init__(self, **given: Any) -> None:
        self._fill(_defaults(type(self)), given)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Builds a part from the defaults and `settings`. Keys may be dotted paths."""
        new = object.__new__(cls)
        new._fill(_defaults(cls), _read_exact(cls, nest(settings)))
        return new

    def _fill(self, values: dict[str, Any], changes: Mapping[str, Any], given: Iterable[str] = ()) -> None:
        known = fields(type(self))
        for name, value in changes.items():
            if name not in known:
                raise bad_value(name, value, f"unknown setting. {self._suggest(name, values)}")
            with under(name):
                values[name] = _convert(known[name], value, values.get(name))
        for name in known.keys() - values.keys():
            raise InputError("needs a value.", name)
        self.__dict__.update({name: values[name] for name in known})
        object.__setattr__(self, "_given", frozenset({*given, *changes}))

    def given(self) -> dict[str, Any]:
        """The settings that were set, as opposed to left at their defaults."""
        return {name: value for name, value in vars(self).items() if name in self._given}  # type: ignore[attr-defined]

    def __copy__(self) -> Self:
        return self.update({})

    def __reduce__(self) -> Any:
        return functools.partial(type(self), **self.given()), ()

    def _suggest(self, name: str, values: dict[str, Any]) -> str:
        for path in flatten(to_table(values)):
            if path.endswith(f".{name}"):
                return f"Did you mean {path!r}?"
        for kind, other in self.kinds.items():
            if name in fields(other):
                return f"It belongs to kind {kind!r}; this is {self.kind or type(self).__name__!r}."
        return suggest(name, fields(type(self)))

    def update(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes` made. Keys may be dotted paths, as in `{"agent.lr": 1e-3}`."""
        new = object.__new__(type(self))
        new._fill(dict(vars(self)), _read_exact(type(self), nest(changes)), self.given())
        return new

    def replace(self, **changes: Any) -> Self:
        return self.update(changes)

    def resolve(self, horizon: int) -> Self:
        """A copy in which each percentage of `horizon` is a number of environment steps, at every depth.

        A subclass may override this to choose automatic settings or check values, and must call `super().resolve`.
        """
        return resolve_fields(self, horizon)

    @classmethod
    def adopt(cls, thing: Any) -> "Part":
        """Wraps another kind of object, such as a Flax module, as a part. Raises unless a subclass overrides it."""
        raise bad_value("", thing, f"expected a {cls.__name__} or a table of its settings.")

    def _flatten(self) -> tuple[list[tuple[Any, Any]], Any]:
        children, statics = {}, _Statics()
        statics.given = self._given  # type: ignore[attr-defined]
        for name, field in fields(type(self)).items():
            value = getattr(self, name)
            if field.family or field.entries or (field.traced and not isinstance(value, str)):
                children[name] = value
            else:
                statics[name] = value
        statics.children = {name: child for name, child in children.items() if name not in statics.given}
        return [(jax.tree_util.GetAttrKey(k), v) for k, v in children.items()], (tuple(children), statics)

    @classmethod
    def _unflatten(cls, structure: Any, children: Any) -> Self:
        names, statics = structure
        new, values = object.__new__(cls), {**statics, **dict(zip(names, children, strict=True))}
        new.__dict__.update({name: values[name] for name in fields(cls)})
        replaced = {name for name, child in statics.children.items() if not have_same_leaves(child, values[name])}
        object.__setattr__(new, "_given", statics.given | replaced)
        return new

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"settings are immutable; use .replace({name}=...)")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _are_equal(vars(other), vars(self))

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


@functools.cache
def _fields(cls: type) -> dict[str, Setting]:
    return read_settings(cls, Part)


fields: Callable[[type], dict[str, Setting]] = _fields
"""The settings that a subclass of `Part` declares, by name."""


def walk(part: Part, prefix: str = "") -> Iterator[tuple[str, Setting, Any]]:
    """The dotted key, the declaration and the value of each setting under `part` that is not itself a part."""
    for name, field in fields(type(part)).items():
        value = getattr(part, name)
        if isinstance(value, Part):
            yield from walk(value, f"{prefix}{name}.")
        elif field.entries:
            for label, entry in value.items():
                yield from walk(entry, f"{prefix}{name}.{label}.")
        else:
            yield prefix + name, field, value


def resolve_fields(part: P, horizon: int, leave: Collection[str] = ()) -> P:
    """`Part.resolve`, except for the fields named in `leave`."""

    def resolved(value: Any, takes_percent: bool) -> Any:
        if isinstance(value, Part):
            return value.resolve(horizon)
        if takes_percent and isinstance(value, str) and value.endswith("%"):
            return max(1, round(float(value[:-1]) * horizon / 100))
        if type(value) not in (dict, list, tuple):
            return value
        items = value if isinstance(value, dict) else dict(enumerate(value))
        new = {}
        for label, item in items.items():
            with under(str(label)):
                new[label] = resolved(item, takes_percent)
        if all(new[label] is item for label, item in items.items()):
            return value
        return new if isinstance(value, dict) else type(value)(new.values())

    changes: dict[str, Any] = {}
    for name, field in fields(type(part)).items():
        if name not in leave and EXACT not in field.types:
            with under(name):
                changes[name] = resolved(getattr(part, name), field.takes_percent)
    changes = {name: value for name, value in changes.items() if value is not getattr(part, name)}
    return part.update(changes) if changes else part


def _defaults(cls: type[Part]) -> dict[str, Any]:
    """The defaults, converted like given values: `weight: float = 0` is a float, `rate: Schedule = 1` a schedule."""
    defaults = {}
    for name, field in fields(cls).items():
        if hasattr(cls, name):
            value = getattr(cls, name)
            if field.family and not isinstance(value, Part | Auto | None):
                with under(name):
                    value = _build(field.family, value, field.family(), may_be_auto=True)
            elif isinstance(value, int | np.number) and float in field.types and int not in field.types:
                value = float(value)
            defaults[name] = value
    return defaults


def _read_exact(cls: type, changes: dict[str, Any]) -> dict[str, Any]:
    for name, field in fields(cls).items():
        if EXACT in field.types and isinstance(changes.get(name), dict):
            with under(name):
                changes[name] = {key: literals.read(value) for key, value in changes[name].items()}
    return changes


def _convert(field: Setting, value: Any, current: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return field.family.adopt(value) if field.family else value
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if field.family:
        return _build(field.family, value, current, may_be_auto=isinstance(current, Auto) or Auto in field.types)
    if field.entries:
        return _build_entries(field.entries, value, current or {})
    if is_relative(value) and FOLLOWS_WIDTH in field.types:
        return f"~{_convert(field, relative_number(value), current)}"
    if isinstance(value, str) and value.lower() == "none" and type(None) in field.types:
        return None
    if isinstance(value, dict) and isinstance(current, dict):
        off = {name: None for name, v in value.items() if isinstance(v, str) and v == "none"}
        value = {**current, **value, **({} if EXACT in field.types else off)}
    if isinstance(value, bool) and field.types & {int, float} and bool not in field.types:
        raise bad_value("", value, "expected a number.")
    try:
        return field.adapter.validate_python(value)
    except pydantic.ValidationError as error:
        reasons = (re.sub(r"^String should match.*", "give a share such as '20%'", e["msg"]) for e in error.errors())
        reason = ", or ".join(dict.fromkeys(r[0].lower() + r[1:] for r in reasons))
        raise bad_value("", value, f"{reason}.") from None


def _build_entries(family: type[Part], changes: Any, current: Mapping[str, Part]) -> dict[str, Part]:
    """A table of parts by name: `current`, with `changes` made to it."""
    if not (isinstance(changes, Mapping) and all(str(name).isidentifier() for name in changes)):
        raise bad_value("", changes, f"expected a table from plain names to {family.__name__}s.")
    entries = dict(current)
    for name, value in changes.items():
        with under(name):
            entries[name] = _build(family, value, entries.get(name, family()), may_be_auto=False)
    return dict(sorted(entries.items()))  # in the order that JAX gives them back


def _build(family: type[Part], value: Any, current: Any, may_be_auto: bool) -> Any:
    """The part that `value` describes: an instance, the name of a kind, or changes to `current`."""
    if isinstance(value, family | Auto):
        return value
    changes = dict(value) if isinstance(value, Mapping) else {"kind": value}
    if "kind" not in changes:
        return Auto(nest(changes, current.changes)) if isinstance(current, Auto) else current.update(changes)
    named = changes.pop("kind")
    if isinstance(named, str) and named == "auto" and may_be_auto:
        return Auto(changes)
    if isinstance(named, str) and family.kinds and ":" not in named and not is_unnamed(named):
        if named.lower() not in family.kinds:
            raise bad_value("", named, f"unknown kind. {suggest(named, family.kinds)}")
        named = family.kinds[named.lower()]
    cls = lookup(named) if family.kinds else named
    if not (isinstance(cls, type) and issubclass(cls, family)):
        return (named if isinstance(named, family) else family.adopt(named)).update(changes)
    if type(current) is cls:
        return current.update(changes)
    # A change of kind keeps what was set on the old kind, where the new one has it too.
    if isinstance(current, Auto):
        return cls(**nest(changes, current.changes))
    kept = {name: value for name, value in current.given().items() if name in fields(cls)}
    return cls(**nest(changes, kept))


def to_table(value: Any, only_given: bool = False, exact: bool = True) -> Any:
    """`value` as plain TOML or JSON data, which `update` reads back. `only_given` leaves defaults out.

    Without `exact`, `EXACT` tables lose their values' types, as they do in a directory's name and in format 1.
    """
    if isinstance(value, Part):
        table: dict[str, Any] = {"kind": value.kind or name_of(type(value))} if value.kinds else {}
        for name, item in (value.given() if only_given else vars(value)).items():
            is_exact = exact and EXACT in fields(type(value))[name].types
            table[name] = (
                {k: literals.write(v) for k, v in item.items()} if is_exact else to_table(item, only_given, exact)
            )
        return table
    if isinstance(value, Auto):
        return {"kind": "auto", **to_table(value.changes)}
    if isinstance(value, Fixed):
        return to_table(value.value)
    if isinstance(value, Mapping):
        return {name: to_table(item, only_given, exact) for name, item in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [to_table(item) for item in value]
    if value is None:
        return "none"
    return value if isinstance(value, str | int | float) else name_of(value)

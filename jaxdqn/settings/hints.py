"""The types and markers that settings are annotated with, and how a class's annotations are read."""

import dataclasses
import functools
import numbers
import types
import typing
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

import pydantic
from pydantic import Field

from jaxdqn.errors import bad_value

TRACED = "traced"
"""Marks a setting as a pytree leaf, so that a sweep over it compiles once. Floats are traced unless `STATIC`."""
STATIC = "static"
EXACT = "exact"
"""Marks a table whose values go to the user's code, and so must be stored with their types. See `objects.literals`."""
FOLLOWS_WIDTH = "follows width"
"""Marks a number that may be given as "~128": 128 at the tuned number of environments. See `width`."""
SHARE_OF_RUN = "share of run"
"""Marks a setting that takes a percentage, which `Part.resolve` turns into environment steps."""
TRAINING_ONLY = "training only"
"""Marks a setting of a `Model` that affects only initial weights or training, and not a trained policy's values."""
ACCURACY_ONLY = "accuracy only"
"""Marks a setting of a `Model` that affects only how accurately a trained policy's values are computed."""

Count = Annotated[int, Field(ge=1, lt=2**31)]
Steps = Annotated[int, Field(ge=1, le=2**60)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Widths = Annotated[
    tuple[Count, ...], Field(max_length=256), pydantic.BeforeValidator(lambda v: [v] if isinstance(v, int) else v)
]
Automatic = Literal["auto"]
AUTOMATIC: Any = "auto"

Percent = Annotated[str, Field(pattern=r"^(\d*[1-9]\d*(\.\d+)?|0*\.\d*[1-9]\d*) ?%$"), SHARE_OF_RUN]
Duration = Steps | Percent
"""Environment steps, or a share of the run's `horizon` such as "20%"."""

if TYPE_CHECKING:
    T = TypeVar("T")
    OrAuto = Annotated[T, ""]
    ByWidth = Annotated[T, ""]
else:

    class OrAuto:
        """`OrAuto[Count]` is a count or "auto". `resolve` replaces "auto", so later code sees only a number."""

        def __class_getitem__(cls, hint: Any) -> Any:
            return hint | Automatic

    class ByWidth:
        """`ByWidth[Count]` is an `OrAuto[Count]` that follows the number of environments, and also takes "~128"."""

        def __class_getitem__(cls, hint: Any) -> Any:
            return Annotated[hint | Automatic, FOLLOWS_WIDTH]


def is_whole_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0


def multiple_of(unit: Any, setting: Any, default: float) -> Any:
    """`setting`, or `default` times `unit` where it was left automatic."""
    return default * unit if isinstance(setting, str) else setting


def is_relative(value: Any) -> bool:
    """Whether `value` is a number stated relative to the width, as in "~128"."""
    return isinstance(value, str) and value.startswith("~")


def relative_number(value: str) -> int | float:
    try:
        number = float(value[1:])
    except ValueError:
        raise bad_value("", value, "expected a number after the ~, as in '~128'.") from None
    return int(number) if number.is_integer() else number


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the annotation of one field of a `Part` says."""

    hint: Any
    family: Any  # the class of `Part` that the field holds, or None
    entries: Any  # the class of `Part` that a `dict[str, ...]` field holds, or None
    traced: bool
    types: frozenset[Any]  # the types and markers in the hint
    takes_percent: bool  # whether the field, or an item in it, may be a share of the run

    @functools.cached_property
    def adapter(self) -> pydantic.TypeAdapter:
        config = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
        return pydantic.TypeAdapter(self.hint, config=config)


def _members(hint: Any, containers: tuple[type, ...] = ()) -> Iterator[Any]:
    """The types and markers in a hint, through unions, `Annotated` and the items of `containers`."""
    if typing.get_origin(hint) in (Annotated, typing.Union, types.UnionType, *containers):
        for argument in typing.get_args(hint):
            yield from _members(argument, containers)
    elif isinstance(hint, type | str):
        yield hint


def read_settings(cls: type, base: type) -> dict[str, Setting]:
    """The annotated fields of `cls`, by name. A subclass of `base` in an annotation is that field's `family`."""

    def family_among(hints: Iterable[Any]) -> Any:
        return next((hint for hint in hints if isinstance(hint, type) and issubclass(hint, base)), None)

    found = {}
    for name, hint in typing.get_type_hints(cls, include_extras=True).items():
        if typing.get_origin(hint) is not ClassVar:
            members = frozenset(_members(hint))
            entries = family_among(typing.get_args(hint)) if typing.get_origin(hint) is dict else None
            traced = TRACED in members or (float in members and STATIC not in members)
            takes_percent = SHARE_OF_RUN in _members(hint, containers=(dict, list, tuple))
            found[name] = Setting(hint, family_among(members), entries, traced, members, takes_percent)
    return found

"""Puts the user's objects back into stored settings: rebuilt where possible, and otherwise passed in again."""

from collections.abc import Mapping
from typing import Any

from jaxdqn.agents import Agent
from jaxdqn.agents.model import Model
from jaxdqn.errors import InputError, under
from jaxdqn.networks import recipes
from jaxdqn.objects.dotted import flatten, nest
from jaxdqn.objects.naming import is_reference, is_unnamed
from jaxdqn.settings import Part, fields, to_table
from jaxdqn.store.manifest import StoredPoint

Overrides = Mapping[str, Any] | None

_FAMILIES: dict[str, type[Part]] = {"agent.kind": Agent} | {
    f"agent.{name}.kind": field.family for name, field in fields(Model).items() if field.family
}


def _is_user_code(key: str, saved: Any) -> bool:
    """Whether the saved value stands for code of the user's, which may have to be passed again."""
    if key not in _FAMILIES:
        return is_reference(saved)
    registered = _FAMILIES[key].kinds.get(saved)
    return registered is None or not registered.__module__.startswith("jaxdqn.")


def _user_code_in(key: str, part: Part, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The user's classes and objects in `part`, by dotted key. Its other given settings must match the saved ones."""
    code: dict[str, Any] = {f"{key}.kind": type(part)} if f"{key}.kind" in saved else {}
    for name, value in vars(part).items():
        inner = f"{key}.{name}"
        if f"{inner}.kind" in _FAMILIES and isinstance(value, Part) and name in part.given():
            code |= _user_code_in(inner, value, saved)
        elif is_reference(saved.get(inner)):
            code[inner] = value
        elif inner in saved and name in part.given() and to_table(value) not in (saved[inner], "auto"):
            raise InputError(f"was {saved[inner]!r} in training, and cannot be changed in a saved policy.", inner)
    return code


def _objects_from_overrides(overrides: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The user's objects in `overrides`, by the dotted key that each fills. Any other override is refused."""
    code: dict[str, Any] = {}
    for key, value in overrides.items():
        places = [f"{key}.kind"] if isinstance(value, Part) else [f"{key}.module", f"{key}.kind", key]
        holds_code = any(_is_user_code(k, v) for k, v in saved.items() if k.startswith(f"{key}."))
        place = next((place for place in places if place in saved and _is_user_code(place, saved[place])), None)
        if isinstance(value, Part) and holds_code:
            code |= _user_code_in(key.removesuffix(".kind"), value, saved)
        elif place:
            code[place] = value
        else:
            raise InputError(
                "cannot be changed in a saved policy or run. Only your own objects can be passed again.",
                key,
            )
    return code


def unnamed_objects(settings: Part | Mapping[str, Any], stored: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The objects in `settings` that the `stored` table describes but cannot import, by dotted key."""
    live: Mapping[str, Any] = vars(settings) | {"kind": type(settings)} if isinstance(settings, Part) else settings
    found = {}
    for name in stored.keys() & live.keys():
        if is_unnamed(stored[name]):
            found[prefix + name] = live[name]
        elif isinstance(stored[name], Mapping) and isinstance(live[name], Part | Mapping):
            found |= unnamed_objects(live[name], stored[name], f"{prefix}{name}.")
    return found


def with_objects(table: Mapping[str, Any], point: StoredPoint, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored settings `table`, with objects from the dotted `overrides`, this process, or recipes."""
    saved = flatten(table)
    at_hand = {key: thing for key, thing in point.objects.items() if key in saved}
    objects = at_hand | _objects_from_overrides(overrides, saved)
    for key in (point.recipes.keys() & saved.keys()) - objects.keys():
        with under(key.removesuffix(".module")):
            objects[key] = recipes.read(point.recipes[key])
    return nest(objects, table)

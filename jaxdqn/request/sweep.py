"""Sweeps, as lists of points. A point maps dotted keys to values."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from jaxdqn.errors import InputError, bad_value
from jaxdqn.objects import literals
from jaxdqn.objects.dotted import flatten, is_under
from jaxdqn.settings import Part, to_table

MAX_RUNS = 100_000

Point = dict[str, Any]
Sweep = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""A grid (each key to its values), or an explicit list of points."""


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Point:
    """Flattens nested tables to dotted keys. A key that already has a dot keeps a table as its value."""
    flat = {}
    for name, value in table.items():
        if isinstance(value, Mapping) and "." not in name:
            flat.update(_dotted(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def _grid(axes: Mapping[str, Any]) -> list[Point]:
    lists = {}
    for key, values in axes.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        lists[key] = list(itertools.islice(values, MAX_RUNS + 1)) if is_list else []
        if not lists[key]:
            raise bad_value(f"sweep.{key}", values, "expected a list of one or more values.")
    if (size := math.prod(map(len, lists.values()))) > MAX_RUNS:
        raise InputError(f"has {size:,} settings or more, over the limit of {MAX_RUNS:,} runs.", "sweep")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _points(sweep: Any) -> list[Point]:
    if isinstance(sweep, Mapping):
        return _grid(_dotted(sweep))
    if not (isinstance(sweep, list | tuple) and sweep and all(isinstance(point, Mapping) for point in sweep)):
        raise bad_value("sweep", sweep, "expected a table of lists, or a list of one or more tables.")
    return [_dotted(point) for point in sweep]


def expand(from_file: Any, given: Sweep | None, overridden: Collection[str]) -> list[Point]:
    """Crosses the points of `given` with the file's sweep over other keys. A `given` list replaces the file's sweep."""
    inner = _points({} if given is None else given)
    swept = {key for point in inner for key in point}
    within = {key for point in inner for key in flatten(point)}
    whole = {key for point in inner for key, value in point.items() if isinstance(value, Part)}
    if both := sorted(key for key in overridden if key in swept | within or is_under(key, whole)):
        raise InputError("is both set and swept. Keep one.", both[0])
    outer: list[Point] = []
    for point in _points({} if from_file is None or isinstance(given, list | tuple) else from_file):
        outer.append({key: value for key, value in point.items() if key not in swept and key not in overridden})
    outer = list({repr(point): point for point in outer}.values())
    return [{**a, **b} for a, b in itertools.islice(itertools.product(outer, inner), MAX_RUNS + 1)]


def point_table(point: Point) -> dict[str, Any]:
    """Returns `point` as plain data, in which an environment's options keep their types."""

    def stored(key: str, value: Any) -> Any:
        if key.startswith("env.options."):
            return literals.write(literals.read(value))
        if key in ("env", "env.options") and isinstance(value, Mapping):
            return {name: stored(f"{key}.{name}", item) for name, item in value.items()}
        return to_table(value)

    return {key: stored(key, value) for key, value in point.items()}


def to_sweep(points: list[Point]) -> Any:
    """Returns the config's `sweep` entry that expands to `points`: a grid if they form one, and otherwise a list."""
    axes = {key: list({repr(p.get(key)): p.get(key) for p in points}.values()) for key in points[0]}
    return axes if math.prod(map(len, axes.values())) == len(points) and _grid(axes) == points else points

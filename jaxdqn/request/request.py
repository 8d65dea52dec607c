"""Builds a `Request` from a config or a `Trainer`, and the arguments given with it."""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.identity.tables import FREE_KEYS
from jaxdqn.objects.dotted import check_depth, flatten, is_under
from jaxdqn.objects.naming import is_unnamed, lookup
from jaxdqn.request.config import read_config
from jaxdqn.request.experiment import Experiment, experiment_class
from jaxdqn.request.sweep import MAX_RUNS, Point, Sweep, expand
from jaxdqn.settings import is_whole_number, to_table
from jaxdqn.training.trainer import Trainer

Config = Trainer | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    base: Experiment
    seeds: list[int]
    points: list[Point]

    @functools.cached_property
    def keys(self) -> list[str]:
        """The swept keys."""
        return list(dict.fromkeys(key for point in self.points for key in point))


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One seed of one point of the sweep."""

    number: int
    seed: int
    settings: Experiment  # resolved


def _seeds(seeds: Any) -> list[int]:
    listed = range(int(seeds)) if is_whole_number(seeds) else seeds if isinstance(seeds, Iterable) else []
    listed = list(itertools.islice(listed, MAX_RUNS + 1))
    if len(listed) > MAX_RUNS:
        raise InputError(f"an experiment has at most {MAX_RUNS:,} runs.", "seeds")
    if not listed or not all(is_whole_number(seed) and 0 <= seed < 2**32 for seed in listed):
        raise bad_value("seeds", seeds, "expected a count of 1 or more, or a list of seeds from 0 to 2^32 - 1.")
    return list(dict.fromkeys(map(int, listed)))


def experiment_of(table: Mapping[str, Any]) -> Experiment:
    named = table.get("trainer", Trainer)
    if is_unnamed(named):
        raise bad_value("trainer", named, "had no importable name. Run its script, or give 'package.module:name'.")
    with under("trainer"):
        trainer = lookup(named)
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise bad_value("trainer", named, "expected the 'package.module:name' of a subclass of Trainer.")
    settings = {key: value for key, value in table.items() if key not in ("seeds", "sweep", "trainer")}
    return experiment_class(trainer).of(settings)  # type: ignore[arg-type]


def _table_of(trainer: Trainer) -> dict[str, Any]:
    """Returns the settings that the user set, or whose default a subclass has changed."""
    own = {key: x for key, x in vars(trainer).items() if x is not getattr(Trainer, key, ...)}
    return own | trainer.given() | {"trainer": type(trainer)}


def make_request(
    config: Config,
    overrides: Mapping[str, Any],
    seeds: int | Iterable[int] | None = None,
    sweep: Sweep | None = None,
) -> Request:
    """Arguments win over the file. A grid extends the file's grid, and an override removes its key from it."""
    if isinstance(config, Trainer):
        name, table = "", dict[str, Any]()
    elif isinstance(config, str | os.PathLike):
        name, table = read_config(config)
    else:
        raise InputError(f"expected a Trainer, a TOML file or a preset's name, not {config!r}.")
    check_depth([table, overrides, sweep])

    changes = dict(overrides)
    listed = changes.pop("seeds", table.get("seeds", 1))
    settings = _table_of(config) if isinstance(config, Trainer) else table
    base = experiment_of(settings).update(changes)
    chosen = _seeds(listed if seeds is None else seeds)
    points = expand(table.get("sweep"), sweep, {*changes, *flatten(changes)})
    if len(chosen) * len(points) > MAX_RUNS:
        raise InputError(f"{len(points):,} settings × {len(chosen):,} seeds is over the limit of {MAX_RUNS:,} runs.")

    name = re.sub(r"[^\w.-]+", "-", name or str(to_table(base.env.id))).strip("-.")[:40]
    request = Request(name, base, chosen, points)
    for key in request.keys:
        if is_under(key, FREE_KEYS):
            raise InputError("changes no result, so it cannot be swept. Set it once.", key)
    return request

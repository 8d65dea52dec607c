"""What was asked for: settings, seeds and a sweep, from a file, a preset or Python."""

import dataclasses
import numbers
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from jaxdqn.errors import InputError, bad_value, suggest
from jaxdqn.request.identity import FREE_KEYS
from jaxdqn.request.presets import presets
from jaxdqn.request.sweep import MAX_RUNS, Point, Sweep, expand
from jaxdqn.settings import STATIC, Count, Part, Percent, flatten, in_steps, to_table
from jaxdqn.trainer import Trainer


class Log(Part):
    every_steps: Count | Percent = "2%"
    """Environment steps between rows of metrics.csv."""


class Checkpoint(Part):
    seconds: Annotated[float, Field(ge=0), STATIC] = 300.0
    """The time between checkpoints."""
    keep: Count = 2
    """How many to keep of each run."""


class StartFrom(Part):
    dir: Annotated[str | None, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)] = None
    """Start from the weights of a policy in this run directory."""
    run: Annotated[int, Field(ge=0)] | None = None
    """Which of its runs. By default its only one, or the only one with the same seed."""


class Experiment(Trainer):
    """A `Trainer`, and the settings of the program around it."""

    name: str = ""
    """What reports call this setting, in place of its swept values."""
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()
    start_from: StartFrom = StartFrom()
    memory_gb: Annotated[float | None, Field(gt=0), STATIC] = None
    """The memory that each device may use. By default, what it has."""

    def resolve(self) -> Self:
        resolved = super().resolve()
        return resolved.update({"log.every_steps": in_steps(self.log.every_steps, int(resolved.horizon))})


@dataclasses.dataclass(frozen=True)
class Request:
    name: str
    base: Experiment
    seeds: list[int]
    points: list[Point]

    @property
    def keys(self) -> list[str]:
        """The swept keys."""
        return list(dict.fromkeys(key for point in self.points for key in point))


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    number: int
    seed: int
    settings: Experiment  # resolved


def read_config(config: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    """The name and the contents of a TOML file or a preset."""
    path = Path(config).expanduser()
    if not path.is_file():
        if str(config) not in presets():
            hint = f"Use {path / 'config.toml'}." if (path / "config.toml").exists() else suggest(config, presets())
            raise InputError(f"{str(config)!r} is neither a file nor a preset. {hint}")
        path = presets()[str(config)]
    try:
        return path.stem, tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, OSError) as error:
        raise InputError(f"{path} cannot be read as TOML: {error}") from None


def _seeds(seeds: Any) -> list[int]:
    def whole(value: Any) -> bool:
        return isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0

    if whole(seeds) and seeds > MAX_RUNS:
        raise bad_value("seeds", seeds, f"an experiment has at most {MAX_RUNS:,} runs.")
    listed = range(int(seeds)) if whole(seeds) else list(seeds) if isinstance(seeds, Iterable) else []
    if not listed or not all(whole(seed) and 0 <= seed < 2**32 for seed in listed):
        raise bad_value("seeds", seeds, "expected a count of 1 or more, or a list of seeds from 0 to 2^32 - 1.")
    return list(dict.fromkeys(map(int, listed)))


def make_request(
    config: Trainer | str | os.PathLike[str],
    overrides: Mapping[str, Any],
    seeds: int | Iterable[int] | None = None,
    sweep: Sweep | None = None,
) -> Request:
    """Arguments win over the file. A grid adds to the file's grid, and an override takes its key out of it."""
    table: dict[str, Any] = {}
    if isinstance(config, Trainer):
        name, base = "", Experiment(**vars(config))
    elif isinstance(config, str | os.PathLike):
        name, table = read_config(config)
        settings = {key: value for key, value in table.items() if key not in ("seeds", "sweep")}
        base = Experiment().update(settings)
    else:
        raise InputError(f"expected a Trainer, a TOML file or a preset's name, not {config!r}.")
    changes = dict(overrides)
    listed = changes.pop("seeds", table.get("seeds", 1))
    base = base.update(changes)
    chosen = _seeds(listed if seeds is None else seeds)
    points = expand(table.get("sweep"), sweep, {*changes, *flatten(changes)})
    if not isinstance(config, Trainer) and any("steps" not in table | changes | point for point in points):
        raise InputError("needs a value: the environment steps in each run, such as 100_000.", "steps")
    if len(chosen) * len(points) > MAX_RUNS:
        raise InputError(f"{len(points):,} settings × {len(chosen):,} seeds is over the limit of {MAX_RUNS:,} runs.")
    request = Request(
        re.sub(r"[^\w.-]+", "-", name or str(to_table(base.env.id))).strip("-.")[:40], base, chosen, points
    )
    for key in request.keys:
        if key.partition(".")[0] in FREE_KEYS:
            raise InputError("changes no result, so it cannot be swept. Set it once.", key)
    return request

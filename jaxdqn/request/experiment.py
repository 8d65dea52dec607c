"""`Experiment`: a `Trainer` plus the settings for logging, checkpoints, initial weights and memory."""

import functools
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from jaxdqn.objects.naming import name_of
from jaxdqn.settings import STATIC, Count, Duration, Part, fields
from jaxdqn.training.trainer import Trainer


class Log(Part):
    every_steps: Duration = "2%"
    """Environment steps between rows of metrics.csv."""


class Saving(Part):
    seconds: Annotated[float, Field(ge=0), STATIC] = 300.0
    """The time between checkpoints."""
    keep: Count = 2
    """How many checkpoints to keep for each run."""
    final: bool = True
    """Checkpoint a finished run, for extending it or for `load_checkpoint`. Policies are saved either way."""


class StartFrom(Part):
    dir: Annotated[str | None, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)] = None
    """Start from the weights of a policy in this run directory."""
    run: Annotated[int, Field(ge=0)] | None = None
    """The run in `start_from.dir` to start from. By default the only run, or the only run with the same seed."""


class Experiment(Trainer):
    name: str = ""
    """What reports call this setting, in place of its swept values."""
    log: Log = Log()
    checkpoint: Saving = Saving()
    start_from: StartFrom = StartFrom()
    memory_gb: Annotated[float | None, Field(gt=0), STATIC] = None
    """The memory that each device may use, in GB. By default, what the device has."""


@functools.cache
def experiment_class(trainer: type[Trainer]) -> type[Experiment]:
    """Returns `Experiment` plus the settings and methods of a `Trainer` subclass, which the key `trainer` names."""
    subclasses = [cls for cls in trainer.__mro__ if cls not in Experiment.__mro__]
    overridden = {name for cls in subclasses for name in vars(cls) if name[:2] != "__" and hasattr(Trainer, name)}
    if not (overridden | fields(trainer).keys()) - {"kind", *fields(Experiment)}:
        return Experiment
    name = name_of(trainer)
    namespace = {
        "__module__": trainer.__module__,
        "__qualname__": trainer.__qualname__,
        "__init__": Trainer.__init__,  # the subclass's `__init__` has already run, and may take other arguments
        "__annotations__": {"trainer": Literal[name]},
        "trainer": name,
    }
    return type(trainer.__name__, (trainer, Experiment), namespace)

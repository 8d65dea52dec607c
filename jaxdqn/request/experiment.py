"""`Experiment`: a `Trainer`, and the settings of the program around it."""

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
    """How many to keep of each run."""
    final: bool = True
    """Save one when a run finishes, for extending it or for `load_checkpoint`. Policies are saved either way."""


class StartFrom(Part):
    dir: Annotated[str | None, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)] = None
    """Start from the weights of a policy in this run directory."""
    run: Annotated[int, Field(ge=0)] | None = None
    """Which of its runs. By default its only one, or the only one with the same seed."""


class Experiment(Trainer):
    name: str = ""
    """What reports call this setting, in place of its swept values."""
    log: Log = Log()
    checkpoint: Saving = Saving()
    start_from: StartFrom = StartFrom()
    memory_gb: Annotated[float | None, Field(gt=0), STATIC] = None
    """The memory that each device may use. By default, what it has."""


@functools.cache
def experiment_class(trainer: type[Trainer]) -> type[Experiment]:
    """`Experiment`, with the settings and methods that a subclass of `Trainer` adds. The key `trainer` names it."""
    subclasses = [cls for cls in trainer.__mro__ if cls not in Experiment.__mro__]
    overridden = {name for cls in subclasses for name in vars(cls) if name[:2] != "__" and hasattr(Trainer, name)}
    if not (overridden | fields(trainer).keys()) - {"kind", *fields(Experiment)}:
        return Experiment
    name = name_of(trainer)
    namespace = {
        "__module__": trainer.__module__,
        "__qualname__": trainer.__qualname__,
        "__init__": Trainer.__init__,  # the subclass's own has already run, and may take other arguments
        "__annotations__": {"trainer": Literal[name]},
        "trainer": name,
    }
    return type(trainer.__name__, (trainer, Experiment), namespace)

"""What the driver is given, once a request has been admitted."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.experiment import Saving
from jaxdqn.request.request import Run
from jaxdqn.runtime.plan import Capacity
from jaxdqn.runtime.program import Program
from jaxdqn.store.checkpoints import Catalog, Checkpoint
from jaxdqn.store.directory import Directory
from jaxdqn.store.manifest import Manifest


class Job(NamedTuple):
    path: Path
    manifest: Manifest
    programs: Mapping[Run, Program]  # the program of each run to train
    capacities: Mapping[Program, Capacity]
    checkpoints: Mapping[int, Checkpoint]  # the checkpoint to resume from, by run number, for runs that have one
    initial_weights: Callable[[Run], Weights | None]  # gives None for a run that is initialised at random
    saving: Saving
    directory: Directory | None  # None except in process 0, which writes the tables
    catalog: Catalog | None  # None except in process 0, which commits checkpoints

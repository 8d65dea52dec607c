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
    programs: Mapping[Run, Program]  # of each run that is to be trained
    capacities: Mapping[Program, Capacity]
    sources: Mapping[int, Checkpoint]  # by run, the checkpoint that it goes on from, if it has one
    initial_weights: Callable[[Run], Weights | None]  # None for a run that draws its own
    saving: Saving
    directory: Directory | None  # only the first process writes the tables
    catalog: Catalog | None  # and commits checkpoints

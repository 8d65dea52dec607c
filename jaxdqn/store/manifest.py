"""`manifest.json`: what a run directory holds. `summary.csv` and `config.toml` are written from it."""

import json
import os
import zlib
from pathlib import Path
from typing import Any, Literal

import pydantic

from jaxdqn.errors import InputError
from jaxdqn.store import migrations
from jaxdqn.store.files import replace_file

NAME = "manifest.json"


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")


class StoredPoint(_Model):
    """One point of the sweep."""

    point: dict[str, Any]  # the swept keys' values
    labels: dict[str, Any]  # the same, as they appear in tables
    values: dict[str, Any]  # every resolved setting
    code: str = ""  # the key of its program in `Manifest.code`
    identity: str = ""  # a hash of its resolved settings, under the request that `Manifest.checked` identifies
    is_exact: bool = True  # whether `env.options` are stored with their types, and large ones by their contents
    given: list[str] = []  # the dotted keys that the user set. The other `values` came from defaults
    kept: dict[str, Any] = {}  # old defaults that its runs keep, although a later release changed them
    release: str = ""  # the jaxdqn version whose defaults were compared to find `kept`
    recipes: dict[str, Any] = {}  # by dotted key, how to rebuild the modules that `values` can only describe
    objects: dict[str, Any] = pydantic.Field(default={}, exclude=True)  # by dotted key, the live objects


class StoredFault(_Model):
    """The NaN or infinity that stopped a run."""

    cause: str
    policy_step: int  # the step of the last good policy, which is the one saved


class Outcome(_Model):
    """A run's row of the summary, and any fault."""

    status: Literal["pending", "stopped", "finished", "diverged", "failed"] = "pending"
    step: int | None = None
    updates: int | None = None
    eval_return: float | None = None
    eval_cut: int | None = None
    best_step: int | None = None  # set only if `eval.keep` saves the best policy
    best_return: float | None = None  # the best policy's return on fresh episodes
    fault: StoredFault | None = None  # runs that diverged before format 5 have none

    @property
    def policy_step(self) -> int | None:
        """The step of the run's last saved policy."""
        return self.fault.policy_step if self.fault else self.step

    @property
    def cause(self) -> str:
        """Why a run diverged or failed."""
        return self.fault.cause if self.fault else "its weights or its return are not finite"


class StoredRun(Outcome):
    """One run. Its number is its position in the manifest."""

    setting: int
    seed: int
    initial_weights: str | None = None  # a hash of the weights, if the run began from a saved policy
    scores: dict[int, float] = {}  # the final return for each `steps` at which it has finished
    journals: dict[int, int] = {}  # for each journal that may have its rows, the step at which the run resumed


class Code(_Model):
    """The fingerprint of one compiled program."""

    program: str  # a hash of the traced computation; comparable only under the same `runtime`
    source: str  # a hash of the user's source code
    runtime: str
    python: str = ""
    host: dict[str, dict[str, str]] = {}  # inventories of the code that runs on the host, under that `python`


class Prefix(_Model):
    """The length and CRC of a file's prefix."""

    size: int = 0
    crc: int = 0

    def followed_by(self, content: bytes) -> "Prefix":
        return Prefix(size=self.size + len(content), crc=zlib.crc32(content, self.crc))

    def fits(self, content: bytes) -> bool:
        return len(content) >= self.size and zlib.crc32(memoryview(content)[: self.size]) == self.crc


class TablePrefix(Prefix):
    runs: int = 0  # the number of leading runs whose rows are in this prefix of metrics.csv


class Fallbacks(_Model):
    """Safer settings adopted after a device failed. Every later start keeps them."""

    cuda_graphs: bool = True
    widths: dict[str, int] = {}  # by program, the most runs that a device may take at a time


class Manifest(_Model):
    format: int = migrations.FORMAT
    keys: list[str] = []
    settings: list[StoredPoint] = []
    runs: list[StoredRun] = []
    code: dict[str, Code] = {}
    checked: str = ""  # a digest of the last request that every point was checked against
    fallbacks: Fallbacks = Fallbacks()
    columns: list[str] = []  # the metrics' names, in order
    journals: dict[int, Prefix] = {}  # the prefix of each journal that is known to be on disk
    table: TablePrefix = TablePrefix()
    history: list[dict[str, Any]] = []  # package versions and hardware, at each start that trained

    def check_number(self, run: int, directory: Path) -> int:
        if run not in range(len(self.runs)):
            raise InputError(f"run {run!r} is not one of the runs 0 to {len(self.runs) - 1} in {directory}.")
        return run

    def identity(self, run: int) -> dict[str, Any]:
        """The leading columns of a run's rows."""
        stored = self.runs[run]
        labels = self.settings[stored.setting].labels
        return {"run": run, "seed": stored.seed, **{key: labels.get(key) for key in self.keys}}

    def summary(self, run: int) -> dict[str, Any]:
        stored = self.runs[run]
        keeps_best = "eval.keep" in self.keys or "eval" in self.keys or self.values(0)["eval"]["keep"] != "last"
        names = [name for name in Outcome.model_fields if keeps_best or not name.startswith("best_")]
        return self.identity(run) | {name: getattr(stored, name) for name in names if name != "fault"}

    def point(self, run: int) -> StoredPoint:
        return self.settings[self.runs[run].setting]

    def values(self, run: int) -> dict[str, Any]:
        """A run's resolved settings."""
        return self.point(run).values

    def steps_per_iteration(self, run: int) -> int:
        return self.values(run)["env"]["num_envs"] * self.values(run)["agent"]["rollout_steps"]

    def reached(self, run: int, step: int) -> int:
        """`step`, rounded up to a whole iteration."""
        return step + -step % self.steps_per_iteration(run)

    def steps(self, run: int) -> int:
        """The number of steps requested for the run."""
        return self.values(run)["steps"]

    def is_done(self, run: int) -> bool:
        stored = self.runs[run]
        return stored.status == "diverged" or (stored.status == "finished" and self.steps(run) in stored.scores)

    def record(self, run: int, outcome: Outcome) -> None:
        stored = self.runs[run] = self.runs[run].model_copy(update=dict(outcome))
        if outcome.status == "finished" and outcome.eval_return is not None:
            stored.scores = stored.scores | {self.steps(run): outcome.eval_return}

    def write(self, directory: Path) -> None:
        replace_file(directory / NAME, self.model_dump_json(indent=1).encode())


def parse_manifest(content: bytes, directory: str | os.PathLike[str]) -> Manifest:
    try:
        data = json.loads(content)
        version = data["format"]
        if version <= migrations.FORMAT:
            return Manifest.model_validate(migrations.manifest(data))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{Path(directory, NAME)} is damaged, or is not jaxdqn's ({type(error).__name__}).") from error
    raise InputError(
        f"{directory} has format {version}, and this jaxdqn reads up to {migrations.FORMAT}. Upgrade jaxdqn."
    )


def read_manifest(directory: str | os.PathLike[str]) -> Manifest:
    path = Path(directory).expanduser() / NAME
    if not path.is_file():
        raise InputError(f"{directory} is not a run directory: it has no {NAME}.")
    return parse_manifest(path.read_bytes(), directory)

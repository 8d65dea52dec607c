"""`manifest.json`: what a run directory holds. The CSV summary and `config.toml` are derived from it."""

import json
import os
from pathlib import Path
from typing import Any, Literal

import pydantic

from jaxdqn.errors import InputError
from jaxdqn.store.files import replacing

FORMAT = 1
NAME = "manifest.json"
_KEEP_INFINITIES = pydantic.ConfigDict(ser_json_inf_nan="constants")


class Setting(pydantic.BaseModel):
    """One point of the sweep."""

    model_config = _KEEP_INFINITIES

    point: dict[str, Any]  # the swept keys' values
    labels: dict[str, Any]  # the same, as they appear in tables
    values: dict[str, Any]  # every resolved setting
    code: str = ""  # its entry in the manifest's `code`


class Record(pydantic.BaseModel):
    """One run. Its number is its position in the manifest."""

    setting: int
    seed: int
    status: Literal["pending", "stopped", "finished", "diverged"] = "pending"
    step: int | None = None
    updates: int | None = None
    eval_return: float | None = None
    eval_cut: int | None = None
    initial_weights: str | None = None  # a digest, when the run began from a saved policy

    @property
    def is_done(self) -> bool:
        return self.status in ("finished", "diverged")


class Code(pydantic.BaseModel):
    """The fingerprint of one compiled program."""

    program: str  # of the traced computation; comparable only under the same `runtime`
    source: str  # of the user's own source code
    runtime: str


class Manifest(pydantic.BaseModel):
    model_config = _KEEP_INFINITIES

    format: int = FORMAT
    keys: list[str] = []
    settings: list[Setting] = []
    runs: list[Record] = []
    code: dict[str, Code] = {}
    history: list[dict[str, Any]] = []  # package versions and hardware, at each start that trained

    def identity(self, run: int) -> dict[str, Any]:
        """The leading columns of a run's rows."""
        record = self.runs[run]
        labels = self.settings[record.setting].labels
        return {"run": run, "seed": record.seed, **{key: labels.get(key) for key in self.keys}}

    def summary(self, run: int) -> dict[str, Any]:
        return self.identity(run) | self.runs[run].model_dump(exclude={"setting", "seed", "initial_weights"})

    def write(self, directory: Path) -> None:
        with replacing(directory / NAME) as file:
            file.write(self.model_dump_json(indent=1))


def read_manifest(directory: str | os.PathLike[str]) -> Manifest:
    path = Path(directory).expanduser() / NAME
    if not path.is_file():
        raise InputError(f"{directory} is not a run directory: it has no {NAME}.")
    try:
        data = json.loads(path.read_bytes())
        version = data["format"]
        if version == FORMAT:
            return Manifest.model_validate(data)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not jaxdqn's ({type(error).__name__}).") from error
    raise InputError(f"{directory} has format {version}, and this jaxdqn reads format {FORMAT}. Upgrade jaxdqn.")

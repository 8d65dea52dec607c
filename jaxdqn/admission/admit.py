"""Finds the directory for a request, and checks the request against what is there."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from jaxdqn.admission.code import check_code
from jaxdqn.admission.origins import check_origins
from jaxdqn.admission.reconcile import Mismatch, chosen_keys, former_defaults, kept_defaults, rebuild, register
from jaxdqn.dotted import flatten
from jaxdqn.errors import InputError
from jaxdqn.request.experiment import Experiment
from jaxdqn.request.identity import digest
from jaxdqn.request.request import Request, Run
from jaxdqn.runtime.fallbacks import Fallback
from jaxdqn.runtime.program import Program, signature
from jaxdqn.settings import to_table
from jaxdqn.store import migrations
from jaxdqn.store.directory import peek
from jaxdqn.store.manifest import Manifest, parse_manifest
from jaxdqn.width import at_tuned_width


@dataclasses.dataclass
class Admitted:
    path: Path
    found: bytes | None  # the manifest's file, as it was found
    manifest: Manifest  # with the request added
    base: Experiment
    programs: dict[Run, Program]  # of each requested run
    notes: list[str]  # what the history should record of this start
    remarks: list[str]  # what to tell the user of the directory: older defaults that it keeps, or why it is new
    is_resized: bool  # whether `steps` differs from what the directory had

    @property
    def pending(self) -> list[Run]:
        return [run for run in self.programs if not self.manifest.is_done(run.number)]

    def fall_back(self, fallback: Fallback) -> None:
        """Applies `fallback` from this start on, and notes it for the history."""
        kept = self.manifest.fallbacks
        if fallback.program is None:
            kept.cuda_graphs = False
        else:
            kept.widths[fallback.program] = fallback.width
        self.notes.append(fallback.describe())

    def facts(self) -> dict[str, Any]:
        """What every host must have found."""
        keys = dict.fromkeys(program.key for program in self.programs.values())
        return {
            "code": [self.manifest.code[key].program for key in keys],
            "directory": hashlib.sha256(self.found or b"").hexdigest()[:16],
        }


class _Programs(dict[Any, Program]):
    def of(self, settings: Experiment) -> Program:
        key = signature(settings)
        if key not in self:
            self[key] = Program(settings)
        return self[key]


def _admit(request: Request, path: Path, traced: _Programs, allow_code_change: bool) -> Admitted:
    found = peek(path)
    manifest = Manifest() if found is None else parse_manifest(found, path)
    steps_before = manifest.steps(0) if manifest.runs else None
    base, runs = register(request, manifest)

    by_point = {manifest.runs[run.number].setting: run.settings for run in runs}
    programs = {index: traced.of(settings) for index, settings in by_point.items()}
    if manifest.code and not any(manifest.settings[i].code or p.key in manifest.code for i, p in programs.items()):
        # Only new shapes were asked for, so an old one has to show whether the code is the same.
        old, lost = rebuild(base, request, manifest.settings[0], manifest)
        programs |= {} if lost else {0: traced.of(old)}
    notes = check_code(manifest, programs, allow_code_change)
    older = kept_defaults(request, manifest) | former_defaults(base.update(request.points[0]), manifest)
    if not any(run.settings.env.num_envs > run.settings.tuned.num_envs for run in runs):
        older.pop("follow_width", None)  # it makes no difference to these runs
    listed = ", ".join(f"{key} = {value!r}" for key, value in older.items())
    remarks = [f"keeps {listed}, as the defaults were when it began"] if older else []
    if "follow_width" in older:
        remarks[0] += ". For settings that follow the width, add follow_width=true, in another directory"
    if len(by_point) < len(request.points):
        remarks.append(f"has {len(by_point)} of the sweep's {len(request.points)} settings, since the rest repeat them")

    by_run = {run: programs[manifest.runs[run.number].setting] for run in runs}
    for name in {name for program in programs.values() for name in program.learned} & set(request.keys):
        raise InputError("is both a swept setting and a metric, which would share a column. Rename one.", name)
    check_origins(manifest, by_run)
    is_resized = steps_before not in (None, manifest.steps(0))
    return Admitted(path, found, manifest, base, by_run, notes, remarks, is_resized)


def _numbered(stem: str) -> tuple[list[Path], Path]:
    """The directories with this stem, oldest first, and the next such name."""
    suffixes = {path: path.name.removeprefix(stem).lstrip("-") or "1" for path in Path("runs").glob(f"{stem}*")}
    numbers = {path: int(suffix) for path, suffix in suffixes.items() if suffix.isdecimal()}
    used = sorted(numbers, key=numbers.__getitem__)
    return used, Path("runs") / (f"{stem}-{numbers[used[-1]] + 1}" if used else stem)


def _default_paths(request: Request) -> tuple[list[Path], Path]:
    """The directories named after these settings, oldest first, and a name for a new one."""

    def table(settings: Experiment) -> dict[str, Any]:
        return flatten(to_table(settings, exact=False)) | {"swept": sorted(request.keys)}

    chosen, before = chosen_keys(request.base), migrations.before_width(table(at_tuned_width(request.base)))
    namings = [migrations.namings(table(request.base), chosen)[0], *migrations.namings(before, chosen)]
    identities = [digest(naming, request.keys) for naming in namings]
    (used, unused), *older = (_numbered(f"{request.name}-{identity[:8]}") for identity in identities)
    return [*(path for paths, _ in older for path in paths), *used], unused


def admit(request: Request, out: Path | None, allow_code_change: bool) -> Admitted:
    """Without `out`, the directory is named after the settings, and numbered if their code has changed."""
    traced, remarks = _Programs(), []
    if out is None:
        used, unused = _default_paths(request)
        for path in used:
            try:
                return _admit(request, path, traced, allow_code_change=False)
            except Mismatch:
                continue
        out = used[-1] if used and allow_code_change else unused
        if used and out == unused:
            remarks.append(f"is new, since the code or a setting differs from that of {used[-1]}")
    try:
        admitted = _admit(request, out, traced, allow_code_change)
    except Mismatch as mismatch:
        raise InputError(f"{out} {mismatch}") from None
    return dataclasses.replace(admitted, remarks=remarks + admitted.remarks)

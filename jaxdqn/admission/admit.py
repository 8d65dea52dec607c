"""Finds the directory for a request, and checks the request against what is there."""

import dataclasses
import hashlib
import itertools
from pathlib import Path
from typing import Any

from jaxdqn.admission import paths
from jaxdqn.admission.code import check_code
from jaxdqn.admission.mismatch import Mismatch
from jaxdqn.admission.older_defaults import given_keys, kept_by_all
from jaxdqn.admission.origins import check_origins
from jaxdqn.admission.reconcile import rebuild, register
from jaxdqn.errors import InputError
from jaxdqn.identity.host_code import HostFingerprint
from jaxdqn.identity.inventory import VARIES
from jaxdqn.identity.tables import digest
from jaxdqn.request.experiment import Experiment
from jaxdqn.request.request import Request, Run
from jaxdqn.runtime.fallbacks import Fallback
from jaxdqn.runtime.program import Program, signature
from jaxdqn.store.directory import peek
from jaxdqn.store.manifest import Manifest, parse_manifest


@dataclasses.dataclass
class Admitted:
    path: Path
    found: bytes | None  # the manifest file's bytes at admission, or None if there was no file
    manifest: Manifest  # the manifest, with the request's runs added
    base: Experiment
    programs: dict[Run, Program]  # the program of each requested run
    notes: list[str]  # what the history should record of this start
    remarks: list[str]  # messages about the directory, such as older defaults that it keeps, or why it is new
    is_resized: bool  # whether `steps` differs from what the directory had
    host_code: list[HostFingerprint]
    is_unverified: bool  # whether an edit to the user's host code could go unseen, since the directory is too old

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
        """Returns hashes of the code and the manifest file, on which all hosts must agree."""
        keys = dict.fromkeys(program.key for program in self.programs.values())
        host = [{name: x for name, x in found.entries.items() if x != VARIES} for found in self.host_code]
        return {
            "code": [[self.manifest.code[key].program for key in keys], list(map(digest, host))],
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
        # Every requested program is new here, so trace a stored point too, to detect edited code.
        old, lost = rebuild(base, request, manifest.settings[0])
        programs |= {} if lost else {0: traced.of(old)}
    notes, host_code, is_unverified = check_code(manifest, programs, allow_code_change)
    given = given_keys(base.update(request.points[0]))
    older = {key: value for key, value in kept_by_all(manifest.settings).items() if key not in given}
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
    return Admitted(path, found, manifest, base, by_run, notes, remarks, is_resized, host_code, is_unverified)


def admit(request: Request, out: Path | None, allow_code_change: bool) -> Admitted:
    """Picks and checks the directory: `out`, or else one named after the settings and numbered if the code changed."""
    traced, remarks = _Programs(), []
    if out is None:
        named, unused = paths.named_after(request)
        used, unverified = [], []
        for path in itertools.chain(named, (x for x in paths.from_other_releases(request) if x not in named)):
            try:
                admitted = _admit(request, path, traced, allow_code_change=False)
            except Mismatch:
                used.append(path)
                continue
            if not admitted.is_unverified:
                return admitted
            unverified.append(admitted)
        if len(unverified) > 1:
            listed = " and ".join(str(admitted.path) for admitted in unverified)
            raise InputError(
                f"{listed} were trained by an earlier version, with different values in the environment's code. "
                "Name the one that has today's values, or a new directory, with --out (or out=)."
            )
        if unverified:
            return unverified[0]
        used.sort(key=lambda path: path in named)  # oldest first
        out = used[-1] if used and allow_code_change else unused
        if used and out == unused:
            remarks.append(f"is new, since the code or a setting differs from that of {used[-1]}")
    try:
        admitted = _admit(request, out, traced, allow_code_change)
    except Mismatch as mismatch:
        raise InputError(f"{out} {mismatch}") from None
    return dataclasses.replace(admitted, remarks=remarks + admitted.remarks)

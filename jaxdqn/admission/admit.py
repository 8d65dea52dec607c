"""Finds the directory for a request, and checks it against what is there. Nothing here writes."""

import dataclasses
from pathlib import Path
from typing import Any

import jax

from jaxdqn.admission.reconcile import Mismatch, Run, digest, rebuild, register
from jaxdqn.errors import InputError
from jaxdqn.request.config import Experiment, Request
from jaxdqn.runtime import fingerprint
from jaxdqn.runtime.program import Program
from jaxdqn.settings import to_table
from jaxdqn.store.directory import peek
from jaxdqn.store.manifest import Code, Manifest
from jaxdqn.store.policy import initial_weights


@dataclasses.dataclass
class Admitted:
    path: Path
    before: Manifest  # as it was found
    manifest: Manifest  # with the request added
    base: Experiment
    programs: dict[Run, Program]  # of each requested run
    notes: list[str]  # what the history should record of this start


class _Programs(dict[Any, Program]):
    def of(self, settings: Experiment) -> Program:
        structure = jax.tree.structure(settings.replace(name=""))
        if structure not in self:
            self[structure] = Program(settings)
        return self[structure]


def _check_code(before: Manifest, manifest: Manifest, programs: dict[int, Program], allow_change: bool) -> list[str]:
    """`programs` are by setting. An edit can change a program's key, so each setting remembers the one it had."""
    notes = []
    for index, program in programs.items():
        setting, new = manifest.settings[index], Code(**program.code)
        old = before.code.get(setting.code or program.key, new)
        upgraded = old.runtime != new.runtime
        if old.source != new.source if upgraded else old.program != new.program:
            if not allow_change:
                raise Mismatch(
                    "was trained with different code: the loss, network, optimiser or environment has been edited. "
                    "Use another --out, or --allow-code-change to go on with the new code."
                )
            notes.append("went on with changed code")
        if upgraded:
            notes.append(f"went on after an upgrade from {old.runtime}")
        setting.code, manifest.code[program.key] = program.key, new
    return list(dict.fromkeys(notes))


def _check_initial_weights(manifest: Manifest, programs: dict[Run, Program]) -> None:
    for run, program in programs.items():
        record, origin = manifest.runs[run.number], run.settings.start_from
        if origin.dir and (record.initial_weights is None or Path(origin.dir).expanduser().exists()):
            weights = fingerprint.of_arrays(initial_weights(origin, run.seed, program.weights))
            if record.initial_weights not in (None, weights):
                raise Mismatch(f"began from other weights than {origin.dir} holds now. Use another --out.")
            record.initial_weights = weights


def _admit(request: Request, path: Path, traced: _Programs, allow_code_change: bool) -> Admitted:
    before = peek(path)
    manifest = before.model_copy(deep=True)
    base, runs = register(request, manifest)
    by_setting = {manifest.runs[run.number].setting: run.settings for run in runs}
    found = {index: traced.of(settings) for index, settings in by_setting.items()}
    if before.code and not any(manifest.settings[i].code or p.key in before.code for i, p in found.items()):
        # Only new shapes were asked for, so an old one has to show whether the code is the same.
        old, lost = rebuild(base, request, before.settings[0])
        found |= {} if lost else {0: traced.of(old)}
    notes = _check_code(before, manifest, found, allow_code_change)
    programs = {run: found[manifest.runs[run.number].setting] for run in runs}
    _check_initial_weights(manifest, programs)
    return Admitted(path, before, manifest, base, programs, notes)


def admit(request: Request, out: Path | None, allow_code_change: bool) -> Admitted:
    """Without `out`, the directory is named after the settings, and numbered if their code has changed."""
    traced = _Programs()
    if out is not None:
        try:
            return _admit(request, out, traced, allow_code_change)
        except Mismatch as mismatch:
            raise InputError(f"{out} {mismatch}") from None
    identity = digest(to_table(request.base) | {"swept": sorted(request.keys)}, ignore=request.keys)
    stem = f"{request.name}-{identity[:8]}"
    suffixes = {path: path.name.removeprefix(stem).lstrip("-") or "1" for path in Path("runs").glob(f"{stem}*")}
    numbers = {path: int(suffix) for path, suffix in suffixes.items() if suffix.isdecimal()}
    used = sorted(numbers, key=numbers.__getitem__)
    for path in used:
        try:
            return _admit(request, path, traced, allow_code_change=False)
        except Mismatch:
            continue
    if used and allow_code_change:
        return admit(request, used[-1], allow_code_change)
    return _admit(request, Path("runs") / (f"{stem}-{numbers[used[-1]] + 1}" if used else stem), traced, False)

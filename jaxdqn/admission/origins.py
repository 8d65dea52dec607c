"""`start_from`: which saved weights a run begins with, and whether they mean the same under its settings."""

import functools
import math
from pathlib import Path
from typing import Any

import jax

from jaxdqn.admission.reconcile import Mismatch
from jaxdqn.dotted import flatten
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.naming import is_reference
from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.request import Run
from jaxdqn.runtime import fingerprint
from jaxdqn.runtime.program import Program
from jaxdqn.settings import to_table
from jaxdqn.store import migrations, policies
from jaxdqn.store.manifest import NAME, Manifest, read_manifest
from jaxdqn.store.policy_file import SavedPolicy

_HARMLESS = (
    "init_std",
    "init_bias",
    "init_output",
    "dtype",
    "span",
    "share",
    "noise_sigma",
    "act_samples",
    "online_samples",
    "target_samples",
)
"""Settings of a network, a core or a head that do not change what its weights stand for."""
_CHANGE_ANSWERS = ("network", "dtype"), ("head", "act_samples")  # those of them that a probe would notice


@functools.lru_cache(maxsize=1)
def _read(directory: Path, version: Any) -> tuple[Manifest, dict[int, list[int]]]:
    manifest, by_seed = read_manifest(directory), dict[int, list[int]]()
    for run, stored in enumerate(manifest.runs):
        by_seed.setdefault(stored.seed, []).append(run)
    return manifest, by_seed


def origin_of(run: Run) -> SavedPolicy:
    """The policy that `start_from` names for this run."""
    origin = run.settings.start_from
    assert origin.dir is not None
    directory = Path(origin.dir).expanduser().resolve()
    status = (directory / NAME).stat() if (directory / NAME).is_file() else None
    with under("start_from"):
        manifest, by_seed = _read(directory, status and (status.st_ino, status.st_mtime_ns))
        if origin.run is not None:
            return policies.load(directory, manifest, origin.run)
        matches = [0] if len(manifest.runs) == 1 else by_seed.get(run.seed, [])
        if len(matches) != 1:
            raise InputError(f"needs a value, since {len(matches)} runs in {origin.dir} have seed {run.seed}.", "run")
        return policies.load(directory, manifest, matches[0])


def _meaning(agent: dict[str, Any]) -> dict[str, Any]:
    """The names of the user's own code are left out: it may have moved, and the probe shows whether it changed."""
    table = flatten(
        {key: agent[key] for key in ("network", "core", "head", "ensemble", "reward_scale") if key in agent}, "agent."
    )
    return {k: v for k, v in table.items() if k.rpartition(".")[2] not in _HARMLESS and not is_reference(v)}


def _differ(old: Any, new: Any) -> bool:
    are_numbers = isinstance(old, float) and isinstance(new, float)
    return not math.isclose(old, new, rel_tol=1e-6) if are_numbers else old != new


def _check_fit(saved: SavedPolicy, run: Run, program: Program) -> None:
    def refuse(reason: str) -> InputError:
        return bad_value("start_from.dir", run.settings.start_from.dir, reason)

    def shapes(weights: Weights) -> Any:
        return jax.tree.map(lambda x: x.shape, weights._replace(extent=None))

    if shapes(saved.weights) != shapes(program.weights):
        raise refuse("has weights of other shapes. Use the same network, core, head, normalize_obs and observations.")
    if saved.spec.leaves != program.loop.spec.leaves:
        raise refuse(f"was trained on other observations: {saved.spec.leaves} there, {program.loop.spec.leaves} now.")
    agent = to_table(run.settings.agent)
    old, new = _meaning(migrations.with_added(saved.agent)), _meaning(agent)
    if changed := [key for key in old if key in new and _differ(old[key], new[key])]:
        lines = "".join(f"\n  {key}: {old[key]!r} there, {new[key]!r} now" for key in changed)
        raise refuse(f"has weights that would stand for other values:{lines}\nSet these as they were.")
    answers_alike = all(saved.agent[part].get(key) == agent[part].get(key) for part, key in _CHANGE_ANSWERS)
    probe = saved.probe if answers_alike else None
    if probe and not probe.agrees_with(program.probe(run.settings, saved.weights, probe.observations)):
        raise refuse("was trained with a network or head whose code differs from this run's.")


def check_origins(manifest: Manifest, programs: dict[Run, Program]) -> None:
    """Records each new run's first weights. One that has begun is refused if its origin has changed since."""
    for run, program in programs.items():
        stored, origin = manifest.runs[run.number], run.settings.start_from.dir
        is_new = stored.initial_weights is None
        if origin and (is_new or Path(origin).expanduser().exists()):
            saved = origin_of(run)
            weights = fingerprint.of_arrays(saved.weights)
            if is_new:
                _check_fit(saved, run, program)
            elif stored.initial_weights != weights:
                raise Mismatch(f"began from other weights than {origin} holds now. Use another --out (or out=).")
            stored.initial_weights = weights

"""`start_from`: which saved weights a run begins with, and whether they mean the same under its settings."""

import functools
from pathlib import Path
from typing import Any

import jax

from jaxdqn.admission.mismatch import Mismatch
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.identity import fingerprint
from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.experiment import Experiment
from jaxdqn.request.request import Run
from jaxdqn.runtime.program import Program
from jaxdqn.store import policies
from jaxdqn.store.manifest import NAME, Manifest, read_manifest
from jaxdqn.store.policy_file import SavedPolicy

_SCALES = ("obs_scale", "value_scale", "advantage_scale")


@functools.lru_cache(maxsize=1)
def _read(directory: Path, version: Any) -> tuple[Manifest, dict[int, list[int]]]:
    manifest, by_seed = read_manifest(directory), dict[int, list[int]]()
    for run, stored in enumerate(manifest.runs):
        by_seed.setdefault(stored.seed, []).append(run)
    return manifest, by_seed


def _manifest_in(directory: Path) -> tuple[Manifest, dict[int, list[int]]]:
    status = (directory / NAME).stat() if (directory / NAME).is_file() else None
    return _read(directory, status and (status.st_ino, status.st_mtime_ns))


def inherited_scales(asked: Experiment) -> dict[str, Any]:
    """The origin's settings of how numbers are scaled, where they differ. Its weights are of no use under others."""
    origin = asked.start_from
    if not origin.dir or not (Path(origin.dir).expanduser() / NAME).is_file():
        return {}
    with under("start_from"):
        manifest, _ = _manifest_in(Path(origin.dir).expanduser().resolve())
    if (origin.run or 0) >= len(manifest.runs):
        return {}
    there, here = manifest.values(origin.run or 0)["agent"], asked.resolve().agent
    return {f"agent.{name}": there[name] for name in _SCALES if name in there and there[name] != getattr(here, name)}


def origin_of(run: Run) -> SavedPolicy:
    """Loads the policy that `start_from` names for this run."""
    origin = run.settings.start_from
    assert origin.dir is not None
    directory = Path(origin.dir).expanduser().resolve()
    with under("start_from"):
        manifest, by_seed = _manifest_in(directory)
        if origin.run is not None:
            return policies.load(directory, manifest, origin.run)
        matches = [0] if len(manifest.runs) == 1 else by_seed.get(run.seed, [])
        if len(matches) != 1:
            raise InputError(f"needs a value, since {len(matches)} runs in {origin.dir} have seed {run.seed}.", "run")
        return policies.load(directory, manifest, matches[0])


def _check_fit(saved: SavedPolicy, run: Run, program: Program) -> None:
    def refuse(reason: str) -> InputError:
        return bad_value("start_from.dir", run.settings.start_from.dir, reason)

    def shapes(weights: Weights) -> Any:
        return jax.tree.map(lambda x: x.shape, weights._replace(extent=None, tails=None))

    if shapes(saved.weights) != shapes(program.weights):
        same = "network, core, head, normalize_obs, obs_scale and observations"
        raise refuse(f"has weights of other shapes. Use the same {same}.")
    if difference := program.loop.spec.difference(saved.spec):
        raise refuse(f"was trained on {difference}.")
    model = run.settings.agent
    if changed := model.differences(saved.agent):
        lines = "".join(f"\n  agent.{key}: {old!r} there, {new!r} now" for key, (old, new) in changed.items())
        raise refuse(f"has weights that would stand for other values:{lines}\nSet these as they were.")
    if (saved.weights.tails is None) != (program.weights.tails is None):
        raise refuse("was trained with another agent.value_scale. Leave that unset.")
    probe = None if model.differences(saved.agent, only_in_accuracy=True) else saved.probe
    if probe and not probe.agrees_with(program.probe(run.settings, saved.weights, probe.observations)):
        raise refuse("was trained with a network or head whose code differs from this run's.")


def check_origins(manifest: Manifest, programs: dict[Run, Program]) -> None:
    """Records a hash of each new run's initial weights. Refuses an existing run if those weights have since changed."""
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


def initial_weights(run: Run) -> Weights | None:
    return origin_of(run).weights if run.settings.start_from.dir else None

"""Fits a request into a run directory's manifest: which runs exist, which are new, and what must be refused."""

import json
from typing import Any, NamedTuple

from jaxdqn.admission.mismatch import Mismatch
from jaxdqn.admission.older_defaults import given_keys, kept_by_all, note_upgrade, resolved_with
from jaxdqn.admission.origins import inherited_scales
from jaxdqn.errors import InputError, bad_value
from jaxdqn.identity import fingerprint
from jaxdqn.identity.tables import digest, result_settings
from jaxdqn.networks import recipes
from jaxdqn.objects.dotted import is_under
from jaxdqn.objects.naming import UNNAMED
from jaxdqn.request.experiment import Experiment
from jaxdqn.request.request import Request, Run
from jaxdqn.request.sweep import Point, point_table
from jaxdqn.settings import AUTOMATIC, is_relative, to_table
from jaxdqn.settings.width import following
from jaxdqn.store import migrations
from jaxdqn.store.manifest import Manifest, StoredPoint, StoredRun
from jaxdqn.store.text import label


def _at(table: Any, path: str) -> Any:
    for name in path.split("."):
        table = table.get(name) if isinstance(table, dict) else None
    return table


def _describe(point: Point, values: dict[str, Any], keys: list[str]) -> StoredPoint:
    """Builds a `StoredPoint` with its labels. A swept key that `point` leaves out takes its resolved value."""
    whole, labels = {}, {}
    for key in keys:
        resolved = _at(values, key)
        if key in point or not isinstance(resolved, dict | None):
            whole[key] = value = point.get(key, resolved)
            labels[key] = label(value if isinstance(resolved, dict | None) or isinstance(value, str) else resolved)
        elif resolved:
            labels[key] = resolved.get("kind")
    return StoredPoint(point=whole, labels=labels, values=values)


def _apply_stored_point(base: Experiment, request: Request, point: Point) -> tuple[Experiment, list[str]]:
    """Applies a stored point to `base`. Also returns the keys whose Python objects this request no longer supplies."""
    point, lost = dict(point), []
    for key, value in list(point.items()):
        if UNNAMED in json.dumps(value):
            offered = [p[key] for p in request.points if key in p]
            same = [item for item in offered if value in (point_table({key: item})[key], to_table(item, exact=False))]
            point[key] = (same or offered)[0]
            lost += [] if same else [key]
    return base.update(point), lost


def rebuild(base: Experiment, request: Request, stored: StoredPoint) -> tuple[Experiment, list[str]]:
    """Resolves a stored point on top of `base`. Also returns the keys whose Python objects are no longer supplied."""
    asked, lost = _apply_stored_point(base, request, _describe(stored.point, stored.values, request.keys).point)
    return resolved_with(asked, stored.kept), lost


def _as_given(stored: StoredPoint, request: Request) -> Point:
    """Returns the stored point without the swept keys that it left at their defaults."""
    whole = _describe(stored.point, stored.values, request.keys).point
    return {key: value for key, value in whole.items() if any(is_under(given, [key]) for given in stored.given)}


def _upgrade(base: Experiment, request: Request, stored: StoredPoint) -> None:
    """Updates, in place, a point that another jaxdqn release stored."""
    release = fingerprint.versions()["jaxdqn"]
    if stored.release != release:
        asked, lost = _apply_stored_point(base, request, _as_given(stored, request))
        if not (stored.release or lost):
            migrations.adopt_option_digests(stored.values["env"]["options"], to_table(asked.env)["options"])
        note_upgrade(stored, asked, release)


def _kept_by_point(request: Request, manifest: Manifest) -> dict[str, dict[str, Any]]:
    """Maps a stored point's hash to the older defaults that it keeps. It is hashed with and without its unset keys."""
    found = {}
    for stored in manifest.settings if any(stored.kept for stored in manifest.settings) else ():
        for point in (_describe(stored.point, stored.values, request.keys).point, _as_given(stored, request)):
            found[digest(point)] = stored.kept
    return found


def _check_same(stored: StoredPoint, rebuilt: Experiment, ignore: list[str]) -> None:
    old, new = (result_settings(table, ignore) for table in (stored.values, to_table(rebuilt, exact=stored.is_exact)))
    # A key on one side only comes from a part whose kind changed, or was added by a later release.
    one_sided = {k for k in old.keys() ^ new.keys() if ".options." in k or "_options." in k or k in old}
    changed = sorted({k for k in old.keys() & new.keys() if old[k] != new[k]}) or sorted(one_sided)
    if changed:
        lines = "".join(f"\n  {key}: {old.get(key)!r} there, {new.get(key)!r} now" for key in changed)
        raise Mismatch(
            f"holds an experiment with other settings:{lines}\nUse another --out (or out=), or the same settings."
        )


def stops_learning(run: Experiment, after: int) -> bool:
    """Whether the learning rate is zero in the steps that follow `after`."""
    return run.steps > after and bool(run.agent.lr_schedule(max(after, 0.999 * run.steps)) <= 0)


def _resize(manifest: Manifest, runs: list[Experiment]) -> None:
    """Raises `steps`, or undoes an extension that no run has completed. Stored results are unchanged."""
    before, steps = manifest.settings[0].values["steps"], runs[0].steps
    if steps == before:
        return
    completed = max((length for run in manifest.runs for length in run.scores), default=0)
    if steps < before and steps < max(completed, manifest.settings[0].values["horizon"]):
        raise Mismatch(f"holds a longer experiment (steps: {before} there, {steps} now). Use another --out (or out=).")
    if any(stops_learning(run, before) for run in runs):
        raise Mismatch(
            f"cannot be extended from {before} to {steps} steps, since its learning rate reaches zero first. "
            "To go on from its saved weights, add start_from.dir=<that directory> and use another --out (or out=)."
        )
    for stored in manifest.settings:
        stored.values["steps"] = steps


class _Wanted(NamedTuple):
    settings: Experiment  # resolved
    stored: StoredPoint  # the point as the manifest would store it


def _resolve(base: Experiment, request: Request, manifest: Manifest, ignore: list[str]) -> dict[str, _Wanted]:
    """Resolves the requested points, and returns them by identity (a hash of their resolved settings)."""
    wanted: dict[str, _Wanted] = {}
    # A point that omits a swept "~" value stores it with the "~". A plain number could change other settings.
    relative = {key: x for key, x in following(base) if key in request.keys and is_relative(x)}
    by_point, shared = _kept_by_point(request, manifest), kept_by_all(manifest.settings)
    for point in request.points:
        asked, kept = base.update(point), by_point.get(digest(point_table(point)), shared) if by_point else {}
        kept = kept | inherited_scales(asked)
        resolved = resolved_with(asked, kept)
        stored = _describe(relative | point_table(point), to_table(resolved), request.keys)
        stored.identity, stored.given, stored.kept = digest(stored.values, ignore), sorted(given_keys(asked)), kept
        stored.release = fingerprint.versions()["jaxdqn"]
        if wanted.setdefault(stored.identity, _Wanted(resolved, stored)).settings != resolved:
            raise InputError(f"two different Python objects are both recorded as {stored.labels}. Name them.", "sweep")
    return wanted


def _recheck(base: Experiment, request: Request, stored: StoredPoint, ignore: list[str]) -> str:
    """Resolves a stored point again and returns its identity. Raises `Mismatch` if its settings have changed."""
    rebuilt, lost = rebuild(base, request, stored)
    _check_same(stored, rebuilt, [*ignore, *lost])
    return digest(stored.values if lost else to_table(rebuilt), ignore)


def _check_stored(
    base: Experiment, request: Request, manifest: Manifest, wanted: dict[str, _Wanted], ignore: list[str]
) -> None:
    """Checks the stored points. Each takes milliseconds, so all are checked only if a shared input has changed."""
    tables = [digest(to_table(base, only_given), ignore) for only_given in (False, True)]
    checked = digest({"tables": tables, "swept": request.keys, "runtime": fingerprint.runtime()})
    is_unchanged, manifest.checked = manifest.checked == checked, checked
    has_inexact = not all(stored.is_exact for stored in manifest.settings)
    if is_unchanged:
        known = {stored.identity for stored in manifest.settings}
        new_points = {repr(new.stored.point) for identity, new in wanted.items() if identity not in known}
        # A default may have changed in code. To detect that, recheck the first point and any requested again.
        first, *others = manifest.settings
        spot_checks = [first, *(stored for stored in others if new_points and repr(stored.point) in new_points)]
        if all(w.identity in wanted or w.identity == _recheck(base, request, w, ignore) for w in spot_checks):
            return
    by_inexact_identity = {
        digest(to_table(new.settings, exact=False), ignore): new.stored for new in wanted.values() if has_inexact
    }
    for stored in manifest.settings:
        identity = digest(stored.values, ignore)
        if not stored.is_exact and identity in by_inexact_identity:
            exact = by_inexact_identity[identity]
            values = exact.values | {"steps": stored.values["steps"]}
            stored.point, stored.values, stored.is_exact, identity = exact.point, values, True, exact.identity
        identity = identity if identity in wanted else _recheck(base, request, stored, ignore)
        described = _describe(stored.point, stored.values, request.keys)
        stored.point, stored.labels, stored.identity = described.point, described.labels, identity


def _recipes(settings: Experiment) -> dict[str, Any]:
    modules = settings.agent.modules()
    return {f"agent.{name}.module": recipe for name, module in modules.items() if (recipe := recipes.write(module))}


def _check_schedule(settings: Experiment) -> None:
    if stops_learning(settings, int(settings.horizon)):
        reason = f"the schedules are set for {settings.horizon} steps, and the learning rate would reach zero"
        raise bad_value("steps", settings.steps, f"{reason} before the end. Raise agent.lr_schedule.steps too.")


def _lengths_may_differ(base: Experiment, keys: list[str]) -> bool:
    """Whether `steps` depends on the swept `keys`. Such a sweep cannot be extended."""
    deciding_steps = ("env.num_envs", "tuned", "follow_width") if base.steps == AUTOMATIC else ()
    return any(is_under(key, ("steps", *deciding_steps)) or (key == "env" and deciding_steps) for key in keys)


def was_begun_by(request: Request, manifest: Manifest) -> bool:
    """Whether an earlier release began this directory for the same settings, judging by its first point."""
    if set(manifest.keys) != set(request.keys):
        return False
    first = manifest.settings[0].model_copy(deep=True)
    try:
        _upgrade(request.base, request, first)
        _recheck(request.base, request, first, ignore=["steps"] if request.base.horizon == AUTOMATIC else [])
    except InputError:
        return False
    return True


def register(request: Request, manifest: Manifest) -> tuple[Experiment, list[Run]]:
    """Adds the request's new runs to `manifest`. Returns the base settings and the requested runs."""
    base, keys = request.base, request.keys
    if missing := [key for key in manifest.keys if key not in keys]:
        raise Mismatch(f"holds a sweep over {', '.join(missing)}, which is not swept now. Use another --out (or out=).")
    ignore = [] if _lengths_may_differ(base, keys) else ["steps"]
    may_resize = bool(manifest.settings and ignore)
    if may_resize and base.horizon == "auto":
        base = base.replace(horizon=manifest.settings[0].values["horizon"])

    for stored in manifest.settings:
        _upgrade(base, request, stored)
    wanted = _resolve(base, request, manifest, ignore)
    _check_stored(base, request, manifest, wanted, ignore)
    if may_resize:
        _resize(manifest, [new.settings for new in wanted.values()])
    manifest.keys = keys

    indexes = {stored.identity: index for index, stored in enumerate(manifest.settings)}
    numbers = {(stored.setting, stored.seed): number for number, stored in enumerate(manifest.runs)}
    runs = []
    for identity, new in wanted.items():
        if identity not in indexes:
            _check_schedule(new.settings)
            indexes[identity] = len(manifest.settings)
            manifest.settings.append(new.stored)
        index = indexes[identity]
        manifest.settings[index].recipes = _recipes(new.settings)
        for seed in request.seeds:
            if (index, seed) not in numbers:
                numbers[index, seed] = len(manifest.runs)
                manifest.runs.append(StoredRun(setting=index, seed=seed))
            runs.append(Run(numbers[index, seed], seed, new.settings))
    return base, runs

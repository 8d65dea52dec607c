"""Fits a request into a run directory's manifest: which runs exist, which are new, and what must be refused."""

import json
from typing import Any

from jaxdqn.errors import InputError, bad_value
from jaxdqn.naming import UNNAMED
from jaxdqn.request.config import Experiment, Request, Run
from jaxdqn.request.identity import FREE_KEYS, deciding, digest
from jaxdqn.request.sweep import Point, to_sweep
from jaxdqn.settings import Part, to_table
from jaxdqn.store.manifest import Manifest, Record, Setting
from jaxdqn.store.text import label

_ABSENT = "<absent>"


class Mismatch(InputError):
    """The directory holds a different experiment."""


def _at(table: Any, path: str) -> Any:
    for name in path.split("."):
        table = table.get(name) if isinstance(table, dict) else None
    return table


def _describe(point: Point, values: dict[str, Any], keys: list[str], code: str = "") -> Setting:
    """A key that the point leaves out takes the value that it resolved to."""
    whole, labels = {}, {}
    for key in keys:
        resolved = _at(values, key)
        if key in point or not isinstance(resolved, dict | None):
            whole[key] = value = point.get(key, resolved)
            labels[key] = label(value if isinstance(resolved, dict | None) or isinstance(value, str) else resolved)
        elif resolved:
            labels[key] = resolved.get("kind")
    return Setting(point=whole, labels=labels, values=values, code=code)


def rebuild(base: Experiment, request: Request, stored: Setting) -> tuple[Experiment, list[str]]:
    """A stored point under today's settings, and the keys whose Python objects are no longer at hand."""
    point, lost = dict(_describe(stored.point, stored.values, request.keys).point), []
    for key, value in list(point.items()):
        if UNNAMED in json.dumps(value):
            offered = [p[key] for p in request.points if key in p]
            same = [item for item in offered if to_table(item) == value]
            point[key] = (same or offered)[0]
            lost += [] if same else [key]
    return base.update(point).resolve(), lost


def _check_same(stored: Setting, rebuilt: Experiment, ignore: list[str]) -> None:
    old, new = (deciding(table, ignore) for table in (stored.values, to_table(rebuilt)))
    # A key that only one side has either follows a change of kind, or came with a later release.
    own = {k for k in old.keys() ^ new.keys() if ".options." in k or "_options." in k or k in old}
    changed = sorted({k for k in old.keys() & new.keys() if old[k] != new[k]}) or sorted(own)
    if changed:
        lines = "".join(f"\n  {key}: {old.get(key)!r} there, {new.get(key)!r} now" for key in changed)
        raise Mismatch(f"holds an experiment with other settings:{lines}\nUse another --out, or the same settings.")


def _stops_learning(run: Experiment, after: int) -> bool:
    """Whether the learning rate is zero in the steps that follow `after`."""
    return run.steps > after and bool(run.agent.lr_schedule(max(after, 0.999 * run.steps)) <= 0)


def _extend(manifest: Manifest, runs: list[Experiment], steps: int) -> None:
    before = manifest.settings[0].values["steps"]
    # An extension may be taken back, as long as no run has completed it.
    completed = any(record.status == "finished" for record in manifest.runs)
    if steps < before and (completed or steps < manifest.settings[0].values["horizon"]):
        raise Mismatch(f"holds a longer experiment (steps: {before} there, {steps} now). Use another --out.")
    if steps == before:
        return
    if any(_stops_learning(run, before) for run in runs):
        raise Mismatch(
            f"cannot be extended from {before} to {steps} steps, since its learning rate reaches zero first. "
            "To go on from its saved weights, add start_from.dir=<that directory> and use another --out."
        )
    for setting in manifest.settings:
        setting.values["steps"] = steps
    for record in manifest.runs:
        record.status = "stopped" if record.status == "finished" else record.status


def register(request: Request, manifest: Manifest) -> tuple[Experiment, list[Run]]:
    """Adds the request's new runs to `manifest`. Returns the base settings and the requested runs."""
    base, keys = request.base, request.keys
    if missing := [key for key in manifest.keys if key not in keys]:
        raise Mismatch(f"holds a sweep over {', '.join(missing)}, which is not swept now. Use another --out.")
    ignore = [] if "steps" in keys else ["steps"]
    if manifest.settings and ignore and base.horizon == "auto":
        base = base.replace(horizon=manifest.settings[0].values["horizon"])

    wanted: dict[str, tuple[Experiment, Setting]] = {}
    for point in request.points:
        resolved = base.update(point).resolve()
        setting = _describe(to_table(point), to_table(resolved), keys)
        other, _ = wanted.setdefault(digest(setting.values, ignore), (resolved, setting))
        if other != resolved:
            raise InputError(f"two different Python objects are both recorded as {setting.labels}. Name them.", "sweep")

    known = {}
    for index, stored in enumerate(manifest.settings):
        identity = digest(stored.values, ignore)
        if identity not in wanted:
            rebuilt, lost = rebuild(base, request, stored)
            _check_same(stored, rebuilt, [*ignore, *lost])
            identity = identity if lost else digest(to_table(rebuilt), ignore)
        known[identity] = index
        manifest.settings[index] = _describe(stored.point, stored.values, keys, stored.code)
    if manifest.settings and ignore:
        _extend(manifest, [resolved for resolved, _ in wanted.values()], base.steps)

    manifest.keys = keys
    numbers = {(record.setting, record.seed): number for number, record in enumerate(manifest.runs)}
    runs = []
    for identity, (resolved, setting) in wanted.items():
        index = known.get(identity, len(manifest.settings))
        if identity not in known:
            if _stops_learning(resolved, int(resolved.horizon)):
                reason = f"the schedules are set for {resolved.horizon} steps, and the learning rate would reach zero"
                raise bad_value("steps", resolved.steps, f"{reason} before the end. Raise agent.lr_schedule.steps too.")
            manifest.settings.append(setting)
        for seed in request.seeds:
            if (index, seed) not in numbers:
                numbers[index, seed] = len(manifest.runs)
                manifest.runs.append(Record(setting=index, seed=seed))
            runs.append(Run(numbers[index, seed], seed, resolved))
    return base, runs


def _agreed(asked: Any, resolved: list[Any]) -> Any:
    """The resolved value where every setting has the same one, and what was asked for elsewhere."""
    if all(value == resolved[0] for value in resolved):
        return resolved[0]
    table = to_table(asked)
    if isinstance(table, dict) and all(isinstance(v, dict) and v.get("kind") == table.get("kind") for v in resolved):
        own = vars(asked) if isinstance(asked, Part) else table
        merged = {
            name: _agreed(own.get(name, _ABSENT), [v.get(name) for v in resolved]) for name in table | resolved[0]
        }
        return {name: value for name, value in merged.items() if value != _ABSENT}
    # Defaults stay unwritten, or they would carry over to the sweep's other kinds.
    return to_table(asked, only_given=True)


def config_table(base: Experiment, manifest: Manifest) -> dict[str, Any]:
    """The contents of `config.toml`."""
    table = _agreed(base, [setting.values for setting in manifest.settings])
    table = table | {key: to_table(getattr(base, key)) for key in FREE_KEYS}
    table["seeds"] = list(dict.fromkeys(record.seed for record in manifest.runs))
    if manifest.keys:
        table["sweep"] = to_sweep([setting.point for setting in manifest.settings])
    return table

"""Builds the `config.toml` that reproduces a directory's experiment."""

from typing import Any

from jaxdqn.identity.tables import FREE_KEYS
from jaxdqn.objects.dotted import flatten, is_under, nest
from jaxdqn.request.experiment import Experiment
from jaxdqn.request.sweep import to_sweep
from jaxdqn.settings import Auto, Part, to_table
from jaxdqn.settings.width import following
from jaxdqn.store.manifest import Manifest

_ABSENT = "<absent>"


def _agreed(asked: Any, resolved: list[Any]) -> Any:
    """Returns the resolved value where all points agree on it, and the `asked` value elsewhere."""
    if all(value == resolved[0] for value in resolved):
        return resolved[0]
    table = to_table(asked)
    if isinstance(table, dict) and all(isinstance(v, dict) and v.get("kind") == table.get("kind") for v in resolved):
        own = (
            {k: v if isinstance(v, Part | Auto) else table[k] for k, v in vars(asked).items()}
            if isinstance(asked, Part)
            else table
        )
        merged = {
            name: _agreed(own.get(name, _ABSENT), [v.get(name, _ABSENT) for v in resolved])
            for name in table | resolved[0]
        }
        return {name: value for name, value in merged.items() if value != _ABSENT}
    # Leave out defaults, or they would also apply to the other kinds of this part in the sweep.
    return to_table(asked, only_given=True)


def _unresolved_width_settings(base: Experiment, manifest: Manifest, written: dict[str, Any]) -> dict[str, Any]:
    """Returns the width-dependent settings unresolved if any differs between points, since they affect each other."""
    points = [flatten(setting.values) for setting in manifest.settings]
    asked = dict(following(base))
    is_wide = any(point.get("follow_width") and point["env.num_envs"] > point["tuned.num_envs"] for point in points)
    if not (is_wide and any(point.get(key) != points[0].get(key) for point in points for key in asked)):
        return {}
    return {key: value for key, value in asked.items() if key in written and isinstance(value, str)}


def config_table(base: Experiment, manifest: Manifest) -> dict[str, Any]:
    """Returns the contents of `config.toml`."""
    table = _agreed(base, [setting.values for setting in manifest.settings])
    table = nest({key: value for key, value in flatten(to_table(base)).items() if is_under(key, FREE_KEYS)}, table)
    table = nest(_unresolved_width_settings(base, manifest, flatten(table)), table)
    table["seeds"] = list(dict.fromkeys(run.seed for run in manifest.runs))
    if manifest.keys:
        table["sweep"] = to_sweep([setting.point for setting in manifest.settings])
    return table

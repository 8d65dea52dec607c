"""Converts what older releases stored to the current format. What cannot be recovered is marked as unknown.

Each function works in memory, so reading never changes a directory. The next start that writes there stores the result.
`tests/fixtures` has a directory from each release, which must open and resume.
"""

import re
from pathlib import Path
from typing import Any

from jaxdqn.objects.dotted import flatten
from jaxdqn.objects.naming import WITHOUT_GLOBALS

FORMAT = 5

IMPORTED = 0
"""The journal number that stands for the rows in metrics.csv, which was format 1's only record of them."""

_HEADS = ("scalar", "c51", "hl_gauss", "qr", "iqn")
_ADDED_TO_EVAL = {"keep": "last", "measure": "none", "measure_size": 1024}
_AGENT_BEFORE_FORMAT_5 = {"obs_scale": "moments", "value_scale": "linear"}


_DEFAULTS_OF_FORMAT_2 = {
    "agent.lr": 3e-3,
    "agent.reward_scale": 1.0,
    "agent.updates_per_iteration": 1,
    "agent.batch_size": 64,
    "agent.n_step": 5,
    "agent.trace_decay": 0.65,
    "agent.minibatches": 4,
    "agent.loss.delta": 1.0,
    "agent.loss.kappa": 1.0,
    "agent.bootstrap.temperature": 0.03,
    "agent.bootstrap.clip": -1.0,
    "agent.explorer.epsilon.end": 0.05,
    "eval.episodes": 16,
}
"""The defaults of formats 1 and 2 that have changed since. From format 5 on, a manifest lists the keys the user set."""

RENAMED_ARRAYS = {"agent-evidence": "agent-parts-unit", "agent-draws": "agent-parts-ensemble"}
"""A checkpoint's arrays are named by their fields' path. After renaming a field, map its old path to the new one."""


def _changed_defaults(data: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a point's release that differ from the current ones. `values` are its dotted settings."""
    is_early = data["format"] < 3 or data.get("has_former_defaults")
    defaults: dict[str, Any] = (
        _DEFAULTS_OF_FORMAT_2 | ({"agent.lr": 1e-3} if "agent.trace_decay" in values else {}) if is_early else {}
    )
    is_built_in = values["agent.kind"] in ("dqn", "pqn") and values["agent.head.kind"] in _HEADS
    if is_early or not is_built_in:  # these had a fixed reward scale and support
        end = 1 / (1 - values["agent.gamma"]) if values["agent.gamma"] < 1 else None
        defaults = defaults | {"agent.reward_scale": 1.0, "agent.head.v_min": end and -end, "agent.head.v_max": end}
    return defaults | data.get("kept", {})


def _from_format_1(data: dict[str, Any]) -> None:
    data["kept"] = {"env.encoding": "raw", "env.frame_skip": 1, "env.sticky_actions": 0}  # also for Atari
    for point in data["settings"]:
        point["is_exact"], point["values"]["env"]["encoding"] = False, "raw"
        point["values"]["agent"]["network"]["init_output"] = 1.0
    for run in data["runs"]:
        run["journals"] = {IMPORTED: 0}
        if run["status"] == "finished":
            run["scores"] = {data["settings"][run["setting"]]["values"]["steps"]: run["eval_return"]}


def manifest(data: dict[str, Any]) -> dict[str, Any]:
    if data["format"] == 1:
        _from_format_1(data)
    if data["format"] < 4:
        data["kept"] = data.get("kept", {}) | {"follow_width": False}
    for point in data["settings"] if data["format"] < 5 else ():
        point["values"]["eval"] = _ADDED_TO_EVAL | point["values"]["eval"]
        point["values"].setdefault("follow_width", False)
        agent = point["values"]["agent"]
        added = _AGENT_BEFORE_FORMAT_5 | ({"greedy_returns": False} if {"n_step", "replay"} <= agent.keys() else {})
        added = {name: value for name, value in added.items() if name not in agent}
        agent |= added
        values = flatten(point["values"])
        defaults = _changed_defaults(data, values) | flatten({"agent": added})
        point["given"] = [key for key, value in values.items() if key not in defaults or defaults[key] != value]
    return data | {"format": FORMAT}


def adopt_option_digests(stored: dict[str, Any], today: dict[str, Any]) -> None:
    """Copies today's option digests into `stored`. Up to format 4 they hashed globals too, and cannot be recomputed."""
    for name, record in today.items():
        start, has_globals, _ = str(record).partition(f" {WITHOUT_GLOBALS}")
        if has_globals and re.fullmatch(rf"{re.escape(start)} \w+>", str(stored.get(name))):
            stored[name] = record


def index(data: dict[str, Any], folder: str) -> dict[str, Any]:
    """Migrates a checkpoint's index. Format 1 had one share for all hosts, in a folder named with six digits."""
    if "shares" in data:
        return data
    share = {"name": "state", "runs": data["runs"], "checksums": data["checksums"]}
    kept = {key: data[key] for key in ("iteration", "arrays", "metrics")}
    return kept | {"folder": folder[-6:], "shares": [share]}


def array_name(stored: str) -> str:
    for old, new in RENAMED_ARRAYS.items():
        stored = re.sub(f"^{re.escape(old)}(?=-|$)", new, stored)
    return stored


def array_stores(share: Path) -> list[Path]:
    """Finds the OCDBT stores that hold a share's arrays: normally one, or none if the arrays are lost.

    Format 1 has two exceptions. Under a path with brackets, Orbax did not merge the hosts' stores. Under a path with a
    backslash, which it took for a separator, it also wrote them outside the directory.
    """
    for merged in (share, share / "state"):
        if (merged / "manifest.ocdbt").exists():
            return [merged]
    outside = Path(f"{share.resolve()}.orbax-checkpoint-tmp".replace("\\", "/"))
    for folder in (share, outside):
        if unmerged := sorted((folder / "state").glob("ocdbt.process_*/manifest.ocdbt")):
            return [path.parent for path in unmerged]
    return []


def policy(about: dict[str, Any], agent: dict[str, Any]) -> dict[str, Any]:
    """Migrates a policy's metadata. Format 1 did not record whether the run's `agent` overrode `q_function`."""
    about = {"given": []} | about
    about["agent"]["head"].setdefault("value_rescaling", False)
    if "format" in about:
        return about
    unsure = {} if agent["kind"] in ("dqn", "pqn") else {"possible_agent": agent}
    # Format 1 also lacks the observation's tree structure, and the form in which the environment takes actions.
    return about | unsure | {"format": FORMAT, "paths": None, "bounds": [], "actions": None}

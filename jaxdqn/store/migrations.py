"""Everything that older releases stored, brought to today's form. What cannot be recovered is marked as unknown.

Each function works in memory, so reading never changes a directory. The next start that writes there stores the result.
`tests/fixtures` has a directory from each release, which must open and resume.
"""

import csv
import io
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from jaxdqn.errors import InputError

FORMAT = 4

IMPORTED = 0
"""The journal that holds the rows read from a metrics.csv, which was format 1's only record of them."""

_ADDED_TO_EVAL = {"keep": "last", "measure": "none", "measure_size": 1024}

ADDED_SETTINGS = {
    **{f"eval.{name}": value for name, value in _ADDED_TO_EVAL.items()},
    "env.encoding": "auto",
    "agent.network.init_output": 1.0,
    "agent.network.batch_renorm": False,
    "agent.core.kind": "none",
    "agent.head.value_rescaling": False,
    "agent.ensemble.members": 1,
    "agent.ensemble.prior_scale": 3.0,
    "agent.ensemble.share": 0.5,
    "agent.resets.every_steps": "none",
    "agent.resets.until_steps": "85%",
    "agent.resets.keep": 0.8,
    "agent.resets.keep_head": 0.0,
    "agent.dormant_below": "none",
    "agent.explorer.relative": "auto",
    "agent.sequences.length": 32,
    "agent.sequences.burn_in": 8,
    "agent.sequences.priority_mix": 0.9,
}
"""Since format 1, with their defaults. At those they are no part of a directory's name, so older names still hold."""

_NOW_AUTOMATIC = {
    "agent.lr": 3e-3,
    "agent.reward_scale": 1.0,
    "agent.rollout_steps": 1,
    "agent.updates_per_iteration": 1,
    "agent.batch_size": 64,
    "agent.n_step": 5,
    "agent.trace_decay": 0.65,
    "agent.minibatches": 4,
    "agent.loss.delta": 1.0,
    "agent.loss.kappa": 1.0,
    "agent.bootstrap.temperature": 0.03,
    "agent.bootstrap.clip": -1.0,
    "eval.episodes": 16,
}
"""With the defaults that they had up to format 2."""

_NOW_BY_WIDTH = {"agent.warmup_steps": 1000, "agent.replay.capacity": 100_000, "agent.target.every_updates": 100}
_NOW_BY_WIDTH_IN_PQN = {"agent.rollout_steps": 32, "agent.epochs": 4}
"""With the defaults that they had up to format 3."""

_RETUNED = {"agent.explorer.epsilon.end": (0.01, 0.05)}
"""Today's default, and that up to format 2."""

_FORMER_TEMPERATURE = {"kind": "linear", "start": 1.0, "end": 0.05, "steps": "20%"}

RENAMED_ARRAYS: dict[str, str] = {}
"""A checkpoint's arrays are named by their fields' path. After renaming a field, map its old path to the new one."""

_COUNTS = ("run", "step", "updates", "episodes", "eval_cut", "eval_episodes")


def _is_pqn(settings: dict[str, Any]) -> bool:
    return "agent.trace_decay" in settings


def before_width(settings: dict[str, Any]) -> dict[str, Any]:
    """The dotted `settings`, with no relative numbers among them, as they were up to format 3."""
    then = {"steps": settings["tuned.steps"]} | (_NOW_BY_WIDTH_IN_PQN if _is_pqn(settings) else _NOW_BY_WIDTH)
    return {
        key: then.get(key, value) if value == "auto" else value
        for key, value in settings.items()
        if key.partition(".")[0] not in ("tuned", "follow_width")
    }


def _former(settings: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    changed = {key: ("auto", then) for key, then in _NOW_AUTOMATIC.items()} | _RETUNED
    changed |= {"agent.lr": ("auto", 1e-3), "agent.rollout_steps": ("auto", 32)} if _is_pqn(settings) else {}
    return {key: then for key, (now, then) in changed.items() if key not in given and settings.get(key) == now}


def former_defaults(settings: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """What a directory from before format 3 keeps, for those of the dotted `settings` that are at today's defaults."""
    former = _former(settings, given)
    if settings.get("agent.head.kind") == "c51" and settings["agent.gamma"] < 1:
        ends = {f"agent.head.v_{end}": sign / (1 - settings["agent.gamma"]) for end, sign in (("min", -1), ("max", 1))}
        former |= {key: value for key, value in ends.items() if settings[key] == "auto"}
    return former


def namings(settings: dict[str, Any], given: Collection[str]) -> list[dict[str, Any]]:
    """The dotted `settings` as format 1 may have had them, which is what a directory is named after."""
    settings = settings | _former(settings, given)
    if settings.get("agent.explorer.temperature.kind") == "auto":
        del settings["agent.explorer.temperature.kind"]
        settings = {f"agent.explorer.temperature.{k}": v for k, v in _FORMER_TEMPERATURE.items()} | settings
    settings = {k: v for k, v in settings.items() if k not in ADDED_SETTINGS or ADDED_SETTINGS[k] != v}
    if [settings.get(f"agent.explorer.epsilon.{name}") for name in ("kind", "end")] != ["auto", 0.05]:
        return [settings]
    # Presets now spell out what was the default.
    return [settings, {key: value for key, value in settings.items() if key != "agent.explorer.epsilon.end"}]


def with_added(agent: dict[str, Any]) -> dict[str, Any]:
    """A policy's agent, with the one later setting that changes what weights of the same shapes stand for."""
    return agent | {"head": {"value_rescaling": False} | agent["head"]}


def manifest(data: dict[str, Any]) -> dict[str, Any]:
    if data["format"] == 1:
        envs = [point["values"]["env"] for point in data["settings"]]
        for point, env in zip(data["settings"], envs, strict=True):
            point["is_exact"], env["encoding"] = False, "raw"
            point["values"]["agent"]["network"]["init_output"] = 1.0
        data["kept"] = {"env.encoding": "raw"}
        if envs and all(str(env["id"]).startswith("gymnasium:ALE/") for env in envs):
            # Its Atari games had neither frame skip nor sticky actions, unless these were set.
            unset = {"frame_skip": 1, "sticky_actions": 0}
            data["kept"] |= {f"env.{k}": envs[0][k] for k, v in unset.items() if all(env[k] == v for env in envs)}
        for run in data["runs"]:
            run["journals"] = {IMPORTED: 0}
            if run["status"] == "finished":
                run["scores"] = {data["settings"][run["setting"]]["values"]["steps"]: run["eval_return"]}
    for point in data["settings"]:
        point["values"]["eval"] = _ADDED_TO_EVAL | point["values"]["eval"]
    if data["format"] < 4:
        data["kept"] = data.get("kept", {}) | {"follow_width": False}
    return data | {"format": FORMAT} | ({"has_former_defaults": True} if data["format"] < 3 else {})


def index(data: dict[str, Any], folder: str) -> dict[str, Any]:
    """A checkpoint's index. Format 1 had one share for all hosts, in a folder that we named with six digits."""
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
    """The OCDBT stores that hold a share's arrays: one, or none if they are lost, but for two faults of format 1.

    Under a path with brackets, Orbax did not merge the hosts' stores. Under one with a backslash it also wrote
    them outside the directory, taking the backslash for a separator.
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
    """A policy's description. Format 1 did not say whether the run's `agent` had a `q_function` of its own."""
    about = {"given": []} | about
    if "format" in about:
        return about
    unsure = {} if agent["kind"] in ("dqn", "pqn") else {"possible_agent": agent}
    # Nor did it say how an observation's leaves are arranged, or how the environment takes its actions.
    return about | unsure | {"format": FORMAT, "paths": None, "bounds": [], "actions": None}


def _number(cell: str, column: str, decimal_comma: bool) -> int | float | None:
    text = re.sub(r"\s", "", cell)
    if not text:
        return None
    if column in _COUNTS:
        is_grouped = re.fullmatch(r"\d{1,3}([.,']\d{3})+", text)
        return round(float(re.sub(r"\D", "", text) if is_grouped else text.replace(",", ".")))
    return float(text.replace(",", ".") if decimal_comma else text)


def table_rows(data: bytes, path: Path) -> list[dict[str, Any]]:
    """The rows of a metrics.csv, from `run` and `step` on. A spreadsheet may have saved it since."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.strip():
        return []
    advice = "It is the only record of these rows: mend it, or delete it to go on without them."
    header = re.search(r'(?:^|(?<=[\r\n,;\t]))"?run"?([,;\t]) *"?seed\b', text)
    delimiter = header[1] if header else ","
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    lines = ([cell.strip() for cell in cells] for cells in reader)
    names = next((cells for cells in lines if {"run", "step"} <= set(cells)), None)
    if names is None:
        raise InputError(f"{path} has no header with `run` and `step`. {advice}")
    wanted = {at: name for at, name in enumerate(names) if name == "run" or (name and at >= names.index("step"))}

    rows, width, last_line = [], len(names), len(text.splitlines())
    for cells in lines:
        is_torn = len(cells) < width and reader.line_num == last_line  # by a killed process
        if is_torn or not any(cells):
            continue
        width, cells = len(cells), cells + [""] * len(names)
        row = {}
        for at, name in wanted.items():
            try:
                row[name] = _number(cells[at], name, decimal_comma=delimiter != ",")
                if row[name] is None and name in ("run", "step"):
                    raise ValueError
            except (ValueError, OverflowError):
                raise InputError(f"{path}, line {reader.line_num}: {name} is {cells[at]!r}. {advice}") from None
        rows.append(row)
    return rows

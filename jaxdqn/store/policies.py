"""Saved policies: one `.npz` for each run, with no pickle in it, and a copy of it in the record."""

import collections
import dataclasses
import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jaxdqn.actions import ActionPart, Actions
from jaxdqn.errors import InputError
from jaxdqn.networks.inputs import Moments
from jaxdqn.networks.qfunction import Weights
from jaxdqn.policy import Probe
from jaxdqn.spec import Leaf, Spec
from jaxdqn.store import migrations
from jaxdqn.store.files import read_if_there, replacing
from jaxdqn.store.journal import RECORD
from jaxdqn.store.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    agent: dict[str, Any]  # the settings that decide its `q_function`
    spec: Spec
    weights: Weights
    probe: Probe | None = None  # where the user's own code takes part
    possible_agent: dict[str, Any] | None = None  # see `migrations.policy`


def _paths(directory: Path, run: int) -> tuple[Path, Path]:
    """The record's copy, and the one that people use."""
    return directory / RECORD / "policies" / f"{run}.npz", directory / "policies" / f"{run}.npz"


def _is_sound(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as file:
            return file.testzip() is None
    except (OSError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile):
        return False


def _source(directory: Path, run: int) -> Path | None:
    return next(filter(_is_sound, _paths(directory, run)), None)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, binary=True) as file:
        file.write(content)


def is_in_place(directory: Path, run: int) -> bool:
    recorded, used = map(read_if_there, _paths(directory, run))
    return bool(used) and used == recorded


def is_lost(directory: Path, run: int) -> bool:
    return _source(directory, run) is None


def mend(directory: Path, run: int) -> None:
    """Makes both copies the same as the record's, or as the other if only that one is sound."""
    if source := _source(directory, run):
        for path in _paths(directory, run):
            if read_if_there(path) != source.read_bytes():
                _write(path, source.read_bytes())


def _leaf_paths(structure: Any) -> list[list[list[Any]]]:
    """The way to each leaf of a tree, as steps such as ["key", "position"], ["idx", 0] or ["name", "grid"]."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    steps = [[(kind, getattr(entry, kind)) for entry in path for kind in entry.__match_args__] for path, _ in paths]
    return [[[kind, x if isinstance(x, int) else str(x)] for kind, x in path] for path in steps]


def _skeleton(paths: Sequence[Sequence[Any]]) -> Any:
    """A tree whose leaves lie at `paths`. A named tuple stands in for any class with attributes."""
    if not paths[0]:
        return 0
    branches: dict[Any, list[Any]] = {}
    for (_, label), *rest in paths:
        branches.setdefault(label, []).append(rest)
    children = {label: _skeleton(rests) for label, rests in branches.items()}
    kind = paths[0][0][0]
    if kind == "name":
        return collections.namedtuple("Observation", children, rename=True)(*children.values())
    if kind == "idx":
        return tuple(children.values())
    return children if list(children) == sorted(children) else collections.OrderedDict(children)


def save(directory: Path, run: int, policy: SavedPolicy) -> None:
    spec, probe = policy.spec, policy.probe
    stats = {name: moments._asdict() for name, moments in policy.weights.stats.items()}
    tree = {
        "params": policy.weights.params,
        "stats": stats,
        "state": policy.weights.state,
        "prior": policy.weights.prior,
    }
    if policy.weights.extent is not None:
        tree["extent"] = policy.weights.extent
    if probe:
        tree["probe"] = {"q": probe.q, "observations": {str(i): x for i, x in enumerate(probe.observations)}}
    arrays = traverse_util.flatten_dict(tree)
    about = {
        "format": migrations.FORMAT,
        "agent": policy.agent,
        "observation": spec.leaves,
        "paths": _leaf_paths(spec.structure),
        "actions": spec.actions and {"parts": spec.actions.parts, "paths": _leaf_paths(spec.actions.structure)},
        "bounds": spec.bounds,
        "num_actions": spec.num_actions,
        "frame_stack": spec.frame_stack,
        "probed_on": probe and probe.platform,
        "arrays": list(arrays),
    }
    content = io.BytesIO()
    np.savez(content, about=json.dumps(about), **{"/".join(map(str, path)): x for path, x in arrays.items()})
    for path in _paths(directory, run):
        _write(path, content.getvalue())


def _spec(about: dict[str, Any]) -> Spec:
    leaves = tuple(Leaf(tuple(shape), *rest) for shape, *rest in about["observation"])
    actions = None
    if stored := about["actions"]:
        parts = tuple(ActionPart(*map(tuple, part)) for part in stored["parts"])
        actions = Actions(parts, jax.tree.structure(_skeleton(stored["paths"])))
    return Spec(
        leaves,
        about["num_actions"],
        frame_stack=about["frame_stack"],
        structure=jax.tree.structure(_skeleton(about["paths"])) if about["paths"] else None,
        actions=actions,
        bounds=tuple(map(tuple, about["bounds"])),
    )


def load(directory: Path, manifest: Manifest, run: int) -> SavedPolicy:
    manifest.check_number(run, directory)
    path, stored = _source(directory, run), manifest.runs[run]
    if path is None and stored.status == "pending":
        raise InputError(f"run {run} has no policy yet in {directory}.")
    if path is None:
        advice = "Train it again with the same command, which restores it from its last checkpoint."
        raise InputError(f"{_paths(directory, run)[1]} is missing or damaged. {advice}")
    try:
        with np.load(path, allow_pickle=False) as file:
            about = migrations.policy(
                json.loads(file["about"].item()), manifest.settings[stored.setting].values["agent"]
            )
            tree = traverse_util.unflatten_dict({tuple(p): file["/".join(map(str, p))] for p in about["arrays"]})
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error}).") from error
    stats = {name: Moments(**moments) for name, moments in tree.get("stats", {}).items()}
    weights = Weights(tree["params"], stats, tree.get("state", {}), tree.get("extent"), tree.get("prior", {}))
    probe = None
    if "probe" in tree:
        probe = Probe(list(tree["probe"]["observations"].values()), tree["probe"]["q"], about["probed_on"])
    return SavedPolicy(about["agent"], _spec(about), weights, probe, about.get("possible_agent"))

"""Encodes and reads a policy as an `.npz` file, without pickle."""

import collections
import dataclasses
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from jaxdqn.errors import InputError
from jaxdqn.identity.probes import Probe
from jaxdqn.networks import inputs
from jaxdqn.networks.qfunction import Weights
from jaxdqn.networks.tails import Tails
from jaxdqn.spec import Leaf, Spec
from jaxdqn.spec.actions import ActionPart, Actions
from jaxdqn.store import migrations


@dataclasses.dataclass(frozen=True)
class SavedPolicy:
    agent: dict[str, Any]  # the settings that decide its `q_function`
    spec: Spec
    weights: Weights
    probe: Probe | None = None  # only if the policy uses the user's code
    possible_agent: dict[str, Any] | None = None  # see `migrations.policy`


def _leaf_paths(structure: Any) -> list[list[list[Any]]]:
    """The path to each leaf of a pytree, as steps such as ["key", "position"], ["idx", 0] or ["name", "grid"]."""
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    steps = [[(kind, getattr(entry, kind)) for entry in path for kind in entry.__match_args__] for path, _ in paths]
    return [[[kind, x if isinstance(x, int) else str(x)] for kind, x in path] for path in steps]


def _skeleton(paths: Sequence[Sequence[Any]]) -> Any:
    """Builds a pytree with leaves at `paths`. A named tuple stands in for any class with attributes."""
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


def encode(policy: SavedPolicy, score: float | None = None) -> bytes:
    """Returns the bytes of the `.npz` file. `score` comes from the evaluation at which the policy was kept."""
    spec, probe = policy.spec, policy.probe
    tree = {
        "params": policy.weights.params,
        "stats": {name: stats._asdict() for name, stats in policy.weights.stats.items()},
        "state": policy.weights.state,
        "prior": policy.weights.prior,
    }
    if policy.weights.extent is not None:
        tree["extent"] = policy.weights.extent
    if policy.weights.tails is not None:
        tree["tails"] = policy.weights.tails._asdict()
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
        "given": [(leaf.shape, leaf.dtype) for leaf in spec.given],
        "score": score,
        "arrays": list(arrays),
    }
    content = io.BytesIO()
    np.savez(content, about=json.dumps(about), **{"/".join(map(str, path)): x for path, x in arrays.items()})
    return content.getvalue()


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
        given=tuple(Leaf(tuple(shape), dtype) for shape, dtype in about["given"]),
    )


@contextmanager
def _opened(path: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    try:
        with np.load(path, allow_pickle=False) as file:
            yield json.loads(file["about"].item()), file
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error}).") from error


def read_score(path: Path) -> float:
    with _opened(path) as (about, _):
        return about["score"]


def read(path: Path, agent: dict[str, Any]) -> SavedPolicy:
    """Reads a policy. `agent` is the run's agent settings from the manifest, which format 1 needs."""
    with _opened(path) as (about, file):
        about = migrations.policy(about, agent)
        tree = traverse_util.unflatten_dict({tuple(p): file["/".join(map(str, p))] for p in about["arrays"]})
    stats = {name: inputs.from_arrays(arrays) for name, arrays in tree.get("stats", {}).items()}
    tails = Tails(**tree["tails"]) if "tails" in tree else None
    weights = Weights(tree["params"], stats, tree.get("state", {}), tree.get("extent"), tree.get("prior", {}), tails)
    probe = None
    if "probe" in tree:
        probe = Probe(list(tree["probe"]["observations"].values()), tree["probe"]["q"], about["probed_on"])
    return SavedPolicy(about["agent"], _spec(about), weights, probe, about.get("possible_agent"))

"""Saved policies: one `.npz` for each run, with no pickle in it."""

import dataclasses
import functools
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxdqn.agents import DQN, Agent
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.naming import lookup
from jaxdqn.networks.heads import Prediction
from jaxdqn.networks.inputs import Moments
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.networks.torsos import Custom
from jaxdqn.request.config import StartFrom
from jaxdqn.settings import Part, nest, to_table
from jaxdqn.spec import Leaf, PyTree, Spec
from jaxdqn.store.files import replacing
from jaxdqn.store.manifest import read_manifest


def _path(directory: str | os.PathLike[str], run: int) -> Path:
    return Path(directory).expanduser() / "policies" / f"{run}.npz"


def save_policy(directory: Path, run: int, agent: Agent, spec: Spec, weights: Weights) -> None:
    stats = {name: moments._asdict() for name, moments in weights.stats.items()}
    arrays = traverse_util.flatten_dict({"params": weights.params, "stats": stats})
    about = {
        "agent": to_table({"network": agent.network, "head": agent.head, "reward_scale": agent.reward_scale}),
        "observation": spec.leaves,
        "num_actions": spec.num_actions,
        "frame_stack": spec.frame_stack,
        "arrays": list(arrays),
    }
    _path(directory, run).parent.mkdir(exist_ok=True)
    with replacing(_path(directory, run), binary=True) as file:
        np.savez(file, about=json.dumps(about), **{"/".join(map(str, path)): x for path, x in arrays.items()})


def _read(directory: str | os.PathLike[str], run: int) -> tuple[dict[str, Any], Weights]:
    path = _path(directory, run)
    if not path.exists():
        count = len(read_manifest(directory).runs)
        reason = "has no policy yet" if run in range(count) else f"is not one of the runs 0 to {count - 1}"
        raise InputError(f"run {run!r} {reason} in {directory}.")
    try:
        with np.load(path, allow_pickle=False) as file:
            about = json.loads(file["about"].item())
            tree = traverse_util.unflatten_dict({tuple(p): file["/".join(map(str, p))] for p in about["arrays"]})
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error}).") from error
    return about, Weights(tree["params"], {name: Moments(**m) for name, m in tree.get("stats", {}).items()})


@functools.lru_cache(maxsize=1)
def _runs_by_seed(directory: str, modified: int) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for run, record in enumerate(read_manifest(directory).runs):
        found.setdefault(record.seed, []).append(run)
    return found


def initial_weights(origin: StartFrom, seed: int, like: Weights) -> Weights:
    """The weights that `origin` names for a run with this seed, checked against the shapes of `like`."""
    assert origin.dir is not None
    with under("start_from"):
        run = origin.run
        if run is None:
            folder = Path(origin.dir).expanduser().resolve()
            by_seed = _runs_by_seed(str(folder), folder.stat().st_mtime_ns if folder.exists() else 0)
            matches = [0] if list(by_seed.values()) == [[0]] else by_seed.get(seed, [])
            if len(matches) != 1:
                raise InputError(f"needs a value, since {len(matches)} runs in {origin.dir} have seed {seed}.", "run")
            run = matches[0]
        weights = _read(origin.dir, run)[1]
        if jax.tree.map(np.shape, weights) != jax.tree.map(lambda x: x.shape, like):
            reason = "has weights of other shapes. Use the same network, head, normalize_obs and observations."
            raise bad_value("dir", origin.dir, reason)
    return weights


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A trained greedy policy. Its methods take raw observations [batch, ...], and work under `jit`."""

    q_function: QFunction
    weights: Weights

    def predict(self, observations: PyTree) -> Prediction:
        """The head's whole output, such as quantiles, in scaled reward units."""
        arrays, structure = jax.tree.flatten(observations, is_leaf=lambda x: isinstance(x, list))
        leaves = self.q_function.spec.leaves
        if len(arrays) != len(leaves):
            raise InputError(f"expected observations of {len(leaves)} arrays, not {len(arrays)}.")
        cast = []
        for leaf, x in zip(leaves, map(jnp.asarray, arrays), strict=True):
            if x.ndim == 0 or leaf.shape not in (x.shape[1:], (*x.shape[1:], 1)):
                raise InputError(f"expected a batch of observations shaped {('batch', *leaf.shape)}, not {x.shape}.")
            cast.append(x.reshape(len(x), *leaf.shape).astype(leaf.dtype))
        return self._forward(jax.tree.unflatten(structure, cast))

    @functools.cached_property
    def _forward(self) -> Any:
        return functools.partial(jax.jit(self.q_function.__call__), self.weights)

    def q(self, observations: PyTree) -> jax.Array:
        """[batch, actions] expected returns in the environment's reward units; -inf for illegal actions."""
        values = self.predict(observations)
        q = values.q / self.q_function.reward_scale
        return q if values.mask is None else jnp.where(values.mask, q, -jnp.inf)

    def act(self, observations: PyTree) -> jax.Array:
        """[batch] greedy actions."""
        return self.predict(observations).greedy()


def load_policy(directory: str | os.PathLike[str], run: int = 0, overrides: Mapping[str, Any] | None = None) -> Policy:
    """The final policy of a run.

    A network or head named as `package.module:name` is imported. One that had no name must be passed
    again, as in `overrides={"agent.network": MyNet()}`.
    """
    read_manifest(directory)
    about, weights = _read(directory, run)
    given = nest(overrides or {}).get("agent", {})
    with under("agent"):
        saved = about["agent"]
        for name, value in given.items():
            is_module = name == "network" and saved[name]["kind"] == "custom" and not isinstance(value, Mapping | Part)
            saved = nest({f"{name}.module" if is_module else name: value}, saved)
        agent = DQN().update(saved)
        if isinstance(agent.network, Custom):
            with under("network"):
                lookup(agent.network.module)
    leaves = tuple(Leaf(tuple(shape), dtype, categories) for shape, dtype, categories in about["observation"])
    return Policy(agent.q_function(Spec(leaves, about["num_actions"], frame_stack=about["frame_stack"])), weights)

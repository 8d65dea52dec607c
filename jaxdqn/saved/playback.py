"""Plays saved policies, to score them or to record a GIF."""

import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxdqn.envs import Env
from jaxdqn.envs.catalog import prefix_of
from jaxdqn.envs.config import one_call
from jaxdqn.envs.render import picture, renderer
from jaxdqn.envs.wrappers import inner_state
from jaxdqn.errors import InputError, RunError, bad_value, under
from jaxdqn.explorers import epsilon_greedy
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.objects.dotted import flatten, is_under, nest
from jaxdqn.objects.naming import is_unnamed
from jaxdqn.policy import Policy
from jaxdqn.saved.destinations import destination
from jaxdqn.saved.objects import Overrides, with_objects
from jaxdqn.saved.policies import open_policy
from jaxdqn.saved.results import manifest_with_objects
from jaxdqn.settings import AUTOMATIC
from jaxdqn.spec import SCREEN_SIDE, Spec
from jaxdqn.store import policies
from jaxdqn.store.manifest import Manifest
from jaxdqn.store.policies import At
from jaxdqn.training import faults
from jaxdqn.training.evaluation import FINAL_EPISODES, Evaluation, Played, play_episodes

SLOWEST_GIF, FASTEST_GIF = 0.1, 50  # frames a second. Browsers slow down a faster GIF


def _environment(manifest: Manifest, run: int, overrides: Overrides, policy: Policy) -> Env:
    stored, changes = manifest.values(run)["env"], nest(overrides or {}).get("env", {})
    at_hand = with_objects({"env": stored}, manifest.point(run), {})["env"]
    with under("env"):
        if (
            isinstance(changes.get("id"), str)
            and not is_unnamed(stored["id"])
            and prefix_of(changes["id"]) != prefix_of(stored["id"])
        ):
            at_hand = at_hand | {"params": {}, "options": {}, "workers": 0}  # these are specific to a suite
        env = Env.of(nest(changes, at_hand)).resolve()
        if difference := env.build(1).spec.difference(policy.q_function.spec):
            raise InputError(f"has other observations or actions than the policy, which was trained with {difference}.")
    return env


def _check(epsilon: float, overrides: Overrides, *eval_keys: str) -> None:
    if not 0 <= epsilon <= 1:
        raise bad_value("epsilon", epsilon, "must lie between 0 and 1.")
    for key in flatten(nest(overrides or {})):
        if not is_under(key, ("env", "agent", *eval_keys)):  # `open_policy` takes the agent's Python objects
            raise InputError(f"cannot be changed here. Only {', '.join(['env.*', *eval_keys])} can.", key)


def _play_in(
    env: Env, q_function: QFunction, settings: Evaluation, epsilon: float, weights: Weights, key: jax.Array
) -> Played:
    return play_episodes(env.build(settings.episodes), q_function, weights, key, settings.max_steps, epsilon)


@one_call()
def score(
    directory: str | os.PathLike[str],
    runs: Sequence[int] | None = None,
    *,
    at: At = "last",
    episodes: int | None = None,
    epsilon: float = 0.0,
    seed: int = 0,
    overrides: Overrides = None,
    allow_code_change: bool = False,
) -> pd.DataFrame:
    """Plays saved policies without learning: one row for each of `runs`, or for each run that has a policy.

    `episodes` defaults to `eval.episodes` if `overrides` has it, and otherwise to 100. The episodes differ from those
    of every evaluation in training, so they give a fair score to the policy `at="best"`.
    """
    _check(epsilon, overrides, "eval.episodes", "eval.max_steps")
    changes = nest(overrides or {}).get("eval", {})
    episodes = changes.get("episodes", AUTOMATIC) if episodes is None else episodes
    changes |= {"episodes": FINAL_EPISODES if episodes == AUTOMATIC else episodes}
    path, manifest = Path(directory).expanduser(), manifest_with_objects(directory)

    def has_policy(run: int) -> bool:
        if at == "last":
            return manifest.runs[run].status != "pending"
        try:
            return bool(policies.load(path, manifest, run, at))
        except InputError:
            return False

    runs = [] if runs is None else list(runs)
    # If no run has a policy, loading run 0 raises the error that says why.
    runs = runs or [run for run in range(len(manifest.runs)) if has_policy(run)] or [0]
    by_point: dict[int, list[int]] = {}
    for run in runs:
        by_point.setdefault(manifest.runs[manifest.check_number(run, path)].setting, []).append(run)

    rows = {}
    for point, point_runs in by_point.items():  # one compilation per point, freed before the next
        policy = open_policy(path, manifest, point_runs[0], at, overrides, allow_code_change)
        env = _environment(manifest, point_runs[0], overrides, policy)
        with under("eval"):
            settings = Evaluation().update(manifest.settings[point].values["eval"] | changes)
        spec = env.build(1).spec
        player = jax.jit(functools.partial(_play_in, env, policy.q_function, settings, epsilon))
        for run in point_runs:
            stored = manifest.runs[run]
            weights = policies.load(path, manifest, run, at).weights
            played = jax.device_get(player(weights, jax.random.fold_in(jax.random.key(seed), stored.seed)))
            cause = played.describe_fault(spec) if weights.are_finite() else "its weights are not finite"
            if cause:
                warnings.warn(f"run {run} of {path} has no score: {cause}.", stacklevel=3)
            returns = played.episodes.returns * (np.nan if cause else 1)
            rows[run] = manifest.identity(run) | {
                "status": stored.status,
                "eval_return": returns.mean(),
                "std": returns.std(),
                "eval_length": played.episodes.lengths.mean(),
                "eval_cut": played.episodes.cut.sum(),
            }
    return pd.DataFrame(rows[run] for run in runs)


def _frame_rate(settings: Env, spec: Spec, has_own_pictures: bool) -> float:
    if has_own_pictures and (declared := settings.source().frame_rate()):
        return float(np.clip(declared / settings.frame_skip, SLOWEST_GIF, FASTEST_GIF))
    moves_by_cells = 0 < spec.image_side < SCREEN_SIDE or prefix_of(settings.id) in ("craftax", "jumanji")
    return 10 if moves_by_cells else 33 / min(settings.frame_skip, 2)


@one_call()
def play(
    directory: str | os.PathLike[str],
    run: int = 0,
    *,
    at: At = "last",
    out: str | os.PathLike[str] | None = None,
    epsilon: float = 0.0,
    seed: int = 0,
    max_steps: int = 500,
    fps: float | None = None,
    overrides: Overrides = None,
    allow_code_change: bool = False,
) -> tuple[Path, float]:
    """Writes a GIF of one episode, of at most `max_steps`. Returns its path and the episode's return."""
    _check(epsilon, overrides)
    if fps is not None and not SLOWEST_GIF <= fps <= FASTEST_GIF:
        raise bad_value("fps", fps, f"a GIF shows between {SLOWEST_GIF} and {FASTEST_GIF} frames a second.")
    if out and Path(out).suffix.lower() in (".mp4", ".webm", ".mov", ".avi", ".mkv"):
        raise bad_value("out", str(out), "the film is a GIF. Name it .gif, and convert it with ffmpeg.")
    manifest = manifest_with_objects(directory)
    policy = open_policy(Path(directory).expanduser(), manifest, run, at, overrides, allow_code_change)
    policy.check_weights()
    settings = _environment(manifest, run, overrides, policy)
    env = settings.build(1, filming=True)

    @jax.jit
    def step(key: jax.Array, state: Any, obs: Any, carry: Any) -> Any:
        act_key, env_key = jax.random.split(key)
        carry, values = policy.q_function.step(policy.weights, carry, obs)
        action = epsilon_greedy(act_key, values, epsilon).astype(np.int32)
        state, result = env.step(env_key, state, action)
        carry = policy.q_function.after(carry, action, result.reward, result.done)
        return state, result, carry, faults.in_episodes(env.spec, result)

    keys = jax.random.split(jax.random.key(seed))
    state, obs = jax.jit(env.reset)(keys[0])
    states, seen, total, carry = [state], [obs], 0.0, policy.start(1)
    fault = faults.in_reset(env.spec, obs)
    for time in range(max_steps):
        if fault.item():
            break
        state, result, carry, fault = step(jax.random.fold_in(keys[1], time), state, obs, carry)
        obs, total = result.obs, total + result.reward.item()
        states.append(state)
        seen.append(result.final_obs)
        if result.done.item():
            break
    if fault.item():
        env.close(state)
        raise RunError(f"cannot play run {run}: at step {len(seen) - 1}, {faults.describe(env.spec, fault.item())}.")
    own_pictures = settings.source().film([inner_state(env, state) for state in states])
    env.close(state)

    if own_pictures:
        first, *rest = map(picture, own_pictures)
    else:
        render = renderer(str(settings.id), env.spec)
        first, *rest = (render([np.asarray(x)[0] for x in jax.tree.leaves(obs)]) for obs in seen)
    path = destination(out, Path(directory, "figures"), f"{policies.file_name(run, at)}.gif")
    path.parent.mkdir(parents=True, exist_ok=True)
    rate = fps or _frame_rate(settings, env.spec, has_own_pictures=bool(own_pictures))
    milliseconds = 10 * round(100 / rate)  # a GIF counts hundredths of a second
    first.save(path, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return path, total

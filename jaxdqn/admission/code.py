"""Detects edits to the code that a directory was trained with, and refuses them like a changed setting."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.admission.mismatch import Mismatch
from jaxdqn.envs import Env
from jaxdqn.envs.host.stepping.generators import seeded
from jaxdqn.errors import ALLOW_CODE_CHANGE
from jaxdqn.explorers import epsilon_greedy
from jaxdqn.identity import fingerprint
from jaxdqn.identity.host_code import ROLLOUT_STEPS, HostCode, HostFingerprint, edits, trial_of
from jaxdqn.identity.tables import digest
from jaxdqn.networks import Prediction
from jaxdqn.runtime.program import Program
from jaxdqn.settings import to_table
from jaxdqn.store.manifest import Code, Manifest
from jaxdqn.store.text import printable


def _device_rollout(settings: Env) -> Callable[[], dict[str, Any]]:
    """Returns a `Trial.play` that takes random legal actions in a JAX environment that calls back into Python."""
    env, name = settings.build(1), digest(to_table(settings))  # a sweep's points may have different parameters

    def step(now: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], Any]:
        (state, obs), (action_key, env_key) = now, jax.random.split(key)
        anything = Prediction(jnp.zeros((1, env.spec.num_actions)), env.spec.legal(obs))
        state, result = env.step(env_key, state, epsilon_greedy(action_key, anything, 1.0).astype(jnp.int32))
        return (state, result.obs), jax.tree.leaves((result.final_obs, result.reward, result.done))

    @jax.jit
    def rollout() -> list[jax.Array]:
        keys = jax.random.split(jax.random.key(0), ROLLOUT_STEPS + 1)
        (state, _), steps = jax.lax.scan(step, env.reset(keys[0]), keys[1:])
        env.close(state)
        return steps

    def play() -> dict[str, Any]:
        with seeded(0):
            steps = jax.device_get(rollout())
        return {f"{name}/{time}": [x[time] for x in steps] for time in range(ROLLOUT_STEPS)}

    return play


def _host_code(program: Program) -> dict[str, HostCode]:
    """Returns the host code that a program runs: its environment's, and that of any callbacks in its jaxprs."""
    found = {"environment": program.source.host_code()}
    if callbacks := [x for traced in program.jaxprs for x in fingerprint.callbacks_in(traced.jaxpr)]:
        play = dict if program.source.is_on_host else _device_rollout(program.settings.env)
        found["callbacks"] = HostCode(trial_of({f"callback {i}": x for i, x in enumerate(callbacks)}, play))
    return found


def code_of(program: Program) -> tuple[Code, list[HostFingerprint]]:
    """Returns the hashes that the manifest stores for a program, and the fingerprints of its host code."""
    host = _host_code(program)
    entry_point, prints = host["environment"].entry_point, {name: HostFingerprint(x) for name, x in host.items()}
    code = Code(
        program=fingerprint.of_program(*program.jaxprs),
        source=fingerprint.of_source(program.settings) + (fingerprint.of_source(entry_point) if entry_point else ""),
        runtime=fingerprint.runtime(),
        python=sys.implementation.cache_tag,
        host={name: found.entries for name, found in prints.items()},
    )
    return code, list(prints.values())


def _edits(old: Code, new: Code) -> list[str]:
    """Names what was edited. Compares jaxprs if the versions match, and otherwise hashes of the source."""
    same_versions = (old.runtime, old.python) == (new.runtime, new.python)
    found: list[str] = []
    if old.python == new.python:  # bytecode differs between Python versions
        for name in sorted(old.host.keys() & new.host.keys()):
            found += edits(old.host[name], new.host[name], same_versions)
    is_edited = old.program != new.program if same_versions else old.source != new.source
    return found or ["the loss, network, optimiser or environment"] * is_edited


class Checked(NamedTuple):
    notes: list[str]  # for the history
    host_code: list[HostFingerprint]
    is_unverified: bool  # whether the user has host code, and the directory is too old to have its inventory


def check_code(manifest: Manifest, programs: dict[int, Program], allow_change: bool) -> Checked:
    """Checks and records the code of `programs`, keyed by point.

    An edit can change a program's key, so each point remembers the key that it had.
    """
    notes, before, is_unverified = [], dict(manifest.code), False
    fingerprinted = {program: code_of(program) for program in dict.fromkeys(programs.values())}
    for index, program in programs.items():
        stored, (new, prints) = manifest.settings[index], fingerprinted[program]
        old = before.get(stored.code or program.key, new)
        edited = _edits(old, new)
        if edited and not allow_change:
            raise Mismatch(
                f"was trained with different code or data: there is a change in {printable(', '.join(edited[:3]))}. "
                f"Use another --out (or out=), or go on with the new code by {ALLOW_CODE_CHANGE}."
            )
        is_unverified |= not old.host and any(found.has_users_code for found in prints)
        if edited:
            notes.append("went on with changed code")
        if old.runtime != new.runtime:
            notes.append(f"went on after an upgrade from {old.runtime}")
        stored.code, manifest.code[program.key] = program.key, new
    host_code = [found for _, prints in fingerprinted.values() for found in prints]
    return Checked(list(dict.fromkeys(notes)), host_code, is_unverified)

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn.envs.base import TimeStep
from jaxdqn.spec import Leaf, Spec
from jaxdqn.training import faults

LARGEST, INF, NAN = np.finfo(np.float32).max, np.inf, np.nan
SPEC = Spec(
    (Leaf((3,), "float32"), Leaf((1,), "int32"), Leaf((2, 2), "float32")),
    num_actions=2,
    num_envs=2,
    structure=jax.tree.structure({"arm": 0, "count": 0, "map": 0}),
    ranges=((np.float32([0, -LARGEST, -1]), np.float32([INF, LARGEST, 1])), None, None),
)
UNDECLARED = ", or too large for float32, and its space declares no such bound"


def observed(key=None, entry=(), value=0.0):
    """Observations of zeros, but for one entry of the second environment's."""
    obs = jax.tree.map(np.array, SPEC.zeros(2))
    if key:
        obs[key][1, *entry] = value
    return obs


def named(obs, final_obs, reward=0.0, ends=False):
    step = TimeStep(obs, np.float32([0, reward]), np.array([False, ends]), np.zeros(2, bool), final_obs)
    code = int(faults.in_step(SPEC, step))
    return faults.describe(SPEC, code).removeprefix("the environment's ") if code else None


@pytest.mark.parametrize(
    ("key", "entry", "value", "expected"),
    [
        ("arm", (0,), INF, None),
        ("arm", (1,), INF, None),
        ("arm", (1,), -INF, None),
        ("arm", (2,), LARGEST, None),
        ("arm", (0,), -INF, f"observation['arm'][0] is -inf{UNDECLARED}"),
        ("arm", (2,), INF, f"observation['arm'][2] is inf{UNDECLARED}"),
        ("arm", (1,), NAN, "observation['arm'][1] is NaN"),
        ("map", (0, 0), INF, f"observation['map'][0, 0] is inf{UNDECLARED}"),
        ("map", (1, 0), NAN, "observation['map'][1, 0] is NaN"),
    ],
)
def test_an_infinity_is_a_reading_only_inside_declared_bounds(key, entry, value, expected):
    obs = observed(key, entry, value)
    assert named(obs, obs) == expected


def test_the_reward_and_both_ends_of_an_episode_are_named():
    sound, broken = observed(), observed("arm", (2,), NAN)
    assert named(sound, sound, reward=NAN) == "reward is NaN"
    assert named(sound, sound, reward=-INF) == "reward is -inf, or too large for float32"
    assert named(sound, broken, ends=True) == "observation['arm'][2] at the end of an episode is NaN"
    assert named(broken, sound, ends=True) == "observation['arm'][2] at the start of an episode is NaN"


def test_an_entry_of_a_frame_stack_is_named_within_its_frame():
    spec = dataclasses.replace(Spec((Leaf((6,), "float32"),), 2), frame_stack=2)
    code = faults.in_reset(spec, np.float32([[0, 0, 0, 0, NAN, 0]])).item()
    assert faults.describe(spec, code) == "the environment's observation[1] at the start of an episode is NaN"


def test_only_the_first_fault_of_the_updates_is_kept():
    fault = faults.none_yet()
    for tick, (loss, norm) in enumerate([(1, 1), (1, NAN), (INF, NAN)], 1):
        fault = faults.first(fault, faults.in_updates({"loss": jnp.float32(loss), "grad_norm": norm}), tick)
    code, tick = faults.code_and_tick(fault)
    assert (faults.describe(SPEC, code), tick) == ("the norm of the gradient is NaN", 2)

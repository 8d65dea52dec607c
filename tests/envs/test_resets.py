"""A costly reset is computed only where an episode ends, and gives the worlds that a cheap one would."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn import Env, Trainer
from jaxdqn.envs.device import resets
from tests import toys
from tests.helpers import train


def world(key):
    return {
        "map": jax.lax.scan(
            lambda x, k: (x + jax.random.uniform(k, (3,)), None), jnp.zeros(3), jax.random.split(key, 4)
        )[0]
    }


@pytest.mark.parametrize("way", [resets._in_a_loop, resets._in_a_branch])
def test_either_way_gives_each_ended_environment_its_own_world(way):
    keys, current = jax.random.split(jax.random.key(0), 130), {"map": -jnp.ones((130, 3))}
    ended = np.random.default_rng(0).permuted(np.arange(130) < np.array([[0], [1], [8], [9], [130]]), axis=1)
    expected = np.where(ended[..., None], jax.vmap(world)(keys)["map"], -1)
    one = jax.jit(lambda flags: way(world, keys, flags, current)["map"])
    np.testing.assert_array_equal(list(map(one, ended)), expected)
    for runs in (slice(0, 3), slice(None)):
        np.testing.assert_array_equal(jax.vmap(one)(ended[runs]), expected[runs])


def test_on_an_accelerator_a_sweep_keeps_one_branch_with_no_loop_in_it():
    def one(ended):
        return resets._in_a_branch(world, jax.random.split(jax.random.key(0), 64), ended, {"map": jnp.zeros((64, 3))})

    text = str(jax.make_jaxpr(jax.vmap(one))(np.zeros((2, 64), bool)))
    assert text.count("cond[") == 1 and "while[" not in text and set(re.findall(r"unroll=(\d+)", text)) == {"4"}


class Costly(toys.Counter):
    def __init__(self, size):
        self.size, self.worlds = size, []

    def reset_env(self, key, params):
        tag = jax.random.randint(key, (self.size,), 1, 10**6).min() * 16 + jax.random.bits(key, (), jnp.uint8) % 16
        jax.debug.callback(self.worlds.append, tag)
        return jnp.array([0, tag, 0], jnp.float32), toys.State(0, tag)


@pytest.mark.parametrize(("size", "is_costly"), [(1, False), (1000, True)])
def test_only_a_costly_reset_waits_for_an_episode_to_end(size, is_costly):
    game = Costly(size)
    env = Env(id=game, num_envs=4).resolve().build()

    def step(state, key):
        state, result = env.step(key, state, jnp.zeros(4, int))
        return state, result.obs[:, 1]

    tags = jax.lax.scan(step, env.reset(jax.random.key(0))[0], jax.random.split(jax.random.key(1), 30))[1]
    jax.effects_barrier()
    assert len(np.unique(tags)) == 4 * 6  # every episode of six steps has a world of its own
    assert len(game.worlds) == (4 * 6 if is_costly else 4 * 31)


def test_an_episodes_metrics_are_averaged_over_the_episodes_that_ended():
    class Scored(toys.Counter):
        def step_env(self, key, state, action, params):
            info = {"metrics": {"one": 1}, "episode_metrics": {"length": state.time + 1}}
            return *super().step_env(key, state, action, params)[:4], info

    _, metrics = train(Trainer(Scored(), num_envs=4, steps=200).update({"agent.warmup_steps": 0}))
    np.testing.assert_array_equal(metrics["env/length"], metrics["episode_length"])
    assert np.nanmax(metrics["env/length"]) > 1 and (metrics["env/one"] == 1).all()

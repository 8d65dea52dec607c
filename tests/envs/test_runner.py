import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn.envs import runner

ENV, PARAMS = runner.Runner(), runner.RunnerParams()


def survived(player, key, state, params=PARAMS, frames=2000):
    def frame(carry, key):
        state, alive = carry
        _, state, _, hit, _ = ENV.step_env(key, state, player(jax.random.fold_in(key, 7), state, params), params)
        return (state, alive & ~hit), alive & ~hit

    return jax.lax.scan(frame, (state, True), jax.random.split(key, frames))[1].sum()


def courses(player):
    def one(key):
        return survived(player, key, ENV.reset_env(jax.random.fold_in(key, 2**31), PARAMS)[1])

    return jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), 300))


def scripted(key, state, params):
    return runner.scripted_action(state, params)


def test_the_scripted_player_survives_random_courses():
    assert (courses(scripted) == 2000).all()


def test_the_scripted_player_survives_the_hardest_blocks_at_every_speed_and_phase():
    """Smaller blocks lie inside the largest, and its jumps depend only on their left edges."""

    def one(speed, phase, gap):
        lefts = 14 + speed * (5 + phase + gap * jnp.arange(3))
        blocks = jnp.stack([lefts, jnp.full(3, runner.WIDTHS[1]), jnp.full(3, runner.HEIGHTS[1])], axis=1)
        state = runner.RunnerState(0, jnp.int32(0), jnp.int32(0), blocks)
        return survived(scripted, jax.random.key(0), state, PARAMS.replace(start_speed=speed), 60)

    grid = np.array(
        list(itertools.product(np.linspace(3, 6, 61), np.linspace(0, 1, 41), runner.GAPS[0] + np.arange(-1, 1, 0.25)))
    )
    assert (jax.jit(jax.vmap(one))(*grid.T) == 60).all()


@pytest.mark.parametrize("player", [lambda *_: 0, lambda *_: 1, lambda key, *_: jax.random.bernoulli(key)])
def test_trivial_play_does_not_get_far(player):
    assert courses(player).mean() < 50


def test_the_frame_shows_the_state():
    blocks = jnp.array([[30.0, 5, 8], [78, 6, 14], [150, 4, 6]])
    expected = np.zeros((80, 80, 1), np.uint8)
    expected[68:], expected[60:68, 30:35], expected[54:68, 78:], expected[47:57, 8:14] = 64, 160, 160, 255
    np.testing.assert_array_equal(ENV.get_obs(runner.RunnerState(0, jnp.int32(11), 0, blocks)), expected, strict=True)

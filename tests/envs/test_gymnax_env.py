import functools
import subprocess
import sys

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import spaces
from gymnax.wrappers import FlattenObservationWrapper, LogWrapper
from gymnax.wrappers.purerl import GymnaxWrapper

from jaxdqn import Env, InputError, Trainer
from jaxdqn.envs.suites.gymnax import discrete_ids
from tests import toys

KEY = jax.random.key(0)


def rollout(env, actions, state=None):
    def step(state, item):
        return env.step(item[0], state, item[1])

    keys = jax.random.split(KEY, len(actions))
    return jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[0] if state is None else state, (keys, actions))[1])()


@pytest.mark.slow
def test_every_discrete_environment_steps_without_changing_a_type():
    ids = discrete_ids()
    assert len(ids) == 22  # gymnax's 21, and Runner
    for name in ids:
        trainer = Trainer(name, num_envs=2).update({"agent.warmup_steps": 0, "agent.replay.capacity": 20})
        before = jax.eval_shape(trainer.init, 0)
        assert jax.eval_shape(trainer.step, before, 0)[0] == before, name


@pytest.mark.parametrize(
    "name", ["Breakout-MinAtar", "Asterix-MinAtar", "SpaceInvaders-MinAtar", "Catch-bsuite", "DeepSea-bsuite"]
)
def test_observations_declared_binary_lose_nothing(name):
    env, params = gymnax.make(name)
    assert Env(id=name).resolve().build().spec.leaves[0].dtype == "bool"

    def step(state, key):
        _, state, *_, info = env.step(key, state, jax.random.randint(key, (), 0, env.num_actions), params)
        return state, info["final_observation"]

    seen = jax.jit(lambda: jax.lax.scan(step, env.reset(KEY, params)[1], jax.random.split(KEY, 2000))[1])()
    assert set(np.unique(seen)) == {0, 1}


def test_cartpoles_derived_parameters_follow_their_inputs():
    params = Env(id="CartPole-v1", params={"masspole": 0.5, "length": 2}).resolve().build().params
    assert (params.total_mass, params.polemass_length) == (1.5, 1.0)
    assert Env(id="CartPole-v1", params={"total_mass": 9}).resolve().build().params.total_mass == 9


def test_a_gymnax_wrapper_is_not_bypassed():
    env, params = gymnax.make("Catch-bsuite")
    wrapped = Env(id=(FlattenObservationWrapper(env), params), num_envs=2).resolve().build()
    assert rollout(wrapped, jnp.zeros((3, 2), int)).final_obs.shape == (3, 2, 50)


class Flags(toys.Cue):
    binary_observations = True

    @staticmethod
    def look(time, cue):
        return toys.Cue.look(time, cue).astype(jnp.float32)


class Doubling(GymnaxWrapper):
    def step(self, key, state, action, params):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return obs, state, 2 * reward, *rest


class Dropping(GymnaxWrapper):
    """Shows -1 in place of the observation that follows action 1."""

    def step(self, key, state, action, params):
        obs, *rest = self._env.step(key, state, action, params)
        return jnp.where(action == 1, -1, obs), *rest


class Inverting(GymnaxWrapper):
    binary_observations = True

    def step(self, key, state, action, params):
        obs, *rest = self._env.step(key, state, action, params)
        return 1 - obs, *rest


@pytest.mark.parametrize(
    ("wrappers", "dtype"),
    [
        ((Doubling, FlattenObservationWrapper, LogWrapper), "bool"),
        ((Inverting, LogWrapper), "bool"),
        ((Dropping, LogWrapper), "float32"),
    ],
)
def test_a_wrapper_inherits_binary_observations_only_if_it_passes_them_on(wrappers, dtype):
    wrapped = functools.reduce(lambda env, wrapper: wrapper(env), wrappers, Flags())
    env = Env(id=wrapped, num_envs=1).resolve().build()
    assert env.spec.leaves[0].dtype == dtype
    if Dropping in wrappers:
        np.testing.assert_array_equal(rollout(env, jnp.ones((1, 1), int)).obs, [[[-1, -1, -1]]])


class OldStyle(toys.Counter):
    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward, done | (state.time >= params.max_steps_in_episode), info

    def step(self, key, state, action, params):
        return self.step_env(key, state, action, params)


def test_a_five_value_environment_has_its_time_limit_told_from_termination():
    steps = rollout(Env(id=OldStyle(), num_envs=2).resolve().build(), jnp.zeros((7, 2), int).at[5, 1].set(1))
    np.testing.assert_array_equal(np.argwhere(steps.terminated), [[5, 1]])
    np.testing.assert_array_equal(np.argwhere(steps.truncated), [[5, 0], [5, 1]])
    np.testing.assert_array_equal([steps.final_obs[5, :, 0], steps.obs[5, :, 0]], [[6, 6], [0, 0]])


@pytest.mark.slow
def test_short_seaquest_plays_the_same_game_at_its_hardest():
    def play(reference):
        settings = Env(id=reference, num_envs=8).resolve()
        env = settings.build()
        state = env.reset(KEY)[0]
        state = state.replace(e_spawn_speed=jnp.ones(8, int), move_speed=jnp.full(8, 2))
        # Half stay at the surface, where the sea fills up; the others dive and shoot.
        actions = jax.random.choice(KEY, jnp.array([1, 3, 4, 5, 5]), (150, 8)) * (jnp.arange(8) % 2)
        return state.e_fish.shape[1], rollout(env, actions, state)

    (short, ours), (full, theirs) = play("Seaquest-MinAtar"), play(gymnax.make("Seaquest-MinAtar"))
    assert (short, full) == (32, 100) and theirs.reward.sum() > 0
    np.testing.assert_equal(*jax.device_get((tuple(ours), tuple(theirs))))
    assert Env(id="Seaquest-MinAtar", params={"init_spawn_speed": 1}).resolve().options["max_entities"] == 100


def test_frame_stacks_start_filled_and_keep_the_final_frame():
    steps = rollout(Env(id=toys.Counter(), num_envs=1, frame_stack=3).resolve().build(), jnp.array([[0], [1], [0]]))
    np.testing.assert_array_equal(steps.obs[:, 0, ::3], [[0, 0, 1], [0, 0, 0], [0, 0, 1]])
    np.testing.assert_array_equal(steps.final_obs[1, 0, ::3], [0, 1, 2])


@pytest.mark.parametrize(("mode", "last_action"), [("repeat", 2), ("noop", 0)])
def test_frame_skip_sums_rewards_and_stops_at_the_end(mode, last_action):
    env = Env(id=toys.Counter(), num_envs=1, frame_skip=4, skip_mode=mode).resolve().build()
    steps = rollout(env, jnp.full((3, 1), 2))
    np.testing.assert_array_equal(steps.reward[:, 0], [1 + 2 + 3 + 4, 5 + 6, 10])
    np.testing.assert_array_equal(steps.truncated[:, 0], [False, True, False])
    np.testing.assert_array_equal(steps.final_obs[:2, 0, ::2], [[4, last_action], [6, last_action]])


def test_sticky_actions_repeat_the_last_one_taken():
    env = Env(id=toys.Counter(), num_envs=20_000, sticky_actions=0.25).resolve().build()
    taken = rollout(env, jnp.tile(jnp.array([[2], [3]]), 20_000)).final_obs[1, :, 2].astype(int)
    np.testing.assert_allclose(np.bincount(taken) / 20_000, [1 / 16, 0, 3 / 16, 3 / 4], atol=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "Pendulum-v1"}, "continuous"),
        ({"id": "cartpole"}, "Did you mean 'CartPole-v1'"),
        ({"id": "CartPole-v1", "params": {"gravty": 1}}, "Did you mean 'gravity'"),
        ({"id": "CartPole-v1", "params": {"gravity": "high"}}, "like its default"),
        ({"id": "CartPole-v1", "options": {"size": 1}}, "do not fit"),
        ({"id": "gymnasium:Pendulum-v1"}, "discrete"),
        ({"id": "gymnasium:CartPol-v1"}, "CartPole"),
        ({"id": toys.maze(masked=True), "sticky_actions": 0.1}, "illegal actions"),
        ({"id": "os:getcwd"}, "what gymnax.make returns"),
    ],
)
def test_bad_environments_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(settings).resolve()


@struct.dataclass
class SizedParams(toys.Params):
    size: int = 2
    noise: float = 0


class Sized(toys.Counter):
    default_params = SizedParams()

    def reset_env(self, key, params):
        return {"place": jnp.int32(0)}, toys.State(0, jnp.int32(0))

    def step_env(self, key, state, action, params):
        return {"place": action}, state, 0.0, False, {}

    def action_space(self, params):
        return spaces.Discrete(params.size)

    def observation_space(self, params):
        return spaces.Dict({"place": spaces.Discrete(params.size)})


def test_a_parameter_that_moves_the_spaces_is_static_and_the_others_stay_traced():
    env = Env(id=Sized(), params={"size": 5, "noise": 0.25}).resolve()
    spec = env.resolve().build().spec
    assert (spec.num_actions, spec.leaves[0].categories) == (5, 5)
    assert sorted(jax.tree.leaves(env)) == [0.0, 0.25]


def test_an_is_terminal_helper_does_not_hide_the_environments_own_time_limit():
    class HalfPorted(toys.Counter):
        def is_terminal(self, state, params):
            return False

        def is_truncated(self, state, params):
            return state.time >= 2

    steps = rollout(Env(id=HalfPorted(), num_envs=1).resolve().build(), jnp.zeros((4, 1), int))
    np.testing.assert_array_equal(steps.truncated[:, 0], [0, 1, 0, 1])


def test_frame_skip_averages_metrics_over_the_frames_played():
    class Timed(toys.Counter):
        def step_env(self, key, state, action, params):
            return *super().step_env(key, state, action, params)[:4], {"metrics": {"time": state.time}}

    steps = rollout(Env(id=Timed(), num_envs=1, frame_skip=4).resolve().build(), jnp.zeros((2, 1), int))
    np.testing.assert_array_equal(steps.metrics["time"][:, 0], [1.5, 4.5])


@pytest.mark.slow
def test_gymnax_comes_without_its_plotting_libraries_and_can_still_draw():
    script = """
import sys, jax, jaxdqn
jaxdqn.Trainer("CartPole-v1").resolve()
assert not {"seaborn", "matplotlib.pyplot"} & sys.modules.keys()
import gymnax
env, params = gymnax.make("Catch-bsuite")
figure, _ = env.render(env.reset(jax.random.key(0), params)[1], params)
import matplotlib.pyplot
assert figure is matplotlib.pyplot.gcf()
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""A user's own `VectorEnv`, gymnax wrappers, and 64-bit mode."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

import jaxdqn
from jaxdqn.envs import Leaf, Spec, TimeStep
from tests import toys
from tests.helpers import TINY, finish, policy_bits, spawn, tiny, tiny_arguments

KEY = jax.random.key(0)


class Coins:
    """One step, in which naming the coin pays 1."""

    def __init__(self, num_envs):
        self.spec = Spec((Leaf((1,), "bool"),), num_actions=2, num_envs=num_envs)

    def reset(self, key):
        coins = jax.random.bernoulli(key, shape=(self.spec.num_envs, 1))
        return coins, coins

    def step(self, key, state, action):
        coins, ended = self.reset(key)[0], jnp.ones(len(action), bool)
        return coins, TimeStep(coins, action == state[:, 0], ended, ~ended, state, episode_metrics={"heads": state})


@pytest.mark.parametrize("env", [Coins, Coins(3)], ids=["class", "object"])
def test_a_vector_env_learns(env):
    settings = {key: value for key, value in TINY.items() if key != "env.num_envs"} | {
        "env.id": env,
        "eval.episodes": 7,
    }
    result = jaxdqn.run(jaxdqn.Trainer(), overrides=settings, quiet=True)
    assert result.summary.eval_return[0] == 1 and result.metrics["env/heads"].mean() == pytest.approx(0.5, abs=0.05)
    assert result.summary.step[0] == (2000 if env is Coins else 2001)


class Clock:
    """All its environments share their state, and it pays `price` for ever."""

    spec, price = Spec((Leaf((1,), "float64"),), num_actions=2, num_envs=2), 1.0

    def reset(self, key):
        return 0, jnp.zeros((2, 1))

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, key, state, action):
        obs, ended = jnp.full((2, 1), state + 1), jnp.zeros(2, bool)
        return state + 1, TimeStep(obs, jnp.full(2, self.price), ended, ended, obs)


def test_a_vector_env_may_share_state_and_is_traced_afresh_after_a_change():
    env = Clock()
    for env.price in (1.0, 5.0):
        steps = rollout(env, 2, frame_skip=2)
        assert steps.obs.dtype == np.float32 and steps.obs.ravel().tolist() == [2, 4]
        assert (steps.reward == 2 * env.price).all()


def test_your_own_loop_keeps_one_product_of_a_factory_until_the_factory_is_edited():
    built, prices = [], {"first": 1.0}

    def make():
        built.append(env := Clock())
        env.price = prices["first"] * len(built)  # as a maze that is drawn at random
        return env

    def paid():
        state = trainer.init(0)
        return float(trainer.step(state, 0)[0].episode_return[0]), float(trainer.evaluate(state, KEY).returns[0])

    trainer = jaxdqn.Trainer(make, steps=8, agent=jaxdqn.DQN(warmup_steps=0), eval={"max_steps": 1, "episodes": 2})
    assert paid() == (1, 1)
    prices["first"] = 10.0
    assert paid() == (20, 20)


def rollout(env, ticks, **settings):
    env = jaxdqn.Env(id=env, num_envs=1, **settings).resolve().build()
    keys = jax.random.split(jax.random.key(0), ticks)
    return jax.lax.scan(lambda state, key: env.step(key, state, jnp.zeros(1, int)), env.reset(keys[0])[0], keys)[1]


class Shortened(GymnaxWrapper):
    """Leaves `final_observation` as it was."""

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return 2 * obs[:1], state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return 2 * obs[:1], *rest


class Subclassed(toys.Counter):
    def step(self, key, state, action, params=None):
        obs, *rest = super().step(key, state, action, params)
        return obs.at[0].mul(2), *rest


@pytest.mark.parametrize("env", [LogWrapper(Shortened(toys.Counter())), Subclassed()], ids=["wrapper", "subclass"])
def test_the_successor_goes_through_whatever_changes_the_observation(env):
    steps = rollout(env, 7)
    np.testing.assert_array_equal(steps.final_obs[:, 0, 0], [2, 4, 6, 8, 10, 12, 2])
    np.testing.assert_array_equal(steps.obs[:, 0, 0], [2, 4, 6, 8, 10, 0, 2])


class Limited(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        cut = state.time == 2
        obs, state = jax.tree.map(lambda *x: jnp.where(cut, *x), self._env.reset(key, params), (obs, state))
        return obs, state, reward, terminated, truncated | cut, info


class Centred(GymnaxWrapper):
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, (state, obs)

    def step(self, key, state, action, params=None):
        obs, inner, *rest = self._env.step(key, state[0], action, params)
        return obs - state[1], (inner, 0.999 * state[1] + 0.001 * obs), *rest


def test_a_wrapper_may_end_episodes_unless_its_successors_cannot_be_found():
    np.testing.assert_array_equal(rollout(Limited(toys.Counter()), 3).final_obs[:, 0, 0], [1, 2, 1])
    with pytest.raises(jaxdqn.InputError, match="final_observation"):
        rollout(Shortened(Limited(toys.Counter())), 1)


class Twice(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        first = self._env.step(key, state, action, params)
        second = self._env.step(jax.random.fold_in(key, 1), first[1], action, params)
        return jax.tree.map(lambda *x: jnp.where(first[3] | first[4], *x), first, second)


def test_a_wrapper_that_repeats_steps_stops_at_the_episodes_end():
    env = Twice(toys.Counter())
    steps = rollout(env, 3, params={"max_steps_in_episode": 3})
    np.testing.assert_array_equal(steps.final_obs[:, 0, 0], [2, 3, 2])
    with pytest.raises(jaxdqn.InputError, match="final_observation"):
        rollout(Shortened(env), 1)


class Paired(GymnaxWrapper):
    def action_space(self, params=None):
        return spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])

    def step(self, key, state, action, params=None):
        obs, state, _, *rest = self._env.step(key, state, action[0], params)
        return obs, state, 10 * action[0] + action[1], *rest


def test_a_tuple_of_actions_is_a_product():
    env = jaxdqn.Env(id=Paired(toys.Counter()), num_envs=6).resolve().build()
    steps = env.step(jax.random.key(1), env.reset(jax.random.key(0))[0], jnp.arange(6))[1]
    assert steps.reward.tolist() == [0, 1, 2, 10, 11, 12]


def test_a_step_that_would_be_passed_over_is_refused():
    class Old(toys.Counter):
        def step(self, key, state, action, params=None):
            obs, state, reward, terminated, truncated, info = super().step(key, state, action, params)
            return obs, state, 10 * reward, terminated | truncated, info

    with pytest.raises(jaxdqn.InputError, match="Make the change in `step_env`"):
        rollout(Old(), 1)


def test_a_wrapper_that_learns_statistics_is_refused():
    with pytest.raises(jaxdqn.InputError, match="Centred, which learns"):
        rollout(Centred(toys.Counter()), 1)


X64_CASES = [
    {"env.id": name, "env.sticky_actions": 0.1, "env.frame_skip": 2, "env.frame_stack": 2}
    for name in ("Acrobot-v1", "Asterix-MinAtar", "FrozenLake-misc", "Runner", "gymnasium:Blackjack-v1")
] + [
    {"env.id": toys.maze(masked=True), "agent.kind": "pqn"},
    {"env.id": toys.Counter(), "agent.head": "iqn", "agent.replay": "prioritized"},
    {"env.id": Shortened(toys.Counter()), "agent.head": {"kind": "c51", "noisy": True}, "agent.explorer": "softmax"},
]


@pytest.mark.parametrize("changes", X64_CASES, ids=range(len(X64_CASES)))
def test_the_loop_keeps_its_types_in_64_bit_mode(changes):
    with jax.enable_x64(True):
        trainer = jaxdqn.Trainer().update(changes | {"agent.warmup_steps": 0, "agent.lr": np.float64(0.1)})
        before = jax.eval_shape(trainer.init, 0)
        assert jax.eval_shape(trainer.step, before, 0)[0] == before
        assert "float64" not in str(before.agent)
        jax.eval_shape(trainer.evaluate, before, jax.random.key(0))


@pytest.mark.slow
def test_64_bit_mode_changes_nothing_that_is_learned():
    wide = "import jax; jax.config.update('jax_enable_x64', True)"
    finish(spawn(*tiny_arguments({"steps": 400}), "--out", "wide", before=wide))
    finish(spawn("eval", "wide", before=wide))
    finish(spawn("play", "wide", before=wide))
    tiny(changes={"steps": 400})
    assert policy_bits("wide", 0) == policy_bits("out", 0)

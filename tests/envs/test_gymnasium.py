"""Gymnasium environments as people write them."""

import collections
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from PIL import Image

import jaxdqn
from jaxdqn.networks import inputs
from tests.helpers import contents, tiny

SHORT = {"steps": 400, "log.every_steps": 200, "eval.every_steps": 400}


class Scripted(gymnasium.Env):
    """Shows `look(self)`, pays `pay(self, action)`, and is cut off after three steps."""

    def __init__(self, space=None, look=None, actions=None, pay=None):
        self.observation_space = spaces.Box(0, 9, (1,)) if space is None else space
        self.action_space = spaces.Discrete(2) if actions is None else actions
        self.look, self.pay = look or (lambda env: [env.time]), pay or (lambda env, action: 1)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(self), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        ending = {"success": self.time} if self.time == 3 else {}
        info = {"metrics": {"time": self.time, "note": "text"} | ending, "episode_metrics": {"last": self.time}}
        return self.look(self), self.pay(self, action), np.array([False]), np.bool_(self.time == 3), info


def rollout(make, actions, seed=0, **settings):
    env = jaxdqn.Env(id=make, num_envs=len(actions[0]), **settings).resolve().build()

    @jax.jit
    def play(key):
        state, steps = jax.lax.scan(lambda state, x: env.step(key, state, x), env.reset(key)[0], jnp.array(actions))
        env.close(state)
        return steps

    return env.spec, jax.device_get(play(jax.random.key(seed)))


def test_a_reused_buffer_and_any_usual_container_give_the_true_successors():
    def look(env):
        env.buffer = getattr(env, "buffer", np.zeros((1, 1)))
        env.buffer[:] = env.time
        return collections.OrderedDict(z=env.buffer, pair=[env.time, np.array([7])], extra="ignored")

    space = spaces.Dict(z=spaces.Box(0, 9, (1,)), pair=spaces.Tuple([spaces.Discrete(4), spaces.Discrete(8)]))
    _, steps = rollout(lambda: Scripted(space, look, pay=lambda env, _: np.array([env.time])), [[0]] * 4)
    assert steps.final_obs["z"].ravel().tolist() == steps.reward.ravel().tolist() == [1, 2, 3, 1]
    assert steps.obs["z"].ravel().tolist() == steps.obs["pair"][0].ravel().tolist() == [1, 2, 0, 1]


SCREEN = np.random.default_rng(0).integers(256, size=(2, 3, 40, 36), dtype=np.uint8)


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (spaces.Discrete(4, start=10**6), 10**6 + 2, np.eye(4)[2]),
        (spaces.Discrete(3, start=-1), -1, np.eye(3)[0]),
        (spaces.MultiDiscrete([2, 3]), [1, 2], np.eye(3)[[1, 2]].ravel()),
        (spaces.Box(-1, 2, (3, 3), int), np.eye(3, dtype=int) - 1, np.eye(4)[np.eye(3, dtype=int)]),
        (spaces.Box(0, 10, (2,), np.uint8), np.uint8([5, 10]), [0.5, 1]),
        (spaces.Box(0, 10, (2,), np.uint8), [-5, 2.5], [-0.5, 0.25]),
        (spaces.Box(0, 1, (3, 3), int), -np.eye(3, dtype=int), -np.eye(3)[..., None]),
        (spaces.Box(0, 2, (3, 3), int), np.full((3, 3), 4), np.tile([0, 0, 3], (3, 3, 1))),
        (spaces.Box(0, 255, (3, 24, 36), np.uint8), SCREEN[0, :, :24], np.dstack(SCREEN[0, :, :24]) / 255),
        (spaces.Box(0, 2**40, (1,), np.int64), [2**35], [2**35]),
        (spaces.Box(0, 255, (3, 40, 36), np.uint8), SCREEN[0], np.dstack(SCREEN[0]) / 255),
        (spaces.Box(0, 255, (2, 3, 40, 36), np.int32), SCREEN, np.dstack([*SCREEN[0], *SCREEN[1]]) / 255),
        (
            spaces.Box(0, 255, (2, 40, 36, 3), np.uint8),
            np.moveaxis(SCREEN, 1, 3),
            np.dstack([*SCREEN[0], *SCREEN[1]]) / 255,
        ),
    ],
    ids=lambda x: str(x) if isinstance(x, gymnasium.Space) else "",
)
def test_the_network_sees_each_kind_of_array_in_a_form_that_suits_it(space, obs, expected):
    spec, steps = rollout(lambda: Scripted(space, lambda _: obs), [[0]])
    np.testing.assert_allclose(inputs.scale(spec, {}, steps.obs[0])[0], expected, rtol=1e-6)


@pytest.mark.slow
def test_a_saved_policy_takes_observations_and_gives_actions_as_the_environment_does():
    def look(env):
        legal = np.array([1, 1], np.int8), np.array([1, 1, 0], np.int8)
        return {"screen": SCREEN[0, :2, :5, :5], "word": f"go {env.time}", "action_mask": legal}

    def make():
        mask = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
        space = spaces.Dict(screen=spaces.Box(0, 255, (2, 5, 5), np.uint8), word=spaces.Text(9), action_mask=mask)
        return Scripted(space, look, spaces.MultiDiscrete([2, 3], start=[-1, 10]), lambda _, a: a[1] - 10 - a[0])

    result = tiny(changes={"env.id": make, "agent.gamma": 0.5})
    assert result.summary.eval_return[0] == 3 * 2  # by [-1, 11], since 12 is illegal
    policy, obs = jaxdqn.load_policy("out"), make().reset()[0]
    assert policy.act([obs, obs]).tolist() == [[-1, 11]] * 2
    batch = collections.OrderedDict(word=[obs["word"]], screen=obs["screen"][None])
    with pytest.raises(jaxdqn.InputError, match=r"have \['action_mask'\]\[0\]"):
        policy.q(batch)
    batch["action_mask"] = tuple(x[None] for x in obs["action_mask"])
    np.testing.assert_array_equal(np.isfinite(policy.q(batch)), [[1, 1, 0, 1, 1, 0]])
    np.testing.assert_allclose(policy.q(batch)[0], policy.q([obs])[0])
    assert jaxdqn.score("out", episodes=2, overrides={"env.id": make}).eval_return[0] == 6


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Discrete(3, start=-1), 1),
        (spaces.MultiBinary(2), [1, 0]),
        (spaces.Box(-1, 3, (1,), int), [1]),
        (spaces.MultiDiscrete([[2], [2]]), [[1], [0]]),
        (spaces.Dict(b=spaces.Discrete(2, start=4), a=spaces.Discrete(3)), {"a": 1, "b": 4}),
    ],
)
def test_any_discrete_action_space_is_a_product(space, expected):
    taken = []
    rollout(lambda: Scripted(actions=space, pay=lambda _, action: taken.append(action) or 0), [[2]])
    np.testing.assert_equal(taken, [expected])


DICE, PYTHONS_DICE = np.random.default_rng(0), random.Random(0)


def shared_chance(env, action):
    return np.random.normal() + random.random() + env.np_random.random() + env.action_space.sample()


def own_chance(env, action):
    return DICE.random() + PYTHONS_DICE.random()


def unseeded_chance(env, action):
    random.seed(None)
    return (
        np.random.default_rng().random() + np.random.RandomState().rand() + random.Random().random() + random.random()
    )


def dice():
    return Scripted(pay=shared_chance)


def object_with_a_generator():
    env = Scripted(pay=lambda env, _: env.dice.random())
    env.dice = np.random.default_rng()
    return env


@pytest.mark.parametrize(
    "make",
    [dice, lambda: Scripted(pay=own_chance), lambda: Scripted(pay=unseeded_chance), object_with_a_generator()],
    ids=["shared", "own", "unseeded", "object"],
)
def test_the_seed_decides_all_chance_with_or_without_workers_and_the_users_generators_are_left_alone(make):
    def states():
        return np.random.get_state()[1].tolist(), random.getstate(), DICE.bit_generator.state, PYTHONS_DICE.getstate()

    before = states()
    rewards = [rollout(make, [[0, 0, 0]] * 4, **more)[1].reward for more in ({}, {}, {"workers": 2}, {"seed": 1})]
    assert (rewards[0] == rewards[1]).all() and (rewards[0] == rewards[2]).all() and len(np.unique(rewards)) == 24
    assert states() == before and np.random.default_rng().random() != np.random.default_rng().random()


def test_an_action_serves_as_pythons_integer_and_as_numpys():
    assert rollout(lambda: Scripted(pay=lambda _, a: a.item() + isinstance(a, int)), [[1]])[1].reward.item() == 2


@pytest.mark.slow
def test_workers_change_no_result_and_end_with_their_run():
    children = set(psutil.Process().children())
    result = tiny("none", SHORT | {"env.id": dice}, seeds=2)
    tiny("two", SHORT | {"env.id": dice, "env.workers": 2}, seeds=2)
    assert contents("two") == contents("none") and set(psutil.Process().children()) == children
    means = result.metrics[["env/time", "env/success", "env/last"]].mean()
    np.testing.assert_allclose(means, [2, 3, 3], atol=0.02)


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: psutil.Process().kill(), "status -9")]
)
def test_a_workers_failure_is_reported(fault, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        rollout(lambda: Scripted(pay=lambda *_: fault()), [[0, 0]], workers=2)


@pytest.mark.slow
def test_a_run_in_another_thread_does_not_close_this_ones_environments():
    def pause(rows):
        started.set()
        assert other_ended.wait(120)

    started, other_ended, changes = threading.Event(), threading.Event(), SHORT | {"env.id": Scripted()}
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(tiny, "slow", changes, callbacks=[pause])
        assert started.wait(120)
        try:
            tiny("quick", changes)
        finally:
            other_ended.set()
    assert slow.result().summary.eval_return[0] == 3 and contents("slow") == contents("quick")


class Drawn(Scripted):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def render(self):
        return np.full((300, 20, 3), 50 * self.time, np.uint8) if self.render_mode == "rgb_array" else None


def test_play_uses_the_environments_own_pictures_to_the_last():
    tiny(changes=SHORT | {"env.id": f"{__name__}:Drawn"})
    film = Image.open(jaxdqn.play("out")[0])
    assert [film.seek(i) or film.convert("L").getpixel((0, 0)) for i in range(film.n_frames)] == [0, 50, 100, 150]
    assert film.info["duration"] == 250


class RunningMax(gymnasium.ObservationWrapper):
    highest = 1.0

    def observation(self, obs):
        self.highest = max(self.highest, *obs)
        return np.divide(obs, self.highest)


class LateMean(gymnasium.RewardWrapper):
    count, total = 0, 0.0

    def reward(self, reward):
        self.count, self.total = self.count + 1, self.total + reward
        return reward - self.total / self.count * (self.count > 100)


class Levels(gymnasium.Wrapper):
    level = 0

    def reset(self, **arguments):
        self.level += 1
        return self.env.reset(**arguments)

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward * (self.level % 3), *rest


def masked(actions):
    return Scripted(spaces.Dict(action_mask=spaces.MultiBinary(5)), actions=actions)


class Noisy(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return obs + self.np_random.normal(size=1) + np.random.normal()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gymnasium.wrappers.NormalizeObservation(Scripted()), "NormalizeObservation, which learns"),
        (lambda: gymnasium.wrappers.NormalizeReward(Scripted()), "NormalizeReward, which learns"),
        (lambda: Noisy(RunningMax(Scripted())), "RunningMax, which learns"),
        (lambda: LateMean(Scripted()), "LateMean, which learns"),
        (lambda: masked(spaces.Dict(move=spaces.Discrete(3), fire=spaces.Discrete(2))), "same keys"),
        (lambda: Scripted(actions=spaces.MultiDiscrete([10] * 5)), "over the limit"),
        (lambda: Scripted(spaces.Dict(action_mask=spaces.MultiBinary(3))), r"action_mask shaped \(3,\), not \(2,\)"),
        (lambda: gymnasium.make_vec("CartPole-v1"), "builds one of them"),
        ("LunarLander-v3", "Did you mean 'gymnasium:LunarLander-v3'"),
        ("gymnasium:Pong-v4", "random number of frames"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_would_mislead_is_refused(make, message):
    with pytest.raises(jaxdqn.InputError, match=message):
        jaxdqn.Trainer(make).resolve()


def test_wrappers_that_only_add_noise_or_count_episodes_are_accepted():
    assert jaxdqn.Env(id=lambda: Levels(Noisy(Scripted()))).build().spec.num_actions == 2


def test_an_object_is_copied_unless_its_copies_would_lose_a_change():
    env = gymnasium.make("ALE/Pong-v5", obs_type="ram")
    assert jaxdqn.Env(id=env).build().spec.num_actions == 6
    env.unwrapped._frameskip = 2
    with pytest.raises(jaxdqn.InputError, match="copies would lose"):
        jaxdqn.Env(id=env).build()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"id": "gymnasium:ALE/Pong-v5"}, (4, 0.25)),
        ({"id": "gymnasium:ale_py:ALE/Pong-v5", "frame_skip": 1}, (1, 0.25)),
        ({"id": "gymnasium:PongNoFrameskip-v4"}, (1, 0)),
        ({"id": "gymnasium:ALE/Pong-v5", "options": {"frameskip": 3}, "sticky_actions": 0}, (3, 0)),
    ],
)
def test_an_atari_id_has_its_own_frames_and_one_preprocessing(settings, expected):
    env = jaxdqn.Env(**settings).resolve()
    assert (env.frame_skip, env.sticky_actions) == expected and env.build().spec.leaves[0].shape == (84, 84, 1)


@pytest.mark.parametrize("suite", ["craftax", "pgx", "jumanji", "navix", "xminigrid"])
def test_a_missing_suite_gets_its_install_command(suite, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(jaxdqn.InputError, match=rf'pip install "\.\[{suite}\]"'):
        jaxdqn.Env(id=f"{suite}:anything").build()


def test_declared_bounds_follow_each_entry_through_its_encoding_and_a_stack():
    high = np.arange(1, 2 * 40 * 40 + 1, dtype=np.float32).reshape(2, 40, 40)

    class Boxes(gymnasium.Env):
        observation_space = spaces.Dict(screen=spaces.Box(-high, high), speed=spaces.Box(0, np.inf, (1,)))
        action_space = spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return {"screen": high, "speed": np.float32([1])}, {}

        def step(self, action):
            return self.reset()[0], 0.0, True, False, {}

    spec = jaxdqn.Env(id=Boxes, frame_stack=2).resolve().build().spec
    np.testing.assert_array_equal(spec.declared(0)[1], np.concatenate([np.moveaxis(high, 0, -1)] * 2, axis=-1))
    np.testing.assert_array_equal(spec.declared(1), [[0, 0], [np.inf, np.inf]])

"""The five JAX suites, against each stepped by hand. Their extras are optional, and `.ci/run` installs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxdqn
from jaxdqn.replay import Replay
from jaxdqn.training.loop import Loop
from tests.helpers import contents, stop_at

pytestmark = pytest.mark.slow


class Every(Replay):
    def draw(self, spec, state, key, ticks, size):
        return jnp.arange(size), jnp.ones(size)


class Spy:
    """Notes each step's state and key, so that the suite can be given the same."""

    def __init__(self, game):
        self.game, self.seen = game, []

    def __getattr__(self, name):
        return getattr(self.game, name)

    def step(self, key, state, action, params):
        jax.debug.callback(lambda *x: self.seen.append(x), jax.random.key_data(key), state, ordered=True)
        return self.game.step(key, state, action, params)


def check_stored(settings, by_hand, ticks):
    """`by_hand(key, state, index)` gives the successor, the reward, and whether it terminated or was cut off."""
    agent = {"explorer.epsilon": 1, "network": "mlp", "network.hidden": [], "replay.capacity": ticks}
    trainer = jaxdqn.Trainer(settings | {"num_envs": 1}).update({"agent": agent}).resolve()
    loop = Loop(trainer)
    loop.env.game = spy = Spy(loop.env.game)
    state, _ = jax.jit(lambda: jax.lax.scan(loop.collect, loop.start(0), jnp.arange(ticks)))()
    batch = jax.device_get(Every(capacity=ticks).sample(loop.spec, state.agent.memory, None, ticks, ticks, 1, 1.0))

    def flat(tree, tick=...):
        return np.concatenate([np.ravel(x[tick]) for x in jax.tree.leaves(tree)]).astype(float)

    ends, firsts, by_hand = [], [], jax.jit(by_hand)
    for tick, (key, before) in enumerate(spy.seen[:-1]):
        obs, reward, terminated, cut = jax.device_get(by_hand(key, before, batch.action[tick]))
        assert batch.reward[tick] == pytest.approx(reward, abs=1e-6) and batch.discount[tick] == (not terminated)
        if not terminated:
            np.testing.assert_allclose(flat(batch.next_obs, tick), flat(obs), atol=1e-6)
        if terminated or cut:
            ends.append("terminated" if terminated else "cut")
            firsts.append(flat(batch.obs, tick + 1).tobytes())
        else:
            np.testing.assert_allclose(flat(batch.obs, tick + 1), flat(obs), atol=1e-6)
        if loop.spec.has_mask:
            assert batch.obs["action_mask"][tick].ravel()[batch.action[tick]]
    return set(ends), len(set(firsts)) / len(firsts)


def test_craftax_transitions():
    craftax = pytest.importorskip("craftax.craftax_env")
    env = craftax.make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)

    def by_hand(key, state, action):
        obs, state, reward, done, _ = env.step(key, state, action, env.default_params)
        return obs, reward, done, state.timestep == 150

    settings = {"id": "craftax:Craftax-Classic-Symbolic-v1", "params": {"max_timesteps": 150}}
    assert check_stored(settings | {"options": {"split": True}}, by_hand, 1500) == ({"terminated", "cut"}, 1)


def test_a_split_craftax_has_a_map_of_flags():
    pytest.importorskip("craftax")
    env = jaxdqn.Env(id="craftax:Craftax-Classic-Symbolic-v1", options={"split": True})
    assert [leaf[:2] for leaf in env.resolve().build().spec.leaves] == [((7, 9, 21), "bool"), ((22,), "float32")]
    with pytest.raises(jaxdqn.InputError, match="options.split.*true or false"):
        env.update({"options.split": "no"}).resolve()


def test_pgx_transitions():
    env = pytest.importorskip("pgx").make("2048")

    def by_hand(key, state, action):
        state = env.step(state, action, key)
        return (state.legal_action_mask, state.observation), state.rewards[0], state.terminated, False

    assert check_stored({"id": env}, by_hand, 600)[0] == {"terminated"}


def test_jumanji_transitions():
    jumanji = pytest.importorskip("jumanji")
    env = jumanji.make("Tetris-v0", time_limit=1000)

    def by_hand(key, state, index):
        state, timestep = env.step(state, jnp.stack([index // 10, index % 10]))
        return timestep.observation._asdict(), timestep.reward, timestep.last(), state.step_count == 10

    wrapped = pytest.importorskip("jumanji.wrappers").AutoResetWrapper(jumanji.make("Tetris-v0", time_limit=10))
    assert check_stored({"id": wrapped}, by_hand, 300)[0] == {"terminated", "cut"}


def test_navix_transitions():
    env = pytest.importorskip("navix").make("Navix-Empty-Random-5x5-v0", max_steps=1000)

    def by_hand(key, timestep, action):
        timestep = env.step(timestep, action)
        return timestep.observation, timestep.reward, timestep.is_done(), timestep.t == 30

    settings = {"id": "navix:Navix-Empty-Random-5x5-v0", "options": {"max_steps": 30}}
    assert check_stored(settings, by_hand, 600)[0] == {"terminated", "cut"}


def test_xminigrid_transitions():
    env, params = pytest.importorskip("xminigrid").make("MiniGrid-EmptyRandom-5x5", max_steps=30)

    def by_hand(key, timestep, action):
        timestep = env.step(params, timestep, action)
        return timestep.observation, timestep.reward, timestep.reward > 0, timestep.state.step_num == 30

    settings = {"id": "xminigrid:MiniGrid-EmptyRandom-5x5", "params": {"max_steps": 30}}
    assert check_stored(settings, by_hand, 600)[0] == {"terminated", "cut"}


# A task of each suite, its steps, and a return that a random policy stays well below.
LEARNED = {
    "pgx:minatar-breakout": (50_000, 3),
    "jumanji:Game2048-v1": (60_000, 2350),  # always taking the first legal move scores about 2,200
    "navix:Navix-Empty-5x5-v0": (20_000, 0.9),
    "xminigrid:MiniGrid-EmptyRandom-6x6": (20_000, 0.85),
}


@pytest.mark.parametrize("name", LEARNED)
def test_a_task_learns_resumes_exactly_and_plays(name):
    pytest.importorskip(name.partition(":")[0])
    (steps, mark), trainer = LEARNED[name], jaxdqn.Trainer(name).update({"eval.max_steps": 300})
    scale = {"agent.reward_scale": 1} if "2048" in name else {}  # see docs/limits.md
    options = {"overrides": {"horizon": steps} | scale, "quiet": True}
    jaxdqn.run(trainer, steps=2000, seeds=[1], out="alone", **options)
    jaxdqn.run(trainer, steps=2000, seeds=2, out="parts", callbacks=[stop_at(1200)], **options)
    jaxdqn.run(trainer, steps=2000, seeds=2, out="parts", **options)
    assert contents("parts")[1] == contents("alone")[0]
    assert jaxdqn.run(trainer, steps=steps, seeds=[1], out="alone", **options).summary.eval_return[0] > mark
    assert min(Image.open(jaxdqn.play("alone", max_steps=5)[0]).size) > 100


def test_craftax_learns_and_its_achievements_are_rates_over_episodes():
    pytest.importorskip("craftax")
    agent = jaxdqn.DQN(lr=1e-3, gamma=0.9).update({"network.init_output": 0, "explorer.epsilon.end": 0.3})
    trainer = jaxdqn.Trainer("craftax:Craftax-Classic-Symbolic-v1", agent=agent)
    settings = {"log.every_steps": "50%", "eval.every_steps": "100%", "eval.max_steps": 10}
    rows = jaxdqn.run(trainer, steps=40_000, overrides=settings, quiet=True).metrics
    # An episode's return is its count of achievements, less 0.1 for each of the nine points of health that it lost.
    rates = rows.filter(like="env/Achievements/")
    np.testing.assert_allclose(rates.sum(axis=1) / 100 - 0.9, rows.episode_return, atol=0.1)
    assert rates.shape[1] == 22 and rows.episode_return.iloc[-1] > 2  # random play earns about 1.5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pgx:tic_tac_toe", "game for 2 players"),
        ("jumanji:LevelBasedForaging-v0", "game for 2 players"),
        ("jumanji:JobShop-v0", "over the limit of 16,384"),
        ("navix:Navix-Emty-5x5-v0", "Did you mean 'Navix-Empty-5x5-v0'"),
    ],
)
def test_what_cannot_be_learned_is_refused_with_the_reason(name, message):
    pytest.importorskip(name.partition(":")[0])
    with pytest.raises(jaxdqn.InputError, match=message):
        jaxdqn.Trainer(name).resolve()


def test_a_policy_takes_jumanjis_own_observations_and_gives_its_own_actions():
    env = pytest.importorskip("jumanji").make("Tetris-v0")
    jaxdqn.run(jaxdqn.Trainer("jumanji:Tetris-v0"), steps=1200, out="out", quiet=True)
    obs = jax.vmap(env.reset)(jax.random.split(jax.random.PRNGKey(0), 20))[1].observation
    rotation, column = jaxdqn.load_policy("out").act(obs).T
    assert obs.action_mask[np.arange(20), rotation, column].all() and not obs.action_mask.all()


def test_minigrid_learns_from_its_plain_id_and_plays_its_own_pictures():
    pytest.importorskip("minigrid")
    result = jaxdqn.run(jaxdqn.Trainer("MiniGrid-Empty-Random-5x5-v0"), steps=20_000, out="out", quiet=True)
    assert result.summary.eval_return[0] > 0.85
    assert Image.open(jaxdqn.play("out")[0]).size == (160, 160)
    # A mission is part of the observation only where it can change.
    specs = [jaxdqn.Env(id=f"MiniGrid-{name}-v0").build().spec for name in ("Empty-5x5", "Fetch-5x5-N2")]
    assert [("mission",) in spec.paths for spec in specs] == [False, True]

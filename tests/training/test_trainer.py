import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxdqn import DQN, MLP, Env, Trainer
from jaxdqn.networks import Prediction
from jaxdqn.networks.qfunction import QFunction
from jaxdqn.training.evaluation import evaluate
from jaxdqn.training.loop import Loop
from tests import toys
from tests.helpers import as_on_a_gpu, train


def small(env="CartPole-v1", num_envs=4, steps=400, **agent):
    agent = {
        "network": MLP(hidden=[8]),
        "batch_size": 8,
        "warmup_steps": 0,
        "replay": {"capacity": 200},
    } | agent
    return Trainer(env, num_envs=num_envs, steps=steps, agent=DQN(**agent))


def same(a, b):
    return jnp.all(jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))))


def test_importing_and_building_start_no_backend_and_change_no_setting():
    script = """
import jax
before = dict(jax.config.values)
import jaxdqn
jaxdqn.Trainer("CartPole-v1", num_envs=3, agent=jaxdqn.DQN(lr=1e-3)), jaxdqn.run, jaxdqn.load_policy
assert not jax._src.xla_bridge.backends_are_initialized()
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(("num_envs", "rollout", "updates"), [(1, 1, 3), (7, 4, 1), (16_384, 1, 1)])
def test_any_ratio_gives_the_asked_updates_and_syncs(num_envs, rollout, updates):
    size = num_envs * rollout
    options = {"rollout_steps": rollout, "updates_per_iteration": updates, "replay": {"capacity": 9 * size}}
    trainer = small(
        num_envs=num_envs,
        steps=22 * size - size // 2,
        warmup_steps=size + 1,
        target={"every_updates": 5},
        **options,
    )

    def step(state, iteration):
        state, _ = trainer.step(state, iteration)
        return state, same(state.agent.online.params, state.agent.target)

    state, synced = jax.jit(lambda: jax.lax.scan(step, trainer.init(0), jnp.arange(trainer.iterations)))()
    assert optax.tree.get(state.agent.optimizer, "count") == 20 * updates
    np.testing.assert_array_equal(synced, np.arange(1, 21) * updates % 5 == 0)


def test_clipping_the_schedule_and_polyak_follow_their_closed_forms():
    options = {
        "optimizer": "sgd",
        "lr": 0.5,
        "max_grad_norm": 0.01,
        "target": {"kind": "polyak", "tau": 0.25},
    }
    trainer = small(steps=16, **options)
    before = jax.jit(trainer.init)(0)
    after, metrics = jax.jit(trainer.step)(before, 0)
    moved, followed = (optax.tree.sub(x, before.agent.target) for x in (after.agent.online.params, after.agent.target))
    assert metrics["grad_norm"] > 0.01
    assert optax.tree.norm(moved) == pytest.approx(0.5 * 0.75 * 0.01, rel=1e-3)
    assert optax.tree.norm(optax.tree.sub(followed, optax.tree.scale(0.25, moved))) < 1e-6


def test_seeds_differ_everywhere_and_no_key_is_reused():
    trainer = small(warmup_steps=40, head={"kind": "iqn", "noisy": True}, bootstrap="double", explorer={"epsilon": 1})
    trainer = trainer.update({"env.sticky_actions": 0.1, "env.frame_skip": 2})
    with jax.debug_key_reuse(True):
        jax.make_jaxpr(lambda seed: trainer.evaluate(trainer.step(trainer.init(seed), 0)[0], jax.random.key(0)))(0)

    def positions(nets, batch):
        return nets.online(batch.obs).q[:, 0], batch.reward, {"position": batch.position}

    trainer = small(warmup_steps=40, explorer={"epsilon": 1}, loss=positions)

    def trial(seed):
        state = trainer.init(seed)
        actions = state.agent.memory.rows[:, 1] >> 2
        first = state.agent.memory.rows[:4, 2:6]
        return state.agent.target["head"], first, actions, trainer.step(state, 0)[1]["position"]

    a, again, b = map(jax.jit(trial), (0, 0, 1))
    assert same(a, again)
    assert not any(map(same, a, b))


def test_replay_gets_true_successors_and_shaped_rewards_while_returns_stay_true():
    trainer = small(toys.Counter(), steps=200, explorer={"epsilon": 1}, reward_clip=3, reward_scale=0.5)
    state, metrics = train(trainer)
    loop = Loop(trainer.resolve())
    batch = loop.agent.replay.sample(loop.spec, state.agent.memory, jax.random.key(0), 50, 4000, 1, 0.9)
    time = batch.obs[:, 0] + 1
    np.testing.assert_array_equal(batch.next_obs, np.stack([time, batch.obs[:, 1], batch.action], 1))
    np.testing.assert_array_equal(batch.reward, 0.5 * np.minimum(time, 3))
    assert ((time == 6) & (batch.action == 1)).any() and ((time == 6) & (batch.action != 1)).any()
    np.testing.assert_array_equal(batch.discount == 0, batch.action == 1)  # with both flags, termination wins
    single = metrics["episodes"] == 1
    length = metrics["episode_length"][single]
    np.testing.assert_array_equal(metrics["episode_return"][single], length * (length + 1) / 2)
    assert length.max() == 6 and np.isnan(metrics["episode_return"][metrics["episodes"] == 0]).all()


def test_schedules_are_right_past_2_to_the_31_steps_and_can_wait():
    options = {
        "warmup_steps": 2**31,
        "replay": {"capacity": 2**20},
        "explorer": {"epsilon": {"end": 0, "steps": 2**33}},
    }
    for wait, epsilon in ((False, 0.5), (True, 0.75)):
        loop = Loop(
            small(num_envs=4096, steps=2**34, **options).update({"agent.explorer.wait_for_warmup": wait}).resolve()
        )
        gauges = loop.agent.gauges(loop.spec, jnp.int32(2**20))
        assert loop.iterations == 2**22
        assert (gauges["epsilon"], gauges["lr"]) == pytest.approx((epsilon, 0.75 * 3e-3))


def test_evaluation_counts_each_first_episode_whole_and_reports_those_cut():
    env = Env(id=toys.Counter(), params={"max_steps_in_episode": 100}, num_envs=4).resolve().build()

    class QuitsAfterOwnTime(QFunction):
        def __call__(self, weights, obs, *_):
            return Prediction(jax.nn.one_hot((obs[:, 0] + 1 == jnp.array([1, 2, 7, 50])).astype(int), 4))

    episodes = evaluate(env, QuitsAfterOwnTime(env.spec, None, None), None, jax.random.key(0), max_steps=10)
    np.testing.assert_array_equal(episodes, [[1, 3, 28, 55], [1, 2, 7, 10], [0, 0, 0, 1]])


def test_bfloat16_learns():
    env = toys.maze()
    options = {
        "gamma": 0.8,
        "n_step": 1,
        "explorer": {"epsilon": 1},
        "network": MLP(hidden=[32], dtype="bfloat16"),
    }
    trainer = Trainer(env, num_envs=64, agent=DQN(**options)).resolve()
    q = trainer.agent.q_function(trainer.env.build().spec)(train(trainer)[0].agent.online, env.all_observations()).q
    np.testing.assert_allclose(q, env.optimal_q(0.8), atol=0.04)


def test_evaluation_in_a_gpus_blocks_gives_the_same_episodes(monkeypatch):
    trainer = Trainer("CartPole-v1", agent=DQN(warmup_steps=0, network=MLP(hidden=[])))
    trainer = trainer.update({"eval.max_steps": 9})
    state = jax.jit(trainer.init)(0)
    plain = jax.jit(lambda key: trainer.evaluate(state, key))(jax.random.key(0))
    as_on_a_gpu(monkeypatch)
    np.testing.assert_array_equal(jax.jit(lambda key: trainer.evaluate(state, key))(jax.random.key(0)), plain)
    assert plain.cut.any() and plain.lengths.max() == 9

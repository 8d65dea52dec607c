import json
import re
import shutil

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxdqn
from jaxdqn import InputError, RunError, cli
from jaxdqn.losses import Squared
from jaxdqn.runtime import cluster, plan
from jaxdqn.store.checkpoints import Catalog
from tests import toys
from tests.helpers import contents, policy_bits, stop_at, tiny, tiny_arguments


@struct.dataclass
class Params(toys.Params):
    max_steps_in_episode: int = 1000
    bad_observation: float = -1.0  # the time at which it comes
    bad_reward: float = -1.0


class Breaking(toys.Counter):
    """Gives one NaN, at the time that a parameter names. Evaluations of 50 steps end before most such times."""

    default_params = Params()

    def reset_env(self, key, params):
        return jnp.array([0, jnp.where(params.bad_observation == 0, jnp.nan, 0)]), toys.State(0, jnp.int32(0))

    def step_env(self, key, state, action, params):
        time = state.time + 1
        obs = jnp.array([action, jnp.where(time == params.bad_observation, jnp.nan, 0)])
        reward = jnp.where(time == params.bad_reward, jnp.nan, action)
        return obs, toys.State(time, state.place), reward, jnp.array(False), {}


BREAKING = {"env.id": "tests.driver.test_faults:Breaking"}


def checkpoint_steps(run):
    return [4 * checkpoint.iteration for checkpoint in Catalog(jaxdqn.load_result("out").path).of_run(run)]


def test_failed_runs_stop_at_their_step_and_the_others_finish_as_they_do_alone():
    points = [{"observation": 0}, {"observation": 7}, {}, {"reward": 333}]
    sweep = [{f"env.params.bad_{name}": point.get(name, -1) for name in ("observation", "reward")} for point in points]
    changes = BREAKING | {"eval.keep": "best", "checkpoint.seconds": 1e-6}
    expected = (
        "Run 0 failed at step 0: the environment's observation[1] at the start of an episode is NaN.\n"
        "Run 1 failed at step 28: the environment's observation[1] is NaN.\n"
        "Run 3 failed at step 1332: the environment's reward is NaN.\n"
    )
    with pytest.raises(RunError, match=re.escape(expected)):
        tiny(changes=changes, sweep=sweep)
    result, before = jaxdqn.load_result("out"), contents("out")
    assert list(result.summary.status) == ["failed", "failed", "finished", "failed"]
    assert list(result.summary.step) == [0, 28, 2000, 1332]
    assert result.metrics.groupby("run").step.max().to_dict() == {2: 2000, 3: 1200}
    assert 1200 <= checkpoint_steps(3)[-1] < 1332
    with pytest.warns(UserWarning, match="failed at step 1332: .* reward is NaN. Its last policy is from step 1[23]"):
        assert jaxdqn.load_policy("out", 3).weights.are_finite()
    assert jaxdqn.load_policy("out", 3, at="best").weights.are_finite()

    with pytest.raises(RunError, match=re.escape(expected)):
        tiny(changes=changes, sweep=sweep)
    after = contents("out")
    assert all(after[name] == before[name] for name in ("metrics.csv", "summary.csv", 2))
    tiny("alone", changes)
    assert policy_bits("alone", 0) == policy_bits("out", 2)


@pytest.mark.slow
def test_pqn_names_the_step_within_a_rollout_and_an_evaluation_blames_no_weights():
    trainer = jaxdqn.Trainer(Breaking(), num_envs=4, agent=jaxdqn.PQN(rollout_steps=8), steps=640)
    changes = {"eval.episodes": 2, "eval.max_steps": 200, "eval.every_steps": 320, "agent.network": "mlp"}
    sweep = {"env.params.bad_reward": [13, 190]}
    expected = (
        "Run 0 failed at step 52: the environment's reward is NaN.\n"
        "Run 1 failed at step 320: in an evaluation, the environment's reward is NaN.\n"
    )
    for _ in range(2):
        with pytest.raises(RunError, match=re.escape(expected)):
            jaxdqn.run(trainer, overrides=changes, sweep=sweep, out="out", quiet=True)
    assert [run.policy_step for run in jaxdqn.load_result("out").manifest.runs] == [0, 320]
    assert checkpoint_steps(0) == [] and checkpoint_steps(1)[-1] == 320 // 8

    again = {"env.id": Breaking()}
    with pytest.warns(UserWarning) as caught:
        assert np.isnan(jaxdqn.score("out", [1], episodes=2, overrides=again).eval_return[0])
        with pytest.raises(RunError, match="at step 190, the environment's reward is NaN"):
            jaxdqn.play("out", 1, overrides=again)
    assert "run 1 of out has no score: the environment's reward is NaN." in [str(x.message) for x in caught]


@pytest.mark.slow
def test_a_failure_under_vmap_leaves_the_other_runs_to_resume(monkeypatch):
    monkeypatch.setattr(plan, "capacity", lambda program: plan.Capacity(2, 3))
    monkeypatch.setattr(cluster, "gather", lambda value: [json.loads(json.dumps(value))])  # as between hosts
    tiny("sound", BREAKING, sweep={"env.params.bad_reward": [-1, -2, -3, -4]})
    sweep = {"env.params.bad_reward": [70, -2, -3, -4]}
    for callbacks in ([stop_at(600)], []):
        with pytest.raises(RunError, match="Run 0 failed at step 280"):
            tiny(changes=BREAKING, sweep=sweep, callbacks=callbacks)
    assert checkpoint_steps(0) == [] and checkpoint_steps(1) == [600, 2000]
    assert list(jaxdqn.load_result("out").summary.status) == ["failed", "finished", "finished", "finished"]
    assert policy_bits("out", 1) == policy_bits("sound", 1)


class Overflowing(toys.HostCounter):
    """Ends an episode on a float64 that float32 cannot hold, once `sound_steps` have been taken."""

    observation_space = gymnasium.spaces.Box(0, 1e6, (2,), np.float64)
    sound_steps = 10**9

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        Overflowing.sound_steps -= 1
        return np.array([1e300, 0]) if truncated and self.sound_steps < 0 else obs, reward, terminated, truncated, info


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_simulator_that_breaks_is_stopped_and_goes_on_once_it_works(monkeypatch):
    def break_it(rows):
        if rows[0]["step"] == 600:
            monkeypatch.setattr(Overflowing, "sound_steps", 0)

    changes = {"env.id": "tests.driver.test_faults:Overflowing"}
    expected = "step 620: the environment's observation[0] at the end of an episode is inf, or too large for float32"
    with pytest.raises(RunError, match=re.escape(expected)):
        tiny(changes=changes, callbacks=[break_it])
    assert Overflowing.sound_steps >= -200  # one chunk at most
    Overflowing.sound_steps = 10**9
    result = tiny(changes=changes, allow_code_change=True)
    assert result.summary.status[0] == "finished" and result.manifest.runs[0].fault is None
    assert list(result.metrics.step) == list(range(200, 2001, 200))


def late_nan(nets, batch):
    loss, priority, metrics = Squared()(nets, batch)
    return loss * jnp.where(nets.step >= 2100, jnp.nan, 1), priority, metrics


def test_an_extension_that_diverges_leaves_the_good_policy_and_checkpoints(capsys):
    changes = {"agent.loss": "tests.driver.test_faults:late_nan", "checkpoint.keep": 1, "eval.keep": "all"}
    tiny(changes=changes)
    policy = policy_bits("out", 0)
    for _ in range(2):
        result = tiny(changes=changes | {"steps": 4000}, quiet=False)
        said = capsys.readouterr().err
        assert "Run 0 diverged at step 2100: the loss is NaN." in said and "finished" not in said
        assert result.summary[["status", "step", "updates"]].values.tolist() == [["diverged", 2100, 499]]
        assert policy_bits("out", 0) == policy and checkpoint_steps(0) == [2000]
    assert result.metrics.step.max() == 2000 and result.summary.best_return[0] > 0

    shutil.rmtree("out/policies"), shutil.rmtree("out/record/policies")
    tiny(changes=changes | {"steps": 4000})
    assert policy_bits("out", 0) == policy


def test_a_run_that_diverges_before_its_first_row_is_reported(capsys):
    cli.program([*tiny_arguments({"agent.lr": 1e30}), "--out", "out", "--report"], standalone_mode=False)
    assert re.search(r"Run 0 diverged at step 108: the loss is (inf|NaN)\.", capsys.readouterr().err)
    assert jaxdqn.load_result("out").metrics.empty and checkpoint_steps(0) == []
    with pytest.warns(UserWarning, match="diverged at step 108: .* Its last policy is from step 0"):
        assert jaxdqn.load_policy("out").weights.are_finite()


@pytest.mark.parametrize("field", ["params", "stats"])
def test_a_policy_with_a_nan_refuses_to_act(field):
    policy = jaxdqn.load_policy(tiny(callbacks=[stop_at(200)]))
    spoilt = jax.tree.map(lambda x: x * np.nan, getattr(policy.weights, field))
    broken = type(policy)(policy.q_function, policy.weights._replace(**{field: spoilt}))
    for method in (broken.act, jax.jit(broken.q), broken.features):
        with pytest.raises(InputError, match="its weights are not finite"):
            method(np.zeros((1, 4)))

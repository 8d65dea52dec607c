"""`eval.keep` and `eval.measure`."""

import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxdqn
from jaxdqn import cli
from jaxdqn.driver import driver
from jaxdqn.store.policies import Kept
from tests import toys
from tests.helpers import ROOT, contents, stop_at, tiny

OBSERVATIONS = np.random.default_rng(0).normal(size=(6, 4)) * 0.1
EVERY = {"eval.every_steps": "10%"}


def q_of(out, **options):
    return np.asarray(jaxdqn.load_policy(out, **options).q(OBSERVATIONS))


def kept_files(out):
    return {path.relative_to(out): path.read_bytes() for path in Path(out).glob("record/policies/*/*")}


def arrays_of(out):
    return {name: dict(np.load(Path(out, name))) for name in kept_files(out)}


def test_each_kept_policy_is_the_one_that_its_step_had_and_the_best_has_the_highest_return(monkeypatch, capsys):
    everything = tiny("all", EVERY | {"eval.keep": "all"}, seeds=4)
    tiny("stopped", EVERY, callbacks=[stop_at(600)], seeds=4)
    np.testing.assert_array_equal(q_of("all", run=1, at=600), q_of("stopped", run=1))
    np.testing.assert_array_equal(q_of("all", at=598), q_of("stopped"))  # four environments pass it at 600
    assert not np.array_equal(q_of("all", at=800), q_of("stopped"))

    best, plain = tiny("best", EVERY | {"eval.keep": "best"}, seeds=4), tiny("stopped", EVERY, seeds=4)
    pd.testing.assert_frame_equal(best.metrics, plain.metrics)
    pd.testing.assert_frame_equal(best.summary.drop(columns=["best_step", "best_return"]), plain.summary)
    pd.testing.assert_frame_equal(best.summary, everything.summary)
    for run, rows in plain.metrics.groupby("run"):
        step = rows.step[rows.eval_return == rows.eval_return.max()].max()
        assert best.summary.best_step[run] == step and len(Kept(Path("best"), run).steps()) <= 2
        np.testing.assert_array_equal(q_of("best", run=run, at="best"), q_of("all", run=run, at=step))
    assert best.summary.best_step.min() < 2000

    for out, at, message in [
        ("all", 700, "no policy from step 700. The nearest are at 200, 400, 600, 800"),
        ("stopped", "best", "Train with eval.keep=best"),
        ("stopped", 600, "With eval.keep=all"),
        ("all", "first", "expected 'last', 'best' or a step"),
    ]:
        with pytest.raises(jaxdqn.InputError, match=message):
            jaxdqn.load_policy(out, at=at)
    assert jaxdqn.score("all", np.array([0]), episodes=1).run.tolist() == [0]
    assert jaxdqn.play("all", at=600, max_steps=2)[0].name == "run-0-600.gif"
    monkeypatch.setattr(sys, "argv", ["jaxdqn", "eval", "all", "--at", "700"])
    with pytest.raises(SystemExit):
        cli.main()
    assert "no policy from step 700" in capsys.readouterr().err


class Killed(BaseException):
    pass


def kill_at(step, monkeypatch, checkpoint_at):
    """Nothing is saved on the way out, and the only checkpoint is from `checkpoint_at`."""
    chunk = driver.Driver._chunk

    def dying(self, waves, pool, save_is_due):
        chunk(self, waves, pool, False)
        if waves[0].step == checkpoint_at:
            self._save(waves[0])
        if waves[0].step >= step:
            raise Killed

    monkeypatch.setattr(driver.Driver, "_chunk", dying)


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["best", "all"])
def test_a_kill_changes_no_kept_policy(keep, monkeypatch):
    changes = EVERY | {"eval.keep": keep}
    tiny("whole", changes)
    for step, checkpoint_at in [(600, None), (1400, 400), (1800, 1200)]:
        with monkeypatch.context() as patch, pytest.raises(Killed):
            kill_at(step, patch, checkpoint_at)
            tiny("killed", changes)
        assert np.isfinite(q_of("killed", at="best")).all()
    tiny("killed", changes)
    assert contents("killed") == contents("whole")
    np.testing.assert_equal(arrays_of("killed"), arrays_of("whole"))


def test_an_evaluation_between_the_usual_ones_competes_only_until_the_run_goes_on():
    changes = {"eval.every_steps": 400, "eval.keep": "all", "horizon": 2000}
    tiny("whole", changes)
    stopped = tiny("staged", changes | {"steps": 1000}, callbacks=[stop_at(200)])
    assert stopped.summary.best_step[0] == 200
    tiny("staged", changes | {"steps": 1000})
    assert Kept(Path("staged"), 0).steps() == [400, 800, 1000]
    tiny("staged", changes)
    np.testing.assert_equal(arrays_of("staged"), arrays_of("whole"))


def test_a_damaged_best_policy_does_not_stop_training():
    changes = EVERY | {"eval.keep": "best"}
    tiny("out", changes, callbacks=[stop_at(400)])
    Kept(Path("out"), 0).path(200).write_bytes(b"PK")
    with pytest.warns(UserWarning, match="200.npz is damaged"):
        assert tiny("out", changes).summary.best_step[0] > 200


def test_the_best_of_an_abandoned_attempt_gives_way(monkeypatch):
    """On the host, a resumed run takes another course."""
    changes = EVERY | {"eval.keep": "best"}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(1000, patch, 400)
        tiny("out", changes)
    kept = Kept(Path("out"), 0)
    saved = jaxdqn.store.policies.load(Path("out"), jaxdqn.load_result("out").manifest, 0, "best")
    kept.add(1000, saved, score=1e9)
    tiny("out", changes, callbacks=[stop_at(600)])
    assert max(kept.scores().values()) == jaxdqn.load_result("out").metrics.eval_return.max()


@pytest.mark.slow
@pytest.mark.parametrize("network", ["online", "target"])
def test_the_best_policys_score_owes_nothing_to_the_luck_that_chose_it(network):
    """Every episode is a toss of a coin, so the best of twenty evaluations is all luck."""
    coin = toys.Tabular([[[0.5, 0.5]]], [[[1, 0]]])
    settings = {"eval": {"keep": "best", "every_steps": "5%", "episodes": 4, "max_steps": 1, "network": network}}
    agent = jaxdqn.DQN(network=jaxdqn.MLP(hidden=[]), warmup_steps=0, updates_per_iteration=1)
    result = jaxdqn.run(jaxdqn.Trainer(coin, agent=agent, steps=320), overrides=settings, seeds=32, quiet=True)
    assert result.metrics.groupby("run").eval_return.max().mean() > 0.85
    assert result.summary.best_return.mean() == pytest.approx(0.5, abs=3 * 0.5 / np.sqrt(32 * 4))


def test_the_best_policys_score_is_its_own():
    """One step, in which action 1 pays 3. A learner that turns round half way ends on action 0."""

    class Turning(jaxdqn.DQN):
        def observe(self, spec, state, step, tick):
            return super().observe(spec, state, step._replace(reward=jnp.where(tick < 60, 1, -1) * step.reward), tick)

    agent = Turning(warmup_steps=0, lr=0.03, replay={"capacity": 160}, explorer={"epsilon": 1}, reward_scale=1)
    env = toys.Tabular([[[0, 1], [0, 1]]], [[[0, 1], [0, 3]]])
    trainer = jaxdqn.Trainer(env, agent=agent, steps=3200, eval={"keep": "best", "episodes": 2})
    summary = jaxdqn.run(trainer, out="out", quiet=True).summary
    assert (summary.eval_return[0], summary.best_return[0]) == (1, 3)
    assert [jaxdqn.score("out", at=at, overrides={"env.id": env}).eval_return[0] for at in ("last", "best")] == [1, 3]


def test_an_older_directory_cannot_be_asked_for_policies_that_it_did_not_keep():
    out = shutil.copytree(ROOT / "tests/fixtures/0.2.0/inline/run", "out")
    with pytest.raises(jaxdqn.InputError, match="eval.keep: 'last' there, 'all' now"):
        jaxdqn.run("out/config.toml", overrides={"eval.keep": "all"}, out=out)


def measure(policy, batch):
    kernel = policy.weights.params["torso"]["Dense_0"]["kernel"]
    rank = jnp.linalg.matrix_rank(policy.features(batch.obs))
    return {"norm": jnp.linalg.norm(kernel), "rank": rank, "rows": len(batch.action), "reward": batch.reward}


@pytest.mark.parametrize("agent", [jaxdqn.DQN(n_step=1, warmup_steps=0), jaxdqn.PQN(rollout_steps=5)])
def test_a_measure_is_logged_at_each_evaluation(agent):
    evaluation = {"keep": "all", "measure": measure, "measure_size": 40, "every_steps": "50%", "episodes": 1}
    agent = agent.replace(network=jaxdqn.MLP(hidden=[7]))
    trainer = jaxdqn.Trainer("CartPole-v1", num_envs=4, steps=200, agent=agent, eval=evaluation)
    table = jaxdqn.run(trainer, out="out", quiet=True).metrics.dropna(subset="eval/norm")
    assert table.step.tolist() == [100, 200] and "eval/rank" in Path("out/metrics.csv").read_text()
    for _, row in table.iterrows():
        kernel = jaxdqn.load_policy("out", at=row.step).weights.params["torso"]["Dense_0"]["kernel"]
        assert row["eval/norm"] == pytest.approx(np.linalg.norm(kernel))
        assert (row["eval/rows"], row["eval/reward"]) == (40, 1) and 4 < row["eval/rank"] <= 7


def test_a_measure_without_names_is_refused_before_anything_is_written():
    with pytest.raises(jaxdqn.InputError, match="eval.measure: must return a dictionary"):
        tiny(changes={"eval.measure": lambda policy, batch: batch.reward})
    assert not Path("out").exists()

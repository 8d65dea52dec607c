import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import jaxdqn
from jaxdqn.admission import reconcile
from jaxdqn.analysis import comparison
from jaxdqn.identity import fingerprint
from jaxdqn.store import lock
from tests.envs.test_gymnasium import Scripted
from tests.helpers import begin, contents, fail_at, newest_arrays, policy_bits, snapshot, stop_at, tiny


def test_a_finished_run_is_left_alone_and_only_new_runs_train():
    tiny(seeds=2)
    before, trained = snapshot("out"), set()
    tiny(seeds=2)
    assert snapshot("out") == before
    sweep = {"agent.lr": [3e-3, 1e-3]}
    result = tiny(seeds=3, sweep=sweep, callbacks=[lambda rows: trained.update(row["run"] for row in rows)])
    assert trained == {2, 3, 4, 5}
    tiny("whole", seeds=3, sweep=sweep)
    assert contents("out") == contents("whole") and len(result.summary) == 6
    assert list(tiny(seeds=[1], sweep=[{"agent.lr": 1e-3}]).summary.run) == [4]


def test_a_larger_steps_extends_with_the_first_durations():
    tiny(changes={"steps": 1900, "log.every_steps": 300})
    seen = []
    tiny(changes={"steps": 3000, "log.every_steps": 300}, callbacks=[seen.extend])
    assert seen[0]["step"] == 1900
    jaxdqn.run("out/config.toml", out="whole", quiet=True)
    assert contents("out") == contents("whole")
    assert jaxdqn.load_result("whole").manifest.settings[0].values["agent"]["explorer"]["epsilon"]["steps"] == 380
    with pytest.raises(jaxdqn.InputError, match="longer experiment"):
        tiny(changes={"log.every_steps": 300})


@pytest.mark.slow
def test_a_spent_learning_rate_is_refused_and_its_weights_can_start_a_new_run():
    decay = {"agent.lr_schedule": {"kind": "linear", "end": 0, "steps": "100%"}}
    tiny(changes=decay, seeds=2)
    with pytest.raises(jaxdqn.InputError, match="learning rate reaches zero.*start_from.dir"):
        tiny(changes=decay | {"steps": 4000}, seeds=2)
    # With no learning to speak of, the saved target network is what it started as.
    frozen = {
        "start_from.dir": "out",
        "agent.lr": 1e-30,
        "agent.target.every_updates": 10**9,
        "eval.network": "target",
    }
    tiny("next", frozen, seeds=2)
    for run in range(2):
        old, new = policy_bits("out", run), policy_bits("next", run)
        assert all(new[name] == old[name] for name in old if name.startswith("params/torso"))
        # Longer episodes may raise the unit, and the output layer then shrinks to keep its values.
        before, after = (jaxdqn.load_policy(out, run=run).weights for out in ("out", "next"))
        for name in ("kernel", "bias"):
            in_rewards = (x.params["head"]["Dense_0"][name] * x.extent.max() for x in (before, after))
            np.testing.assert_allclose(*in_rewards, rtol=1e-5)
    state = newest_arrays("next")
    np.testing.assert_allclose(*(state[f"agent-{net}-head-Dense_0-kernel"] for net in ("online-params", "target")))
    with pytest.raises(jaxdqn.InputError, match="other shapes"):
        tiny("wrong", frozen | {"agent.network.hidden": 3})


def test_nothing_is_overwritten():
    begin()
    before = snapshot("out")
    with pytest.raises(jaxdqn.InputError, match=r"agent.gamma: 0.99 there, 0.5 now\n  agent.n_step: 5 there, 2 now"):
        tiny(changes={"agent.gamma": 0.5, "agent.n_step": 2})
    with lock.holding(Path("out")), pytest.raises(jaxdqn.InputError, match="another live process"):
        tiny()
    assert snapshot("out") == before
    Path("theirs").mkdir()
    Path("theirs/config.toml").write_text("mine")
    with pytest.raises(jaxdqn.InputError, match="not jaxdqn's"):
        tiny("theirs")
    assert list(snapshot("theirs").values()) == [b"mine"]


def loss_with(table):
    def loss(nets, batch):
        error = nets.online(batch.obs).q @ table - batch.reward
        return error**2, abs(error), {}

    return {"agent.loss": loss}


@pytest.mark.slow
def test_edited_code_is_a_changed_setting(capsys):
    original, edited = loss_with(np.array([1, 0], np.float32)), loss_with(np.array([0, 1], np.float32))
    first = tiny(None, original, callbacks=[stop_at(200)]).path
    with pytest.raises(jaxdqn.InputError, match="different code.*--allow-code-change"):
        tiny(first, edited)
    with pytest.raises(jaxdqn.InputError, match="different code"):
        tiny(first, edited, sweep={"agent.batch_size": [4]})
    assert tiny(None, edited, quiet=False).path != first == tiny(None, original, callbacks=[stop_at(400)]).path
    assert f"{first}-2 is new, since the code or a setting differs from that of {first}." in capsys.readouterr().err
    assert tiny(first, edited, allow_code_change=True).manifest.history[-1]["notes"] == ["went on with changed code"]


def test_without_out_an_experiment_finds_its_own_directory():
    path = begin(None).path
    assert begin(None, {"checkpoint.seconds": 1, "agent.gamma": 0.99}, seeds=2).path == path
    assert begin(None, {"agent.gamma": 0.5}).path != path


def test_an_upgrade_resumes_and_is_recorded_but_does_not_hide_an_edit(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    module = Path("my_optimizer.py")
    module.write_text("import optax\ndef make(lr):\n    return optax.adam(lr)\n")
    changes = {"agent.optimizer": "my_optimizer:make"}
    begin(changes=changes)
    shutil.copytree("out", "copy")
    upgraded = fingerprint.versions() | {"jax": "99"}
    monkeypatch.setattr(fingerprint, "versions", lambda: upgraded)
    monkeypatch.setattr(fingerprint, "of_program", lambda *_: "traced differently")
    history = begin(changes=changes).manifest.history
    assert "upgrade" in history[1]["notes"][0] and history[1]["versions"]["jax"] == "99"
    module.write_text(module.read_text().replace("adam", "adamax"))
    with pytest.raises(jaxdqn.InputError, match="different code"):
        begin("copy", changes)


def test_an_edit_that_adds_a_setting_and_a_metric_is_seen_and_can_be_accepted():
    class Mine(jaxdqn.losses.Squared):
        pass

    tiny(changes={"agent.loss": Mine()}, callbacks=[stop_at(400)])

    class Mine(jaxdqn.losses.Squared):
        weight: float = 2.0

        def __call__(self, nets, batch):
            loss, priority, metrics = super().__call__(nets, batch)
            return self.weight * loss, priority, metrics | {"mine": self.weight}

    with pytest.raises(jaxdqn.InputError, match="different code"):
        tiny(changes={"agent.loss": Mine()})
    assert tiny(changes={"agent.loss": Mine()}, allow_code_change=True).metrics.mine.iloc[-1] == 2


def test_a_mistyped_extension_can_be_shortened_and_a_callback_cannot_block_for_ever():
    tiny()
    assert tiny(changes={"steps": 10**8}, callbacks=[stop_at(0)]).summary.step[0] == 2200
    with pytest.raises(jaxdqn.InputError, match="already at step 2200"):
        tiny(changes={"steps": 2100})
    assert tiny(changes={"steps": 3000}).summary.status[0] == "finished"


def test_a_refused_extension_writes_nothing():
    tiny()
    tiny(changes={"steps": 4000}, callbacks=[stop_at(2400)])
    Path("out/checkpoints/000777.jaxdqn-unfinished").mkdir()
    before = snapshot("out")
    for changes, message in [({"steps": 2200}, "already at step 2400"), ({"steps": 5000, "memory_gb": 1e-9}, "GB")]:
        with pytest.raises(jaxdqn.InputError, match=message):
            tiny(changes=changes)
    assert snapshot("out") == before and Path("out/checkpoints/000777.jaxdqn-unfinished").exists()


def test_a_finished_result_stays_until_a_newer_one_replaces_it():
    first = tiny(seeds=3)
    policy, score = policy_bits("out", 0), jaxdqn.report("out").scores.iqm[0]
    with pytest.raises(ConnectionError):
        tiny(changes={"steps": 4000}, seeds=3, callbacks=[fail_at(2400)])
    assert jaxdqn.load_result("out").summary.equals(first.summary) and policy_bits("out", 0) == policy

    # Until every seed has finished the extension, the report does not mix lengths.
    tiny(changes={"steps": 4000}, seeds=[0])
    tiny(changes={"steps": 4000}, seeds=[1], callbacks=[stop_at(3000)])
    columns = ["steps", "seeds", "unfinished", "iqm"]
    assert jaxdqn.report("out").scores[columns].iloc[0].tolist() == [2000, 3, 2, score]
    curve = comparison.curve_of(*comparison.groups_of([jaxdqn.load_result("out")]), "loss")
    assert curve.shape[1] == 3 and curve.index[-1] == 2000
    last = tiny(changes={"steps": 4000}, seeds=3).summary
    assert list(last.step) == [4000] * 3
    assert jaxdqn.report("out").scores[columns].iloc[0].tolist() == [4000, 3, 0, last.eval_return.mean()]


def test_adding_a_setting_does_not_redo_the_stored_ones(monkeypatch):
    monkeypatch.setattr("jaxdqn.driver.saver.Saver.save", lambda *_: None)
    tiny(sweep={"agent.lr": np.linspace(1e-3, 2e-3, 8)})
    tiny(sweep=[{"agent.lr": 0.1}])
    rebuilt, rebuild = [], reconcile.rebuild
    monkeypatch.setattr(reconcile, "rebuild", lambda *arguments: rebuilt.append(1) or rebuild(*arguments))
    Path("out/record/rows-1.jsonl").unlink()  # reading it would import the table
    assert list(tiny(sweep=[{"agent.lr": 0.2}]).metrics.run.unique()) == [9]
    assert not list(Path("out/record").glob("imported*"))
    assert len(rebuilt) == 1 and Path("out/metrics.csv").read_text().count("\n") == 1 + 10 * 10
    with pytest.raises(jaxdqn.InputError, match="agent.gamma: 0.99 there, 0.5 now"):
        tiny(changes={"agent.gamma": 0.5}, sweep=[{"agent.lr": 0.3}])


C51 = {"agent.head": "c51", "agent.head.atoms": 5, "steps": 200}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.reward_scale": 0.1}, "agent.reward_scale: 'auto' there, 0.1 now"),
        ({"agent.head.v_max": 7}, "agent.head.v_max: 'auto' there, 7.0 now"),
        ({"agent.head.value_rescaling": True}, "agent.head.value_rescaling"),
        ({"agent.head": {"kind": "qr", "quantiles": 5}, "agent.head.atoms": None}, "'c51' there, 'qr' now"),
    ],
)
def test_weights_that_would_mean_something_else_cannot_start_a_run(changes, message):
    tiny(changes=C51)
    settings = {key: value for key, value in (C51 | changes).items() if value is not None}
    with pytest.raises(jaxdqn.InputError, match=message):
        tiny("next", settings | {"start_from.dir": "out"})
    assert not Path("next").exists()


def test_weights_for_other_keys_or_another_layout_of_actions_cannot_start_a_run_or_be_scored():
    def make(keys="ab", sizes=(2, 3)):
        space = gymnasium.spaces.Dict({key: gymnasium.spaces.Box(0, 9, (1,)) for key in keys})
        return Scripted(space, lambda _: dict.fromkeys(keys, (0,)), gymnasium.spaces.MultiDiscrete(sizes))

    result = tiny(changes={"env.id": make, "steps": 120})
    for options, message in [({"keys": "bc"}, "keys in its observations"), ({"sizes": (3, 2)}, "parts in its actions")]:
        with pytest.raises(jaxdqn.InputError, match=message):
            begin("next", {"env.id": make, "env.options": options, "start_from.dir": "out"})
        with pytest.raises(jaxdqn.InputError, match=message):
            jaxdqn.score(result, overrides={"env.options": options})
    begin("next", {"env.id": make, "start_from.dir": "out", "agent.network.init_bias": 1, "agent.reward_clip": 1})

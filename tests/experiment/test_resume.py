import errno
import json
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import jaxdqn
from jaxdqn.runtime import fingerprint
from jaxdqn.store.checkpoints import ocp
from jaxdqn.store.directory import Directory
from tests.helpers import (
    ROOT,
    committed,
    contents,
    finish,
    policy_bits,
    spawn,
    stop_at,
    tiny,
    tiny_arguments,
    wait_for,
)

OFTEN = {"steps": 20_000, "log.every_steps": "4%", "checkpoint.seconds": 0}


def snapshot(out):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}


def newest_number(out):
    return max((int(path.name) for path in Path(out).glob("checkpoints/[0-9]*") if path.name.isdigit()), default=-1)


def test_processes_killed_at_random_moments_lose_nothing():
    tiny("whole", OFTEN | {"checkpoint.seconds": 1000}, seeds=3)
    rng, arguments, torn = random.Random(0), [*tiny_arguments(OFTEN), "--seeds", 3, "--out", "out"], 0
    for number, status in [*[(signal.SIGKILL, -9)] * 4, (signal.SIGTERM, 143), (signal.SIGINT, 130)]:
        target = newest_number("out") + rng.randint(3, 8)
        process = spawn(*arguments)
        wait_for(lambda target=target: newest_number("out") >= target, process)
        time.sleep(rng.choice([0, rng.uniform(0, 0.1)]))
        process.send_signal(number)
        output = finish(process, status)
        torn += len(list(Path("out/checkpoints").iterdir())) > len(committed("out"))
        assert number == signal.SIGKILL or ("same command again" in output and "Traceback" not in output)
    assert torn, "no kill fell inside a save"
    assert "from checkpoints" in finish(spawn(*arguments))
    assert contents("out") == contents("whole")
    assert len(committed("out")) == 4  # two for each of two waves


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
        assert all(new[name] == old[name] for name in old if name.startswith("params"))
    state = ocp.load(committed("next")[-1].resolve() / "state")
    np.testing.assert_allclose(*(state[f"agent-{net}-head-Dense_0-kernel"] for net in ("online-params", "target")))
    with pytest.raises(jaxdqn.InputError, match="other shapes"):
        tiny("wrong", frozen | {"agent.network.hidden": 3})


def test_nothing_is_overwritten():
    tiny(callbacks=[stop_at(200)])
    before = snapshot("out")
    with pytest.raises(jaxdqn.InputError, match=r"agent.gamma: 0.99 there, 0.5 now\n  agent.n_step: 5 there, 2 now"):
        tiny(changes={"agent.gamma": 0.5, "agent.n_step": 2})
    holder = Directory(Path("out"))
    with pytest.raises(jaxdqn.InputError, match="another live process"):
        tiny()
    holder.close()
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


def test_edited_code_is_a_changed_setting():
    original, edited = loss_with(np.array([1, 0], np.float32)), loss_with(np.array([0, 1], np.float32))
    first = tiny(None, original, callbacks=[stop_at(200)]).path
    with pytest.raises(jaxdqn.InputError, match="different code.*--allow-code-change"):
        tiny(first, edited)
    with pytest.raises(jaxdqn.InputError, match="different code"):
        tiny(first, edited, sweep={"agent.batch_size": [4]})
    assert tiny(None, edited).path != first == tiny(None, original, callbacks=[stop_at(400)]).path
    assert tiny(first, edited, allow_code_change=True).manifest.history[-1]["notes"] == ["went on with changed code"]


def test_without_out_an_experiment_finds_its_own_directory():
    path = tiny(None).path
    assert tiny(None, {"checkpoint.seconds": 1, "agent.gamma": 0.99}, seeds=2).path == path
    assert tiny(None, {"agent.gamma": 0.5}).path != path


def test_an_upgrade_resumes_and_is_recorded_but_does_not_hide_an_edit(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    module = Path("my_optimizer.py")
    module.write_text("import optax\ndef make(lr):\n    return optax.adam(lr)\n")
    changes = {"agent.optimizer": "my_optimizer:make"}
    tiny(changes=changes, callbacks=[stop_at(200)])
    shutil.copytree("out", "copy")
    upgraded = fingerprint.versions() | {"jax": "99"}
    monkeypatch.setattr(fingerprint, "versions", lambda: upgraded)
    monkeypatch.setattr(fingerprint, "of_program", lambda *_: "traced differently")
    history = tiny(changes=changes).manifest.history
    assert "upgrade" in history[1]["notes"][0] and history[1]["versions"]["jax"] == "99"
    module.write_text(module.read_text().replace("adam", "adamax"))
    with pytest.raises(jaxdqn.InputError, match="different code"):
        tiny("copy", changes)


def test_a_damaged_checkpoint_is_named_and_a_moved_directory_resumes(capsys):
    tiny("whole")
    tiny(changes={"checkpoint.seconds": 0}, callbacks=[stop_at(1000)])
    moved = Path("out").rename("a [moved] folder")
    damaged = committed(moved)[-1]
    largest = max((path for path in damaged.rglob("d/*") if path.is_file()), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    (moved / "checkpoints" / "999999").mkdir()
    with open(moved / "metrics.csv", "a") as file:
        file.write("0,0,12")
    seen = []
    tiny(moved, callbacks=[seen.extend])
    assert f"{damaged} is damaged" in capsys.readouterr().err
    assert 200 < seen[0]["step"] <= 1000 and contents(moved) == contents("whole")


@pytest.mark.parametrize("where", ["jaxdqn.store.checkpoints.ocp.save_async", "jaxdqn.store.checkpoints.replacing"])
def test_a_failed_save_is_reported_and_leaves_the_last_good_one(where, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny("whole")
    tiny(callbacks=[stop_at(400)])
    good = snapshot("out/checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr(where, full)
        tiny(changes={"checkpoint.seconds": 0, "checkpoint.keep": 1}, callbacks=[stop_at(800)])
        patch.setattr(Directory, "append_metrics", full)
        with pytest.raises(jaxdqn.RunError, match="No space left"):
            tiny()
    assert "Could not save a checkpoint" in capsys.readouterr().err and snapshot("out/checkpoints") == good
    tiny()
    assert contents("out") == contents("whole")


def test_a_directory_of_format_1_opens_whole():
    fixture = ROOT / "tests" / "fixtures" / "format-1"
    shutil.copytree(fixture / "run", "out")
    expected = json.loads((fixture / "expected.json").read_text())
    np.testing.assert_allclose(
        jaxdqn.load_policy("out").q(expected["observations"]), expected["q"], rtol=1e-4, atol=1e-5
    )
    rows, seen = jaxdqn.load_result("out").metrics, []
    # "Different code" here means that the traced loop changed: raise the version, so that users see an upgrade.
    result = jaxdqn.run("out/config.toml", out="out", callbacks=[seen.extend])
    assert seen[0]["step"] == rows.step.max() and result.summary.status[0] == "finished"
    np.testing.assert_allclose(result.metrics.loss[: len(rows)], rows.loss)

    manifest = Path("out/manifest.json")
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(jaxdqn.InputError, match="Upgrade jaxdqn"):
        jaxdqn.load_policy("out")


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

"""Directories that earlier releases stored. They are never regenerated."""

import functools
import importlib
import json
import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w

import jaxdqn
from jaxdqn.admission import paths
from jaxdqn.admission.config import config_table
from jaxdqn.request.request import make_request
from jaxdqn.settings import fields
from jaxdqn.store import checkpoints, migrations
from tests.helpers import RESAVED, ROOT, snapshot

FIXTURES = ROOT / "tests" / "fixtures"
STORED = ["format-1", *(f"0.2.0/{name}" for name in ("inline", "frames", "packed", "pqn", "host"))]
STORED += ["0.4.0/recurrent", "0.6.0/wide", "0.7.0/wide"]


def resume(out, **options):
    seen = []
    result = jaxdqn.run(Path(out, "config.toml"), out=out, callbacks=[seen.extend], quiet=True, **options)
    return result, seen


def assert_opens_whole(name, out):
    expected, before = json.loads((FIXTURES / name / "expected.json").read_text()), snapshot(out)
    policy, observations = jaxdqn.load_policy(out), expected["observations"]
    q = policy.q(observations, carry=policy.start(len(observations)))
    np.testing.assert_allclose(q, expected["q"], rtol=1e-4, atol=1e-5)
    table = pd.read_csv(FIXTURES / name / "run/metrics.csv")
    pd.testing.assert_frame_equal(jaxdqn.load_result(out).metrics, table, rtol=1e-12)
    assert snapshot(out) == before

    result, seen = resume(out)
    assert seen[0]["step"] == table.step.max() and set(result.summary.status) == {"finished"}
    assert "upgrade" in result.manifest.history[-1]["notes"][0]
    np.testing.assert_allclose(result.metrics.query(f"step <= {table.step.max()}").loss, table.loss)
    if "loss" in expected:  # what that release went on to log
        np.testing.assert_allclose(result.metrics.loss, expected["loss"], rtol=2e-3)


@pytest.mark.compiles
@pytest.mark.parametrize("name", STORED)
def test_a_stored_directory_opens_whole_and_resumes(name):
    assert_opens_whole(name, shutil.copytree(FIXTURES / name / "run", "out"))


@pytest.mark.compiles
def test_checkpoints_written_under_brackets_resume():
    assert_opens_whole("0.2.0/brackets", shutil.copytree(FIXTURES / "0.2.0/brackets/run", "a [b]/run"))


@pytest.mark.compiles
def test_checkpoints_written_under_a_backslash_resume():
    outside = snapshot(shutil.copytree(FIXTURES / "0.2.0/backslash/outside", "a/b"))
    assert_opens_whole("0.2.0/backslash", shutil.copytree(FIXTURES / "0.2.0/backslash/run", "a\\b"))
    assert snapshot("a") == outside


@pytest.mark.parametrize("name", RESAVED)
def test_an_old_table_that_a_spreadsheet_saved_gives_the_same_rows(name):
    table = Path(shutil.copytree(FIXTURES / "0.2.0/inline/run", "out"), "metrics.csv")
    clean = jaxdqn.load_result("out").metrics
    table.write_bytes(RESAVED[name](table.read_text()))
    assert jaxdqn.load_result("out").metrics.equals(clean)


def test_an_old_table_that_is_unclear_is_refused_untouched_and_a_clear_one_is_kept():
    table = Path(shutil.copytree(FIXTURES / "0.2.0/inline/run", "out"), "metrics.csv")
    Path("out/.lock").touch()
    text = table.read_text()
    table.write_text(text.replace(",160,", ",16O,", 1))
    before = snapshot("out")
    with pytest.raises(jaxdqn.InputError, match="line 2: step is '16O'"):
        resume("out")
    assert snapshot("out") == before
    table.write_bytes(RESAVED["decimal commas"](text))
    os.remove("out/policies/1.npz")
    resume("out")
    assert set(text.splitlines()) < set(table.read_text().splitlines())
    assert Path("out/record/imported-1.csv").read_bytes() == RESAVED["decimal commas"](text)


def test_a_renamed_field_is_found_under_its_old_name(monkeypatch):
    out = Path(shutil.copytree(FIXTURES / "0.2.0/inline/run", "out"))
    monkeypatch.setitem(migrations.RENAMED_ARRAYS, "agent-memory", "agent-replay")
    monkeypatch.setitem(migrations.RENAMED_ARRAYS, "episode", "never")
    monkeypatch.setitem(migrations.RENAMED_ARRAYS, "ob", "never")
    saved = checkpoints.Catalog(out).survey([1])[1]
    arrays = checkpoints.read_runs(out, saved, {1})[1]
    assert arrays.keys() == saved.layout.keys() >= {"agent-replay-rows", "obs", "episode_return"}


def test_a_newer_format_asks_for_an_upgrade():
    manifest = Path(shutil.copytree(FIXTURES / "format-1/run", "out"), "manifest.json")
    manifest.write_text(manifest.read_text().replace('"format": 1', f'"format": {migrations.FORMAT + 1}'))
    with pytest.raises(jaxdqn.InputError, match="Upgrade jaxdqn"):
        jaxdqn.load_policy("out")


def test_rows_that_an_old_table_has_lost_are_reported(capsys):
    table = Path(shutil.copytree(FIXTURES / "0.2.0/inline/run", "out"), "metrics.csv")
    clean = jaxdqn.load_result("out").metrics
    table.write_text(table.read_text().replace("\n", ",notes\n", 1))
    assert jaxdqn.load_result("out").metrics.drop(columns="notes").equals(clean)
    table.unlink()
    resume("out")
    assert "only record of run 0, 1, and it has lost rows" in capsys.readouterr().err


def test_a_users_copies_of_an_old_checkpoint_stay():
    root = Path(shutil.copytree(FIXTURES / "0.2.0/inline/run", "out"), "checkpoints")
    copies = [snapshot(shutil.copytree(root / "000000", root / name)) for name in ("000007", "20260101")]
    resume("out", overrides={"checkpoint.seconds": 0})
    assert [snapshot(root / name) for name in ("000007", "20260101")] == copies and not (root / "000000").exists()


@pytest.mark.compiles
def test_the_same_command_finds_an_older_directory_and_keeps_the_defaults_that_it_had(capsys):
    stored = FIXTURES / "0.3.0/defaults"
    expected = json.loads((stored / "expected.json").read_text())
    out = shutil.copytree(stored / "run", expected["directory"])
    np.testing.assert_allclose(jaxdqn.load_policy(out).q(expected["observations"]), expected["q"], rtol=1e-4)
    result = jaxdqn.run(stored / "asked.toml")
    assert result.path == Path(out) and "agent.n_step = 5" in "".join(capsys.readouterr())
    np.testing.assert_allclose(result.metrics.loss, expected["loss"], rtol=2e-3)
    with pytest.raises(jaxdqn.InputError, match="agent.n_step: 5 there, 3 now"):
        jaxdqn.run(stored / "asked.toml", overrides={"agent.n_step": 3}, out=out)
    with pytest.raises(jaxdqn.InputError, match="agent.reward_scale: 1.0 there, 'auto' now"):
        jaxdqn.run(stored / "asked.toml", overrides={"agent.reward_scale": "auto"}, out=out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wide", "wide-pqn"])
def test_a_wide_run_from_before_settings_followed_the_width_keeps_its_own(name, capsys):
    expected = json.loads((FIXTURES / "0.6.0" / name / "expected.json").read_text())
    out = Path(shutil.copytree(FIXTURES / "0.6.0" / name / "run", expected["directory"]))
    ask = functools.partial(jaxdqn.run, expected["preset"], overrides=expected["overrides"])
    result = ask()
    assert result.path == out and "follow_width = False, as the defaults were" in capsys.readouterr().err
    assert result.summary.updates[0] == expected["updates"]
    # The last row differs, since that release made its last updates at a rate of 0.
    np.testing.assert_allclose(result.metrics.loss[:-1], expected["loss"][:-1], rtol=2e-3)
    assert ask(seeds=2).summary.updates.tolist() == [expected["updates"]] * 2
    with pytest.raises(jaxdqn.InputError, match="other settings"):
        ask(overrides=expected["overrides"] | {"follow_width": True}, out=out)


@pytest.mark.slow
def test_a_wide_trainer_from_then_keeps_its_own_too_and_is_warned_if_it_cannot_learn(capsys):
    expected = json.loads((FIXTURES / "0.6.0/wide/expected.json").read_text())
    out = shutil.copytree(FIXTURES / "0.6.0/wide/run", "out")
    preset = make_request(expected["preset"], expected["overrides"]).base
    others = {key: x for key, x in expected["overrides"].items() if key != "env.num_envs"}
    trainer = jaxdqn.Trainer(**{key: x for key, x in preset.given().items() if key in fields(jaxdqn.Trainer)})
    assert jaxdqn.run(trainer, overrides=others, out=out).summary.updates[0] == expected["updates"]
    stop = [lambda rows: True]
    jaxdqn.run(trainer, overrides=others, sweep={"env.num_envs": [256]}, out=out, callbacks=stop)
    said = capsys.readouterr().err
    assert "add follow_width=true" in said and "too few to learn from with 256 environments" in said


def test_an_older_sweep_is_written_out_without_the_settings_that_came_later():
    manifest = jaxdqn.load_result(FIXTURES / "0.3.0/defaults/run").manifest
    other = manifest.settings[0].model_copy(deep=True)
    other.values["agent"]["lr"] = 0.5
    manifest.settings.append(other)
    table = config_table(make_request(FIXTURES / "0.3.0/defaults/asked.toml", {}).base, manifest)
    assert tomllib.loads(tomli_w.dumps(table))["agent"].keys() == other.values["agent"].keys()


def test_a_directory_with_the_users_own_code_is_found_and_resumes_until_that_code_is_edited(monkeypatch):
    stored = FIXTURES / "0.6.0/own-code"
    out = Path(shutil.copytree(stored / "run", json.loads((stored / "expected.json").read_text())["directory"]))
    shutil.copy(stored / "shop.py.txt", "shop.py")
    monkeypatch.syspath_prepend(Path.cwd())
    shop, seen = importlib.import_module("shop"), []

    result = shop.train(callbacks=[seen.extend])
    assert result.path == out and seen[0]["step"] == 100 and result.summary.status[0] == "finished"
    assert result.manifest.values(0)["agent"]["reward_scale"] == 1
    assert shop.train(out=out).summary.equals(result.summary)
    monkeypatch.setattr(shop, "PRICE", 4.0)
    with pytest.raises(jaxdqn.InputError, match="a change in PRICE"):
        shop.train(out=out)


def test_an_older_directory_whose_values_cannot_be_compared_is_never_taken_in_silence(monkeypatch, capsys):
    stored = FIXTURES / "0.6.0/own-code"
    name = json.loads((stored / "expected.json").read_text())["directory"]
    for copy in (name, f"{name}-2"):
        shutil.copytree(stored / "run", copy)
    shutil.copy(stored / "shop.py.txt", "shop.py")
    monkeypatch.syspath_prepend(Path.cwd())
    shop = importlib.import_module("shop")
    with pytest.raises(jaxdqn.InputError, match="-2 were trained by an earlier version"):
        shop.train()
    shutil.rmtree(name + "-2")
    shop.train()
    assert "only the environment's source text is compared" in capsys.readouterr().err
    shop.train()
    assert "source text" not in capsys.readouterr().err


def test_an_older_directory_is_not_taken_for_a_request_that_leaves_its_chosen_setting_unset():
    expected = json.loads((FIXTURES / "0.6.0/wide/expected.json").read_text())
    out = Path(shutil.copytree(FIXTURES / "0.6.0/wide/run", expected["directory"]))
    for dropped, found in [(None, [out]), ("agent.network.hidden", []), ("eval.episodes", [])]:
        request = make_request("cartpole", {k: x for k, x in expected["overrides"].items() if k != dropped})
        assert list(paths.from_other_releases(request)) == found


def test_a_run_that_starts_from_an_older_policy_takes_over_its_scales():
    origin = shutil.copytree(FIXTURES / "0.7.0/wide/run", "origin")
    table = tomllib.loads((origin_config := Path(origin, "config.toml")).read_text())
    assert "value_scale" not in table["agent"]
    result = jaxdqn.run(origin_config, out="next", overrides={"start_from.dir": origin}, quiet=True)
    agent = result.manifest.values(0)["agent"]
    assert (agent["obs_scale"], agent["value_scale"], result.summary.status[0]) == ("moments", "linear", "finished")

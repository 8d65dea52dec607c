"""What is left unset follows `env.num_envs`, and what is written does not."""

import json
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

import jaxdqn
from jaxdqn import DQN, PQN, Trainer
from jaxdqn.admission.config import config_table
from jaxdqn.admission.reconcile import register
from jaxdqn.analysis.stats import iqm
from jaxdqn.objects.dotted import flatten
from jaxdqn.replay import Uniform
from jaxdqn.request.request import make_request
from jaxdqn.settings import to_table
from jaxdqn.settings.width import following
from jaxdqn.spec import Leaf, Spec
from jaxdqn.store.manifest import Manifest
from jaxdqn.targets import HardSync
from jaxdqn.training.loop import Loop
from tests.helpers import ROOT, tiny, train

RELEASED = json.loads((ROOT / "tests/fixtures/0.6.0/presets.json").read_text())
"""What 0.6.0 resolved each preset and workload to, for the settings that can follow the width."""


def resolved(config, changes=None):
    return make_request(config, changes or {}).base.resolve()


def updates(trainer):
    loop = Loop(trainer)
    return (loop.iterations - loop.warmup) * trainer.agent.updates()


def stand_in(path):
    """Another environment, where the preset's own is slow to build."""
    return {"env.id": "Runner"} if "atari" in path else {}


@pytest.mark.parametrize("path", [path for path in RELEASED if "craftax" not in path])
def test_presets_and_workloads_resolve_at_their_own_width_as_they_were_released(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    assert flatten(to_table(resolved(ROOT / path, stand_in(path)))).items() >= RELEASED[path].items()


@pytest.mark.parametrize("path", [path for path in RELEASED if path.startswith("configs") and "craftax" not in path])
@pytest.mark.parametrize("width", [1000, 4096])
def test_a_wider_preset_keeps_its_updates_and_its_written_numbers(path, width):
    narrow, wide = (resolved(ROOT / path, stand_in(path) | changes) for changes in ({}, {"env.num_envs": width}))
    # PQN aims at twice the updates, and then rounds its minibatches to a divisor.
    assert 0.8 < updates(wide) / updates(narrow) < (3 if wide.agent.kind == "pqn" else 2.5)
    assert wide.tuned.shortfall(width, wide.steps, updates(wide)) is None
    values, written = flatten(to_table(wide)), flatten(tomllib.loads((ROOT / path).read_text()))
    numbers = {key: x for key, x in written.items() if isinstance(x, int | float) and key in values}
    assert values.items() >= (numbers | {"env.num_envs": width}).items()


@given(
    width=st.integers(17, 20_000),
    kind=st.sampled_from(["dqn", "pqn"]),
    core=st.sampled_from(["none", "gru"]),
    steps=st.sampled_from(["auto", 300_000, 10**8]),
)
def test_any_width_resolves_to_a_run_with_about_a_narrow_runs_updates(width, kind, core, steps):
    changes = {"agent": kind, "agent.core": core}
    wide = resolved(Trainer("CartPole-v1", num_envs=width, steps=steps), changes)
    assert wide.steps == (max(100_000, 1250 * width) if steps == "auto" else steps)
    assert updates(wide) >= updates(resolved(Trainer("CartPole-v1"), changes)) / 2 and wide.resolve() == wide


@pytest.mark.parametrize(
    ("agent", "written"),
    [
        (DQN, {"lr": 0.1, "batch_size": 7, "updates_per_iteration": 2, "warmup_steps": 0, "rollout_steps": 3}),
        (DQN, {"replay.capacity": 20_000, "target.every_updates": 999, "explorer.epsilon.steps": 50}),
        (PQN, {"lr": 0.1, "rollout_steps": 32, "epochs": 4, "minibatches": 8}),
    ],
)
def test_a_written_value_is_never_changed(agent, written):
    for changes in (written, *({key: value} for key, value in written.items())):
        wide = Trainer("CartPole-v1", num_envs=4096, steps=10**6, agent=agent().update(changes)).resolve()
        assert wide.steps == 10**6 and flatten(to_table(wide.agent)).items() >= changes.items()
        narrow = Trainer("CartPole-v1", agent=agent().update(changes)).resolve()
        assert updates(wide) >= 0.9 * updates(narrow) or {"updates_per_iteration", "minibatches"} & changes.keys()


@pytest.mark.parametrize("kind", ["dqn", "pqn"])
def test_writing_the_value_that_auto_chose_changes_nothing(kind):
    trainer = Trainer("CartPole-v1", num_envs=4096).update({"agent": kind})
    wide = trainer.resolve()
    chosen = {f"agent.{key}": value for key, value in following(wide.agent) if not key.endswith(".steps")}
    assert len(chosen) >= 5
    for key, value in chosen.items():
        assert trainer.update({key: value}).resolve() == wide, key


@pytest.mark.parametrize("preset", ["cartpole", "cartpole-pqn", "runner"])
def test_very_long_episodes_still_leave_an_update_in_each_iteration(preset):
    wide = resolved(preset, {"env.num_envs": 4096, "tuned.steps_each": 100_000})
    assert wide.steps == 4096 * 100_000 and wide.agent.updates() >= 1


def test_relative_values_hold_up_to_the_tuned_width_and_follow_it_beyond():
    agent = DQN(batch_size="~32", updates_per_iteration="~2").update({"explorer.epsilon.steps": "~1e4"})
    trainer = Trainer("CartPole-v1", agent=agent, tuned={"num_envs": 64, "steps": 160_000})

    def sizes(changes):
        found = trainer.update(changes).resolve()
        return found.steps, found.agent.batch_size, found.agent.updates(), found.agent.explorer.epsilon.steps

    assert sizes({"env.num_envs": 8}) == sizes({"env.num_envs": 64}) == (160_000, 32, 2, 10_000)
    assert sizes({"env.num_envs": 128}) == (160_000, 32, 4, 10_000)
    assert sizes({"env.num_envs": 1024}) == (8 * 160_000, 64, 4, 8 * 10_000)
    assert sizes({"env.num_envs": 1024, "follow_width": False}) == (160_000, 32, 2, 10_000)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("agent.batch_size", "~many", "a number after the ~"),
        ("agent.batch_size", "~0", "greater than or equal to 1"),
        ("agent.batch_size", "~1.5", "valid integer"),
        ("agent.lr", "~nan", "finite"),
        ("agent.gamma", "~0.9", "valid number"),
        ("agent.explorer.epsilon.steps", "~soon", "a number after the ~"),
    ],
)
def test_a_bad_relative_value_is_refused_by_its_key(key, value, reason):
    with pytest.raises(jaxdqn.InputError, match=f"^{key} .*{reason}"):
        resolved(Trainer("CartPole-v1", num_envs=64), {key: value})


def test_a_subclasss_defaults_and_a_traced_rate_are_obeyed_in_a_wide_run():
    class Gentle(DQN):
        def defaults(self, spec, horizon):
            return super().defaults(spec, horizon) | {"lr": 1e-5, "batch_size": 10}

    agent = Trainer("CartPole-v1", num_envs=4096, agent=Gentle()).resolve().agent
    assert (agent.lr, agent.batch_size) == (1e-5, 40)
    for kind in (DQN, PQN):
        wide = Trainer("CartPole-v1", num_envs=4096, agent=kind())
        assert jax.jit(lambda lr, wide=wide: wide.update({"agent.lr": lr}).resolve().agent.lr)(0.5) == 0.5


def test_replay_of_screens_grows_only_to_its_limit_in_bytes():
    capacity = Trainer("Runner", num_envs=16_384).resolve().agent.replay.capacity
    frame_bytes = Trainer("Runner").resolve().env.build().spec.leaves[0].size
    assert 100_000 < capacity <= 2e9 / frame_bytes


def test_parts_work_alone_with_nothing_resolved():
    assert DQN(batch_size="~128").resolve(Spec((Leaf((4,), "float32"),), 2, num_envs=10), 1000).batch_size == 128
    assert len(Uniform().init(Spec((Leaf((4,), "float32"),), 2, num_envs=10)).rows) == 100_000
    assert [HardSync()(jnp.ones(()), jnp.zeros(()), jnp.int32(count)) for count in (99, 100)] == [0, 1]


def rates_used(agent, steps, **settings):
    """By an optimiser that keeps the lowest rate that it was given."""

    def lowest(rate):
        return optax.GradientTransformation(lambda _: jnp.inf, lambda g, low, _: (g, jnp.minimum(low, rate)))

    agent = agent(optimizer=lowest, lr=1.0, network={"kind": "mlp", "hidden": []}, **settings)
    return float(train(Trainer("CartPole-v1", num_envs=4, steps=steps, agent=agent))[0].agent.optimizer)


@pytest.mark.parametrize(
    ("steps", "lowest"), [(128, 1), (100, 1), (512, 1 / 4), (500, 1 - 384 / 500), (128 * 41, 1 / 41)]
)
def test_no_update_of_pqn_has_a_rate_of_0(steps, lowest):
    assert rates_used(PQN, steps) == pytest.approx(lowest, rel=1e-4)


@pytest.mark.parametrize("iterations", [40, 2000])
def test_a_run_that_ends_one_step_into_its_last_iteration_learns_in_that_too(iterations):
    wide = Trainer("CartPole-v1", num_envs=4096, steps=4096 * 16 * iterations + 1, agent=PQN(rollout_steps=16, lr=1.0))
    wide = wide.resolve()
    rates = wide.agent.gauges(wide.env.build().spec, 16 * np.arange(1, iterations + 2))["lr"]
    assert rates.min() == pytest.approx(1 / iterations, rel=1e-2)


def test_no_update_of_dqn_has_a_rate_of_0_whether_the_rate_falls_or_rises():
    assert rates_used(DQN, 40, warmup_steps=0) == pytest.approx(0.1)
    assert rates_used(DQN, 40, warmup_steps=0, lr_schedule={"start": 0, "end": 1}) == pytest.approx(0.1)
    long = Trainer("CartPole-v1", num_envs=1, steps=2**30).resolve()
    assert (long.agent.gauges(long.env.build().spec, 2**30 - np.arange(200))["lr"] > 0).all()


@pytest.mark.slow
def test_too_short_a_wide_run_is_warned_of_with_the_steps_that_would_do(capsys):
    def warnings(changes):
        stop = [lambda rows: True]
        tiny(f"out{len(list(Path().glob('out*')))}", {"env.num_envs": 64} | changes, callbacks=stop)
        return capsys.readouterr().err

    assert "Use steps=100_000" in warnings({"steps": 6400})
    assert not warnings({"steps": 6400, "horizon": 100_000})
    assert not warnings({"steps": 6400, "follow_width": False})
    assert "reaches zero" in warnings({"env.num_envs": 4, "agent.lr_schedule": {"end": 0, "steps": "50%"}})
    trainer = Trainer("CartPole-v1", num_envs=4096, steps=5_000_000, agent=DQN(updates_per_iteration=1)).resolve()
    advice = trainer.tuned.shortfall(4096, trainer.steps, updates(trainer))
    assert "unset" in advice
    enough = int(advice.partition("Use steps=")[2].partition(",")[0])
    assert 3000 <= updates(trainer.replace(steps=enough)) < 3200


@pytest.mark.parametrize("preset", ["cartpole", "cartpole-pqn", "cartpole-iqn"])
@pytest.mark.parametrize("widths", [[16, 1024], [1024, 2048], [4096]])
def test_a_sweep_over_widths_gives_each_its_own_settings_again_and_from_its_config(preset, widths):
    def values(manifest):
        return [point.values for point in manifest.settings]

    request, manifest, again = make_request(preset, {}, sweep={"env.num_envs": widths}), Manifest(), Manifest()
    base, runs = register(request, manifest)
    assert [run.settings for run in runs] == [resolved(preset, {"env.num_envs": width}) for width in widths]
    assert [run.settings for run in register(request, manifest)[1]] == [run.settings for run in runs]
    Path("config.toml").write_text(tomli_w.dumps(config_table(base, manifest)))
    register(make_request("config.toml", {}), again)
    assert values(again) == values(manifest)


@pytest.mark.parametrize(
    ("config", "first"),
    [
        (Trainer("CartPole-v1"), {"agent.batch_size": 256}),
        (Trainer("CartPole-v1", agent=PQN()), {"agent.epochs": 4}),
        ("cartpole-pqn", {"agent.epochs": 4}),
        ("memory-chain", {"agent.epochs": 1}),
    ],
)
def test_the_config_of_a_wide_list_of_settings_describes_the_same_experiment(config, first):
    manifest, again = Manifest(), Manifest()
    base, _ = register(make_request(config, {"env.num_envs": 1024}, sweep=[first, {"agent.gamma": 0.9}]), manifest)
    Path("config.toml").write_text(tomli_w.dumps(config_table(base, manifest)))
    register(make_request("config.toml", {}), again)
    assert [point.values for point in again.settings] == [point.values for point in manifest.settings]


@pytest.mark.slow
@pytest.mark.parametrize("config", ["cartpole", Trainer("CartPole-v1", agent=PQN())], ids=["preset", "pqn"])
def test_a_thousand_environments_learn(config):
    result = jaxdqn.run(config, overrides={"env.num_envs": 1024}, seeds=4, quiet=True)
    assert iqm(result.summary.eval_return.to_numpy()) >= 475

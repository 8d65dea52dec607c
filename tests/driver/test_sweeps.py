import csv
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxdqn
from jaxdqn.analysis import comparison
from jaxdqn.runtime import plan
from jaxdqn.xla import loops
from tests.helpers import OLDER_EMITTERS, TINY, as_on_a_gpu, contents, finish, policy_bits, spawn, stop_at, tiny, train

CNN = {"env.id": "Breakout-MinAtar", "agent.network": "cnn", "steps": 600}


@pytest.mark.compiles
def test_a_hundred_runs_compile_their_loop_once(monkeypatch):
    compiled = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    monkeypatch.setattr("jaxdqn.driver.saver.Saver.save", lambda *_: None)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        result = tiny(seeds=20, sweep={"agent.lr": np.logspace(-4, -2, 5)})
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert sum("jaxdqn_advance" in name for name in compiled) == 1
    assert (result.summary.status == "finished").sum() == 100
    assert len({str(policy_bits("out", run)) for run in range(100)}) == 100


@pytest.mark.parametrize("changes", [{}, CNN], ids=["mlp", "cnn"])
@pytest.mark.slow
def test_a_run_depends_on_its_settings_and_seed_alone(changes):
    tiny("sweep", changes, seeds=3, sweep={"agent.max_grad_norm": [0.1, 0.5]})
    cadences = {"log.every_steps": 333, "eval.every_steps": 450, "checkpoint.seconds": 0}
    tiny("alone", changes | cadences | {"agent.max_grad_norm": 0.5}, seeds=[2])
    assert policy_bits("alone", 0) == policy_bits("sweep", 5) != policy_bits("sweep", 2)


@pytest.mark.slow
def test_keys_that_set_shapes_split_into_groups():
    result = tiny(sweep={"env.id": ["CartPole-v1", "FrozenLake-misc"]})
    assert list(result.summary["env.id"]) == ["CartPole-v1", "FrozenLake-misc"]
    assert jaxdqn.load_policy("out", 1).q(np.array([0, 5, 15])).shape == (3, 4)
    tiny("alone")
    assert policy_bits("alone", 0) == policy_bits("out", 0)
    jaxdqn.run("out/config.toml", out="again", quiet=True)
    assert contents("again") == contents("out")


def test_rows_come_at_the_asked_rate_and_unmeasured_cells_are_empty():
    tiny(changes={"log.every_steps": 70, "eval.every_steps": 1050}, sweep={"agent.lr": [0.5e-2]})
    rows = list(csv.DictReader(Path("out/metrics.csv").read_text().splitlines()))
    assert list(rows[0])[:4] == ["run", "seed", "agent.lr", "step"]
    assert [int(row["step"]) for row in rows] == [*(-(-step // 4) * 4 for step in range(70, 2000, 70)), 2000]
    assert [int(row["step"]) for row in rows if row["eval_return"]] == [1052, 2000]
    assert [row["loss"] == "" for row in rows[:3]] == [True, False, False]
    assert float(rows[1]["epsilon"]) == pytest.approx(1 - 0.99 * 140 / 400)
    assert all(row[name] for row in rows[1:] for name in ("q_mean", "td_error", "grad_norm", "lr"))


def test_logged_means_equal_the_pure_cores():
    logged = tiny(seeds=[4]).metrics.set_index("step").loc[400]
    _, metrics = train(jaxdqn.Trainer().update({k: v for k, v in TINY.items() if not k.startswith("log")}), 4)
    window = jax.tree.map(lambda x: np.asarray(x[25:75]), metrics)
    assert logged.loss == pytest.approx(window["loss"].mean(), rel=1e-3)
    assert logged.episodes == window["episodes"].sum()
    assert logged.episode_return == pytest.approx(
        np.nansum(window["episode_return"] * window["episodes"]) / logged.episodes
    )


def test_a_diverged_run_harms_no_other_and_stays_in_the_statistics():
    result = tiny(sweep={"agent.lr": [1e30, 3e-3]})
    assert list(result.summary.status) == ["diverged", "finished"] and np.isnan(result.summary.eval_return[0])
    tiny("alone")
    assert policy_bits("alone", 0) == policy_bits("out", 1)
    scores = jaxdqn.report("out").scores
    assert list(scores.diverged) == [1, 0] and list(scores.seeds) == [1, 1]
    assert scores.iqm[0] == result.metrics[["episode_return", "eval_return"]].min().min()
    extended = tiny(changes={"steps": 2400}, sweep={"agent.lr": [1e30, 3e-3]})
    curve = comparison.entries_of([comparison.Group("both", "", extended, [0, 1])], "eval_return")[0].curve
    assert curve.shape[1] == 2 and curve.loc[2400, 0] <= scores.iqm[0]


@pytest.mark.slow
def test_the_accelerators_layout_trains_resumes_and_moves(monkeypatch):
    """Several runs under vmap on each device, in fixed blocks, as on a GPU."""
    reference = tiny("narrow", seeds=5)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "capacity", lambda program: plan.Capacity(2, 3))
        patch.setattr("jaxdqn.xla.loops.blocks_for", lambda *_: loops.Blocks(8, True, loops.MOST_AHEAD))
        for module in ("runtime.compiled", "driver.wave"):
            patch.setattr(f"jaxdqn.{module}.most_spans", lambda _: 1)
        as_on_a_gpu(patch)
        wide = tiny("wide", seeds=5)
        for out in ("parts", "moved"):
            tiny(out, seeds=5, callbacks=[stop_at(200)])
        tiny("parts", seeds=5)
    assert contents("parts") == contents("wide")
    for result in (wide, tiny("moved", seeds=5, allow_code_change=True)):  # the patch above changed the trace
        early = [r.metrics.query("step <= 400")[["loss", "episodes"]] for r in (result, reference)]
        np.testing.assert_allclose(*early, rtol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "capacity", "expected"),
    [
        ([3, 3], (2, 1), [[(2, 2, 1)], [(2, 2, 1)], [(1, 1, 1), (1, 1, 1)]]),
        ([3, 3, 3], (2, 1), [[(2, 2, 1)], [(2, 2, 1)], [(1, 1, 1)] * 2, [(2, 2, 1)], [(1, 1, 1)]]),
        ([1] * 40, (64, 1), [[(1, 1, 1)] * 32, [(1, 1, 1)] * 8]),
        ([3], (2, 1), [[(2, 2, 1)], [(1, 1, 1)]]),
        ([21], (2, 8, True), [[(16, 2, 8)], [(4, 2, 2)], [(1, 1, 1)]]),
        ([100], (8, 10), [[(80, 8, 10)], [(20, 8, 3)]]),
        ([3, 3, 3, 2], (8, 50), [[(3, 3, 1), (3, 3, 1), (2, 2, 1)], [(3, 3, 1)]]),
    ],
)
def test_waves_fit_memory_and_keep_devices_busy(sizes, capacity, expected):
    rounds = plan.make_rounds([plan.Cohort(None, range(size), plan.Capacity(*capacity)) for size in sizes])
    assert [[(len(wave.runs), len(wave.devices), wave.width) for wave in waves] for waves in rounds] == expected
    for waves in rounds:
        used = [device for wave in waves for device in wave.devices]
        assert len(used) == len(set(used)) and max(used) < capacity[0]


@pytest.mark.slow
def test_bits_repeat_alone_on_one_core_in_a_sweep_and_resumed(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].replace(OLDER_EMITTERS, ""))  # as users compile it
    settings = ["steps=12000", "eval.max_steps=20", "log.every_steps=50%", "eval.every_steps=100%", "--quiet"]
    script = "import jaxdqn; jaxdqn.run('out/config.toml', out='parts', callbacks=[lambda rows: True])"
    finish(spawn("train", "minatar-rainbow", *settings, "--seeds=3", "--out=out"))
    finish(spawn("train", "out/config.toml", "--out=parts", before=script))
    assert contents("parts") == contents("out") and len(jaxdqn.load_result("parts").manifest.history) == 2
    one_core = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    finish(spawn("train", "minatar-rainbow", *settings, "--seed=1", "--out=alone", before=one_core))
    assert policy_bits("alone", 0) == policy_bits("out", 1) != policy_bits("out", 2)


def test_rows_are_the_same_whether_a_chunk_holds_one_or_many():
    chunks = []
    changes = {"log.every_steps": 30, "eval.every_steps": 900}
    tiny("one", changes, seeds=3, callbacks=[chunks.append])
    tiny("many", changes, seeds=3)
    assert contents("one") == contents("many") and all(len({row["step"] for row in rows}) == 1 for rows in chunks)
    lines = [len(path.read_text().splitlines()) for out in ("one", "many") for path in Path(out).glob("record/rows*")]
    assert lines[0] > 2 * lines[1]

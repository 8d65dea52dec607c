import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from matplotlib.figure import Figure

import jaxdqn
from jaxdqn.admission.reconcile import register
from jaxdqn.analysis import comparison, stats
from jaxdqn.request.request import make_request
from jaxdqn.saved.results import Result
from jaxdqn.store.manifest import Manifest
from tests.analysis.invented import write_run


def test_statistics_match_scipy():
    a, b = np.random.default_rng(0).integers(0, 20, size=(2, 41)).astype(float)
    assert stats.pooled_iqm([a]).value == pytest.approx(scipy.stats.trim_mean(a, 0.25))
    expected = scipy.stats.mannwhitneyu(a, b[:9]).statistic / (41 * 9)
    assert stats.probability_of_improvement([a], [b[:9]]).value == pytest.approx(expected)


def test_the_interval_covers_the_truth_about_95_percent_of_the_time():
    _, low, high = stats.pooled_iqm([np.random.default_rng(0).normal(size=(600, 30))], resamples=400)
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.98


def test_a_report_compares_directories_and_environments():
    write_run("a", {("one", "x"): [10, 20, 30, 1000], ("two", "x"): [5, 5, 5, 5]})
    write_run("b", {("one", "x"): [None, None, 15, 25], ("two", "x"): [1, 1, 1, 1]})
    report = jaxdqn.report("a", "b")
    assert list(report.scores.iqm) == [
        25,
        5,
        (1 + 15) / 2,
        1,
    ]  # a diverged run counts as the lowest return seen, 1
    assert list(report.scores.diverged) == [0, 0, 2, 0]
    assert report.pairs.iloc[0][["setting", "beats", "probability"]].tolist() == [
        "a x",
        "b x",
        (13 / 16 + 1) / 2,
    ]
    expected = scipy.stats.trim_mean([9 / 999, 19 / 999, 29 / 999, 1, 1, 1, 1, 1], 0.25)
    assert report.aggregate.normalised_iqm[0] == pytest.approx(expected)
    assert [path.read_bytes()[:4] for path in report.figures] == [b"\x89PNG", b"%PDF"] * 3
    with pytest.raises(jaxdqn.InputError, match="Did you mean 'episode_return'"):
        jaxdqn.report("a", metric="return")


def test_other_parameters_make_another_environment():
    def groups(*requests):
        manifests = [Manifest() for _ in requests]
        for manifest, (changes, sweep) in zip(manifests, requests, strict=True):
            register(make_request("cartpole", changes, sweep=sweep), manifest)
        results = [Result(Path(f"dir{i}"), list(range(len(m.runs))), m, None) for i, m in enumerate(manifests)]
        return [(group.env, group.setting) for group in comparison.groups_of(results)]

    assert groups(({}, {"env.params.length": [0.5, 0.7], "agent.lr": [0.1, 0.2]})) == [
        (f"CartPole-v1 length={length}", f"lr={lr}") for length in (0.5, 0.7) for lr in (0.1, 0.2)
    ]
    assert groups(({}, None), ({"env.params.length": 0.7}, None)) == [
        ("CartPole-v1 length=0.5", "dir0"),
        ("CartPole-v1 length=0.7", "dir1"),
    ]
    limits = {"CartPole-v1": 7, "Acrobot-v1": 9}
    sweep = [{"env.id": name, "env.params.max_steps_in_episode": limit} for name, limit in limits.items()]
    assert groups(({}, sweep)) == [(name, "dir0") for name in limits]


def test_a_report_works_while_training_goes_on():
    write_run("a", {("one", "x"): [2, 4, 6]})
    manifest = json.loads(Path("a/manifest.json").read_text())
    manifest["runs"][2] |= {"status": "pending", "eval_return": None, "scores": {}}
    Path("a/manifest.json").write_text(json.dumps(manifest))
    journal = Path("a/record/rows-1.jsonl")
    journal.write_text(journal.read_text()[:-3])
    assert jaxdqn.report("a").scores.iloc[0][["seeds", "unfinished", "iqm"]].tolist() == [2, 1, 3]
    (group,) = comparison.groups_of([jaxdqn.load_result("a")])
    np.testing.assert_array_equal(comparison.curve_of(group, "episode_return"), [[1, 2], [2, 4]])
    assert "(1 unfinished)" in Path("a/figures/episode_return-scores.tex").read_text()
    journal.write_text("")
    assert jaxdqn.report("a").figures[0].exists()


def test_users_text_stays_text_and_nothing_is_imported(monkeypatch, capsys):
    from jaxdqn import cli

    names = ["=1+1", "_hidden", r"$\oops$", "[red]x[/blue]", "\x1b[2J"]
    write_run("a", {("planted:env", name): [1, 2] for name in names})
    Path("planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(Path.cwd())
    legends, save = [], Figure.savefig

    def spy(figure, *arguments, **options):
        legends.extend([text.get_text() for text in legend.get_texts()] for legend in figure.legends)
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", spy)
    monkeypatch.setattr(sys, "argv", ["jaxdqn", "report", "a"])
    cli.main()
    shown, output = [*names[:4], r"\x1b[2J"], capsys.readouterr().out
    assert all(name in output for name in shown) and "\x1b" not in output
    assert legends[0] == shown
    for table in ("summary.csv", "metrics.csv"):
        assert next(csv.DictReader(Path("a", table).read_text().splitlines()))["name"] == "'=1+1"
    assert jaxdqn.load_result("a").metrics.name[0] == "=1+1"


def test_intervals_are_scipys_percentile_bootstrap():
    strata = list(np.random.default_rng(1).normal(size=(2, 3, 9)))
    options = {"n_resamples": 250, "batch": 100, "axis": -1, "method": "percentile", "rng": np.random.default_rng(0)}
    expected = scipy.stats.bootstrap(strata, lambda *x, axis: stats.iqm(np.concatenate(x, axis)), **options)
    np.testing.assert_allclose(stats.pooled_iqm(strata, 250)[1:], expected.confidence_interval)

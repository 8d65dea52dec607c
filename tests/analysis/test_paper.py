"""What a report makes for a paper, and the files of other people's numbers that it reads."""

import csv
import importlib
import statistics
import sys
from pathlib import Path

import gymnasium
import gymnax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from markdown_it import MarkdownIt
from PIL import Image

import jaxdqn
from jaxdqn import cli
from jaxdqn.analysis import comparison, matching, stats, typesetting
from jaxdqn.analysis.peers import read_peers
from jaxdqn.analysis.reference import read_reference
from jaxdqn.store.text import shortened
from tests.analysis.invented import write_run
from tests.helpers import RESAVED

ENVS = ["Breakout-MinAtar", "gymnasium:ALE/Pong-v5"]


def plainly(strata):
    """Agarwal et al. 2021, section 4.3, in plain Python."""
    means = [statistics.fmean(scores) for scores in strata]
    return {
        "iqm": scipy.stats.trim_mean([x for scores in strata for x in scores], 0.25),
        "median": statistics.median(means),
        "mean": statistics.fmean(means),
        "optimality_gap": 1 - statistics.fmean(statistics.fmean(min(x, 1) for x in scores) for scores in strata),
        "profile": statistics.fmean(sum(x > 0.5 for x in scores) / len(scores) for scores in strata),
    }


def test_aggregates_profiles_and_their_intervals_match_a_plain_stratified_bootstrap():
    rng = np.random.default_rng(3)
    strata = [np.round(rng.normal(mean, 0.4, seeds), 1) for mean, seeds in [(0.2, 9), (0.7, 12), (1.5, 7)]]
    found = stats.aggregates(strata) | {"profile": [x[0] for x in stats.profile(strata, np.array([0.5]))]}
    resampled = pd.DataFrame(plainly([rng.choice(x, len(x)) for x in strata]) for _ in range(1500))
    for name, (value, low, high) in found.items():
        assert value == pytest.approx(plainly(strata)[name])
        assert [low, high] == pytest.approx(resampled[name].quantile([0.025, 0.975]), abs=0.1 * (high - low))


def test_a_reference_keeps_the_numbers_still_when_a_peer_is_added(monkeypatch, capsys):
    write_run("a", {(ENVS[0], "x"): [10, 20, 30, 50], (ENVS[1], "x"): [-20, 0, 10, 20]})
    Path("reference.csv").write_text("Game,Random,Human\nBreakout-MinAtar,0,40\nAlien,?,?\nPong,-20,20\n")
    Path("peers.csv").write_text("env,DQN,x\nBreakout (MinAtar),80,1\npong,0,\n")
    alone = jaxdqn.report("a", reference="reference.csv").aggregate
    expected = plainly([[0.25, 0.5, 0.75, 1.25], [0, 0.5, 0.75, 1]])
    assert alone.iloc[0][["normalised_iqm", "median", "mean", "optimality_gap"]].tolist() == [*expected.values()][:4]

    options = "--reference reference.csv --peers peers.csv --label x Ours --order DQN --size 3.25x4 --out f/one"
    monkeypatch.setattr(sys, "argv", ["jaxdqn", "report", "a", *options.split(), "--label", ENVS[1], "Pong"])
    with pytest.warns(UserWarning, match=r"aggregates leave out .*: x \(peers\)"):
        cli.main()
    together = pd.read_csv("f/one-aggregate.csv", index_col="setting")
    assert together.index.tolist() == ["DQN", "Ours"] and together["mean"]["DQN"] == (2 + 0.5) / 2
    np.testing.assert_allclose(together.loc["Ours"], alone.iloc[0, 1:].astype(float))
    assert Path("f/one-scores.md").read_text().splitlines()[::2] == [
        "| Setting | Breakout-MinAtar | Pong |",
        "| DQN | 80.0 | 0 |",
        "| x (peers) | 1.00 | – |",
    ]
    assert {Image.open(path).size for path in Path("f").glob("*.png")} == {(650, 800)}
    assert "scaled by the reference" in capsys.readouterr().out


def test_figures_come_back_with_their_labels_order_size_and_smoothing():
    write_run("a", {("one", "x"): [4, 4], ("one", "y"): [8, 8]})
    Path("peer.csv").write_text("score\tseed\n3\t0\n5\t1\n")
    made = jaxdqn.report("a", labels=["First", "Second"], order=["y"], size=3.3, smooth=3, peers="peer.csv")
    curves = made.plots["curves"]
    assert [text.get_text() for text in curves.legends[0].get_texts()] == ["Second", "First", "peer"]
    assert [list(line.get_ydata()) for line in curves.axes[0].lines] == [[6, 6], [3, 3], [4, 4]]
    assert made.scores.iqm.tolist() == [8, 4, 4] and {figure.get_figwidth() for figure in made.plots.values()} == {3.3}
    thresholds, shares = made.plots["profile"].axes[0].lines[2].get_data()
    np.testing.assert_array_equal(shares, np.mean([thresholds < 3, thresholds < 5], axis=0))
    curves.savefig("again.pdf")
    assert b"Type3" not in Path("again.pdf").read_bytes()
    bar = made.plots["intervals"].axes[0].patches[2]
    assert (bar.get_x(), bar.get_width()) == (3, 2)
    for options, message in [
        ({"labels": {"z": "Z"}}, "no setting or environment"),
        ({"labels": ["same", "same"]}, "both called 'same'"),
        ({"size": (640, 480)}, "inches"),
        ({"size": (3, 1)}, "too low"),
        ({"smooth": 0.9}, "number of rows"),
        ({"reference": {"two": (0, 1)}}, "no row for 'one'"),
        ({"reference": {"one": (1, 1)}}, "a higher one"),
    ]:
        with pytest.raises(jaxdqn.InputError, match=message):
            jaxdqn.report("a", **options)


def test_swept_floats_are_short_but_stay_apart():
    assert shortened([f"lr={10**-3.5} gamma={1 - 10**-3.5} tau=0.12345 x={0.1 + 0.2} y={1 / 3e7}"]) == [
        "lr=0.000316 gamma=0.999684 tau=0.12345 x=0.3 y=3.33e-08"
    ]
    assert shortened(["lr=0.001234567", "lr=0.001234111"]) == ["lr=0.001235", "lr=0.001234"]


def test_users_text_stays_text_in_every_table():
    names = ["=1+1", "a|b", "*a* _b_ `c` ~~d~~", "<b>&amp;", "[x](y)", r"\input{x} 5% $a^2$ #1", "ε--greedy"]
    table = pd.DataFrame({"env": "a_b", "setting": names, "iqm": -12.34, "low": -20.0, "high": np.pi})
    comma, markdown, latex = (path.read_text() for path in typesetting.write_table(table, Path("t")))
    assert [row["setting"] for row in csv.DictReader(comma.splitlines())] == ["'=1+1", *names[1:]]
    cells = [
        token.children for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown) if token.children
    ]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert [cell[0].content for cell in cells[2:]] == [x for name in names for x in (name, "−12.3 [−20.0, 3.1]")]
    assert [line.partition(" & ")[0] for line in latex.splitlines()[5:-2]] == [
        r"a\textbar{}b",
        r"{*a* \_b\_ \textasciigrave{}c\textasciigrave{} ~~d~~}".replace("~", r"\textasciitilde{}"),
        r"\textless{}b\textgreater{}\&amp;",
        "{[x](y)}",
        r"\textbackslash{}input\{x\} 5\% \$a\textasciicircum{}2\$ \#1",
        r"$\epsilon$-{}-greedy",
    ]


TYPED = RESAVED | {
    "a title and a note": lambda text: f"Table 2: returns\n\n# read from the plots, roughly\n{text}".encode(),
    "spaces": lambda text: text.replace(",", " ,\u00a0").replace("\n", " \n").encode(),
    "spare columns": lambda text: text.replace("\n", ",,\n").encode(),
    "typeset": lambda text: text.replace("-2", "−2").replace("1234.5", '"1,234.5 ± 3"').encode(),
    "thousands with a point": lambda text: text.replace(",", ";").replace(".", ",").replace("1234", "1.234").encode(),
    "capitals": lambda text: text.replace("env", "Env").replace("Pong", "PONG").encode(),
}


@pytest.mark.parametrize("saved", TYPED)
def test_a_file_as_people_save_it_gives_the_same_numbers(saved):
    def read(text):
        Path("f.csv").write_bytes(TYPED[saved](text))
        return "f.csv"

    reference = read_reference(read("env,low,high\nBreakout-MinAtar,0.5,1234.5\nPong,-20.75,14\n"), ENVS)
    assert [reference[env] for env in ENVS] == [(0.5, 1234.5), (-20.75, 14)]
    for text in (
        "env,agent,score\nBreakout-MinAtar,Café,1234.5\nPong,Café,-20.75\nPong,Café,3\nAlien,Café,1\n",
        "env,Café\nBreakout-MinAtar,1234.5\nPong,-20.75\nPong,3\n",
        "env,agent,seed,score,std\n,,-,-,-\nBreakout-MinAtar,Café,0,1234.5,1\nPong,,0,-20.75,2\n,,1,3,3\n,,mean,-9,4\n",
        "agent,steps,Breakout-MinAtar,Pong\nCafé,10M,1234.5,-20.75\nCafé,10M,n/a,3\n",
    ):
        found = [(x.env, x.setting, x.scores.tolist()) for x in read_peers(read(text), ENVS)]
        assert found == [(ENVS[0], "Café", [1234.5]), (ENVS[1], "Café", [-20.75, 3])]


def test_an_agents_name_may_be_typed_in_several_ways():
    Path("f.csv").write_text("agent,score\nDQN,1\ndqn,2\nDQN.,3\nDQN+,4\n")
    assert [(x.setting, x.scores.tolist()) for x in read_peers("f.csv", ["one"])] == [("DQN", [1, 2, 3]), ("DQN+", [4])]


def test_a_peers_curve_ends_in_its_scores():
    Path("f.csv").write_text('seed,step,return\n1,2k,7\n0,"1,000",1\n1,1e3,2\n0,2000,5\n')
    (entry,) = read_peers("f.csv", ["one"])
    assert (entry.steps, entry.scores.tolist(), entry.curve.to_numpy().tolist()) == (2000, [5, 7], [[1, 2], [5, 7]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"env;low;high\nPong;0;1.234\n", "line 2: '1.234' may have decimals or thousands"),
        (b'env,low,high\nPong,0,"1,234"\n', "may have decimals or thousands"),
        (b"env,low,high\nPong,0,1,5\n", "line 2: there are more cells"),
        (b"env;low;high\nPong;0.5;1,5\n", "decimal mark"),
        (b"env,low,high\nPong,0,1O\n", "high is '1O', which is not a number"),
        (b"env,low,high\nPong,0,\n", "a higher one"),
        (b"env,low,high\nPong,0,1\npong,0,2\n", "line 3: pong is there twice"),
        (b"env,a,b\nPong,0,1\n", "expected the columns env, low and high"),
        (b"env,low,high\nPonk,0,1\n", "no row for 'Pong'. Did you mean 'Ponk'"),
        (b"env,low,high\nCaf\xe9,0,1\n", "CSV UTF-8"),
        (b"env,Random score\nPong,1\n", "expected the columns"),
        (b"", "needs a header"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(content, message):
    Path("f.csv").write_bytes(content)
    with pytest.raises(jaxdqn.InputError, match=message):
        read_reference("f.csv", ["Pong"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env,seed,frames,score\nPong,0,1,1\nPong,0,2,5\n", "line 3: this seed of f already has a score. If 'frames'"),
        ("env,variant,score\nPong,a,1\nPong,b,5\n", "may not be seeds. If 'variant'"),
        ("env,Values,Values\n,A,B\nPong,1,2\n", "one header row"),
        ("env,seed,step,score\nPong,0,1,1\nPong,0,,5\n", "line 3: this row has no step"),
        ("env,agent,score\nPong,A,1\n,,22\n", "line 3: this row names no env or agent"),
        ("env,agent,score\n,A,1\nPong,A,2\n", "line 2: this row names no env"),
        ("env,step,score\nPong,0.125,1\n", "not clearly a count"),
        ('env,score,note\nPong,1,"x\nPong,2,y\n', "Close its quotes"),
        ("env,score\nBreakout,1\n", "another suite's game of that name. If it is this one, write 'Breakout-MinAtar'"),
        ("agent,Pong\nDQN,1\nTotal,1\n", "line 3: 'Total' may sum up other scores"),
        ("env,DQN,Mean\nPong,1,1\n", "'Mean' may sum up other scores"),
        ("env,DQN,DQN std\nPong,1,1\n", "'DQN std' may sum up other scores"),
        ("env,score\nPonk,1\n", "no results on Pong. Did you mean 'Ponk'"),
    ],
)
def test_rows_that_may_not_be_seeds_are_refused(text, message):
    Path("f.csv").write_text(text)
    with pytest.raises(jaxdqn.InputError, match=message):
        read_peers("f.csv", ["Pong", "Breakout-MinAtar", "ALE/Breakout-v5"])


def test_with_a_reference_a_diverged_run_counts_the_same_beside_any_baseline():
    write_run("a", {("one", "x"): [None, 10, 11]})
    write_run("b", {("one", "y"): [-100, 3]})
    groups = comparison.groups_of([jaxdqn.load_result(name) for name in "ab"])
    assert comparison.entries_of(groups, lows={"one": 0})[0].scores.tolist() == [0, 10, 11]
    assert comparison.entries_of(groups)[0].scores.tolist() == [-100, 10, 11]


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ("Breakout-MinAtar", "breakout"),
        ("gymnasium:ALE/Freeway-v5", "Freeway"),
        ("Pong-misc", "Pong"),
        ("jumanji:Tetris-v0", "Tetris"),
    ],
)
def test_a_name_that_several_suites_have_is_refused_with_the_id_to_write(env, name):
    with pytest.raises(jaxdqn.InputError, match=f"write '{env}'"):
        read_reference({name: (0, 1)}, [env])
    assert read_reference({env: (0, 1), "Alien": (0, 2)}, [env]) == {env: (0, 1)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gym_id,agent,score\nAcrobot-v1,A,1\n", "'Acrobot-v1' may be an environment"),
        ("Environment name,agent,score\nMaze,A,1\n", "'Maze' may be an environment"),
        ("name,score\nMountainCar-v0,1\n", "'MountainCar-v0' is an environment"),
        ("agent,score\nA,1\nAverage score,1\n", "may sum up"),
        ("agent,score\nA,1\nMean (all),1\n", "may sum up"),
        ("agent,score\nA,1\nA std. dev.,1\n", "may sum up"),
    ],
)
def test_rows_of_another_game_or_of_a_summary_are_refused(text, message):
    Path("f.csv").write_text(text)
    with pytest.raises(jaxdqn.InputError, match=message):
        read_peers("f.csv", ["CartPole-v1"])


def test_names_that_only_resemble_games_or_summaries_are_agents():
    Path("f.csv").write_text(
        "gym_id,env_steps,agent,score\nCartPole-v1,100,Averaged DQN,1\nCartPole-v1,100,Maxmin Q,2\n"
    )
    assert [entry.scores.tolist() for entry in read_peers("f.csv", ["CartPole-v1"])] == [[1], [2]]


def test_a_game_is_not_taken_for_an_agent():
    Path("f.csv").write_text("name,score\nCartPole,1\nAcrobot,2\n")
    with pytest.raises(jaxdqn.InputError, match="line 2: 'CartPole' is an environment"):
        read_peers("f.csv", ["CartPole-v1"])


@pytest.mark.parametrize("near", ["CartPole", "CartPole-v0", "CratPole-v1", "Cartpol", "CartPole (tuned)"])
def test_a_row_that_is_left_out_for_a_near_miss_is_named(near):
    Path("f.csv").write_text(f"env,agent,score\nCartPole-v1,A,1\n{near},B,2\nAcrobot-v1,A,3\n")
    with pytest.warns(UserWarning, match="is left out. If it means CartPole-v1") as said:
        assert [entry.setting for entry in read_peers("f.csv", ["CartPole-v1"])] == ["A"]
    assert len(said) == 1 and near in str(said[0].message)


def test_ataris_other_games_are_no_near_misses_and_every_shared_name_is_listed():
    importlib.import_module("ale_py")
    atari = [name for name in gymnasium.registry if name.startswith("ALE/")]
    for env in ("gymnasium:ALE/Asterix-v5", "gymnasium:ALE/Boxing-v5", "gymnasium:ALE/Pong-v5"):
        assert [name for name in atari if matching._is_near(name[4:-3], env)] == [env.removeprefix("gymnasium:")]
    shared = {*map(matching._bare, atari)} & {*map(matching._bare, gymnax.registered_envs)}
    assert "breakout" in shared and shared <= matching.IN_SEVERAL_SUITES

"""A changed environment never gets the old one's result, and the same one is known again."""

import enum
import sqlite3
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import tomli_w

import jaxdqn
from jaxdqn.request.request import make_request
from jaxdqn.settings import to_table
from tests.helpers import contents, tiny

CELL = """
import gymnasium, numpy as np, time
SCALE, LOG, CALLS = 2, [], {"steps": 0, "fee": 0}
START, DICE, CACHE = time.time(), np.random.default_rng(), {"seed": 1}

class Rules:
    @staticmethod
    def update(agent):
        agent.bonus = Base.bonus * (time.time() >= START) * (DICE.random() < 2)
        return CACHE.setdefault(CALLS["steps"] % 7, 1) - CALLS["fee"]

def pay(x):
    return SCALE * x + 0.25

class Base(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    bonus, made = 10, 0

    def reset(self, *, seed=None, options=None):
        self.data = {"prices": np.loadtxt("prices.txt"), "read at": time.perf_counter()}
        return np.zeros(1, np.float32), {}

class Once(Base):
    def __init__(self, size=3):
        self.size, self.born, self.noise = size, time.perf_counter(), np.random.default_rng()
        Base.made += 1

    def step(self, action):
        LOG.append(action)
        CALLS["steps"] += 1
        reward = Rules.update(self) * pay(self.size) + self.bonus
        return np.ones(1, np.float32), reward + self.data["prices"].sum(), True, False, {}

def make():
    return gymnasium.wrappers.TransformReward(Once(), lambda reward: reward - 7)

gymnasium.registry.pop("Once-v0", None)
gymnasium.register("Once-v0", make, max_episode_steps=50)
"""
EDITS = {
    "a global": ("SCALE, LOG, CALLS = 2", "SCALE, LOG, CALLS = 3"),
    "a method named like a dictionary's": ("% 7", "% 8"),
    "an entry beside one that the code changes": ('"fee": 0', '"fee": 1'),
    "a helper": ("0.25", "0.5"),
    "a base class's attribute": ("made = 10", "made = 11"),
    "a default argument": ("size=3", "size=4"),
    "a wrapper's function": ("reward - 7", "reward - 8"),
    "a wrapper": ("Once(), lambda", "gymnasium.wrappers.ClipReward(Once(), 0, 1), lambda"),
    "the registration": ("steps=50", "steps=51"),
}


def behaviour(cell):
    exec(cell, {"__name__": "__main__"})  # as a notebook's kernel does
    return jaxdqn.Env(id="gymnasium:Once-v0").source().behaviour().whole


@pytest.fixture(autouse=True)
def _prices():
    Path("prices.txt").write_text("1 2")


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_anywhere_is_seen(edit):
    assert EDITS[edit][0] in CELL and behaviour(CELL) != behaviour(CELL.replace(*EDITS[edit]))


def test_changed_data_is_seen_and_comments_clocks_and_other_processes_are_not():
    first = behaviour(CELL)
    assert behaviour("# a comment\n\n" + CELL) == first
    script = f"{CELL}\nimport jaxdqn; print(jaxdqn.Env(id='gymnasium:Once-v0').source().behaviour().whole)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == first
    Path("prices.txt").write_text("1 3")
    assert behaviour(CELL) != first


@pytest.mark.slow
def test_a_notebook_gets_its_old_result_only_until_it_is_edited():
    def train():
        return tiny(None, {"env.id": "gymnasium:Once-v0", "steps": 200})

    notebook = {"__name__": "__main__"}
    exec(CELL, notebook)
    first = train()
    assert train().path == first.path  # although training has changed its counters
    notebook["CALLS"]["fee"] = 1
    assert train().summary.eval_return[0] == 6
    behaviour(CELL.replace(*EDITS["a global"]))
    assert (first.summary.eval_return[0], train().summary.eval_return[0]) == (12.25, 15.25)


def test_options_count_by_their_contents_and_one_that_hides_them_never_counts_as_the_same():
    def stored(value):
        return to_table(jaxdqn.Env(options={"x": value}))["options"]["x"]

    large = np.zeros((400, 400))
    changed = large.copy()
    changed[200, 200] = 1
    for form in (np.asarray, pd.DataFrame, lambda x: {"nested": [pd.Series(x[200])]}):
        assert stored(form(large)) == stored(form(large.copy())) != stored(form(changed))

    def make(layout=None, database=None):
        return classic() if layout is None or not layout.any() else classic("Acrobot-v1")

    assert [jaxdqn.Env(id=make, options={"layout": x}).build().spec.num_actions for x in (large, changed)] == [2, 3]
    source = jaxdqn.Env(id=make, options={"database": sqlite3.connect(":memory:")}).source()
    assert source.behaviour() != source.behaviour()


def test_data_that_hides_its_contents_counts_by_its_effects():
    def digest(price):
        notebook = {"__name__": "__main__", "db": sqlite3.connect(":memory:")}
        notebook["db"].execute(f"create table prices as select {price}")
        exec(CELL.replace("0.25", "db.execute('select * from prices').fetchone()[0]"), notebook)
        return jaxdqn.Env(id="gymnasium:Once-v0").source().behaviour().whole

    assert digest(1) == digest(1) != digest(2)


def test_a_change_to_gymnasiums_own_game_is_seen(monkeypatch):
    def digest():
        return jaxdqn.Env(id=lambda: classic("Acrobot-v1")).source().behaviour().whole

    first = digest()
    assert digest() == first
    monkeypatch.setattr("gymnasium.envs.classic_control.AcrobotEnv.LINK_MASS_1", 5.0)
    assert digest() != first


def classic(name="CartPole-v1"):
    return gymnasium.make(name)


class Mode(enum.Enum):
    HARD = 1


OPTIONS = {
    "size": (3, (4,)),
    "costs": {1: None, "a.b": {2.5}, (0, 1): float("inf")},
    "word": "none",
    "nothing": None,
    "empty": {},
    "grid": np.eye(2, dtype=np.int8),
    "file": Path("a/b"),
    "mode": Mode.HARD,
    "function": classic,
    "count": np.int64(3),
    "order": {"z": {"q": 1}, "a": 1},
    "plain": {"rows": [1, "two"]},
}


def test_options_come_back_from_a_file_with_their_types_and_keys():
    table = tomllib.loads(tomli_w.dumps(to_table(jaxdqn.Env(id="x", options=OPTIONS))))
    assert repr(sorted(jaxdqn.Env.of(table).options.items())) == repr(sorted(OPTIONS.items()))
    assert table["options"]["plain"] == OPTIONS["plain"]
    overrides = {f"env.options.{key}": value for key, value in OPTIONS.items() if key != "word"}
    assert repr(make_request("cartpole", overrides).base.env.options["costs"]) == repr(OPTIONS["costs"])


def strict(size, costs):
    assert type(size) is tuple and costs == {1: None}
    return classic()


def test_score_and_the_config_get_swept_options_as_training_did():
    changes = {"env.id": f"{__name__}:strict", "env.options.costs": {1: None}, "steps": 200}
    result = tiny(changes=changes, sweep={"env.options.size": [(1, 2)]})
    assert result.summary["env.options.size"][0] == "(1, 2)" and len(jaxdqn.score("out", episodes=2)) == 1
    before = contents("out")
    assert len(jaxdqn.run("out/config.toml", out="out").manifest.runs) == 1 and contents("out") == before


@pytest.mark.parametrize(("game", "limit"), [("Breakout", 2**31 - 1), ("Freeway", 2500)])
@pytest.mark.parametrize("agent", ["dqn", "iqn", "pqn", "rainbow"])
def test_the_minatar_presets_have_only_the_originals_limits(agent, game, limit):
    env = make_request(f"minatar-{agent}", {"env.id": f"{game}-MinAtar"}).base.env.resolve()
    assert to_table(env)["params"]["max_steps_in_episode"] == limit

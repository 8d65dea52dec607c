"""An environment's options are stored, compared and read back by their contents."""

import enum
import sqlite3
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import tomli_w

import jaxdqn
from jaxdqn.identity.inventory import changed as changed_entries
from jaxdqn.request.request import make_request
from jaxdqn.settings import to_table
from tests.admission.test_edits import entries
from tests.helpers import contents, tiny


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
    hidden = {"id": make, "options": {"database": sqlite3.connect(":memory:")}}
    assert changed_entries(entries(**hidden), entries(**hidden)) == ["an option that hides its contents"]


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

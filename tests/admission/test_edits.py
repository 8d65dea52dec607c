"""Edited code or data never gets the old result, and what is unedited is known again."""

import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxdqn
from jaxdqn.identity.host_code import HostFingerprint
from jaxdqn.identity.inventory import changed
from tests import toys
from tests.helpers import begin, tiny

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

LATE = """
import datetime, functools, gymnasium, logging, numpy as np, pathlib, time, types
GOAL, RULES, RETURNS = 5, {"fee": 1, "calls": 0}, []
BORN, TICK, LOG_NAME = datetime.datetime.now(), time.perf_counter(), f"log-{time.time()}.txt"
LOG, LOGGER = open("steps.log", "a"), logging.getLogger("game")
TIMES, LATE_LOG = [time.time()], time.strftime("episodes-%H%M%S.csv")
ITEMS, CELLS = [types.SimpleNamespace(price=7, sold=0)], {(0, 0): {"prize": 9, "visits": 0}}

class Tax:
    rate = 1

class Shop(dict):
    "A dictionary with attributes."

TAX = Tax()
SHOP = Shop(a=1)
SHOP.fee = 4

@functools.cache
def cached():
    return np.loadtxt("cached.txt")

def prize(size, fee=2):
    return size - fee

class Late(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, size, pay):
        self.size, self.pay, self.began = size, pay, int(time.time())

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time, RULES["calls"] = self.time + 1, RULES["calls"] + 1
        LOG.write("step")
        LOGGER.debug("%s %s", BORN, TICK)
        with open(LOG_NAME, "a") as log:
            log.write("step")
        prices = np.loadtxt("prices.txt") * cached()
        ITEMS[0].sold += 1
        CELLS[0, 0]["visits"] += 1
        if self.time < 100:
            return np.zeros(1, np.float32), 0.0, False, False, {"seconds": time.time()}
        TIMES.append(time.time())
        pathlib.Path(LATE_LOG).write_text(str([TAX.rate, SHOP.fee]))
        RETURNS.append(GOAL * RULES["fee"] * self.pay(self.size) * prices[-1] * getattr(self, "factor", 1))
        return np.zeros(1, np.float32), RETURNS[-1], True, False, {}

class Game(Late):
    pass

SIZE = 3
gymnasium.registry.pop("Once-v0", None)
gymnasium.register("Once-v0", functools.partial(Game, SIZE, lambda size: prize(size) + 1))
"""
"""No short rollout reaches the reward, and everything but the reward is a clock or a log."""
LATE_EDITS = {
    "a global": ("= 5,", "= 6,"),
    "an entry beside a counter": ('"fee": 1', '"fee": 2'),
    "a new entry": ('"fee": 1', '"fee": 1, "tax": 1'),
    "a helper's default": ("fee=2", "fee=3"),
    "an argument": ("SIZE = 3", "SIZE = 4"),
    "a function in an attribute": ("+ 1))", "+ 2))"),
    "a new attribute of a class": ("    pass", "    factor = 2"),
    "a new attribute of an object": ("TAX = Tax()", "TAX = Tax()\nTAX.rate = 2"),
    "an item's price beside its counter": ("price=7", "price=8"),
    "an entry under a tuple beside a counter": ('"prize": 9', '"prize": 10'),
    "an attribute of a dictionary": ("SHOP.fee = 4", "SHOP.fee = 5"),
}


def entries(**settings):
    return HostFingerprint(jaxdqn.Env(**settings).source().host_code()).entries


def of_cell(cell, **names):
    exec(cell, {"__name__": "__main__", **names})  # as a notebook's kernel does
    return entries(id="gymnasium:Once-v0")


@pytest.fixture(autouse=True)
def _prices():
    Path("prices.txt").write_text("1 2")
    Path("cached.txt").write_text("1")


@pytest.mark.parametrize(
    ("cell", "edit"),
    [
        pytest.param(cell, edit, id=name)
        for cell, edits in ((CELL, EDITS), (LATE, LATE_EDITS))
        for name, edit in edits.items()
    ],
)
def test_an_edit_anywhere_is_seen(cell, edit):
    first = of_cell(cell)
    assert cell.count(edit[0]) == 1 and not changed(first, of_cell(cell))
    assert changed(first, of_cell(cell.replace(*edit)))


@pytest.mark.parametrize("cell", [CELL, LATE], ids=["read in reset", "read in step"])
def test_changed_data_is_seen_and_comments_clocks_logs_and_other_processes_are_not(cell):
    first = of_cell(cell)
    assert not changed(first, of_cell("# a comment\n\n" + cell))
    show = "print(json.dumps(HostFingerprint(jaxdqn.Env(id='gymnasium:Once-v0').source().host_code()).entries))"
    script = f"{cell}\nimport json, jaxdqn\nfrom jaxdqn.identity.host_code import HostFingerprint\n{show}"
    assert not changed(first, json.loads(subprocess.check_output([sys.executable, "-c", script])))
    Path("prices.txt").write_text("1 3")
    assert "file/prices.txt" in changed(first, of_cell(cell))


def test_a_file_behind_a_cache_is_seen_and_so_is_a_new_file_in_a_folder():
    cell = LATE.replace("self.time = 0", "self.time = 0 * len([x.read_text() for x in pathlib.Path().glob('*.level')])")
    first = of_cell(cell)
    assert not changed(first, entries(id="gymnasium:Once-v0"))  # the cache is full, so the file is not opened again
    Path("cached.txt").write_text("2")
    assert changed(first, second := of_cell(cell)) == ["file/cached.txt"]
    Path("new.level").write_text("#")
    assert changed(second, of_cell(cell)) == ["the set of files read"]


@pytest.mark.parametrize(
    "use",
    [
        "from shop import rules\ndef fee(): return (lambda module: module.FEE)(rules)",
        "def fee():\n    from shop import rules\n    return rules.FEE",
        "from shop.late import fee",
    ],
    ids=["passed on whole", "imported late", "imported late and relatively"],
)
def test_a_value_in_another_module_is_seen(use, monkeypatch):
    def with_fee(fee):
        Path("shop/rules.py").write_text(f"FEE = {fee}")
        for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
            del sys.modules[name]
        return of_cell(
            use + LATE.replace("size - fee", "size - charge()").replace("class Tax", "charge = fee\nclass Tax")
        )

    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    Path("shop/late.py").write_text("def fee():\n    from .rules import FEE\n    return FEE")
    monkeypatch.syspath_prepend(Path.cwd())
    first = with_fee(1)
    assert not changed(first, with_fee(1)) and changed(first, with_fee(22))
    del sys.modules["shop"]


def test_a_log_that_only_training_fills_is_no_edit():
    notebook = {"__name__": "__main__"}
    exec(LATE, notebook)
    asked = {"env.id": "gymnasium:Once-v0", "steps": 480}
    first = tiny(None, asked)
    assert notebook["RETURNS"] and begin(None, asked).path == first.path
    notebook["GOAL"] = 6
    with pytest.raises(jaxdqn.InputError, match="there is a change in GOAL"):
        begin(first.path, asked)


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
    exec(CELL.replace(*EDITS["a global"]), notebook)
    assert (first.summary.eval_return[0], train().summary.eval_return[0]) == (12.25, 15.25)


def test_data_that_hides_its_contents_counts_by_its_effects():
    def priced(price):
        database = sqlite3.connect(":memory:")
        database.execute(f"create table prices as select {price}")
        return of_cell(CELL.replace("0.25", "db.execute('select * from prices').fetchone()[0]"), db=database)

    assert not changed(priced(1), priced(1)) and changed(priced(1), priced(2))


def test_a_change_to_gymnasiums_own_game_is_seen(monkeypatch):
    first = entries(id="gymnasium:Acrobot-v1")
    assert not changed(first, entries(id="gymnasium:Acrobot-v1"))
    monkeypatch.setattr("gymnasium.envs.classic_control.AcrobotEnv.LINK_MASS_1", 5.0)
    assert changed(first, entries(id="gymnasium:Acrobot-v1"))


CALLBACK = """
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from tests import toys
PRICE, CALLS, ONE = 1, [], jax.ShapeDtypeStruct((), jnp.float32)

def pay(action):
    CALLS.append(action)
    return np.float32(PRICE + 2 + db.get())

def fill(context, out, action):
    np.asarray(out)[...] = pay(action)

class Shop(toys.Counter):
    def step_env(self, key, state, action, params):
        obs, state, _, *rest = super().step_env(key, state, action, params)
        return obs, state, CALL, *rest
"""


class Database:
    """Hides its contents, so that only a rollout shows them."""

    def __init__(self, price):
        self.get = lambda: price

    def __reduce__(self):
        raise TypeError


@pytest.mark.parametrize(
    "call",
    [
        "jax.pure_callback(pay, ONE, action, vmap_method='sequential')",
        "io_callback(lambda action: pay(action), ONE, action)",
        "buffer_callback(fill, ONE, vmap_method='sequential')(action)",
    ],
    ids=["pure", "io", "buffer"],
)
def test_a_callback_in_a_trace_counts_as_host_code(call):
    def admitted(edit=("", ""), price=0):
        notebook = {"__name__": "__main__", "db": Database(price)}
        exec(CALLBACK.replace("CALL,", f"{call},").replace(*edit), notebook)
        return begin("out", {"env.id": notebook["Shop"]})

    admitted()
    admitted()
    for change in [{"edit": ("+ 2", "+ 3")}, {"price": 1}]:
        with pytest.raises(jaxdqn.InputError, match="different code"):
            admitted(**change)


def test_each_call_uses_the_environment_as_it_is_then():
    env = toys.endless()
    result = tiny(changes={"env.id": env, "steps": 200})
    trainer = jaxdqn.Trainer(env, num_envs=1, agent=jaxdqn.DQN(warmup_steps=0, network={"hidden": [2]}))
    state = jax.jit(trainer.init)(0)
    for price in (1, 5):
        env.rewards = np.array([[[price, 0.0]]])
        assert jaxdqn.score(result, episodes=1).eval_return[0] == 6 * price
        assert jax.jit(lambda: trainer.step(state, 0))()[0].episode_return.item() == price


def test_a_factory_may_define_its_classes_anew_at_each_call():
    def make():
        state_class = type("State", (toys.State,), {})
        struct.dataclass(state_class)

        class Local(toys.Counter):
            def reset_env(self, key, params):
                return jnp.zeros(1), state_class(0, 0)

            def step_env(self, key, state, action, params):
                return jnp.zeros(1), state_class(state.time + 1, 0), 1.0, jnp.array(False), {}

        return Local()

    trainer = jaxdqn.Trainer(make, steps=2000)
    jax.eval_shape(lambda: jax.lax.scan(trainer.step, trainer.init(0), jnp.arange(3)))
    assert jax.eval_shape(trainer.evaluate, jax.eval_shape(trainer.init, 0), jax.random.key(0)).returns.shape == (100,)

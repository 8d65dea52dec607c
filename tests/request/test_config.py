import itertools
import json
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tomli_w

import jaxdqn
from jaxdqn.admission.config import config_table
from jaxdqn.admission.reconcile import register
from jaxdqn.request.presets import presets
from jaxdqn.request.request import make_request
from jaxdqn.request.sweep import to_sweep
from jaxdqn.store.manifest import Manifest
from jaxdqn.training.loop import Loop
from tests.agents.test_update import COMMON, SPEC, TICKS, experience, observed
from tests.helpers import contents, tiny

CLEAN = 'steps = 1000000\n[env]\nid = "CartPole-v1"\n[agent]\nlr = 1.0\n'


def request(text, overrides=None, **options):
    Path("config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return make_request("config.toml", overrides or {}, **options)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("1000000", "1e6").replace("1.0", "1"),
        'steps = 1_000_000\nenv.id = "CartPole-v1"\n"agent.lr" = 1',
    ],
)
def test_a_file_as_people_type_it(text):
    assert request(text) == request(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("steps = 1,000", "line 1"),
        (CLEAN.replace("lr = ", "lr\xa0= "), r"line 5.*no-break space \(U\+00A0\)"),
        (CLEAN.replace('"CartPole-v1"', "“CartPole-v1”"), "left double quotation mark"),
        (CLEAN.replace("1.0", "1e−3"), "minus sign"),
        pytest.param(CLEAN + "x = " + "[" * 5000 + "]" * 5000, "nested more than 32", id="lists"),
        pytest.param(CLEAN + "x = " + "{a=" * 200 + "1" + "}" * 200, "nested more than 32", id="tables"),
        pytest.param(CLEAN + "[" + "a." * 200_000 + "a]", "nested more than 32", id="keys"),
    ],
)
def test_an_unreadable_file_names_the_cause(text, message):
    with pytest.raises(jaxdqn.InputError, match=message):
        request(text)


def test_grids_lists_and_their_overrides():
    grid = CLEAN + "[sweep]\nagent.gamma = [0.5, 0.9]\nagent.n_step = [1, 2]\n"
    assert [tuple(p.values()) for p in request(grid).points] == [(0.5, 1), (0.5, 2), (0.9, 1), (0.9, 2)]
    assert request(grid, {"agent.gamma": 0.1}).points == [{"agent.n_step": 1}, {"agent.n_step": 2}]
    assert [tuple(p.values()) for p in request(grid, sweep={"agent.n_step": [7]}).points] == [
        (0.5, 7),
        (0.9, 7),
    ]
    listed = request(CLEAN + "[[sweep]]\nagent.gamma = 0.5\n[[sweep]]\nagent.n_step = 2\n").points
    assert listed == [{"agent.gamma": 0.5}, {"agent.n_step": 2}] == to_sweep(listed)
    assert to_sweep(request(grid).points) == {"agent.gamma": [0.5, 0.9], "agent.n_step": [1, 2]}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"agent.learning_rate": 1}, {}, "agent.learning_rate = 1: unknown setting"),
        ({"steps": 100}, {}, "no update would happen"),
        ({"steps": 1e12}, {}, "below 2\\^31"),
        ({"agent.replay.capacity": 4}, {}, "Use 20 or more"),
        ({"agent.explorer.epsilon.end": 2}, {}, "agent.explorer.epsilon.end = 2.0"),
        ({"agent.optimizer": "adamm"}, {}, "Did you mean 'adam'"),
        ({"agent.optimizer": optax.adam(1e-3)}, {}, "would ignore `lr`"),
        ({"agent.optimizer_options.epsilon": 1}, {}, "do not fit"),
        ({"agent.optimizer_options.eps": "1e-8x"}, {}, "do not fit"),
        ({"agent.optimizer": "scale"}, {}, "not an optax optimiser"),
        ({"env.id": "gymnasium:CartPole"}, {}, "needs its version"),
        ({"horizon": 500, "agent.lr_schedule": {"kind": "linear", "end": 0, "steps": 500}}, {}, "would reach zero"),
        ({}, {"sweep": {"agent": [jaxdqn.DQN(), jaxdqn.PQN()]}}, "both set and swept"),
        ({}, {"sweep": {"agent.network": [{"hidden": [4]}, {"hidden": [5]}]}}, "both set and swept"),
        ({"agent": {"lr": 0.1}}, {"sweep": {"agent.lr": [0.2, 0.3]}}, "both set and swept"),
        ({"agent.network": "cnn"}, {}, r"\[H, W, C\]"),
        ({"env.id": "Runner", "agent.replay.capacity": 5e8}, {}, r"needs about [\d,.]+ GB"),
        ({"start_from.dir": "nowhere"}, {}, "not a run directory"),
        ({"env.frame_stack": 1e5}, {}, "env.frame_stack.*256"),
        ({"env.frame_skip": 1e10}, {}, "env.frame_skip.*10000"),
        ({"agent.n_step": 1e6}, {}, "agent.n_step.*10000"),
        ({"eval.episodes": 1e9}, {}, "eval.episodes.*100000"),
        ({"agent.batch_size": 1e12}, {}, "agent.batch_size"),
        ({"agent.network.hidden": [1] * 10_000}, {}, "at most 256"),
        ({"a." * 5000 + "a": 1}, {}, "nested"),
        ({"agent.optimizer": "lbfgs"}, {}, "agent.optimizer: .*line search"),
        ({}, {"seeds": itertools.count()}, "at most"),
        ({}, {"sweep": {"agent.lr": itertools.count()}}, "over the limit"),
        ({}, {"seeds": 0}, "seeds = 0"),
        ({}, {"seeds": 10**9}, "at most"),
        ({}, {"sweep": {"agent.lr": []}}, "one or more"),
        ({}, {"sweep": {"agent.lr": [1e-3, -1]}}, "agent.lr = -1"),
        ({}, {"sweep": {"checkpoint.seconds": [1, 2]}}, "cannot be swept"),
    ],
)
def test_bad_input_is_refused_before_anything_is_compiled_or_written(changes, options, message, monkeypatch):
    monkeypatch.setattr("jaxdqn.runtime.compiled.Compiled.prepare", None)
    with pytest.raises(jaxdqn.InputError, match=message):
        tiny("out", changes, **options)
    assert not list(Path().iterdir())


def test_config_toml_is_resolved_and_repeats_the_experiment():
    sweep = [{"agent.lr": 0.01}, {"agent.gamma": 0.5, "agent.explorer.epsilon.end": 0.2}]
    result = tiny("a", seeds=[3, 1], sweep=sweep)
    config = tomllib.loads(Path("a/config.toml").read_text())
    assert (config["seeds"], config["log"], config["agent"]["loss"]) == (
        [3, 1],
        {"every_steps": 200},
        {"kind": "squared"},
    )
    assert list(result.summary["agent.gamma"]) == [0.99, 0.99, 0.5, 0.5]
    jaxdqn.run("a/config.toml", out="b", quiet=True)
    assert contents("a") == contents("b")


def test_a_users_optimiser_may_depend_on_the_parameters_names():
    def freezing(lr, frozen):
        labels = {"torso": "free", "head": "free", frozen: "frozen"}
        return optax.multi_transform({"free": optax.sgd(lr), "frozen": optax.set_to_zero()}, labels)

    agent = jaxdqn.DQN(**COMMON | {"optimizer": freezing}, optimizer_options={"frozen": "torso"}).resolve(SPEC, 100)
    before = observed(agent, experience())
    after = jax.jit(lambda: agent.learn(SPEC, before, jax.random.key(0), jnp.int32(TICKS), jnp.int32(0))[0])()
    moved = jax.tree.map(lambda a, b: bool((a != b).any()), before.online.params, after.online.params)
    assert not any(jax.tree.leaves(moved["torso"])) and all(jax.tree.leaves(moved["head"]))


@pytest.mark.parametrize(
    ("name", "options"), [("sgd", {"momentum": 0.5}), ("adamw", {"weight_decay": 0.5}), ("rmsprop", {"eps": 0.5})]
)
def test_an_optimiser_from_a_file_steps_as_optaxs_does(name, options):
    lines = "".join(f"optimizer_options.{key} = {value}\n" for key, value in options.items())
    ours = request(f'{CLEAN}optimizer = "{name}"\n{lines}').base.agent.built_optimizer
    theirs, params = getattr(optax, name)(0.25, **options), jnp.array([1.0, -2.0])
    state, their_state = ours.init(params), theirs.init(params)
    for grads in (params, params**2):
        found, state = ours.update(grads, state, params, 0.25)
        expected, their_state = theirs.update(grads, their_state, params)
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "preset", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("craftax")) for name in presets()]
)
def test_every_preset_resolves_and_builds_its_network(preset):
    pytest.importorskip("craftax" if preset.startswith("craftax") else "jax")
    asked = make_request(preset, {})
    loop = Loop(asked.base.update(asked.points[-1]).resolve())
    q_function = loop.agent.q_function(loop.spec)

    def values(key):
        return q_function.step(q_function.init(key), q_function.start(2), loop.spec.zeros(2))[1].q

    assert jax.eval_shape(values, jax.random.key(0)).shape == (2, loop.spec.num_actions)
    assert (loop.iterations - loop.warmup) * loop.agent.updates() > 1000


def test_the_fixed_presets_exist():
    fixed = "cartpole acrobot mountaincar cartpole-iqn cartpole-rainbow cartpole-pqn runner atari"
    fixed += " memory-chain deep-sea minatar craftax-classic craftax"
    assert {
        *fixed.split(),
        *(f"minatar-{name}" for name in ("dqn", "iqn", "rainbow", "pqn")),
    } <= presets().keys()


@pytest.mark.parametrize(
    ("changes", "sweep"),
    [
        ({"agent.lr": 3e-3}, {"agent": ["dqn", "pqn"]}),
        ({}, [{"agent.n_step": 1}, {"agent.kind": "pqn"}]),
        ({"agent.head.dueling": True}, {"agent.head.kind": ["c51", "iqn"], "agent.gamma": [0.5, 0.9]}),
        ({"agent.network.hidden": 7}, {"env.id": ["CartPole-v1", "Breakout-MinAtar"], "steps": [2000, 4000]}),
        (
            {
                "agent.optimizer": "sgd",
                "agent.optimizer_options.momentum": None,
                "env.params.x_threshold": float("inf"),
            },
            None,
        ),
    ],
)
def test_what_is_stored_reads_back_as_the_same_runs(changes, sweep):
    manifest = Manifest()
    base, runs = register(make_request("cartpole", changes, sweep=sweep), manifest)
    stored = Manifest.model_validate(json.loads(manifest.model_dump_json()))
    _, again = register(request(tomli_w.dumps(config_table(base, manifest))), stored)
    assert [run.settings for run in again] == [run.settings for run in runs]
    assert stored.model_dump(exclude={"checked"}) == manifest.model_dump(exclude={"checked"})


@pytest.mark.parametrize("name", ["episodes", "step", "eval/rank"])
def test_a_metric_cannot_take_a_built_in_columns_name(name):
    def loss(nets, batch):
        return nets.online(batch.obs).q[:, 0], batch.reward, {name: batch.reward}

    with pytest.raises(jaxdqn.InputError, match="taken by a built-in column"):
        tiny(changes={"agent.loss": loss})

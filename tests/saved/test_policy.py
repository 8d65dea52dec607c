import dataclasses
import importlib
import json
import pickle
import shutil
import threading
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import psutil
import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

import jaxdqn
from jaxdqn.envs.render import renderer
from jaxdqn.networks import recipes
from jaxdqn.networks.qfunction import QFunction
from jaxdqn.networks.standardizing import Standardizer
from tests import toys
from tests.helpers import TINY, tiny


def test_a_policy_takes_raw_observations_and_answers_in_reward_units():
    tiny(changes={"agent.reward_scale": 0.1})
    obs = np.random.default_rng(0).normal(size=(5, 4)) * 0.1
    with np.load("out/policies/0.npz", allow_pickle=False) as w:
        x = np.asarray(Standardizer(w["stats/0/table"], w["stats/0/extremes"])(obs))
        assert not np.allclose(x, obs)
        x = x @ w["params/torso/Dense_0/kernel"] + w["params/torso/Dense_0/bias"]
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        x = np.maximum(x * w["params/torso/LayerNorm_0/scale"] + w["params/torso/LayerNorm_0/bias"], 0)
        expected = (x @ w["params/head/Dense_0/kernel"] + w["params/head/Dense_0/bias"]) / 0.1
    policy = jaxdqn.load_policy("out")
    np.testing.assert_allclose(policy.q(obs.tolist()), expected, rtol=1e-4)
    np.testing.assert_array_equal(jax.jit(policy.act)(obs), expected.argmax(1))
    with pytest.raises(jaxdqn.InputError, match="batch of observations"):
        policy.q(obs[0])
    with pytest.raises(jaxdqn.InputError, match="runs 0 to 0"):
        jaxdqn.load_policy("out", run=3)

    played = Image.open(jaxdqn.play(jaxdqn.load_result("out"), epsilon=1, fps=4)[0])
    assert played.n_frames > 5 and played.size == (320, 240) and played.info["duration"] % 250 == 0
    jaxdqn.play("out", out="films/", max_steps=3)
    assert Image.open("films/run-0.gif").info["duration"] % 30 == 0
    with pytest.raises(jaxdqn.InputError, match="is a GIF"):
        jaxdqn.play("out", out="film.mp4")


def test_an_unnamed_network_is_asked_for_and_scores_match_closed_forms():
    network = nn.Sequential([lambda x: x, nn.Dense(16), nn.relu])
    agent = jaxdqn.DQN(network=network, gamma=0.8, n_step=1, explorer={"epsilon": 1})
    # One step: action 0 pays 1 and action 1 pays 3.
    env = toys.Tabular([[[0, 1], [0, 1]]], [[[0, 1], [0, 3]]])
    result = jaxdqn.run(
        jaxdqn.Trainer(env, agent=agent), steps=20_000, out="out", callbacks=[jaxdqn.TensorBoard("board")]
    )
    assert result.summary.eval_return[0] == 3
    with pytest.raises(jaxdqn.InputError, match="agent.network: .*no importable name"):
        jaxdqn.load_policy("out")
    objects = {"agent.network": network, "env.id": env}
    np.testing.assert_allclose(jaxdqn.load_policy("out", overrides=objects).q([[1]]), [[1, 3]], atol=0.02)
    assert jaxdqn.score(result, episodes=4000, epsilon=0.5).eval_return[0] == pytest.approx(2.5, abs=0.05)
    np.testing.assert_allclose(jaxdqn.load_checkpoint(result).policy.q([[1]]), [[1, 3]], atol=0.02)
    assert set(next(jaxdqn.load_replay(result)).reward) == {1, 3}
    with pytest.raises(jaxdqn.InputError, match="no importable name"):
        jaxdqn.load_policy(pickle.loads(pickle.dumps(result)))
    np.testing.assert_allclose(logged_losses("board/run-0"), result.metrics.loss.dropna(), rtol=1e-6)


class Wide(nn.Module):
    widths: tuple[int, ...]
    activation: Any = nn.relu
    inner: Any = None
    kernel_init: Any = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x):
        for width in self.widths:
            x = self.activation(nn.Dense(width, kernel_init=self.kernel_init)(x))
        return self.inner(x)


@pytest.mark.slow
def test_an_importable_instance_reloads_by_itself(monkeypatch):
    inner = nn.Sequential([nn.LayerNorm(epsilon=0.5), jax.numpy.tanh])
    objects = {
        "agent.network": Wide((5, 3), nn.gelu, inner, nn.initializers.orthogonal(2)),
        "agent.core": nn.GRUCell(2),
    }
    agent = jaxdqn.PQN(rollout_steps=2, epochs=1, minibatches=1)
    jaxdqn.run(jaxdqn.Trainer("CartPole-v1", agent=agent, steps=32, eval={"episodes": 1}), overrides=objects, out="out")
    policies = (
        jaxdqn.load_policy("out"),
        jaxdqn.load_policy("out", overrides=objects),
        jaxdqn.load_checkpoint("out").policy,
    )
    alone, *others = (policy.q(np.eye(4), carry=policy.start(4)) for policy in policies)
    np.testing.assert_array_equal([alone, alone], others)

    assert recipes.write(nn.GRUCell(2, carry_init=nn.initializers.constant(1))) is None
    monkeypatch.setattr(jax.numpy, "tanh", jax.numpy.sin)
    for load in (jaxdqn.load_policy, jaxdqn.load_checkpoint):
        with pytest.raises(jaxdqn.InputError, match="different code"):
            load("out")


def logged_losses(folder):
    return [value.simple_value for value in logged(folder, "loss")]


def logged(folder, tag):
    return [value for event in events(folder) for value in event.summary.value if value.tag == tag]


def events(folder):
    data, values = b"".join(log.read_bytes() for log in sorted(Path(folder).glob("events*"))), []
    while data:  # each record is a length, its checksum, an event, and its checksum
        size = int.from_bytes(data[:8], "little")
        values.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    return values


def test_tensorboard_keeps_the_rows_of_runs_that_take_turns(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    board = jaxdqn.TensorBoard("~/board")
    for step in range(6):
        board([{"run": step % 2, "step": step, "loss": step}])
    board.close()
    assert [logged_losses(f"board/run-{run}") for run in (0, 1)] == [[0, 2, 4], [1, 3, 5]]


def test_tensorboard_goes_on_after_its_folder_is_deleted():
    board = jaxdqn.TensorBoard("board")
    board([{"run": 0, "step": 1, "loss": 1}])
    shutil.rmtree("board")
    board([{"run": 0, "step": 2, "loss": 2}])
    assert logged_losses("board/run-0") == [2]


def test_tensorboard_holds_no_file_or_thread_for_a_wide_wave_and_drops_repeated_rows():
    board, process = jaxdqn.TensorBoard("board"), psutil.Process()
    board([{"run": 0, "step": 1, "loss": 1}])
    before = process.num_fds(), threading.active_count()
    for step in (2, 3, 2):
        board([{"run": run, "step": step, "loss": run + step} for run in range(1024)])
    assert process.num_fds() <= before[0] and threading.active_count() <= before[1]
    assert logged_losses("board/run-1023") == [1025, 1026, 1025]
    assert [event.step for event in events("board/run-1023") if event.HasField("session_log")] == [2, 2]


def test_callbacks_know_each_runs_settings_and_tensorboard_files_runs_under_them():
    rows, sweep = [], [{"agent.lr": 10**-3.5, "name": ""}, {"agent.lr": 0.002, "name": "../up"}]
    result = tiny(sweep=sweep, seeds=[7], callbacks=[rows.extend, jaxdqn.TensorBoard("board")])
    first, last = rows[0], rows[-1]
    assert (first.group, first.name, last.name) == ("lr=0.000316", "lr=0.000316 seed=7", "../up seed=7")
    expected = {"agent.lr": 0.002, "agent.network.hidden": [16], "agent.loss.kind": "squared", "seed": 7}
    assert json.loads(json.dumps(last.settings)).items() >= expected.items()
    assert pickle.loads(pickle.dumps(last)) == last

    assert {str(path) for path in Path().glob("**/run-*")} == {"board/lr=0.000316/run-0", "board/_up/run-1"}
    np.testing.assert_allclose(logged_losses("board/_up/run-1"), result.metrics.query("run == 1").loss, rtol=1e-6)
    (start,) = logged("board/_up/run-1", "_hparams_/session_start_info")
    shown = HParamsPluginData.FromString(start.metadata.plugin_data.content).session_start_info.hparams
    assert (shown["agent.lr"].number_value, shown["env.id"].string_value) == (0.002, "CartPole-v1")


def test_scoring_obeys_or_refuses_every_override():
    tiny()
    scores = jaxdqn.score("out", overrides={"env.id": "gymnasium:CartPole-v1", "eval.episodes": 3, "eval.max_steps": 2})
    assert (scores.eval_return[0], scores.eval_cut[0]) == (2, 3)
    for command, key in ((jaxdqn.score, "eval.network"), (jaxdqn.play, "eval.max_steps")):
        with pytest.raises(jaxdqn.InputError, match=f"{key}: cannot be changed"):
            command("out", overrides={key: "target"})


@pytest.mark.parametrize("name", ["MountainCar-v0", "Acrobot-v1", "Freeway-MinAtar", "Runner"])
def test_pictures_follow_the_newest_frame(name):
    spec = jaxdqn.Env(id=name, frame_stack=2).resolve().build().spec
    (leaf,), render = spec.frame_leaves, renderer(name, spec)
    dark, lit = (
        np.zeros(leaf.shape, leaf.dtype),
        np.full(leaf.shape, 99 if name == "Runner" else 0.3).astype(leaf.dtype),
    )
    a, b, c = (render([np.concatenate(frames, -1)]).tobytes() for frames in ((dark, dark), (lit, dark), (dark, lit)))
    assert a == b != c


@pytest.mark.parametrize(
    "changes",
    [{"agent.network.layer_norm": False}, {"agent.reward_scale": 2}, {"agent.lr": 1}, {"agent.network": jaxdqn.MLP()}],
    ids=str,
)
def test_a_saved_policy_cannot_be_given_other_settings(changes):
    tiny()
    for command in (jaxdqn.load_policy, jaxdqn.score, jaxdqn.play):
        with pytest.raises(jaxdqn.InputError, match=f"{next(iter(changes))}: cannot be changed"):
            command("out", overrides=changes)
    with pytest.raises(jaxdqn.InputError, match="no effect"):
        jaxdqn.load_policy("out", overrides={"env.frame_stack": 2})


NETWORK = """
import flax.linen as nn
class Net(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.relu(nn.Dense(8)(obs))
"""


def test_an_edited_network_is_refused_and_a_harmless_edit_is_not(monkeypatch):
    def write(text):
        Path("edited_net.py").write_text(text)
        importlib.reload(importlib.import_module("edited_net"))

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    write(NETWORK)
    settings = {key: value for key, value in TINY.items() if not key.startswith("agent.network")}
    settings |= {"agent.network": "edited_net:Net", "steps": 200}
    jaxdqn.run(jaxdqn.Trainer(), overrides=settings, out="out", quiet=True)
    trained = jaxdqn.load_policy("out").q([[0, 1, 0, 1]])
    instance = {"agent.network": importlib.import_module("edited_net").Net()}
    assert (jaxdqn.load_policy("out", overrides=instance).q([[0, 1, 0, 1]]) == trained).all()
    write(NETWORK + "# a comment\nOTHER = 1\n")
    assert (jaxdqn.load_policy("out").q([[0, 1, 0, 1]]) == trained).all()
    for edit in ("nn.gelu(", "nn.Dense(8)("):
        write(NETWORK.replace("nn.relu(", edit))
        for command in (jaxdqn.load_policy, jaxdqn.score, jaxdqn.play):
            with pytest.raises(jaxdqn.InputError, match="different code"):
                command("out")
    write(NETWORK.replace("nn.relu(", "nn.gelu("))
    assert (jaxdqn.load_policy("out", allow_code_change=True).q([[0, 1, 0, 1]]) != trained).all()
    with pytest.raises(jaxdqn.InputError, match="code differs"):
        jaxdqn.run(jaxdqn.Trainer(), overrides=settings | {"start_from.dir": "out"}, out="next")


def test_an_agents_own_q_function_is_kept():
    @dataclasses.dataclass(frozen=True)
    class Shifted(QFunction):
        shift: float = 0

        def __call__(self, *arguments):
            values = super().__call__(*arguments)
            return values._replace(q=values.q + self.shift)

    class Optimist(jaxdqn.DQN):
        shift: float = 1

        def q_function(self, spec):
            return Shifted(spec, self.network, self.head, self.reward_scale, self.shift)

    trainer = jaxdqn.Trainer(agent=Optimist(shift=50))
    jaxdqn.run(trainer, overrides=TINY | {"steps": 200, "agent.lr": 1e-30}, out="out", quiet=True)
    with pytest.raises(jaxdqn.InputError, match="agent: .*no importable name"):
        jaxdqn.load_policy("out")
    for again in (Optimist, trainer.agent):
        np.testing.assert_allclose(jaxdqn.load_policy("out", overrides={"agent": again}).q([[0] * 4]), 50, atol=5)
    with pytest.raises(jaxdqn.InputError, match="agent.shift: was 50.0"):
        jaxdqn.load_policy("out", overrides={"agent": Optimist(shift=2)})

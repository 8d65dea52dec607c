import subprocess
import sys

import pytest

import jaxdqn
from jaxdqn import cli
from jaxdqn.runtime import devices
from tests.helpers import tiny_arguments


@pytest.fixture
def command(monkeypatch, capsys):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["jaxdqn", *arguments])
        try:
            cli.main()
            found = 0
        except SystemExit as stop:
            found = stop.code
        output = "".join(capsys.readouterr())
        assert found == status, output
        return output

    return call


def test_help_imports_nothing_heavy():
    script = "import sys, jaxdqn.cli; assert not {'jax', 'numpy', 'rich', 'pydantic'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_values_are_read_as_people_type_them():
    typed = [
        "1e6",
        "1_000",
        ".5",
        "True",
        "adam",
        "[64, 64]",
        "(3,4)",
        '"a,b"',
        "20%",
        "my.module:loss",
        "{kind='c51'}",
    ]
    meant = [1e6, 1000, 0.5, True, "adam", [64, 64], [3, 4], "a,b", "20%", "my.module:loss", {"kind": "c51"}]
    assert cli._values(",".join(typed)) == meant


def test_train_report_eval_and_play(command):
    output = command(*tiny_arguments(), "--seed", "7", "--sweep", "agent.lr=1e-3,.01", "--out", "out", "--seed", "2")
    assert output.index("CPU") < output.index("Compiling") < output.index("steps/s")
    assert "\r" not in output and "\x1b" not in output
    summary = jaxdqn.load_result("out").summary
    assert list(zip(summary["agent.lr"], summary.seed, strict=True)) == [
        (1e-3, 7),
        (1e-3, 2),
        (0.01, 7),
        (0.01, 2),
    ]
    assert "already finished" in command("train", "out/config.toml", "--out", "out")
    assert "probability" in command("report", "out", "--metric", "eval_return")
    scores = command("eval", "out", "--run", "3", "--episodes", "5", "eval.max_steps=2")
    assert scores.split()[-8:] == ["3", "2", "0.01", "finished", "2", "0", "2", "5"]
    assert "Return 3" in command("play", "out", "--max-steps", "3", "--out", "a.gif")


def test_list(command):
    output = command("list")
    assert "minatar-dqn" in output and "Acrobot-v1" in output and "Pendulum" not in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "cartpol"], "Did you mean 'cartpole'"),
        (["train", "cartpole", "lr=1"], "Did you mean 'agent.lr'"),
        (["train", "cartpole", "agent.lr"], "KEY=VALUE"),
        (["train", "cartpole", "--seeds", "2", "--seed", "1"], "not both"),
        (["train", "cartpole", "--seeds", "many"], "not a valid integer"),
        (["report", "."], "not a run directory"),
    ],
)
def test_bad_input_exits_with_2(command, arguments, message):
    assert message in command(*arguments, status=2)


def test_an_unused_nvidia_gpu_is_pointed_out(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    monkeypatch.setattr("os.path.exists", lambda path: False)
    assert devices.unused_gpu_advice() is None
    monkeypatch.setattr("os.path.exists", lambda path: path == "/dev/nvidia0")
    assert "jax[cuda]" in devices.unused_gpu_advice()

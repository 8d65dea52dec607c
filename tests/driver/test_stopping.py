"""Whatever ends training early, the runs are saved, and go on to the bits of an uninterrupted run."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from jaxdqn.driver.cadence import Cadence
from tests.helpers import committed, contents, fail_at, finish, spawn, tiny, tiny_arguments, wait_for

OFTEN = {"steps": 20_000, "log.every_steps": "4%", "checkpoint.seconds": 0}


def newest_number(out):
    return max((int(path.name[:6]) for path in Path(out).glob("checkpoints/*")), default=-1)


@pytest.mark.slow
def test_processes_killed_at_random_moments_lose_nothing():
    tiny("whole", OFTEN | {"checkpoint.seconds": 1000}, seeds=3)
    rng, arguments, torn = random.Random(0), [*tiny_arguments(OFTEN), "--seeds", 3, "--out", "out"], 0
    for number, status in [*[(signal.SIGKILL, -9)] * 4, (signal.SIGTERM, 143), (signal.SIGINT, 130)]:
        target = newest_number("out") + rng.randint(3, 8)
        process = spawn(*arguments)
        wait_for(lambda target=target: newest_number("out") >= target, process)
        time.sleep(rng.choice([0, rng.uniform(0, 0.1)]))
        process.send_signal(number)
        output = finish(process, status)
        torn += len(list(Path("out/checkpoints").iterdir())) > len(committed("out"))
        assert number == signal.SIGKILL or ("same command again" in output and "Traceback" not in output)
    assert torn, "no kill fell inside a save"
    assert "from checkpoints" in finish(spawn(*arguments))
    assert contents("out") == contents("whole")
    assert len(committed("out")) == 4  # two for each of two waves


def send_at(step, number):
    return lambda rows: rows[0]["step"] == step and signal.raise_signal(number)


def assert_saved_at(step):
    summary = jaxdqn.load_result("out").summary
    assert (summary.status[0], summary.step[0]) == ("stopped", step)
    assert jaxdqn.load_policy("out").q(np.zeros((1, 4))).shape == (1, 2)
    seen = []
    tiny(callbacks=[seen.extend])
    tiny("whole")
    assert seen[0]["step"] == step and contents("out") == contents("whole")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_saves_the_run_and_its_policy(name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt if name == "SIGINT" else SystemExit) as stop:
            tiny(callbacks=[send_at(600, number)])
        assert signal.getsignal(number) == signal.SIG_DFL
    finally:
        signal.signal(number, before)
    assert name == "SIGINT" or stop.value.code == 128 + number
    assert_saved_at(600)


def test_an_ignored_signal_stays_ignored_and_the_users_handler_is_called():
    called = []
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN), signal.signal(signal.SIGUSR1, lambda *_: called.append(1))
    try:
        result = tiny("on", callbacks=[send_at(400, signal.SIGHUP), send_at(600, signal.SIGUSR1)])
        assert result.summary.status[0] == "finished" and called == [1]
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        with pytest.raises(SystemExit, match="7"):
            tiny(callbacks=[send_at(600, signal.SIGUSR1)])
    finally:
        list(map(signal.signal, (signal.SIGHUP, signal.SIGUSR1), before))
    assert_saved_at(600)


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_what_a_callback_raises_comes_back_as_it_was_after_a_save(error):
    later = []
    with pytest.raises(error, match="the dashboard is down"):
        tiny(callbacks=[fail_at(600, error), later.extend])
    assert later[-1]["step"] == 600
    assert_saved_at(600)


@pytest.mark.parametrize(
    ("answers", "status"),
    [((1, "written", [0], np.ones(2, bool), np.float32(1)), "finished")]
    + [((answer,), "stopped") for answer in (True, np.True_, jnp.array(True))],
)
def test_only_true_stops_training(answers, status):
    assert tiny(callbacks=[lambda rows, x=x: x for x in answers]).summary.status[0] == status


@pytest.mark.slow
def test_ctrl_c_saves_although_the_pipe_that_it_wrote_to_is_gone():
    reader, writer = os.pipe()
    command = [sys.executable, "-m", "jaxdqn", *tiny_arguments({"steps": 10**8, "log.every_steps": 1000}), "--out=out"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    process = subprocess.Popen(command, stdout=writer, stderr=writer, env=variables)
    os.close(writer)
    wait_for(lambda: Path("out/metrics.csv").exists() and Path("out/metrics.csv").stat().st_size > 1000, process)
    os.close(reader)
    process.send_signal(signal.SIGINT)
    finish(process, 130)
    assert committed("out") and jaxdqn.load_result("out").summary.status[0] == "stopped"


def test_training_goes_on_without_a_stderr(monkeypatch):
    with open("log", "w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
    assert tiny(quiet=False).summary.status[0] == "finished"


@pytest.mark.parametrize(("periods", "size"), [((70, 1050), 4), ((3,), 16), ((64,), 16)])
def test_a_cadence_matches_counting(periods, size):
    cadence = Cadence(periods, size)
    due = [i for i in range(1, 700) if any(i * size // p > (i - 1) * size // p for p in periods)]
    for i in range(1, 600):
        expected = i in due, max((d for d in due if d < i), default=0), min(d for d in due if d > i)
        assert (cadence.is_due(i), cadence.before(i), cadence.after(i)) == expected


def test_a_signal_during_the_last_save_still_ends_the_program(monkeypatch):
    monkeypatch.setattr("jaxdqn.driver.saver.Saver.finish", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        tiny()
    assert jaxdqn.load_result("out").summary.status[0] == "finished"

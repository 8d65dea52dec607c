"""Real processes, meeting on loopback."""

import ipaddress
import os
import signal
import socket

import psutil
import pytest

import jaxdqn
from tests.helpers import committed, contents, finish, spawn, stop_at, tiny, tiny_arguments, wait_for

OFTEN = {"steps": 20_000, "log.every_steps": "5%", "checkpoint.seconds": 0}
ONE_DEVICE = {"JAX_NUM_CPU_DEVICES": "1"}


def hosts(arguments, extra=((), ()), before=("", "")):
    """`before` is Python that each process runs first."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = "--coordinator", address, "--num-processes", 2, "--process-id"
    return [
        spawn(*arguments, *extra[index], *flags, index, before=before[index], env=os.environ | ONE_DEVICE)
        for index in range(2)
    ]


def wait_for_saves(count, processes):
    def newest():
        return max((int(path.name) for path in committed("out")), default=-1)

    target = newest() + count
    wait_for(lambda: newest() >= target, *processes)


@pytest.mark.slow
def test_a_sweep_survives_losing_either_host_and_moves_between_layouts():
    arguments = [*tiny_arguments(OFTEN), "--seeds", 3, "--out", "out"]
    for victim in (1, 0):
        processes = hosts(arguments, before=["import jaxdqn.runtime.cluster as c; c.HEARTBEAT_SECONDS = 10"] * 2)
        wait_for_saves(3, processes)
        for process in processes:
            for connection in psutil.Process(process.pid).net_connections():
                address = ipaddress.ip_address(connection.laddr.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
        processes[victim].kill()
        finish(processes[victim], -9)
        output = processes[1 - victim].communicate(timeout=100)[0]
        assert processes[1 - victim].returncode != 0
        assert "lost contact with another host" in output or "another task died" in output

    alone = spawn(*arguments, env=os.environ | ONE_DEVICE)
    wait_for_saves(3, [alone])
    alone.terminate()
    finish(alone, 143)

    processes = hosts(arguments)
    wait_for_saves(2, processes)
    processes[1].send_signal(signal.SIGTERM)
    assert ["same command again" in finish(process, 143) for process in processes] == [True, False]

    processes = hosts([*arguments, "checkpoint.seconds=1000"])
    assert ["Results are in" in finish(process) for process in processes] == [True, False]
    tiny("whole", OFTEN | {"checkpoint.seconds": 1000}, seeds=3)
    assert contents("out") == contents("whole")


@pytest.mark.slow
def test_groups_share_the_hosts():
    sweep = {"agent.n_step": [5, 2]}
    unswept = [word for word in tiny_arguments() if not word.startswith("agent.n_step")]
    tiny(sweep=sweep, callbacks=[stop_at(400)])
    for process in hosts([*unswept, "--sweep", "agent.n_step=5,2", "--out", "out"]):
        finish(process)
    tiny("whole", sweep=sweep)
    assert contents("out") == contents("whole") and len(committed("out")) == 4


@pytest.mark.slow
def test_hosts_that_disagree_are_refused():
    for process in hosts([*tiny_arguments(), "--out", "out"], extra=[[], ["agent.gamma=0.5"]]):
        assert "agent.gamma: 0.99 and 0.5" in finish(process, 2)
    assert not os.path.exists("out")


def test_an_incomplete_launch_is_refused():
    with pytest.raises(jaxdqn.InputError, match="--num-processes"):
        tiny(coordinator="127.0.0.1:1")


def replacing(target, body):
    module, name = target.split(":")
    return f"import time, {module} as module\ndef fault(*_, **__): {body}\nmodule.{name} = fault"


@pytest.mark.slow
def test_a_save_that_fails_on_one_host_is_reported_and_training_goes_on():
    fault = replacing("jaxdqn.store.arrays:write", "raise OSError('Disk quota exceeded')")
    arguments = [*tiny_arguments({"checkpoint.seconds": 0}), "--seeds", 2, "--out", "out"]
    first, _ = map(finish, hosts(arguments, before=("", fault)))
    assert "Could not save a checkpoint" in first and "Disk quota" in first and not os.listdir("out/checkpoints")
    tiny("whole", seeds=2)
    assert contents("out") == contents("whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        (replacing("jaxdqn.store.policies:save", "1 / 0"), ["host 1 failed: ZeroDivisionError", "ZeroDivisionError"]),
        (
            replacing("jaxdqn.store.arrays:write", "time.sleep(1000)")
            + "\nimport jaxdqn.runtime.watchdog as dog; dog.IDLE_SECONDS = 8",
            ["lost contact", "no progress"],
        ),
        (
            replacing("jaxdqn.driver.signals:Signals.pass_on", "exec('while True: pass')")
            + "\nimport jaxdqn.runtime.watchdog as dog; dog.IDLE_SECONDS = 8",
            ["lost contact", "no progress"],
        ),
    ],
    ids=["raises", "hangs", "spins"],
)
def test_a_fault_on_one_host_ends_both(fault, messages):
    processes = hosts([*tiny_arguments(), "--seeds", 2, "--out", "out"], before=("", fault))
    for process, message in zip(processes, messages, strict=True):
        output = process.communicate(timeout=120)[0]
        assert process.returncode and message in output, output


@pytest.mark.slow
def test_hosts_need_no_collective_and_take_one_hosts_fallback_together():
    no_collectives = "import jaxdqn.runtime.cluster as c; c._keep_collectives_on = lambda _: None\n"
    no_collectives += "import jax; jax.config.update('jax_cpu_collectives_implementation', None)\n"
    fault = """
from jaxdqn.runtime.executor import Executor
def advance(self, spans, real=Executor.advance):
    if len(self._stacks) > 1 and spans[0].start > 200:
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    return real(self, spans)
Executor.advance = advance
"""
    arguments = [*tiny_arguments({"checkpoint.seconds": 0}), "--seeds", 4, "--out", "out"]
    first, _ = map(finish, hosts(arguments, before=(no_collectives, no_collectives + fault)))
    tiny("whole", seeds=4)
    assert "at most 1 of those runs" in first and contents("out") == contents("whole")

"""The lock on a file system with no `flock`."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

import jaxdqn
from jaxdqn.store import lock

OTHER_NODE = """
import errno, fcntl, pathlib, socket, sys
def flock(*_):
    raise OSError(errno.ENOSYS, "no flock")
fcntl.flock, socket.gethostname = flock, lambda: "another-node"
from jaxdqn.store import lock
lock.LEASE_SECONDS = 3.0
with lock.holding(pathlib.Path("out")):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_live_job_on_another_node_is_respected_and_a_killed_one_is_not(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3.0)
    with subprocess.Popen([sys.executable, "-c", OTHER_NODE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(jaxdqn.InputError, match="another live process"), lock.holding(Path("out")):
            pass
        job.kill()
    assert "another-node" in Path("out", lock.LEASE).read_text()
    with lock.holding(Path("out")) as held:
        assert not lock.was_taken_over(held)
    assert not Path("out", lock.LEASE).exists()

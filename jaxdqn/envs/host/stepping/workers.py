"""A `Group` spread over worker processes. Each environment gives the same results as it would without them.

A worker is a new Python process that gets its recipe by cloudpickle. Forking is unsafe with JAX's threads, and
multiprocessing's spawn would run the user's script again.
"""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from jaxdqn.envs.host.stepping.group import Arrays, Group, Recipe, Sums

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


def serve(descriptor: int) -> None:
    """Answers requests until the pipe closes. It ignores signals to the job, so that the trainer can save first."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(getattr(signal, name), lambda *_: None)
    with contextlib.suppress(AttributeError, OSError):  # Linux only
        # Otherwise a waking worker preempts the trainer before the trainer has woken the other workers.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    connection, group = Connection(descriptor), None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, payload = connection.recv()
            try:
                if request == "open":
                    recipe, seeds = cloudpickle.loads(payload)
                    group, arrays = Group(recipe), Arrays.empty(recipe.fields, len(seeds))
                    group.open(seeds, arrays)
                assert group is not None
                if request == "step":
                    group.step(payload, arrays)
                # Bytes go through the pipe several times as fast as arrays.
                is_step = request in ("open", "step")
                answer = [x.tobytes() for x in arrays.all] if is_step else getattr(group, request)()
            except Exception as error:
                answer = RuntimeError(f"in a worker:\n{traceback.format_exc()}{type(error).__name__}: {error}")
            connection.send_bytes(pickle.dumps(answer))
    if group:
        group.close()


class Worker:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        # An environment that imports JAX must not take the trainer's GPU, or start a thread for every CPU core.
        variables = {"OMP_NUM_THREADS": "1"} | os.environ | {"JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)]
        with theirs:
            self._process = subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()], start_new_session=True)

    def ask(self, request: str, payload: Any = None) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` reports a worker that has died
            self._connection.send_bytes(pickle.dumps((request, payload)))

    def answer(self) -> Any:
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"an environment's worker process ended with status {self._process.wait()}.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        self._connection.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class Workers:
    """A `Group` split over processes. It reuses the workers in `idle`, and returns them there on `close`."""

    def __init__(self, recipe: Recipe, count: int, idle: list[Worker]) -> None:
        self._recipe, self._count, self._idle = recipe, count, idle
        self._slices: dict[Worker, slice] = {}
        self._all_answered = True  # False while a request is unanswered

    def _ask(self, request: str, payloads: Sequence[Any] = ()) -> list[Any]:
        self._all_answered = False
        for worker, payload in itertools.zip_longest(self._slices, payloads):
            worker.ask(request, payload)
        answers = [worker.answer() for worker in self._slices]
        self._all_answered = True
        return answers

    def _gather(self, answers: list[list[bytes]], arrays: Arrays) -> None:
        for envs, answer in zip(self._slices.values(), answers, strict=True):
            for whole, data in zip(arrays.all, answer, strict=True):
                whole[:, envs] = np.frombuffer(data, whole.dtype).reshape(len(whole), -1, *whole.shape[2:])

    def _worker(self) -> Worker:
        try:
            return self._idle.pop()
        except IndexError:
            return Worker()

    def open(self, seeds: Sequence[int], arrays: Arrays) -> None:
        count = min(self._count, len(seeds))
        edges = [len(seeds) * i // count for i in range(count + 1)]
        self._slices = {self._worker(): slice(*pair) for pair in itertools.pairwise(edges)}
        payloads = [cloudpickle.dumps((self._recipe, seeds[envs])) for envs in self._slices.values()]
        self._gather(self._ask("open", payloads), arrays)

    def step(self, actions: Sequence[Any], arrays: Arrays) -> None:
        self._gather(self._ask("step", [actions[envs] for envs in self._slices.values()]), arrays)

    def take_metrics(self) -> Sums:
        merged: Sums = {}
        for sums in self._ask("take_metrics"):
            for name, (total, count) in sums.items():
                before = merged.get(name, [0.0, 0])
                merged[name] = [before[0] + total, before[1] + count]
        return merged

    def close(self) -> None:
        try:
            if self._all_answered:
                self._ask("close")
        finally:
            for worker in self._slices:
                self._idle.append(worker) if self._all_answered else worker.stop()
            self._slices = {}

"""The one host loop. It does all the I/O: progress, metrics, checkpoints, signals and callbacks."""

import dataclasses
import functools
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from jaxdqn.driver.progress import Display
from jaxdqn.driver.wave import Wave
from jaxdqn.errors import RunError
from jaxdqn.runtime import cluster
from jaxdqn.runtime.lanes import Lanes
from jaxdqn.runtime.plan import Placement, device_order
from jaxdqn.runtime.program import Program
from jaxdqn.runtime.spread import Spread
from jaxdqn.store.checkpoints import Checkpoints
from jaxdqn.store.directory import Directory, Row
from jaxdqn.store.manifest import Manifest

Callback = Callable[[list[Row]], Any]
"""Gets the rows that were just added to metrics.csv. Returning True stops training."""


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects SIGTERM and SIGINT, to be acted on between chunks. A second Ctrl-C does not wait."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@dataclasses.dataclass
class Driver:
    path: Path
    directory: Directory | None  # only the first process writes the tables
    manifest: Manifest
    checkpoints: Checkpoints
    seconds: float  # between checkpoints
    callbacks: Sequence[Callback]
    display: Display
    signal: int = 0
    stopped: bool = False
    _results_due: float | None = None  # when the results not yet in the manifest's file should be written

    def train(self, rounds: list[list[Placement]]) -> None:
        devices = device_order()

        @functools.cache
        def single(program: Program) -> Spread:
            return Spread(program, jax.local_devices()[:1], 1)

        @functools.cache
        def spread(program: Program, positions: range, width: int) -> Spread:
            own = [devices[i] for i in positions]
            return (
                Lanes(single(program), own) if own[0].platform == "cpu" and width == 1 else Spread(program, own, width)
            )

        try:
            with _deferred_signals() as signals, ThreadPoolExecutor(len(devices)) as pool:
                for placements in rounds:
                    waves = [Wave(spread(p.program, p.devices, p.width), p.runs) for p in placements]
                    self._round(waves, pool, signals)
                    if self.signal or self.stopped:
                        break
                self.checkpoints.wait()
                if self.directory:
                    self.directory.rewind_metrics(self.manifest, (), {})  # sorts them
                    self.directory.write_manifest(self.manifest)
        except jax.errors.JaxRuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise RunError(f"training failed: {reason}\nAny checkpoint in {self.path} is whole.") from error
        finally:
            if jax.process_count() == 1:
                self.checkpoints.wait()

    def _round(self, waves: list[Wave], pool: ThreadPoolExecutor, signals: list[int]) -> None:
        on_host = any(wave.settings.env.on_host for wave in waves)
        try:
            for wave in waves:
                wave.begin(self.checkpoints)
            self.display.start_clock()
            self._chunks(waves, pool, signals)
        finally:
            if on_host:
                from jaxdqn.envs.host import close_all

                close_all()

    def _chunks(self, waves: list[Wave], pool: ThreadPoolExecutor, signals: list[int]) -> None:
        saved_at = time.monotonic()
        while waves and not (self.signal or self.stopped):
            before = sum(wave.step * len(wave.runs) for wave in waves)
            chunks = [waves[0].advance()] if len(waves) == 1 else list(pool.map(Wave.advance, waves))
            # Every process decides from the same gathered facts, so all stop and save at the same step.
            due = time.monotonic() - saved_at >= self.seconds
            facts = cluster.gather({"chunks": chunks, "signal": max(signals, default=0), "due": due})
            for index, wave in enumerate(waves):
                wave.set_pace(max(host["chunks"][index][1] for host in facts))
            rows = [row for host in facts for own, _ in host["chunks"] for row in own]
            steps = sum(wave.step * len(wave.runs) for wave in waves) - before
            self.display.advance(steps, rows)
            # A restored wave repeats its last row, which must not stop it again.
            self.stopped = bool(rows) and any(cluster.gather(self._log(rows))) and steps > 0
            if self.directory and self._results_due and time.monotonic() > self._results_due:
                self._results_due = None
                self.directory.write_manifest(self.manifest)
            self.signal, due = max(host["signal"] for host in facts), any(host["due"] for host in facts)

            for wave in waves:
                if due or wave.is_done or self.signal or self.stopped:
                    if self.directory:
                        self.directory.sync_metrics()
                    if wave.is_done or self.stopped:
                        self._conclude(wave)
                    wave.save(self.checkpoints)
            saved_at = time.monotonic() if due else saved_at
            waves = [wave for wave in waves if not wave.is_done]

    def _log(self, rows: list[Row]) -> bool:
        """Whether a callback asks to stop."""
        if not self.directory:
            return False
        rows = [self.manifest.identity(row["run"]) | row for row in sorted(rows, key=lambda row: row["run"])]
        self.directory.append_metrics(rows)
        answers = [callback(rows) for callback in self.callbacks]
        return any(answers)

    def _conclude(self, wave: Wave) -> None:
        for results in cluster.gather(wave.conclude(self.path)):
            for result in results:
                run = result.pop("run")
                self.manifest.runs[run] = self.manifest.runs[run].model_copy(update=result)
        # Rewriting takes longer the more runs there are, so it waits longer too. The final checkpoint covers a crash.
        self._results_due = self._results_due or time.monotonic() + len(self.manifest.runs) / 1000

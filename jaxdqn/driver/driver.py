"""The host's training loop: advances every wave by a chunk, logs the rows, and saves or stops when that is due."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import jax

from jaxdqn.driver.callbacks import Callback, LoggedRow, group_names, is_true
from jaxdqn.driver.faults import Fault, listed
from jaxdqn.driver.job import Job
from jaxdqn.driver.policies import keep_evaluated, keep_last_good, score_best
from jaxdqn.driver.progress import Display
from jaxdqn.driver.saver import Saver, Status
from jaxdqn.driver.signals import Signals
from jaxdqn.driver.wave import CHUNK_SECONDS, Chunk, Wave
from jaxdqn.envs.base import user_calls
from jaxdqn.envs.config import one_call
from jaxdqn.errors import RunError
from jaxdqn.request.request import Run
from jaxdqn.runtime import cluster, fallbacks
from jaxdqn.runtime.compiled import Executables
from jaxdqn.runtime.plan import MAX_WAVES, TOO_LARGE, Placement
from jaxdqn.snapshots import save_policy
from jaxdqn.store.journal import Row
from jaxdqn.store.manifest import Outcome, StoredFault


class _News(NamedTuple):
    """What each process sends the others after a chunk, so that all make the same decision at the same step."""

    chunks: list[Chunk]
    save_is_due: bool
    saving: Status


class Halt(NamedTuple):
    """Why training stops early."""

    asked: bool = False  # a callback asked to stop
    failed: bool = False  # a callback, or a signal's handler, raised
    signal: int = 0


@dataclasses.dataclass
class Driver:
    job: Job
    saver: Saver
    callbacks: Sequence[Callback]
    display: Display
    signals: Signals
    halt: Halt = Halt()
    error: BaseException | None = None  # the exception behind `halt.failed`, in the process that raised it
    failures: list[Fault] = dataclasses.field(default_factory=list)  # the faults of environments, in any process
    _results_due: float | None = None  # the time at which to write new results to the manifest's file

    def __post_init__(self) -> None:
        self._groups = group_names(self.job.manifest.settings)

    def train(self, rounds: list[list[Placement]]) -> None:
        executables = Executables(itertools.chain(*rounds), self.job.manifest.fallbacks.cuda_graphs)
        # A callback may stop the runs at any row, and frequent checkpoints need frequent chunks.
        row_by_row = cluster.from_leader(bool(self.callbacks) or self.job.saving.seconds < CHUNK_SECONDS)
        with self.signals.held(), ThreadPoolExecutor(MAX_WAVES) as pool:
            try:
                for placements in rounds:
                    with self._explaining_failures(placements[0]):
                        self._round([Wave(p, executables.take(p), row_by_row) for p in placements], pool)
                    if jax.process_count() > 1:  # a failure in the next round would leave this save uncommitted
                        self.saver.finish()
                    if any(self.halt):
                        break
                self.saver.finish()
            finally:
                self.saver.finish_after_failure()
                if self.job.directory:
                    self.job.directory.finish()
        # A signal that arrived during the last save must still end the user's script, which may start more runs.
        self.halt = self.halt._replace(signal=max(cluster.gather(self.signals.received)))

    @contextmanager
    def _explaining_failures(self, placement: Placement) -> Iterator[None]:
        """Turns an XLA error into a fallback or a `RunError`. All waves in a round have `placement`'s width."""
        try:
            yield
        except Exception as error:
            if not fallbacks.is_from_xla(error):
                raise
            message, has_graphs = str(error).strip(), self.job.manifest.fallbacks.cuda_graphs
            fallback = fallbacks.fallback_for(message, placement.program.key, placement.width, has_graphs)
            if fallback and not (self.halt.asked or self.halt.failed):
                raise fallbacks.Recoverable(fallback) from None
            advice = f" {TOO_LARGE}" if fallbacks.is_out_of_memory(message) else ""
            if advice and not fallback:  # narrower waves did not help, as when another process holds the GPU
                self.job.manifest.fallbacks.widths.pop(placement.program.key, None)
            raise RunError(
                f"training failed: {message}\nAny checkpoint in {self.job.path} is whole.{advice}"
            ) from error

    def _round(self, waves: list[Wave], pool: ThreadPoolExecutor) -> None:
        with ExitStack() as stack:
            for wave in waves:
                stack.callback(wave.close)
                wave.begin(self.job)
            self.display.start_clock()
            saved_at = time.monotonic()
            while waves and not any(self.halt):
                if self._chunk(waves, pool, save_is_due=time.monotonic() - saved_at >= self.job.saving.seconds):
                    saved_at = time.monotonic()
                waves = [wave for wave in waves if not wave.is_done]

    def _chunk(self, waves: list[Wave], pool: ThreadPoolExecutor, save_is_due: bool) -> bool:
        """Advances each wave by one chunk, then logs and saves. Returns whether a save of all waves was due."""
        before = sum(wave.step * len(wave.runs) for wave in waves)
        chunks = [waves[0].advance()] if len(waves) == 1 else list(pool.map(Wave.advance, waves))
        steps = sum(wave.step * len(wave.runs) for wave in waves) - before
        for wave in waves:
            keep_evaluated(self.job.path, wave)

        news = [_News(*host) for host in cluster.gather(_News(chunks, save_is_due, self.saver.status()))]
        self.saver.settle([host.saving for host in news])
        rows = []
        for wave, *host_chunks in zip(waves, *(host.chunks for host in news), strict=True):
            wave.set_pace(max(Chunk(*chunk).seconds for chunk in host_chunks))
            rows += [row for chunk in host_chunks for row in Chunk(*chunk).rows]
            wave.note_faults(Fault(*fault) for chunk in host_chunks for fault in Chunk(*chunk).faults)
        self.display.advance(steps, rows)

        # A restored wave repeats its last row. A callback must not stop it on that row again.
        asked = self._log(rows) and steps > 0
        self._call(self.signals.pass_on)
        halts = cluster.gather(Halt(asked, self.error is not None, self.signals.received))
        self.halt = Halt(*map(max, zip(*halts, strict=True)))

        save_all = any(self.halt) or any(host.save_is_due for host in news)
        for wave in waves:
            if save_all or wave.is_done or wave.failed_in_evaluation:
                self._save(wave)
            if wave.new_faults or any(self.halt):  # the evaluation that follows a halt can find a fault too
                self._conclude_faults(wave)
        if self.job.directory and self._results_due and time.monotonic() > self._results_due:
            self._results_due = None
            self.job.directory.write_results()
        return save_all

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the user's code. An exception is stored, to be raised after the runs are saved."""
        try:
            with user_calls.timed(), one_call():
                return function(*arguments)
        except BaseException as error:
            self.error = self.error or error

    def _log(self, rows: list[Row]) -> bool:
        """Writes `rows` to the journal and passes them to the callbacks. Returns whether a callback asks to stop."""
        if not (self.job.directory and rows):
            return False
        rows.sort(key=lambda row: row["run"])
        self.job.directory.append(rows)
        shown = [LoggedRow(row, self.job.manifest, self._groups) for row in rows] if self.callbacks else []
        answers = [self._call(callback, shown) for callback in self.callbacks]
        return any(map(is_true, answers))

    def _save(self, wave: Wave) -> None:
        if self.job.directory:
            self.job.directory.sync()
        if wave.has_resumable_runs and (self.job.saving.final or not wave.is_at_end):
            self.saver.save(wave)
            wave.saved_steps.append(wave.step)
        if wave.is_done or any(self.halt):
            self._conclude(wave)

    def _replaces(self, run: int, outcome: Outcome, scored: bool) -> bool:
        """Whether to store `outcome`. Only divergence, or a score from at least as late, replaces a finished result."""
        stored = self.job.manifest.runs[run]
        return (
            not stored.scores or outcome.status == "diverged" or (scored and (outcome.step or 0) >= (stored.step or 0))
        )

    def _conclude(self, wave: Wave) -> None:
        """Saves the policies and results of the runs without a fault. An interrupted wave is left unscored."""
        scored = wave.is_at_end or (self.halt.asked and not self.halt.signal)
        outcomes, weights = wave.outcomes(scored), wave.policies()
        outcomes = {run: own for run, own in outcomes.items() if self._replaces(run.number, own, scored)}
        for run in outcomes:
            save_policy(self.job.path, run, wave.program, weights[run])
        if scored:
            if not wave.is_at_end:  # this evaluation is not logged, but can count as the best until the runs resume
                keep_evaluated(self.job.path, wave)
            score_best(self.job.path, self.job.manifest, wave, outcomes, self.display.warn)
        self._record(outcomes)

    def _conclude_faults(self, wave: Wave) -> None:
        """Records the runs that a fault stopped in the last chunk, with their last good policies, and warns of them."""
        path, manifest = self.job.path, self.job.manifest
        own = {run: wave.new_faults[run.number] for run in wave.own if run.number in wave.new_faults}
        outcomes = {}
        for run, fault in own.items():
            outcome = Outcome(status=fault.status, step=fault.step, updates=wave.updates_before(fault))
            if self._replaces(run.number, outcome, scored=False):
                policy_step = keep_last_good(path, manifest.runs[run.number], wave, run)
                outcome.fault = StoredFault(cause=fault.cause, policy_step=policy_step)
                outcomes[run] = outcome
        diverged = {run: outcome for run, outcome in outcomes.items() if outcome.status == "diverged"}
        score_best(path, manifest, wave, diverged, self.display.warn)
        if self.job.directory:
            self.job.directory.sync()
        self._record(outcomes)

        faults = [Fault(*fault) for host in cluster.gather(list(own.values())) for fault in host]
        self.failures += [fault for fault in faults if fault.status == "failed"]
        raises_at_once = len(self.job.programs) == 1 and not any(self.halt)  # the error will name a failure
        shown = [fault for fault in faults if fault.status == "diverged" or not raises_at_once]
        if shown and cluster.is_leader():
            self.display.warn(listed(shown))

    def _record(self, outcomes: Mapping[Run, Outcome]) -> None:
        """Puts every process's `outcomes` into the manifest."""
        for host in cluster.gather([(run.number, outcome.model_dump()) for run, outcome in outcomes.items()]):
            for number, outcome in host:
                self.job.manifest.record(number, Outcome(**outcome))
        # Rewriting the manifest is slower with more runs, so it is delayed more. After a crash, unwritten runs resume.
        self._results_due = self._results_due or time.monotonic() + len(self.job.manifest.runs) / 1000

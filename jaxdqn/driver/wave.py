"""A wave: runs that advance together, chunk by chunk, and the rows of metrics that they produce."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdqn.driver.cadence import Cadence
from jaxdqn.driver.faults import Fault
from jaxdqn.driver.job import Job
from jaxdqn.envs.source import OpenEnvs
from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.request import Run
from jaxdqn.runtime.compiled import Compiled, most_spans
from jaxdqn.runtime.executor import Executor
from jaxdqn.runtime.plan import Placement
from jaxdqn.runtime.program import Reading, Span, hyperparameters
from jaxdqn.runtime.tally import COLLECTS, LEARNS
from jaxdqn.snapshots import read_carries
from jaxdqn.spec import PyTree
from jaxdqn.store.journal import SINCE, Row
from jaxdqn.store.manifest import Outcome
from jaxdqn.training import faults
from jaxdqn.training.evaluation import UNPLAYED, Episodes, Played
from jaxdqn.training.loop import column, is_per_episode
from jaxdqn.xla import loops

CHUNK_SECONDS = 0.5
"""The target duration of a chunk, which is also how long a signal may wait to be handled."""


class Chunk(NamedTuple):
    rows: list[Row]  # the rows of this process's runs
    seconds: float  # the mean time per iteration
    faults: list[Fault]  # what stopped any of this process's runs in this chunk


class GoodPolicy(NamedTuple):
    """A run's policy at its latest start, evaluation or checkpoint before any fault."""

    step: int
    weights: Weights


def _short_float(value: Any) -> float:
    """Rounds `value` to the shortest decimal that gives the same float32."""
    return float(str(np.float32(value)))


def _of_run(stacked: PyTree, slot: int) -> PyTree:
    return jax.tree.map(lambda x: x[slot], stacked)


def mean_return(episodes: Episodes) -> float:
    return _short_float(episodes.returns[episodes.lengths != UNPLAYED].mean(dtype=float))


def _scores(episodes: Episodes, count_varies: bool) -> Row:
    is_played = episodes.lengths != UNPLAYED
    return {
        "eval_return": mean_return(episodes),
        "eval_length": _short_float(episodes.lengths[is_played].mean()),
        "eval_cut": int(episodes.cut[is_played].sum()),
    } | ({"eval_episodes": int(is_played.sum())} if count_varies else {})


class Wave:
    """Every process tracks the wave's iteration, but executes only the runs in `self.own`, which may be empty."""

    def __init__(self, placement: Placement, compiled: Compiled | None, row_by_row: bool) -> None:
        """If `row_by_row`, a chunk ends at the next logged row at the latest."""
        self.program, self.runs, self.loop = placement.program, placement.runs, placement.program.loop
        self.own = [run for runs in placement.here().values() for run in runs]
        settings_of = {id(run.settings): run.settings for run in self.own}
        hyper = {key: hyperparameters(settings) for key, settings in settings_of.items()}
        threads = len(placement.here())
        self._executor = compiled and Executor(compiled, [hyper[id(run.settings)] for run in self.own], threads)
        self._most_spans = 1 if row_by_row or self.program.source.is_on_host else most_spans(jax.default_backend())
        settings, size = self.program.settings, self.loop.steps_per_iteration
        log_period, eval_period = int(settings.log.every_steps), int(settings.eval.every_steps)
        self._logging, self._evaluating = Cadence((log_period, eval_period), size), Cadence((eval_period,), size)

        self.iteration = self.loop.first_iteration
        self.saved_steps: list[int] = []  # the steps at which the wave was checkpointed
        self.took_no_steps = False  # whether the last chunk was empty, as the first after a restore is
        self._pace = 1.0  # the iterations that fit in a chunk
        self._just_restored = False
        self._live: list[OpenEnvs] = []  # each run's environments, if they run outside the compiled loop
        self.good: dict[Run, GoodPolicy] = {}
        self.new_faults: dict[int, Fault] = {}  # by run number, the faults of the last chunk
        self._stopped: set[int] = set()  # the numbers of the runs that faults have stopped, in any process
        self._scores: dict[Run, Row] | None = None  # each run's evaluation at this iteration, once computed

    def begin(self, job: Job) -> None:
        """Starts the runs, or restores them. Either all have a checkpoint at the same iteration, or none has."""
        if checkpoint := job.checkpoints.get(self.runs[0].number):
            self.iteration, self._just_restored = checkpoint.iteration, True
            self.saved_steps.append(self.step)
        if not self._executor:
            return
        if checkpoint:
            self._executor.compiled.prepare("advance", "evaluate")
            carries = read_carries(
                job.path, self.program, {run.number: job.checkpoints[run.number] for run in self.own}
            )
            self._executor.restore([carries[run.number] for run in self.own])
            if self.program.source.is_on_host:
                self._executor.restart(self.iteration)
        else:
            weights = list(map(job.initial_weights, self.own))
            self._executor.start([run.seed for run in self.own], weights)
        if self.program.source.is_on_host:
            self._live = list(map(self.program.source.live, self._executor.fetch(self.program.env_state)))
        self._note_good_policies()
        self._executor.compiled["advance"], self._executor.compiled["evaluate"]  # waits, so compiling is not timed

    def close(self) -> None:
        while self._live:
            self._live.pop().close()

    @property
    def step(self) -> int:
        return self.iteration * self.loop.steps_per_iteration

    def _updates_by(self, iteration: int) -> int:
        return max(0, iteration - self.loop.warmup) * self.loop.agent.updates()

    @property
    def is_at_end(self) -> bool:
        return self.iteration == self.loop.iterations and not self._just_restored

    @property
    def is_done(self) -> bool:
        return self.is_at_end or len(self._stopped) == len(self.runs)

    @property
    def going(self) -> dict[Run, int]:
        """The slot of each of this process's runs that no fault has stopped."""
        return {run: slot for slot, run in enumerate(self.own) if run.number not in self._stopped}

    @property
    def failed_in_evaluation(self) -> set[int]:
        """The numbers of the runs that the last chunk's evaluation stopped. Their training state is sound."""
        return {number for number, fault in self.new_faults.items() if fault.is_in_evaluation}

    @property
    def _unsound(self) -> set[int]:
        return self._stopped - self.failed_in_evaluation

    @property
    def has_resumable_runs(self) -> bool:
        """Whether any process has a run to checkpoint."""
        return len(self._unsound) < len(self.runs)

    @property
    def resumable(self) -> dict[Run, int]:
        """The slot of each of this process's runs that belongs in a checkpoint of this iteration."""
        unsound = self._unsound
        return {run: slot for slot, run in enumerate(self.own) if run.number not in unsound}

    def note_faults(self, found: Iterable[Fault]) -> None:
        """Notes faults of the last chunk, which may be another process's."""
        self.new_faults |= {fault.run: fault for fault in found}
        self._stopped.update(self.new_faults)

    def _stop(self, slot: int, fault: Fault) -> None:
        assert self._executor
        self._executor.stop(slot)
        self.note_faults([fault])

    def _stop_faulty_runs(self, reading: Reading) -> None:
        spec = self.loop.spec
        for run, slot in self.going.items():
            code, tick = faults.code_and_tick(reading.fault[slot])
            if code:
                status: Any = "failed" if faults.is_from_environment(code) else "diverged"
                self._stop(slot, Fault(run.number, status, tick * spec.num_envs, faults.describe(spec, code)))
            elif not reading.finite[slot]:
                cause = "a weight or a running statistic has become NaN or infinite by this step"
                self._stop(slot, Fault(run.number, "diverged", self.step, cause))

    def _note_good_policies(self) -> None:
        stale = {
            run: slot for run, slot in self.going.items() if run not in self.good or self.good[run].step < self.step
        }
        if stale and self._executor:
            stacked = self._executor.fetch(self.program.policy)
            self.good |= {run: GoodPolicy(self.step, _of_run(stacked, slot)) for run, slot in stale.items()}

    def _next_spans(self) -> list[Span]:
        """Plans the next chunk. After a restore it is empty, and only repeats the checkpoint's row, if any."""
        start = self.iteration
        if self._just_restored:
            return [Span(start, start, False)]
        paced = start + max(1, int(self._pace))
        whole_blocks = paced - paced % loops.BLOCK  # splitting a block would draw its random numbers twice
        ends = [self._evaluating.after(start), self.loop.iterations, whole_blocks if whole_blocks > start else paced]
        if start < self.loop.warmup:
            ends.append(self.loop.warmup)
        end = min(ends)
        spans: list[Span] = []
        while start < end and len(spans) < self._most_spans:
            spans.append(Span(start, min(end, self._logging.after(start)), self._logging.is_due(start)))
            start = spans[-1].stop
        return spans

    def advance(self) -> Chunk:
        start, spans = self.iteration, self._next_spans()
        self.iteration, self._just_restored, self._scores = spans[-1].stop, False, None
        self.took_no_steps = self.iteration == start
        self.new_faults = {}
        if not (self._executor and self.going):
            return Chunk([], 0.0, [])
        began = time.perf_counter()
        reading = self._executor.advance(spans)
        seconds = (time.perf_counter() - began) / max(1, self.iteration - start)
        rows: list[Row] = []
        for index, span in enumerate(spans):
            if span.stop == self.loop.iterations or self._logging.is_due(span.stop):
                rows += self._rows(span.stop, reading.sums[:, index], reading.gauges[:, index])
        self._stop_faulty_runs(reading)
        ends = {number: fault.step for number, fault in self.new_faults.items()}
        rows = [row for row in rows if row["step"] < ends.get(row["run"], math.inf)]
        if self.is_at_end or self._evaluating.is_due(self.iteration):
            last_rows = {row["run"]: row for row in rows}
            for run, scores in self._evaluate().items():
                last_rows[run.number] |= scores
        return Chunk(rows, seconds, list(self.new_faults.values()))

    def set_pace(self, seconds: float) -> None:
        """Sizes the next chunk from the `seconds` per iteration. This affects nothing that is learned or logged."""
        # Iterations of the warm-up say nothing of how long learning takes.
        first = self.iteration == self.loop.warmup
        self._pace = 1.0 if first else min(CHUNK_SECONDS / max(seconds, 1e-9), 64 * max(self._pace, 1))

    def _rows(self, iteration: int, sums: np.ndarray, gauges: np.ndarray) -> Iterator[Row]:
        """Yields each run's row of metrics, from `sums` [runs, tallied] and `gauges` [runs, gauges]."""
        program, size = self.program, self.loop.steps_per_iteration
        clock = {"step": iteration * size, "updates": self._updates_by(iteration)}
        since = self._logging.before(iteration) * size
        for run, slot in self.going.items():
            totals = dict(zip(program.tallied, sums[slot].tolist(), strict=True))
            row: Row = {"run": run.number, **clock}
            for name in [*program.played, *program.learned]:
                count = totals["episodes" if is_per_episode(name) else LEARNS if name in program.learned else COLLECTS]
                row[column(name)] = _short_float(totals[name] / count) if count else None
            row["episodes"] = round(totals["episodes"])
            row |= zip(program.gauges, map(_short_float, gauges[slot]), strict=True)
            if self._live:
                row |= {f"env/{name}": _short_float(mean) for name, mean in self._live[slot].take_metrics().items()}
            yield row | {SINCE: since}

    def _evaluate(self) -> dict[Run, Row]:
        """Evaluates the runs that are going, and stops any whose episodes meet a NaN or an infinity."""
        if self._scores is None and self._executor and self.going:
            stacked, measures = self._executor.evaluate(self.iteration)
            self._note_good_policies()
            self._scores = {}
            for run, slot in self.going.items():
                played = _of_run(stacked, slot)
                measured = {name: _short_float(x[slot]) for name, x in measures.items()}
                self._scores[run] = _scores(played.episodes, bool(self.loop.rounds.budget)) | measured
                if cause := played.describe_fault(self.loop.spec):
                    self._stop(slot, Fault(run.number, "failed", self.step, f"in an evaluation, {cause}", True))
        return self._scores or {}

    def evaluated(self) -> dict[Run, float]:
        """Maps the runs that are going to their evaluation returns, if the last chunk ended with an evaluation."""
        return {run: self._scores[run]["eval_return"] for run in self.going} if self._scores else {}

    def rescored(self, policies: Mapping[Run, Weights]) -> dict[Run, Played]:
        """Plays earlier `policies` of some of this process's runs on fresh episodes."""
        if not (policies and self._executor):
            return {}
        slots = {run: slot for slot, run in enumerate(self.own) if run in policies}
        played = self._executor.rescore({slot: policies[run] for run, slot in slots.items()})
        return {run: _of_run(played, slot) for run, slot in slots.items()}

    def outcomes(self, scored: bool) -> dict[Run, Outcome]:
        """Returns the current outcome of each run that is going, with an evaluation if `scored`."""
        scores = self._evaluate() if scored else {}
        updates = self._updates_by(self.iteration)
        outcomes = {run: Outcome(status="stopped", step=self.step, updates=updates) for run in self.going}
        for run, outcome in outcomes.items() if scored else ():
            outcome.status = "finished" if self.is_at_end else "stopped"
            outcome.eval_return, outcome.eval_cut = scores[run]["eval_return"], scores[run]["eval_cut"]
        return outcomes

    def updates_before(self, fault: Fault) -> int:
        """The updates that a run made before the iteration or the evaluation of its `fault`."""
        last_sound_step = fault.step if fault.is_in_evaluation else fault.step - 1
        return self._updates_by(last_sound_step // self.loop.steps_per_iteration)

    def policies(self) -> dict[Run, Weights]:
        """Returns the current policy of each run that is going."""
        self._note_good_policies()
        return {run: self.good[run].weights for run in self.going}

    def snapshot(self) -> dict[str, np.ndarray]:
        """Returns a host copy of the `resumable` runs, as the named arrays [runs, ...] of a checkpoint."""
        slots = list(self.resumable.values())
        if not (self._executor and slots):
            return {}
        self._note_good_policies()
        arrays = self._executor.fetch(self.program.by_name)
        for name in arrays if len(slots) < len(self.own) else ():  # one array at a time, to limit the memory
            arrays[name] = arrays[name][slots]
        return arrays

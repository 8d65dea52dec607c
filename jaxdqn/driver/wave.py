"""A wave: runs that advance together, chunk by chunk, and the rows of metrics that they produce."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdqn.driver.cadence import Cadence
from jaxdqn.driver.job import Job
from jaxdqn.envs.source import OpenEnvs
from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.request import Run
from jaxdqn.runtime.compiled import Compiled, most_spans
from jaxdqn.runtime.executor import Executor
from jaxdqn.runtime.plan import Placement
from jaxdqn.runtime.program import Span, hyperparameters
from jaxdqn.runtime.tally import COLLECTS, LEARNS
from jaxdqn.snapshots import read_carries
from jaxdqn.spec import PyTree
from jaxdqn.store.journal import SINCE, Row
from jaxdqn.store.manifest import Outcome
from jaxdqn.training.evaluation import UNPLAYED, Episodes
from jaxdqn.training.loop import column, is_per_episode
from jaxdqn.xla import loops

CHUNK_SECONDS = 0.5
"""The target duration of a chunk, which is also how long a signal may wait to be handled."""


class Chunk(NamedTuple):
    rows: list[Row]  # the rows of this process's runs
    seconds: float  # the mean time per iteration


def _short_float(value: Any) -> float:
    """Rounds `value` to the shortest decimal that gives the same float32."""
    return float(str(np.float32(value)))


def _of_run(stacked: PyTree, slot: int) -> PyTree:
    return jax.tree.map(lambda x: x[slot], stacked)


def _scores(episodes: Episodes, is_finite: bool, count_varies: bool) -> Row:
    returns, lengths, cut = (x[episodes.lengths != UNPLAYED] for x in episodes)
    return {
        "eval_return": _short_float(returns.mean(dtype=float)) if is_finite else float("nan"),
        "eval_length": _short_float(lengths.mean()),
        "eval_cut": int(cut.sum()),
    } | ({"eval_episodes": len(returns)} if count_varies else {})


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
        self._finite: Sequence[bool] = []
        self._scores: list[Row] | None = None  # each run's evaluation at this iteration, once computed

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
    def is_done(self) -> bool:
        return self.iteration == self.loop.iterations and not self._just_restored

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
        if not self._executor:
            return Chunk([], 0.0)
        began = time.perf_counter()
        reading = self._executor.advance(spans)
        seconds = (time.perf_counter() - began) / max(1, self.iteration - start)
        self._finite = reading.finite.tolist()
        rows: list[Row] = []
        for index, span in enumerate(spans):
            if span.stop == self.loop.iterations or self._logging.is_due(span.stop):
                rows += self._rows(span.stop, reading.sums[:, index], reading.gauges[:, index])
        if self.is_done or self._evaluating.is_due(self.iteration):
            for row, scores in zip(rows[-len(self.own) :], self._evaluate(), strict=True):
                row |= scores
        return Chunk(rows, seconds)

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
        for slot, run in enumerate(self.own):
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

    def _evaluate(self) -> list[Row]:
        if self._scores is None and self._executor:
            played, measures = self._executor.evaluate(self.iteration)
            self._scores = [
                _scores(_of_run(played, slot), finite, bool(self.loop.rounds.budget))
                | {name: _short_float(x[slot]) for name, x in measures.items()}
                for slot, finite in enumerate(self._finite)
            ]
        return self._scores or []

    def evaluated(self) -> dict[Run, float]:
        """Maps this process's runs to their evaluation returns, if the last chunk ended with an evaluation."""
        return {run: row["eval_return"] for run, row in zip(self.own, self._scores or [], strict=False)}

    def rescored(self, policies: Mapping[Run, Weights]) -> dict[Run, float]:
        """Evaluates earlier `policies` of some of this process's runs on fresh episodes, and gives their returns."""
        if not (policies and self._executor):
            return {}
        filler = next(iter(policies.values()))
        played = self._executor.rescore([policies.get(run, filler) for run in self.own])
        scores = {run: _scores(_of_run(played, slot), True, False) for slot, run in enumerate(self.own)}
        return {run: scores[run]["eval_return"] for run in policies}

    def outcomes(self, scored: bool) -> dict[Run, Outcome]:
        """Returns the current outcome of each of this process's runs, with an evaluation if `scored`."""
        updates = self._updates_by(self.iteration)
        outcomes = {run: Outcome(status="stopped", step=self.step, updates=updates) for run in self.own}
        for outcome, scores in zip(outcomes.values(), self._evaluate() if scored else [], strict=scored):
            if np.isfinite(scores["eval_return"]):
                outcome.status = "finished" if self.is_done else "stopped"
                outcome.eval_return, outcome.eval_cut = scores["eval_return"], scores["eval_cut"]
            else:
                outcome.status = "diverged"
        return outcomes

    def policies(self) -> dict[Run, Weights]:
        stacked = self._executor.fetch(self.program.policy) if self._executor else None
        return {run: _of_run(stacked, slot) for slot, run in enumerate(self.own)}

    def snapshot(self) -> dict[str, np.ndarray]:
        """Returns a host copy of this process's runs, as the named arrays [runs, ...] of a checkpoint."""
        return self._executor.fetch(self.program.by_name) if self._executor else {}

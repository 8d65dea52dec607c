"""Runs that advance in step, chunk by chunk, and the rows that they yield."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdqn.admission.reconcile import Run
from jaxdqn.runtime.program import COLLECTS, LEARNS, Arrays, Program, hyperparameters
from jaxdqn.runtime.spread import Spread
from jaxdqn.store.checkpoints import Checkpoints
from jaxdqn.store.directory import Row
from jaxdqn.store.policy import initial_weights, save_policy
from jaxdqn.trainer import PER_EPISODE

CHUNK_SECONDS = 0.5
"""How long the host leaves the device alone, and so how soon a signal is answered."""

_LEADING = ("episode_return", "episode_length", "episodes", "eval_return", "eval_length", "eval_cut", "loss")


def columns(program: Program) -> list[str]:
    return list(dict.fromkeys(["updates", *_LEADING, *program.learned, *program.gauges, *program.played]))


def _short(value: Any) -> float:
    """The shortest decimal that is the same float32."""
    return float(str(np.float32(value)))


class Wave:
    def __init__(self, spread: Spread, runs: Sequence[Run]) -> None:
        self.spread, self.runs, self.program = spread, runs, spread.program
        self.loop, self.settings = spread.program.loop, spread.program.settings
        self.numbers = [run.number for run in runs]
        self.iteration, self.pace = 0, 1.0  # pace: the iterations that fit in a chunk
        self.hyper = spread.place([hyperparameters(run.settings) for run in runs]) if spread.is_local else None
        self.carry: Arrays = [None] * len(self.program.names)
        self._unreported = False
        self._finite: dict[int, bool] = {}
        self._scores: tuple[int, dict[int, Row]] = -1, {}

    def begin(self, checkpoints: Checkpoints) -> None:
        """Starts the runs, or restores them. Every process must call this."""
        spread, saved = self.spread, checkpoints.newest(self.numbers[0])
        if spread.is_local:
            spread.prepare("advance", *[] if saved else ["start"])
        if saved:
            self.carry = checkpoints.load(spread, self.numbers)
            self.iteration, self._unreported = saved.iteration, True
        if not spread.is_local:
            return
        if saved and self.settings.env.on_host:
            self.carry = spread["restart"](self.hyper, self.carry, np.int32(self.iteration))
        elif not saved:
            origin, like = self.settings.start_from, self.program.weights
            seeds = [run.seed for run in self.runs]
            starts = [(np.uint32(seed), initial_weights(origin, seed, like) if origin.dir else None) for seed in seeds]
            self.carry = spread["start"](self.hyper, *spread.place(starts))
        spread["advance"]  # so that compiling is not timed as training

    @property
    def step(self) -> int:
        return self.iteration * self.loop.steps_per_iteration

    @property
    def updates(self) -> int:
        return max(0, self.iteration - self.loop.warmup) * self.loop.agent.updates()

    @property
    def is_done(self) -> bool:
        return self.iteration == self.loop.iterations and not self._unreported

    def _next(self, period: Any, after: int) -> int:
        """The first iteration after `after` to reach a further multiple of `period` steps."""
        size = self.loop.steps_per_iteration
        return -(-(after * size // period + 1) * period // size)

    def _is_due(self, *periods: Any) -> bool:
        return self.iteration > 0 and any(
            self._next(period, self.iteration - 1) == self.iteration for period in periods
        )

    def advance(self) -> tuple[list[Row], float]:
        """Runs one chunk. Returns the rows of this process's runs, and the seconds that an iteration took.

        A restored wave's first chunk is empty: it only repeats the row, if any, of its checkpoint's step.
        """
        periods, start, block = (
            (self.settings.log.every_steps, self.settings.eval.every_steps),
            self.iteration,
            self.spread.block,
        )
        fresh = self._is_due(*periods) and not self._unreported
        if not self._unreported:
            ends = [self._next(period, start) for period in periods] + [self.loop.iterations]
            ends += [self.loop.warmup] if start < self.loop.warmup else []
            self.iteration = min(*ends, start + max(1, int(self.pace) // block) * block)
        self._unreported = False
        if not self.spread.is_local:
            return [], 0.0

        began = time.perf_counter()
        self.carry, report = self.spread["advance"](
            self.hyper, self.carry, np.array([start, self.iteration, fresh], np.int32)
        )
        reports = self._own(report)
        seconds = (time.perf_counter() - began) / max(1, self.iteration - start)
        self.spread.prepare("evaluate")
        self._finite = {slot: bool(values[-1]) for slot, values in reports.items()}
        if not (self.is_done or self._is_due(*periods)):
            return [], seconds
        scores = self._evaluate() if self.is_done or self._is_due(periods[1]) else {}
        return [self._row(slot, values) | scores.get(slot, {}) for slot, values in reports.items()], seconds

    def set_pace(self, seconds: float) -> None:
        """Fits the next chunk to the time that an iteration took. It changes nothing that is learned or logged."""
        # Iterations of the warm-up say nothing of how long learning takes.
        first = self.iteration == self.loop.warmup
        self.pace = 1.0 if first else min(CHUNK_SECONDS / max(seconds, 1e-9), 64 * max(self.pace, 1))

    def _own(self, tree: Any) -> dict[int, Any]:
        return {slot: value for slot, value in self.spread.fetch(tree).items() if slot < len(self.runs)}

    def _row(self, slot: int, report: np.ndarray) -> Row:
        program = self.program
        values = dict(zip([*program.tallied, *program.gauges], report[:-1].tolist(), strict=True))
        row: Row = {"run": self.numbers[slot], "step": self.step, "updates": self.updates}
        for name in [*program.played, *program.learned]:
            count = values["episodes" if name in PER_EPISODE else LEARNS if name in program.learned else COLLECTS]
            row[name] = _short(values[name] / count) if count else None
        return row | {"episodes": round(values["episodes"])} | {name: _short(values[name]) for name in program.gauges}

    def _evaluate(self) -> dict[int, Row]:
        if self._scores[0] != self.iteration:
            state = self.program.view(self.carry)
            played = self.spread["evaluate"](self.hyper, self.loop.policy(state), state.seed, np.int32(self.iteration))
            self._scores = (
                self.iteration,
                {
                    slot: {
                        "eval_return": _short(episodes.returns.mean(dtype=float))
                        if self._finite[slot]
                        else float("nan"),
                        "eval_length": _short(episodes.lengths.mean()),
                        "eval_cut": int(episodes.cut.sum()),
                    }
                    for slot, episodes in self._own(played).items()
                },
            )
        return self._scores[1]

    def conclude(self, directory: Path) -> list[Row]:
        """Saves the policies of this process's runs, and returns their results."""
        if not self.spread.is_local:
            return []
        results, scores = [], self._evaluate()
        for slot, weights in self._own(self.loop.policy(self.program.view(self.carry))).items():
            save_policy(directory, self.numbers[slot], self.runs[slot].settings.agent, self.loop.spec, weights)
            score, sound = scores[slot], np.isfinite(scores[slot]["eval_return"])
            status = "diverged" if not sound else "finished" if self.is_done else "stopped"
            result = {"run": self.numbers[slot], "status": status, "step": self.step, "updates": self.updates}
            results.append(result | {key: score[key] if sound else None for key in ("eval_return", "eval_cut")})
        return results

    def save(self, checkpoints: Checkpoints) -> None:
        checkpoints.save(self.spread, self.numbers, self.iteration, self.carry)

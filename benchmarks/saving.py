"""What a checkpoint costs: writing it, reading it back and taking its checksums."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxdqn
from benchmarks.compare import spread
from jaxdqn.store import checkpoints

_RUNS = {"cartpole": 128, "minatar-dqn": 24, "runner": 2}
"""Enough for about half a GB."""

_FILLING = {"steps": 100_000, "agent.rollout_steps": 64, "agent.updates_per_iteration": 1, "eval.max_steps": 20}
"""Fills replay with few updates."""


def _wave(preset: str) -> dict[str, np.ndarray]:
    """The arrays [runs, ...] of different seeds, since a codec could gain from copies of one."""
    numbers = range(_RUNS[preset])
    with tempfile.TemporaryDirectory() as out:
        path = jaxdqn.run(preset, overrides=_FILLING, seeds=numbers, out=out, quiet=True).path
        sources = checkpoints.Catalog(path).survey(numbers)
        runs = [checkpoints.read_runs(path, sources[number], {number})[number] for number in numbers]
    return {name: np.stack([run[name] for run in runs]) for name in runs[0]}


def measure(preset: str, repeats: int) -> dict[str, Any]:
    wave = _wave(preset)
    runs, gigabytes = len(next(iter(wave.values()))), sum(x.nbytes for x in wave.values()) / 1e9
    seconds = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as out:
            began = time.process_time()
            checkpoints.write_share(Path(out), "000000", 0, list(range(runs)), wave)
            seconds.append((time.process_time() - began) / gigabytes)
            stored = sum(path.stat().st_size for path in Path(out).rglob("*")) / 1e9
    return {"cpu_seconds_per_gb": spread(seconds), "stored_share": stored / gigabytes}


def measure_all(repeats: int) -> dict[str, Any]:
    return {preset: measure(preset, repeats) for preset in _RUNS}

"""What a checkpoint costs: writing it, reading it back and taking its checksums."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import jaxdqn
from benchmarks.compare import spread
from jaxdqn.store import checkpoints

_FULL_REPLAY: dict[str, dict[str, Any]] = {
    "cartpole": {},
    "minatar-dqn": {"steps": 100_000},
    "runner": {"steps": 50_000, "agent.rollout_steps": 64},
}
_BYTES = 1e9


def _wave(preset: str) -> dict[str, np.ndarray]:
    """A GB of arrays, [runs, ...]: one trained run, repeated. The codec's window is too short to gain from that."""
    with tempfile.TemporaryDirectory() as out:
        run = jaxdqn.run(preset, overrides=_FULL_REPLAY[preset] | {"eval.max_steps": 20}, out=out, quiet=True).path
        arrays = checkpoints.read_runs(run, checkpoints.Catalog(run).survey([0])[0], {0})[0]
    runs = max(1, round(_BYTES / sum(x.nbytes for x in arrays.values())))
    return {name: np.repeat(x[None], runs, axis=0) for name, x in arrays.items()}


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
    return {preset: measure(preset, repeats) for preset in _FULL_REPLAY}

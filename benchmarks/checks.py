"""What must hold on any device: `python -m benchmarks.checks NAME` prints one check's findings, with `passed`."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxdqn
from jaxdqn.request.request import make_request
from jaxdqn.runtime import devices, footprint, plan
from jaxdqn.runtime.compiled import Compiled
from jaxdqn.runtime.executor import Executor
from jaxdqn.runtime.program import Program, Span


def learning(on_gpu: bool, scratch: Path) -> dict[str, Any]:
    """Nine seeds in ten solve CartPole on a CPU, so the median must."""
    returns = jaxdqn.run("cartpole", seeds=32 if on_gpu else 4, out=scratch, quiet=True).summary.eval_return
    return {"passed": bool(returns.median() >= 475), "returns": returns.tolist()}


def resume(on_gpu: bool, scratch: Path) -> dict[str, Any]:
    """Rainbow has every kernel whose order of sums could vary: convolutions, scatters and reductions."""
    preset, steps = ("minatar-rainbow", 40_000) if on_gpu else ("cartpole", 3000)
    options: dict[str, Any] = {"seeds": 2, "steps": steps, "overrides": {"eval.max_steps": 100}, "quiet": True}
    whole = jaxdqn.run(preset, out=scratch / "whole", **options)
    jaxdqn.run(preset, out=scratch / "parts", callbacks=[lambda rows: rows[0]["step"] > steps / 2], **options)
    parts = jaxdqn.run(preset, out=scratch / "parts", **options)

    def weights(name: str) -> list[bytes]:
        files = [np.load(path) for path in sorted((scratch / name / "policies").glob("*.npz"))]
        return [file[key].tobytes() for file in files for key in file]

    same = {"same_rows": whole.metrics.equals(parts.metrics), "same_weights": weights("whole") == weights("parts")}
    return {"passed": all(same.values()), **same}


def memory(on_gpu: bool, scratch: Path) -> dict[str, Any]:
    """As many runs of a pixel preset as the estimate lets into one wave. Nothing is saved: it would fill a disk."""
    program = Program(make_request("runner" if on_gpu else "cartpole", {"eval.max_steps": 64}).base.resolve())
    device, width = jax.local_devices()[0], plan.capacity(program).width if on_gpu else 1
    executor = Executor(Compiled(program, [device], width), [program.hyper] * width)
    executor.start(range(width), [None] * width)
    stop = program.loop.warmup + 40
    finite = executor.advance([Span(0, stop, True)]).finite
    executor.evaluate(stop)
    sizes = executor.compiled["advance"].memory_analysis()  # type: ignore[attr-defined]
    peak = (device.memory_stats() or {}).get(
        "peak_bytes_in_use", sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    )
    estimate = footprint.wave_bytes(program, device.platform, width)
    return {
        "passed": bool(finite.all() and peak <= estimate),
        "runs": width,
        "peak_mb": peak / 1e6,
        "estimate_mb": estimate / 1e6,
    }


if __name__ == "__main__":
    devices.configure()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(globals()[sys.argv[1]](jax.default_backend() != "cpu", Path(folder))))

"""The workloads, beside the baseline and the peers."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.sides import Config, read_workload

ROOT = Path(__file__).parents[1]


@dataclasses.dataclass(frozen=True)
class Options:
    on_gpu: bool
    repeats: int
    peers: str | None  # a Python that has rejax and Stable-Baselines3
    is_brief: bool = False  # the sides compile at the same time, and no share of the peak is measured


def python(*arguments: str, executable: str = sys.executable, **variables: str) -> str:
    """Runs a fresh process in the repository's root, and returns its last line."""
    done = subprocess.run(
        [executable, *arguments], cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout.strip().rpartition("\n")[2]


def hardware() -> str:
    script = "from jaxdqn.runtime import devices as d; d.configure(); print(d.describe() + ', jax', d.jax.__version__)"
    return python("-c", script)


def rounded(results: Any) -> Any:
    return json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def workloads(on_gpu: bool) -> dict[str, tuple[str, Config, tuple[str, ...]]]:
    """Each row's config, the changes made to it, and the other sides that can do the same work."""
    if on_gpu:
        widest = {
            "env.num_envs": 16_384,
            "agent.batch_size": 16_384,
            "agent.warmup_steps": 32_768,
            "steps": 16_384 * 2000,
        }
        return {
            "small": ("small", {}, ("baseline", "rejax")),
            "sweep": ("sweep", {"seeds": 1024, "steps": 20_000}, ("baseline", "rejax")),
            "wide": ("wide", {"steps": 1024 * 8000}, ("baseline", "rejax")),
            "wide-16384": ("wide", widest, ("baseline",)),
            "pixel": ("pixel", {"steps": 128 * 5000}, ("baseline",)),
            "pixel-64": ("pixel", {"seeds": 64}, ("baseline",)),
            "pqn": ("pqn", {"steps": 4096 * 100}, ("baseline",)),
            "pqn-16": ("pqn", {"seeds": 16, "steps": 4096 * 25}, ("baseline",)),
            "nature": ("nature", {"steps": 32 * 252}, ("baseline",)),
            "recurrent": ("recurrent", {"steps": 4096 * 25}, ("baseline",)),
            "recurrent-16": ("recurrent", {"seeds": 16}, ("baseline",)),
            "craftax": ("craftax", {"env.num_envs": 1024, "steps": 32_768 * 30}, ("baseline",)),
        }
    return {
        "small": ("small", {}, ("baseline", "rejax", "sb3")),
        "sweep": ("sweep", {}, ("baseline", "rejax")),
        "wide": ("wide", {}, ("baseline", "rejax")),
        "pixel": ("pixel", {}, ("baseline",)),
        "pixel-8": ("pixel", {"seeds": 8, "steps": 128 * 302}, ("baseline",)),
        "pqn": ("pqn", {}, ("baseline",)),
        "nature": ("nature", {}, ("baseline",)),
        "craftax": ("craftax", {}, ("baseline",)),
        "recurrent": ("recurrent", {}, ("baseline",)),
        "host": ("host", {}, ("sb3",)),
    }


def flops_per_step(config: Config) -> float:
    """The matrix products of acting and learning, for each environment step."""
    agent, network, name = config["agent"], config["agent"]["network"], config["env"]["id"]
    side, depth, actions = (1, 4, 2) if "CartPole" in name else (10, 4, 3) if "MinAtar" in name else (84, 4, 2)
    side, depth, actions = (1, 1345, 17) if "Craftax" in name else (side, depth, actions)
    side, depth, actions = (1, 3, 2) if "MemoryChain" in name else (side, depth, actions)
    layers = []
    for channels, size, stride in zip(
        *(network.get(key, ()) for key in ("channels", "kernels", "strides")), strict=True
    ):
        side = (side - size) // stride + 1
        layers.append(2 * side**2 * size**2 * depth * channels)
        depth = channels
    widths = [side**2 * depth, *network["hidden"], actions]
    layers += [2 * a * b for a, b in zip(widths, widths[1:], strict=False)]
    if core := agent.get("core"):  # a GRU, as wide as the last layer
        layers.append(2 * 6 * core["width"] ** 2)
    forward, gradient = sum(layers), 3 * sum(layers) - layers[0]
    if agent.get("kind") == "pqn":
        return forward + agent["epochs"] * gradient
    samples = agent["batch_size"] * agent.get("updates_per_iteration", 1) / config["env"]["num_envs"]
    return forward + samples * (forward + gradient)


def matmul_peak() -> float:
    """FLOP/s, in the precision that JAX gives float32 by default."""
    script = """
import timeit, jax
n = 1536 if jax.default_backend() == "cpu" else 8192
x, product = jax.numpy.ones((n, n)), jax.jit(jax.numpy.matmul)
print(2 * n**3 / min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=20)))
"""
    return float(python("-c", script))


def _shortened(name: str, changes: Config) -> Config:
    """A GPU's workload, cut to what a CPU trains in moments."""
    config = read_workload(name, {})
    iteration = config["env"]["num_envs"] * config["agent"].get("rollout_steps", 1)
    iterations = max(3, min(100, config["steps"] // iteration // 10))
    steps = config["agent"].get("warmup_steps", 0) + iterations * iteration
    return {"seeds": min(2, changes.get("seeds", 1)), "steps": steps}


def compare(row: str, options: Options) -> dict[str, Any]:
    name, changes, others = workloads(options.on_gpu or options.is_brief)[row]
    changes = _shortened(name, changes) if options.is_brief and not options.on_gpu else changes
    sides = ["jaxdqn", *(side for side in others if side == "baseline" or options.peers)]
    with ExitStack() as stack:
        cache = {"JAX_COMPILATION_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
        cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
        processes = {}

        def ask(side: str) -> dict[str, Any]:
            if side not in processes:
                executable = sys.executable if side in ("jaxdqn", "baseline") else options.peers
                command = [executable, "-m", "benchmarks.sides", side, name, json.dumps(changes), str(options.repeats)]
                variables = (
                    os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | (cache if side == "jaxdqn" else {})
                )
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                processes[side] = stack.enter_context(
                    subprocess.Popen(command, cwd=ROOT, env=variables, text=True, **pipes)
                )
            print(file=processes[side].stdin, flush=True)
            return json.loads(processes[side].stdout.readline())

        with ThreadPoolExecutor(len(sides) if options.is_brief else 1) as pool:
            cold = dict(zip(sides, pool.map(ask, sides), strict=True))
        rounds = [{side: ask(side) for side in sides} for _ in range(options.repeats)]

    work = {side: (answer["steps"], answer["updates"]) for side, answer in rounds[-1].items()}
    assert len(set(work.values())) == 1, f"the sides did different work: {work}"
    result: dict[str, Any] = {"steps": work["jaxdqn"][0], "updates": work["jaxdqn"][1], "sides": {}}
    for side in sides:
        result["sides"][side] = {
            "steps_per_second": statistics.median(timings[side]["rate"] for timings in rounds),
            "speedup": spread([timings["jaxdqn"]["rate"] / timings[side]["rate"] for timings in rounds]),
            "compile_seconds": cold[side]["compile"],
            "peak_mb": (cold if side == "jaxdqn" else rounds[-1])[side]["peak_mb"],
        }
    if options.is_brief:
        return result
    flops = flops_per_step(read_workload(name, changes)) * result["sides"]["jaxdqn"]["steps_per_second"]
    return result | {"share_of_peak": flops / matmul_peak()}


if __name__ == "__main__":
    import jax

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print(json.dumps(compare(sys.argv[1], Options(jax.default_backend() != "cpu", 3, None, is_brief=True))))

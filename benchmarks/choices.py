"""The choices that were made from compiled counts alone, each timed against its alternative.

`python -m benchmarks.choices ROW` prints the speed with each alternative, as a share of the speed without it.
Above 1, the alternative is the better choice on this device.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from unittest import mock

import jax

from benchmarks.compare import spread, workloads
from benchmarks.sides import read_workload, workload_path
from jaxdqn.networks.kernels.common import convolved
from jaxdqn.request.request import make_request
from jaxdqn.runtime import devices
from jaxdqn.runtime.compiled import Compiled
from jaxdqn.runtime.executor import Executor
from jaxdqn.runtime.program import Program, Span

_SECONDS, _REPEATS = 0.2, 5


def _option(name: str, value: Any) -> AbstractContextManager:
    return mock.patch.dict(devices.GPU_OPTIONS, {name: value})


def _library_forward(stride: int, x: jax.Array, w: jax.Array) -> Any:
    return jax.vjp(lambda x, w: convolved(x, w, stride), x, w)


ALTERNATIVES: dict[str, AbstractContextManager] = {
    "no determinism": _option("xla_gpu_deterministic_ops", False),
    "Triton's products": _option("xla_gpu_enable_triton_gemm", True),
    "loops inside CUDA graphs": _option(
        "xla_gpu_enable_command_buffer", "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"
    ),
    "slices as copies": _option("xla_disable_hlo_passes", "rematerialization"),
    "no blocks": mock.patch("jaxdqn.xla.loops.BLOCK", 1),
    "nothing drawn ahead": mock.patch("jaxdqn.xla.loops.MOST_AHEAD", -1),
    "no barriers": mock.patch("jaxdqn.envs.device.batched.barrier", lambda tree: tree),
    "nothing narrow written out": mock.patch("jaxdqn.networks.kernels.gpu.NARROW", 0),
    "every convolution by patches": mock.patch("jaxdqn.networks.kernels.gpu.SMALL_KERNEL", 0),
    "cuDNN's convolutions": mock.patch.multiple(
        "jaxdqn.networks.kernels.gpu", conv_forward=_library_forward, conv_backward=lambda _, back, g: back(g)
    ),
    "sorted scatters": mock.patch("jaxdqn.xla.scatters.MOST_WRITES", 0),
    "no bundles": mock.patch("jaxdqn.agents.bundles.SMALL", 0),
    "sorted priorities": mock.patch("jaxdqn.replay.sumtree._set", lambda level, index, x: level.at[index].set(x)),
}

TRIED_ON = {
    "small": ("no blocks", "nothing drawn ahead", "no barriers"),
    "sweep": ("no determinism", "Triton's products", "nothing narrow written out"),
    "pixel-64": ("every convolution by patches", "cuDNN's convolutions"),
    "prioritized": ("sorted priorities",),
    "nature": ("cuDNN's convolutions",),
    "pqn": ("no bundles", "loops inside CUDA graphs"),
    "navix": ("slices as copies", "sorted scatters"),
}

_OTHER_ROWS = {
    "prioritized": ("small", {"agent.replay.kind": "prioritized"}, ()),
    "navix": ("pqn", {"env.id": "navix:Navix-DoorKey-5x5-v0", "seeds": 64}, ()),  # needs the navix extra
}


def _compiling(row: str, alternative: AbstractContextManager) -> Compiled:
    on_gpu = jax.default_backend() != "cpu"
    name, changes, _ = (workloads(on_gpu=True) | _OTHER_ROWS)[row]
    runs = read_workload(name, changes)["seeds"] if on_gpu else 1
    jax.clear_caches()  # or the last alternative's traces would be used again
    with alternative:
        program = Program(make_request(workload_path(name), changes).base.resolve())
        compiled = Compiled(program, jax.local_devices()[:1], runs)
        compiled.prepare("advance", "start")
    return compiled


def _timer(compiled: Compiled) -> Callable[[], float]:
    """What gives the iterations a second, over the next stretch of training."""
    program = compiled.program
    executor, clock, length = Executor(compiled, [program.hyper] * compiled.width), 0, program.loop.warmup + 1
    executor.start(range(compiled.width), [None] * compiled.width)

    def rate() -> float:
        nonlocal clock, length
        began = time.perf_counter()
        executor.advance([Span(clock, clock + length, True)])
        measured = length / (time.perf_counter() - began)
        clock, length = clock + length, max(1, int(_SECONDS * measured))
        return measured

    for _ in range(3):  # past the warm-up, and to the stretch's length
        rate()
    return rate


def time_choices(row: str) -> dict[str, Any]:
    chosen = _compiling(row, nullcontext())
    others = {name: _compiling(row, ALTERNATIVES[name]) for name in TRIED_ON[row]}
    base, results = _timer(chosen), {}
    for compiled in others.values():
        with suppress(jax.errors.JaxRuntimeError):  # it is raised again in its turn
            compiled["advance"], compiled["start"]  # so that no compiling is timed
    for name, compiled in others.items():
        rate = _timer(compiled)
        results[name] = spread([rate() / base() for _ in range(_REPEATS)])
        print(json.dumps(results), flush=True)  # what is known so far, should the next one crash
    return results


if __name__ == "__main__":
    devices.configure()
    time_choices(sys.argv[1])

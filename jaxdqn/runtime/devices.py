"""Starts JAX with one CPU device per core, and holds XLA's compiler options."""

import os
import platform
import shutil
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized

from jaxdqn.envs.host.env import keep_cpu_backend
from jaxdqn.runtime import cache, limits
from jaxdqn.xla.gpu_support import how_to_get_cuda

Device = Any

CPU_OPTIONS = {
    # Use the YNN library for matrix products only: its reductions sum in an order that depends on the thread count.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Avoids copies of weights and activations.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # The loop runs as fast as at the default level, and compiles in two thirds of the time.
    "xla_backend_optimization_level": 1,
    # This pass splits every sum of more than 32 terms, such as LayerNorm's, into two kernels.
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}

GPU_OPTIONS = {
    "xla_gpu_deterministic_ops": True,
    # Hosts compile different programs at different times, so none may wait for another's share of the autotuning.
    "xla_gpu_shard_autotuning": False,
    # In deterministic mode Triton's matrix products are not tuned, whereas cuBLAS picks its kernels by shape.
    "xla_gpu_enable_triton_gemm": False,
    # `loops.in_blocks` wraps each iteration in a conditional. These two options keep the conditional inside a
    # CUDA graph, and avoid copying the replay buffer.
    "xla_gpu_graph_min_graph_size": 2,
    "xla_gpu_copy_insertion_use_region_analysis": True,
    # The first pass counts the replay buffer twice, and so recomputes values to save memory that is not in use.
    # The second turns a slice of the pre-drawn keys into a copy, which forces a graph update before every launch.
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-annotator",
}
"""`XLA_FLAGS` overrides any of these options that it names."""


def cores() -> int:
    """Returns how many cores this process may use, given its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *limits.core_limits()])


def configure(processes_here: int = 1) -> None:
    """Sets up the compilation cache and, unless JAX has started, one CPU device per core. The user's settings win."""
    chosen = jax.config.values["jax_num_cpu_devices"] >= 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if not backends_are_initialized() and not chosen:
        jax.config.update("jax_num_cpu_devices", min(cores(), max(1, (os.cpu_count() or 1) // processes_here)))
    keep_cpu_backend()
    cache.configure()


def compiler_options(platform_name: str | None = None, cuda_graphs: bool = True) -> dict[str, Any]:
    """Returns the options `run` passes to `jax.jit(..., compiler_options=...)`. They make GPU results reproducible."""
    flags = os.environ.get("XLA_FLAGS", "")
    for_gpu = {name: value for name, value in GPU_OPTIONS.items() if name not in flags}
    options = {"cpu": CPU_OPTIONS, "gpu": for_gpu}.get(platform_name or jax.default_backend(), {})
    return options | ({} if cuda_graphs else {"xla_gpu_enable_command_buffer": ""})


def describe() -> str:
    first, hosts = jax.devices()[0], jax.process_count()
    name = f"CPU core ({platform.machine()})" if first.platform == "cpu" else first.device_kind
    return f"{jax.device_count()} × {name}" + (f" in {hosts} processes" if hosts > 1 else "")


def unused_gpu_advice() -> str | None:
    has_gpu = os.path.exists("/dev/nvidia0") or (shutil.which("nvidia-smi") and os.path.exists("/dev/dxg"))
    hidden = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in (
        "",
        "-1",
    )
    if has_gpu and not hidden and jax.default_backend() == "cpu":
        return f"This machine has an NVIDIA GPU, but JAX sees only the CPU. To use it: {how_to_get_cuda()}"
    return None

"""A cluster's and a card's surroundings, with their variables set by hand."""

import contextlib
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jaxdqn
from jaxdqn.envs.host import env as host
from jaxdqn.request.request import make_request
from jaxdqn.runtime import cluster, devices, footprint, limits, memory, plan
from jaxdqn.runtime.program import Program
from jaxdqn.xla import gpu_support
from tests.helpers import ROOT, TINY, tiny

SLURM = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "3"}
MPI = {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "6", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}


def joined(monkeypatch, variables, coordinator="node:1234"):
    calls = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr("jax.distributed.initialize", lambda *given, **options: calls.append((given, options)))
    monkeypatch.setattr(cluster.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(cluster.devices, "configure", lambda *_: None)
    cluster.join(cluster.Launch(coordinator))
    return calls


@pytest.mark.parametrize(
    ("variables", "launcher", "cards"),
    [
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "slurm", [3]),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "3"}, "slurm", [0]),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "GPU-5e2f"}, "slurm", [0]),
        (SLURM | {"SLURM_GPUS_PER_TASK": "1"}, "slurm", [0]),
        (SLURM | {"SLURM_GPUS_PER_TASK": "2", "CUDA_VISIBLE_DEVICES": "0,1"}, "slurm", [0, 1]),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "1,2"}, "slurm", None),
        (SLURM | {"SLURM_GPUS_PER_TASK": "h100:1", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "slurm", [3]),
        (MPI, "ompi", [2]),
        (MPI | {"CUDA_VISIBLE_DEVICES": "2"}, "ompi", [0]),
    ],
)
def test_each_process_takes_a_card_that_it_can_see(variables, launcher, cards, monkeypatch):
    ((given, options),) = joined(monkeypatch, variables)
    assert (options["cluster_detection_method"], options["local_device_ids"]) == (launcher, cards)
    # With all four given, JAX detects nothing, and so needs no mpi4py.
    assert launcher == "slurm" or given == ("node:1234", 8, 6)


def test_only_a_launcher_makes_a_cluster(monkeypatch):
    allocation = {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    assert not joined(monkeypatch, allocation, coordinator=None)
    assert joined(monkeypatch, SLURM, coordinator=None)
    with pytest.raises(jaxdqn.InputError, match="Open MPI 5 .* --coordinator"):
        joined(monkeypatch, MPI, coordinator=None)


def program(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)


@pytest.mark.parametrize(
    ("srun", "is_requeued"),
    [("exit 143", True), ("kill -TERM $PPID; exit 143", False), ("exit 0", False), ("exit 1", False)],
    ids=["time limit", "scancel", "finished", "failed"],
)
def test_the_slurm_script_requeues_only_at_the_time_limit(srun, is_requeued):
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[1]
    program("srun", srun)
    program("scontrol", "touch requeued")
    subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}, check=True)
    assert Path("requeued").exists() == is_requeued


def card(stats):
    return SimpleNamespace(platform="gpu", memory_stats=lambda: stats)


def test_a_card_without_statistics_is_asked_through_nvidia_smi(monkeypatch):
    monkeypatch.setenv("PATH", str(Path.cwd()))
    with pytest.raises(jaxdqn.InputError, match="memory_gb"):
        memory.of_device(card(None))
    program("nvidia-smi", "echo 81920; echo 40960")
    assert memory.of_device(card(None)) == memory.of_device(card({})) == 30 * 2**30


def test_a_wave_fits_the_card_the_host_and_pinned_memory(monkeypatch):
    def wave(card_gb, host_gb):
        monkeypatch.setattr(jax, "local_devices", lambda: [card({"bytes_limit": card_gb * 1e9})])
        monkeypatch.setattr(memory, "of_host", lambda: int(host_gb * 1e9))
        return plan.capacity(big).width * footprint.state_bytes(big) / 1e9

    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    big = Program(make_request("cartpole", TINY | {"agent.replay.capacity": 25_000_000}).base.resolve())  # 1 GB
    assert [round(wave(*sizes)) for sizes in [(20.5, 1000), (80, 31), (140, 1000)]] == [20, 10, 64]


@pytest.mark.parametrize(
    ("membership", "files", "variables", "limit_gib"),
    [
        ("0::/slurm/job_7/step_0/task_0", {"slurm/job_7/memory.max": 8, "slurm/memory.max": 64}, {}, 8),
        ("0::/slurm/job_7", {"slurm/job_7/memory.max": "max", "slurm/job_8/memory.max": 2}, {}, 128),
        ("0::/", {"memory.max": 16}, {}, 16),
        ("4:memory:/slurm/job_7/task_0\n0::/", {"memory/slurm/job_7/memory.limit_in_bytes": 8}, {}, 8),
        ("4:memory:/docker/not-mounted", {"memory/memory.limit_in_bytes": 4}, {}, 4),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "8192"}, 8),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "0"}, 128),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "16G"}, 128),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "6"}, 12),
        ("0::/job", {"job/memory.max": 32}, SLURM | {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 8),
    ],
)
def test_a_process_gets_its_share_of_the_tightest_limit_on_memory(membership, files, variables, limit_gib, monkeypatch):
    for name, value in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{value if value == 'max' else value * 2**30}\n")
    Path("membership").write_text(membership + "\n")
    monkeypatch.setattr(limits, "CGROUP", Path.cwd())
    monkeypatch.setattr(limits, "MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=128 * 2**30))
    monkeypatch.setattr(os, "environ", variables)
    assert memory.of_host() == pytest.approx(0.9 * limit_gib * 2**30 - 0.8e9)


def test_a_quota_above_the_process_limits_its_cores(monkeypatch):
    Path("job/task").mkdir(parents=True)
    Path("job/cpu.max").write_text("250000 100000\n")
    Path("job/task/cpu.max").write_text("max 100000\n")
    Path("membership").write_text("0::/job/task\n")
    monkeypatch.setattr(limits, "CGROUP", Path.cwd())
    monkeypatch.setattr(limits, "MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert devices.cores() == 3


@pytest.mark.parametrize(("version", "is_refused"), [((0, 10, 2), True), ((0, 11, 0), True), ((0, 11, 2), False)])
def test_a_gpu_is_refused_where_xla_computes_networks_wrongly(version, is_refused, monkeypatch):
    tiny()
    trainer = jaxdqn.Trainer("CartPole-v1")
    monkeypatch.setattr("jaxlib.version.__version_info__", version)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    uses = tiny, lambda: jax.eval_shape(trainer.init, 0), lambda: jaxdqn.load_policy("out"), lambda: jaxdqn.score("out")
    for use in uses:
        with pytest.raises(jaxdqn.InputError, match="pip install") if is_refused else contextlib.nullcontext():
            use()


def test_the_cuda_extras_install_only_a_jax_that_is_accepted():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for name in ("cuda", "cuda12", "cuda13"):
        assert extras[name] == [f"jax[{name}]>={'.'.join(map(str, gpu_support.FIRST_SOUND))}"]


def test_xla_flags_win_over_our_options(monkeypatch):
    assert devices.compiler_options("gpu")["xla_gpu_deterministic_ops"]
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=false")
    assert "xla_gpu_deterministic_ops" not in devices.compiler_options("gpu")


def test_a_cpu_is_kept_for_callbacks_and_autotuning_is_not_cached():
    script = """
import jax
from jaxdqn.runtime import devices
devices.configure()
print(jax.config.jax_platforms, jax.config.jax_persistent_cache_enable_xla_caches)
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"JAX_PLATFORMS": "cuda"})
    assert output.split() == [b"cuda,cpu", b"none"]


def test_a_host_environment_names_the_cause_if_jax_started_without_a_cpu(monkeypatch):
    monkeypatch.setattr(host, "backends_are_initialized", lambda: True)
    monkeypatch.setattr(host, "jax", SimpleNamespace(config=SimpleNamespace(values={"jax_platforms": "cuda"})))
    with pytest.raises(jaxdqn.InputError, match="JAX_PLATFORMS=cuda,cpu"):
        jaxdqn.Trainer("gymnasium:CartPole-v1").resolve()

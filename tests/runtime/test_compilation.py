"""What the compiled loop holds."""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxdqn
from jaxdqn.request.request import make_request
from jaxdqn.runtime import cache
from jaxdqn.runtime.compiled import Compiled
from jaxdqn.runtime.devices import compiler_options
from jaxdqn.runtime.program import Program
from tests.helpers import tiny


def traced(preset, changes, width, platform="cpu"):
    program = Program(make_request(preset, changes).base.resolve())
    return Compiled(program, jax.devices()[:1], width, platform).trace("advance")


@pytest.mark.parametrize(
    ("changes", "width"),
    [
        ({}, 1),
        ({"agent.replay": "prioritized"}, 3),
        ({"agent.replay": "prioritized", "env.frame_stack": 2}, 1),
    ],
)
def test_replay_is_updated_in_place(changes, width):
    capacity = 2**22
    lowered = traced("cartpole", changes | {"agent.replay.capacity": capacity}, width).lower()
    memory = lowered.compile(compiler_options("cpu")).memory_analysis()
    # The smallest array that grows with capacity, but for the sum tree's upper levels, takes 4 bytes an entry.
    assert memory.temp_size_in_bytes < capacity / 4 * width
    assert memory.alias_size_in_bytes > 0.999 * memory.output_size_in_bytes > 8 * capacity


def test_parts_that_are_off_cost_nothing():
    program = Program(make_request("cartpole", {"agent.n_step": 1}).base.resolve())
    compiled = Compiled(program, jax.devices()[:1], 1)
    text = compiled.trace("advance").lower().as_text()
    assert not re.search("scatter|exponential|erf_inv|stablehlo.sort", text)
    assert not [name for name in program.by_name(program.carry) if "priorities" in name or "sigma" in name]


def loops(equations, depth=0):
    """Every `while` (a loop with no fixed length) and `cond`, with how many such loops it is inside."""
    for equation in equations:
        name = equation.primitive.name
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        if name == "cond" and equation.params.get("branches_platforms"):
            inner = [
                branch
                for branch, names in zip(inner, equation.params["branches_platforms"], strict=True)
                if names is None
            ]
        elif name in ("while", "cond"):
            yield name, depth
        for jaxpr in inner:
            yield from loops(jaxpr.eqns, depth + (name == "while"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "branches"),
    [
        ("cartpole-iqn", [2, 2]),
        ("cartpole-pqn", [1]),
        ("minatar-pqn", [0]),
        ("minatar-rainbow", [1, 2]),
        ("runner-onepool", [1, 1]),
    ],
)
def test_the_loop_lowers_cleanly_for_cuda(preset, branches):
    trace = traced(preset, {}, 2, "gpu")
    text = trace.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text and "stablehlo.convolution" not in text
    # Each loop over blocks has one branch, which skips a block's spare trips. A rollout of PQN is a block itself.
    # Standardised observations have another, and so does an automatic unit in DQN's learning, for their statistics.
    expected = [found for count in branches for found in [("while", 0), *[("cond", 1)] * count]]
    assert list(loops(trace.jaxpr.eqns)) == expected


def test_a_users_own_vmap_gets_no_convolution_and_writes_replay_without_a_scatter():
    trainer = jaxdqn.Trainer("Runner", num_envs=2, agent=jaxdqn.DQN(warmup_steps=0, replay={"capacity": 77}))
    states = jax.eval_shape(jax.vmap(trainer.init), jnp.arange(3))
    step = jax.jit(jax.vmap(trainer.step, (0, None))).trace(states, 0)
    text, rows = step.lower(lowering_platforms=("cuda",)).as_text(), "tensor<3x78x4xui32>"
    assert "stablehlo.convolution" not in text
    assert re.findall(rf"(dynamic_update_slice|\}}\)) .*-> {rows}", text) == ["dynamic_update_slice"]


def test_atari_calls_the_host_once_a_step():
    """JAX cannot lower a callback for a platform that is not there, so this preset is checked as a trace."""
    jaxpr = traced("atari", {"agent.warmup_steps": 0}, 1).jaxpr
    assert len(re.findall(r"io_callback\[", str(jaxpr))) == 1
    assert "cond" not in dict(loops(jaxpr.eqns))


@pytest.mark.slow
@pytest.mark.compiles
def test_a_program_is_freed_when_its_last_run_ends(monkeypatch):
    def count_alive(rows):
        if rows[0]["step"] == 120:
            gc.collect()
            alive.append(len(jax.devices()[0].client.live_executables()))

    alive = []
    sweep = {"agent.batch_size": [1, 2, 3, 4]}
    tiny(changes={"steps": 120, "log.every_steps": 120}, seeds=2, sweep=sweep, callbacks=[count_alive])
    assert len(alive) == 4 and alive[-1] <= alive[0]


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 25)
    for age, name in enumerate(["new-cache", "middle-cache", "old-cache", "not ours"]):
        Path(name).write_bytes(bytes(10))
        os.utime(name, (1000 - age, 1000 - age))
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda _: os.getcwd())
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    monkeypatch.setattr(cache.jax, "config", type("Config", (), {"values": {"jax_compilation_cache_dir": os.getcwd()}}))
    cache.configure()
    assert sorted(os.listdir()) == ["middle-cache", "new-cache", "not ours"]


def test_a_damaged_cache_entry_is_replaced():
    script = "import jax; from jaxdqn.runtime import cache; cache.configure(); print(jax.jit(lambda x: x + 1)(1))"
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": "cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def compile_once():
        done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
        assert done.stdout == "2\n" and "Error reading" not in done.stderr
        (entry,) = Path("cache").glob("jit__lambda*")
        return entry

    compile_once().write_bytes(b"cut")
    assert compile_once().stat().st_size > 100

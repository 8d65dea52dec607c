"""Estimates the memory that runs need from their jaxprs. `python -m benchmarks plan` compares it with XLA's figure."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Var, jaxprs_in_params

from jaxdqn.runtime.program import Program, RunState
from jaxdqn.xla import loops

_WORKSPACE = 2 * 32 * 2**20
"""cuBLAS's scratch space on an H100, for two matrix products at once."""


def _written(jaxpr: Any) -> Iterator[int]:
    """Yields the output bytes of each matrix product, convolution and gather, and the bytes that each scan stacks."""
    for equation in jaxpr.eqns:
        yield max((sum(_written(inner)) for inner in jaxprs_in_params(equation.params)), default=0)
        if equation.primitive.name in ("dot_general", "gather", "conv_general_dilated"):
            yield loops.nbytes(equation.outvars[0].aval)
        if equation.primitive.name == "scan":
            body: Any = next(iter(jaxprs_in_params(equation.params)))
            pairs = zip(equation.outvars, body.outvars, strict=True)
            yield loops.nbytes([whole.aval for whole, step in pairs if whole.aval.ndim > step.aval.ndim])


def _temporaries(program: Program) -> int:
    """Estimates temporary memory as 1.5 times the bytes written by an iteration or, if more, by an evaluation."""
    acting, learning = (sum(_written(phase.jaxpr.jaxpr)) for phase in (program.collect, program.learn))
    env_bytes = loops.nbytes((program.typed_state.env, program.typed_state.obs))
    evaluating = (acting + env_bytes) * program.loop.rounds.size / program.loop.spec.num_envs
    return int(1.5 * max(acting + learning, evaluating))


def _drawn_ahead(program: Program) -> int:
    """Returns the bytes of the random numbers pre-drawn for a block and a rollout, doubled to cover intermediates."""

    def iterate(carry: RunState, iteration: jax.Array) -> tuple[RunState, None]:
        return program.iterate(program.hyper, True, iteration, carry), None

    blocks, collect = loops.blocks_for("gpu", program.loop.agent.rollout_steps), program.collect.jaxpr.jaxpr
    for_block = blocks.length * loops.split(iterate, program.carry, blocks.most_ahead).ahead_bytes
    scanned = {
        var for scan in collect.eqns if scan.primitive.name == "scan" for var in scan.invars if isinstance(var, Var)
    }
    return 2 * (for_block + loops.nbytes([var.aval for var in scanned - set(collect.invars)]))


def state_bytes(program: Program) -> int:
    return loops.nbytes(program.carry)


def run_bytes(program: Program, platform: str) -> int:
    """Returns the bytes that one run needs on its device. On a CPU, that includes the checkpoint being written."""
    extra = state_bytes(program) if platform == "cpu" else _drawn_ahead(program)
    return state_bytes(program) + _temporaries(program) + extra


def shared_bytes(platform: str) -> int:
    """Returns the bytes that a device needs regardless of its number of runs."""
    return 0 if platform == "cpu" else _WORKSPACE


def wave_bytes(program: Program, platform: str, width: int) -> int:
    return width * run_bytes(program, platform) + shared_bytes(platform)

"""Rewrites a function as one flat jaxpr of simple operations, which converters to other runtimes handle best.

Calls are inlined, loops are unrolled, constants are folded, and 16-bit floats are widened to 32 bits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var, jaxpr_as_fun

from jaxdqn.onnx.rewrites import REWRITES, Arrays

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


class Flat(NamedTuple):
    function: Callable[..., Arrays]
    was_widened: bool


def _is_half(value: Any) -> bool:
    return isinstance(value, np.dtype) and value in (jnp.bfloat16, jnp.float16)


def _bind(primitive: Any, params: dict[str, Any], *inputs: Any) -> Arrays:
    results = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def _live_equations(jaxpr: Any) -> list[Any]:
    wanted, kept = {var for var in jaxpr.outvars if isinstance(var, Var)}, []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(equation.outvars):
            wanted.update(var for var in equation.invars if isinstance(var, Var))
            kept.append(equation)
    return kept[::-1]


class _Interpreter:
    has_widened = False

    def run(self, traced: Any, arguments: Sequence[Any]) -> Arrays:
        jaxpr, consts = getattr(traced, "jaxpr", traced), getattr(traced, "consts", [])
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))

        def read(atom: Any) -> Any:
            x = values[atom] if isinstance(atom, Var) else np.asarray(atom.val, atom.aval.dtype)
            return x.astype(np.float32) if _is_half(getattr(x, "dtype", None)) else x

        for equation in _live_equations(jaxpr):
            values.update(zip(equation.outvars, self._apply(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: Arrays) -> Arrays:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs)
        self.has_widened |= any(map(_is_half, params.values()))
        params = {key: np.dtype(np.float32) if _is_half(value) else value for key, value in params.items()}
        bind = functools.partial(_bind, equation.primitive, params)
        if not any(isinstance(x, jax.core.Tracer) for x in inputs):
            with jax.ensure_compile_time_eval():
                return bind(*inputs)
        return REWRITES[name](*inputs, **params) if name in REWRITES else bind(*inputs)


def flattened(function: Callable[..., Arrays], *likes: Any) -> Flat:
    """Flattens `function`, which takes arrays shaped like `likes` and returns a list of arrays."""
    with jax.disable_jit():  # this unrolls each `scan`
        nested = jax.make_jaxpr(function)(*likes)
    interpreter = _Interpreter()
    flat = jax.make_jaxpr(lambda *arguments: interpreter.run(nested, arguments))(*likes)
    return Flat(
        jaxpr_as_fun(flat.replace(jaxpr=flat.jaxpr.replace(eqns=_live_equations(flat.jaxpr)))), interpreter.has_widened
    )

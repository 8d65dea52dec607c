"""A gated cell run along sequences. T is their length, B their number and W the cell's width.

The only matmul inside the loop, forward or backward, is with the recurrent weights. Their gradient is one matmul
after the loop, whereas autodiff would accumulate it inside, with a thin matmul at every step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdqn.networks.kernels import weight_gradient
from jaxdqn.networks.kernels.common import as_rows
from jaxdqn.networks.kernels.derivatives import kernel

State = tuple[jax.Array, ...]
"""A cell's state: arrays [B, W], of which the first is the cell's output."""

Gates = Callable[[State, Any, jax.Array], State]
"""Computes the next state, elementwise, from the state, a step's input, and the previous output times the weights."""


def _cleared(is_first: jax.Array, state: State) -> State:
    return tuple(jnp.where(is_first[..., None], 0, x) for x in state)


def _forward(gates: Gates, w: jax.Array, state: State, inputs: Any, is_first: jax.Array) -> tuple[State, Any]:
    def step(state: State, now: tuple[Any, jax.Array]) -> tuple[State, tuple[State, jax.Array]]:
        x, is_first = now
        state = _cleared(is_first, state)
        product = state[0] @ w
        state = gates(state, x, product)
        return state, (state, product)

    states, products = lax.scan(step, state, (inputs, is_first))[1]
    return states, (w, state, inputs, is_first, states, products)


def _backward(gates: Gates, saved: Any, g: State) -> tuple[jax.Array, State, Any, None]:
    w, initial, inputs, is_first, states, products = saved
    earlier = tuple(jnp.concatenate([first[None], later[:-1]]) for first, later in zip(initial, states, strict=True))
    earlier, transposed = _cleared(is_first, earlier), lax.optimization_barrier(w.T)

    def step(from_later: State, now: Any) -> tuple[State, Any]:
        from_output, is_first, *arguments = now
        total = tuple(map(jnp.add, from_later, from_output))
        (d_output, *d_rest), d_input, d_product = jax.vjp(gates, *arguments)[1](total)
        return _cleared(is_first, (d_output + d_product @ transposed, *d_rest)), (d_input, d_product)

    zeros, steps = tuple(map(jnp.zeros_like, initial)), (g, is_first, earlier, inputs, products)
    d_initial, (d_inputs, d_products) = lax.scan(step, zeros, steps, reverse=True)
    return weight_gradient(as_rows(earlier[0]), as_rows(d_products)), d_initial, d_inputs, None


def recur(gates: Gates, w: jax.Array, state: State, inputs: Any, is_first: jax.Array) -> State:
    """The states [T, B, W] after each of `inputs` [T, B, ...]. A step that `is_first` [T, B] starts from zeros."""
    forward, backward = functools.partial(_forward, gates), functools.partial(_backward, gates)
    return kernel(lambda *arguments: forward(*arguments)[0], forward, backward)(w, state, inputs, is_first)

"""Cores: recurrent layers between the network and the head. Sequences are [T, B]: T steps of B sequences."""

import functools
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.errors import InputError, bad_value
from jaxdqn.networks import foreign, kernels, layers
from jaxdqn.networks.kernels.recurrence import State, recur
from jaxdqn.networks.passes import Pass
from jaxdqn.objects.naming import lookup
from jaxdqn.settings import TRAINING_ONLY, Count, Part
from jaxdqn.spec import PyTree
from jaxdqn.spec.trees import where


class Core(Part):
    """The base of recurrent layers. A Linen cell, or an NNX cell's class, is accepted in place of a Core."""

    sees_action: bool = False
    """Append the previous action, one-hot, to the core's input."""
    sees_reward: bool = False
    """Append the previous reward too: clipped and scaled as for learning, then squashed by a logarithm."""

    def initial(self, rows: int, inputs: int) -> PyTree:
        """The state [rows, ...] with which an episode begins, for features of width `inputs`."""
        raise NotImplementedError

    def __call__(self, state: PyTree, x: jax.Array, is_first: jax.Array, forward: Pass) -> tuple[PyTree, jax.Array]:
        """The states [T, B, ...] and outputs [T, B, W] after each of the features `x` [T, B, F].

        A step where `is_first` [T, B] must start from the `initial` state. This runs inside a compact Linen module.
        """
        raise NotImplementedError

    @classmethod
    def adopt(cls, thing: Any) -> Part:
        return NoCore() if thing is None else Cell(module=thing)


class NoCore(Core, kind="none"):
    """The agent sees only the present."""

    sees_action: ClassVar[bool] = False  # type: ignore[misc]
    sees_reward: ClassVar[bool] = False  # type: ignore[misc]


class _Gated(Core):
    sees_action: bool = True
    width: Count = 64
    """The size of the state."""
    span: Annotated[float, Field(ge=1), TRAINING_ONLY] = 100.0
    """At initialisation, the units' memories last from 1 to this many steps (Tallec and Ollivier 2018)."""

    def _keep_bias(self) -> jax.Array:
        """The initial bias [W] of the gate that keeps the state."""
        return jnp.linspace(0, 1, self.width) * jnp.log(self.span)

    def _gate_inputs(self, x: jax.Array, *biases: jax.Array) -> jax.Array:
        """The input's contribution to every gate [T, B, gates·W], as one matmul for the whole sequence."""
        dense = layers.Dense(len(biases) * self.width, bias_init=lambda *_: jnp.concatenate(biases), name="input")
        return dense(x)


class _Weight(nn.Module):
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> jax.Array:
        init = nn.initializers.lecun_normal() if len(self.shape) > 1 else nn.initializers.zeros
        return self.param("value", init, self.shape, jnp.float32)


def _gru_gates(state: State, inputs: tuple[jax.Array, jax.Array], product: jax.Array) -> State:
    x, bias = inputs
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (jnp.split(y, 3, axis=-1) for y in (x, product))
    new = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * (h_new + bias))
    return (new + jax.nn.sigmoid(x_keep + h_keep) * (state[0] - new),)


class GRU(_Gated, kind="gru"):
    """A gated recurrent unit (Cho et al. 2014), as Flax's `GRUCell` computes it."""

    def initial(self, rows: int, inputs: int) -> State:
        return (jnp.zeros((rows, self.width)),)

    def __call__(self, state: State, x: jax.Array, is_first: jax.Array, forward: Pass) -> tuple[State, jax.Array]:
        zeros = jnp.zeros(self.width)
        gates = self._gate_inputs(x, zeros, self._keep_bias(), zeros)
        w = _Weight((self.width, 3 * self.width), name="recurrent")()
        bias = kernels.add_bias(jnp.zeros((*is_first.shape, self.width)), _Weight((self.width,), name="bias")())
        states = recur(_gru_gates, w, state, (gates, bias), is_first)
        return states, states[0]


def _lstm_gates(state: State, x: jax.Array, product: jax.Array) -> State:
    write, keep, new, show = jnp.split(x + product, 4, axis=-1)
    cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
    return jax.nn.sigmoid(show) * jnp.tanh(cell), cell


class LSTM(_Gated, kind="lstm"):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), as Flax's `LSTMCell` computes it."""

    def initial(self, rows: int, inputs: int) -> State:
        return jnp.zeros((rows, self.width)), jnp.zeros((rows, self.width))

    def __call__(self, state: State, x: jax.Array, is_first: jax.Array, forward: Pass) -> tuple[State, jax.Array]:
        zeros = jnp.zeros(self.width)
        gates = self._gate_inputs(x, -self._keep_bias(), self._keep_bias(), zeros, zeros)
        w = _Weight((self.width, 4 * self.width), name="recurrent")()
        states = recur(_lstm_gates, w, state, gates, is_first)
        return states, states[0]


def _first_state(cell: nn.Module, inputs: int) -> PyTree:
    """A bound cell's initial state [1, ...], which may depend on its parameters. Any noise in it has a fixed key."""
    key, shape = jax.random.key(0), (1, inputs)
    if foreign.is_bridged(cell):
        return cell(
            nnx_method=lambda inner: inner.initialize_carry(shape, **foreign.rngs_for(inner.initialize_carry, key))
        )
    return cell.initialize_carry(key, shape)


class _Looped(nn.Module):
    """Scans a user's cell over time. Holds the cell's parameters, and applies the cell as a pure function."""

    @nn.compact
    def __call__(self, cell: nn.Module, state: PyTree, x: jax.Array, is_first: jax.Array, forward: Pass) -> Any:
        def first_step(cell: nn.Module) -> Any:
            return foreign.call(cell, forward, _first_state(cell, x.shape[-1]), x[0, :1])

        def step(state: PyTree, now: tuple[jax.Array, ...]) -> tuple[PyTree, Any]:
            x, is_first, key = now
            arguments = forward._replace(key=key), where(is_first, initial, state), x
            following, output = cell.apply(variables, *arguments, method=foreign.call, rngs=foreign.streams(key))
            following = jax.tree.map(lambda new, old: new.astype(old.dtype), following, state)
            return following, (following, output)

        if self.is_initializing():
            drawn = nn.unbox(cell.init(foreign.streams(self.make_rng("params")), method=first_step))
            if extra := sorted(drawn.keys() - {"params"}):
                raise InputError(f"has state besides its parameters and its carry ({extra}).", "agent.core")
            if drawn:
                self.put_variable("params", "cell", drawn["params"])
        variables: PyTree = {"params": self.get_variable("params", "cell", {})}
        initial = cell.apply(variables, x.shape[-1], method=_first_state, rngs=foreign.streams(None))
        return jax.lax.scan(step, state, (x, is_first, jax.random.split(self.make_rng("default"), len(x))))[1]


class Cell(Core, kind="custom"):
    module: Any
    """A Linen cell, an NNX cell's class taking `rngs` and perhaps `in_features`, or the name of either."""

    def _linen(self, inputs: int) -> nn.Module:
        cell = foreign.as_linen(lookup(self.module), "agent.core", in_features=inputs)
        if not (foreign.is_bridged(cell) or hasattr(cell, "initialize_carry")):
            raise bad_value(
                "agent.core", type(cell).__name__, "expected a cell, with `initialize_carry` as Flax's have."
            )
        return cell.clone(parent=None)

    def initial(self, rows: int, inputs: int) -> PyTree:
        """Zeros shaped as the cell's state. The cell's real initial state replaces them at an episode's first step."""
        first = functools.partial(self._linen(inputs).init_with_output, inputs=inputs, method=_first_state)
        likes = jax.eval_shape(first, foreign.streams(None))[0]
        if any(like.shape[:1] != (1,) for like in jax.tree.leaves(likes)):
            raise InputError("every array of its carry must begin with the batch axis.", "agent.core")
        return jax.tree.map(lambda like: jnp.zeros((rows, *like.shape[1:]), like.dtype), likes)

    def __call__(self, state: PyTree, x: jax.Array, is_first: jax.Array, forward: Pass) -> tuple[PyTree, jax.Array]:
        return _Looped(name="looped")(self._linen(x.shape[-1]), state, x, is_first, forward)

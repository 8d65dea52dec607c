"""Cores: memory between the network and the head. T is the length of a sequence, and B the number of sequences."""

import inspect
from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.errors import InputError, bad_value
from jaxdqn.naming import lookup
from jaxdqn.networks import foreign, kernels, layers
from jaxdqn.networks.kernels.recurrence import State, recur
from jaxdqn.networks.passes import Pass
from jaxdqn.settings import Count, Part
from jaxdqn.spec import PyTree, where


class Core(Part):
    """A Linen cell, or an NNX cell's class, can stand wherever a Core does."""

    sees_action: bool = False
    """Add the last action, one-hot, to the features that it reads."""
    sees_reward: bool = False
    """Add the last reward too, clipped and scaled as for learning, and then squashed by a logarithm."""

    def initial(self, rows: int, inputs: int) -> PyTree:
        """The state [rows, ...] with which an episode begins, for features of width `inputs`."""
        raise NotImplementedError

    def __call__(self, state: PyTree, x: jax.Array, is_first: jax.Array, forward: Pass) -> tuple[PyTree, jax.Array]:
        """The states [T, B, ...] and outputs [T, B, W] after each of the features `x` [T, B, F].

        A step that `is_first` [T, B] must start from the `initial` state. It is called inside a compact Linen module.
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
    span: Annotated[float, Field(ge=1)] = 100.0
    """At first, each unit forgets over between 1 and this many steps (Tallec and Ollivier 2018)."""

    def _keeping(self) -> jax.Array:
        """[W] the bias of a gate that keeps the state."""
        return jnp.linspace(0, 1, self.width) * jnp.log(self.span)

    def _gate_inputs(self, x: jax.Array, *biases: jax.Array) -> jax.Array:
        """[T, B, gates·W], as one product for the whole sequence."""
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
        gates = self._gate_inputs(x, zeros, self._keeping(), zeros)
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
        gates = self._gate_inputs(x, -self._keeping(), self._keeping(), zeros, zeros)
        w = _Weight((self.width, 4 * self.width), name="recurrent")()
        states = recur(_lstm_gates, w, state, gates, is_first)
        return states, states[0]


class _Looped(nn.Module):
    """Holds a cell's parameters, and applies it as a pure function."""

    @nn.compact
    def __call__(self, core: "Cell", state: PyTree, x: jax.Array, is_first: jax.Array, forward: Pass) -> Any:
        cell, initial = core.linen(x.shape[-1]), core.initial(*x.shape[1:])

        def call(cell: nn.Module, state: PyTree, x: jax.Array) -> Any:
            return foreign.call(cell, forward, state, x)

        def draw(key: jax.Array) -> PyTree:
            variables = nn.unbox(cell.init(foreign.streams(key), initial, x[0], method=call))
            if extra := sorted(variables.keys() - {"params"}):
                raise InputError(f"has state besides its parameters and its carry ({extra}).", "agent.core")
            return variables.get("params", {})

        def step(state: PyTree, now: tuple[jax.Array, ...]) -> tuple[PyTree, Any]:
            x, is_first, key = now
            state = where(is_first, initial, state)
            state, output = cell.apply({"params": params}, state, x, method=call, rngs=foreign.streams(key))
            return state, (state, output)

        params = self.variable("params", "cell", lambda: draw(self.make_rng("params"))).value
        return jax.lax.scan(step, state, (x, is_first, jax.random.split(self.make_rng("default"), len(x))))[1]


class Cell(Core, kind="custom"):
    module: Any
    """A Linen cell, an NNX cell's class taking `rngs` and perhaps `in_features`, or the name of either."""

    def linen(self, inputs: int) -> Any:
        module = lookup(self.module)
        arguments = {"in_features": inputs} if "in_features" in foreign.missing_arguments(module) else {}
        cell = foreign.as_linen(module, "agent.core", **arguments)
        if not (foreign.is_bridged(cell) or hasattr(cell, "initialize_carry")):
            raise bad_value(
                "agent.core", type(cell).__name__, "expected a cell, with `initialize_carry` as Flax's have."
            )
        return cell.clone(parent=None)

    def initial(self, rows: int, inputs: int) -> PyTree:
        """Any noise in it is the same in every episode."""
        cell, key = self.linen(inputs), jax.random.key(0)
        if foreign.is_bridged(cell):
            from flax import nnx

            inner = cell.nnx_class(*cell.args, **cell.kwargs, rngs=nnx.Rngs(key))
            takes_rngs = "rngs" in inspect.signature(inner.initialize_carry).parameters
            one = inner.initialize_carry((1, inputs), **({"rngs": nnx.Rngs(key)} if takes_rngs else {}))
        else:
            one = cell.init_with_output(key, method=lambda cell: cell.initialize_carry(key, (1, inputs)))[0]
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), one)

    def __call__(self, state: PyTree, x: jax.Array, is_first: jax.Array, forward: Pass) -> tuple[PyTree, jax.Array]:
        return _Looped(name="looped")(self, state, x, is_first, forward)

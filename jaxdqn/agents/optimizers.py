"""Builds an optax optimiser from settings, and steps it at the scheduled learning rate."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxdqn.errors import InputError, bad_value, suggest, under
from jaxdqn.networks.kernels import sum_of_squares
from jaxdqn.objects.naming import lookup
from jaxdqn.spec import PyTree


@functools.cache
def _builtin() -> list[str]:
    functions = inspect.getmembers(optax, inspect.isfunction)
    return [name for name, function in functions if "learning_rate" in inspect.signature(function).parameters]


def _is_injected(node: Any) -> bool:
    """Whether `node` is the state of `optax.inject_hyperparams`."""
    return hasattr(node, "hyperparams") and hasattr(node, "inner_state")


def _map_injected(function: Callable[..., Any], state: optax.OptState, *others: optax.OptState) -> optax.OptState:
    def visit(node: Any, *twins: Any) -> Any:
        if not _is_injected(node):
            return node
        inner = _map_injected(function, node.inner_state, *(twin.inner_state for twin in twins))
        return node._replace(hyperparams=function(*twins), inner_state=inner)

    return jax.tree.map(visit, state, *others, is_leaf=_is_injected)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optax optimiser whose learning rate follows the agent's schedule, even if the rate is kept in its state."""

    reference: Any  # an optax function's name, a function of the learning rate, or `module:name` of one
    options: dict[str, Any]
    lr: Any  # the base learning rate, which the schedule multiplies

    def _build(self, lr: Any) -> optax.GradientTransformation:
        reference = self.reference
        if isinstance(reference, optax.GradientTransformation):
            reason = "would ignore `lr`. Pass a function of the learning rate, such as `optax.adam`."
            raise bad_value("optimizer", "a built optimiser", reason)
        if isinstance(reference, str) and reference.isidentifier():
            if reference not in _builtin():
                raise bad_value("optimizer", reference, f"not an optax optimiser. {suggest(reference, _builtin())}")
            reference = getattr(optax, reference)
        with under("optimizer"):
            factory = lookup(reference)
        return factory(lr, **self.options)

    @property
    def is_elementwise(self) -> bool:
        """Whether the optimiser is known to update each entry independently, so that arrays can be concatenated."""
        is_plain = all(
            np.ndim(value) == 0 and not callable(value) and not isinstance(value, dict)
            for value in self.options.values()
        )
        return self.reference in ("adam", "adamw", "radam", "rmsprop", "sgd") and is_plain

    def init(self, params: PyTree) -> optax.OptState:
        return self._build(self.lr).init(params)

    def _adapts_rate(self, params: PyTree) -> bool:
        """Whether the learning rate initialises state that the optimiser then adapts, such as rprop's step sizes."""

        def learned_state(lr: jax.Array, params: PyTree) -> optax.OptState:
            return _map_injected(dict, self._build(lr).init(params))

        jaxpr = jax.make_jaxpr(learned_state)(1.0, params).jaxpr
        _, (needs_lr, *_) = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return needs_lr

    def update(self, grads: PyTree, state: optax.OptState, params: PyTree, rate: Any) -> tuple[PyTree, optax.OptState]:
        """The changes to `params` at the scheduled learning `rate`, and the optimiser's next state."""
        if self._adapts_rate(params):
            changes, state = _step(self._build(self.lr), grads, state, params)
            return optax.tree.scale(rate / self.lr, changes), state
        optimizer = self._build(rate)
        if any(map(_is_injected, jax.tree.leaves(state, is_leaf=_is_injected))):
            state = _map_injected(lambda fresh: fresh.hyperparams, state, optimizer.init(params))
        return _step(optimizer, grads, state, params)

    def check(self) -> None:
        """Refuses an optimiser that cannot be built, or options with which it cannot take a step."""

        def try_step(lr: jax.Array) -> None:
            optimizer, params = self._build(lr), {"kernel": jnp.zeros((2, 2))}
            # A mistyped number arrives as text. A user's optimiser may need the real parameters, so it is not tried.
            if self.reference in _builtin() and any(isinstance(value, str) for value in self.options.values()):
                _step(optimizer, params, optimizer.init(params), params)

        try:
            jax.eval_shape(try_step, 1.0)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise bad_value("optimizer_options", self.options, f"do not fit the optimiser: {error}.") from error


def clipped(grads: PyTree, max_norm: Any) -> tuple[PyTree, jax.Array]:
    """`grads` clipped to a global norm of `max_norm` (unless it is None), and their norm before clipping."""
    norm = jnp.sqrt(sum(map(sum_of_squares, jax.tree.leaves(grads))))
    return grads if max_norm is None else optax.tree.scale(max_norm / jnp.maximum(norm, max_norm), grads), norm


def _step(optimizer: optax.GradientTransformation, grads: PyTree, state: optax.OptState, params: PyTree) -> Any:
    try:
        return optimizer.update(grads, state, params)
    except TypeError as error:
        if "required keyword-only argument" not in str(error):
            raise
        reason = "needs more than gradients, as a line search does, and a TD loss changes with every batch"
        raise InputError(f"this optimiser {reason} ({error}).", "agent.optimizer") from error

"""From settings to an optax optimiser."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdqn.errors import InputError, bad_value, suggest, under
from jaxdqn.naming import lookup


@functools.cache
def _builtin() -> list[str]:
    functions = inspect.getmembers(optax, inspect.isfunction)
    return [name for name, function in functions if "learning_rate" in inspect.signature(function).parameters]


def make_optimizer(reference: Any, options: dict[str, Any], lr: Any) -> optax.GradientTransformation:
    """`reference` is an optax function's name, a function of the learning rate, or `module:name` of one."""
    if isinstance(reference, optax.GradientTransformation):
        reason = "would ignore `lr`. Pass a function of the learning rate, such as `optax.adam`."
        raise bad_value("optimizer", "a built optimiser", reason)
    if isinstance(reference, str) and reference.isidentifier():
        if reference not in _builtin():
            raise bad_value("optimizer", reference, f"not an optax optimiser. {suggest(reference, _builtin())}")
        reference = getattr(optax, reference)
    with under("optimizer"):
        factory = lookup(reference)
    return factory(lr, **options)


def check_optimizer(reference: Any, options: dict[str, Any]) -> None:
    """Refuses an optimiser that cannot be built, or options with which it cannot take a step."""

    def step(lr: jax.Array) -> None:
        optimizer, params = make_optimizer(reference, options, lr), {"kernel": jnp.zeros((2, 2))}
        # A mistyped number arrives as text. A user's own optimiser may need the real parameters, so it is not tried.
        if reference in _builtin() and any(isinstance(value, str) for value in options.values()):
            optimizer.update(params, optimizer.init(params), params)

    try:
        jax.eval_shape(step, 1.0)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise bad_value("optimizer_options", options, f"do not fit the optimiser: {error}.") from error

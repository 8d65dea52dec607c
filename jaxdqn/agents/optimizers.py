"""From settings to an optax optimiser."""

import inspect
from typing import Any

import optax

from jaxdqn.errors import bad_value, suggest, under
from jaxdqn.naming import lookup


def _builtin() -> list[str]:
    functions = inspect.getmembers(optax, inspect.isfunction)
    return [name for name, function in functions if "learning_rate" in inspect.signature(function).parameters]


def make_optimizer(reference: Any, options: dict[str, Any], lr: Any) -> optax.GradientTransformation:
    """`reference` is an optax function's name, a function of the learning rate, or `module:name` of one."""
    if isinstance(reference, optax.GradientTransformation):
        reason = "would ignore `lr`. Pass a function of the learning rate, such as `optax.adam`."
        raise bad_value("optimizer", "a built optimiser", reason)
    if isinstance(reference, str) and reference.isidentifier():
        if not inspect.isfunction(getattr(optax, reference, None)):
            raise bad_value("optimizer", reference, f"not in optax. {suggest(reference, _builtin())}")
        reference = getattr(optax, reference)
    with under("optimizer"):
        factory = lookup(reference)
    try:
        inspect.signature(factory).bind(lr, **options)
    except TypeError as error:
        raise bad_value("optimizer_options", options, f"do not fit the optimiser: {error}.") from None
    return factory(lr, **options)

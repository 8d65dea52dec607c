"""Learning is in 32 bits, whatever `jax_enable_x64` says. Only a user's own environment sees that setting."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


def narrow_type(dtype: Any) -> str:
    return np.dtype(dtype).name.replace("64", "32")


def narrowed(tree: Any) -> Any:
    def narrow(x: Any) -> Any:
        is_wide = getattr(x, "dtype", None) in (np.float64, np.int64, np.uint64)
        return x.astype(narrow_type(x.dtype)) if is_wide else x

    return jax.tree.map(narrow, tree) if jax.enable_x64.value else tree


def in_32_bits(function: Callable[P, R]) -> Callable[P, R]:
    """Wraps `function` to be traced with 64-bit types switched off. 64-bit arguments are cast to 32 bits."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        if not jax.enable_x64.value:
            return function(*arguments, **options)
        arguments, options = narrowed((arguments, options))
        with jax.enable_x64(False):
            return function(*arguments, **options)

    return wrapper

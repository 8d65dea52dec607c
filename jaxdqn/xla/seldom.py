"""Runs costly bookkeeping on only some of a loop's ticks."""

from collections.abc import Callable
from typing import Any

import jax

EARLY_TICKS = 64
PERIOD = 17  # a prime, so that it seldom keeps time with episodes


def is_due(tick: Any, ticks_a_call: int = 1) -> Any:
    """True at each of the first ticks, and at one call in every period after them."""
    return ticks_a_call >= PERIOD or (tick < EARLY_TICKS) | (tick % PERIOD < ticks_a_call)


def updated_if(is_due: Any, update: Callable[[jax.Array], jax.Array], table: jax.Array) -> jax.Array:
    """`update(table)` or `table`. Runs under `vmap` share their tick, so this stays a branch there.

    The state is one array, since a GPU launches a copy for each array that a branch returns.
    """
    return update(table) if is_due is True else jax.lax.cond(is_due, update, lambda same: same, table)

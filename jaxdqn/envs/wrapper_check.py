"""Refuses a wrapper whose output depends on earlier episodes, such as one that normalises observations.

Evaluation and saved policies would not have what such a wrapper learned in training.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdqn.errors import InputError


def learns_statistics(wrapper: str) -> InputError:
    return InputError(
        f"is wrapped in {wrapper}, which learns from earlier episodes. Evaluation and saved policies would not have "
        "what it learned. Leave it out: agent.normalize_obs and agent.reward_scale scale observations and rewards.",
        "id",
    )


def _are_alike(first: list[Any], second: list[Any]) -> bool:
    def alike(a: np.ndarray, b: np.ndarray) -> bool:
        return np.allclose(a, b, equal_nan=True) if a.dtype.kind == "f" and a.shape == b.shape else np.array_equal(a, b)

    return len(first) == len(second) and all(map(alike, map(np.asarray, first), map(np.asarray, second)))


def check_wrapper(name: str, last_episode: Callable[[int], Any]) -> None:
    """Raises if the wrapper's output in one episode depends on the episodes before it.

    `last_episode(past)` runs the wrapper on a scripted environment, and returns its last observations and rewards, or
    None if it cannot run. `past`, 0 or 1, selects the early episodes. The late episodes are the same for both.
    """
    first, other, again = (jax.tree.leaves(last_episode(past)) for past in (0, 1, 0))
    repeats_itself = _are_alike(first, again)  # if not, the wrapper is random and the test shows nothing
    if first and other and repeats_itself and not _are_alike(first, other):
        raise learns_statistics(name)

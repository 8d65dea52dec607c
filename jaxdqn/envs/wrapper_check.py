"""Refuses a wrapper whose output depends on earlier episodes, as that of one which normalises observations does.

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
    """`last_episode(past)` plays the wrapper over a scripted environment, and gives its last observations and rewards.

    The early episodes of the script differ for a `past` of 0 and of 1, and the late ones are the same. It gives None
    if the wrapper cannot be played so.
    """
    first, other, again = (jax.tree.leaves(last_episode(past)) for past in (0, 1, 0))
    repeats_itself = _are_alike(first, again)  # if not, it adds noise, and nothing can be told
    if first and other and repeats_itself and not _are_alike(first, other):
        raise learns_statistics(name)

"""Averages the metrics that a loss reports into columns of metrics.csv."""

from typing import Any

import jax.numpy as jnp

from jaxdqn.errors import InputError, bad_value
from jaxdqn.spec import Metrics

_IDENTITY = ("run", "seed", "name", "steps", "step", "updates")
_BUILT_IN = ("episodes", "episode_return", "episode_length", "loss", "grad_norm", "lr", "epsilon", "temperature")
_VALUES = {"q_mean", "td_error"}  # reported in the environment's reward units


def name_is_taken(name: str) -> InputError:
    return bad_value("agent.loss", name, "this metric's name is taken by a built-in column. Rename it.")


def averaged(metrics: Metrics, reward_scale: Any) -> Metrics:
    for name in metrics:
        if name in (*_IDENTITY, *_BUILT_IN) or name.startswith(("eval_", "eval/", "env/", "agent.", "env.")):
            raise name_is_taken(name)
    means = {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}
    for name in sorted(means.keys() & _VALUES):
        means[name] /= reward_scale
    return means

"""Decides whether `binary_observations` holds for a wrapper that only forwards the flag, through `__getattr__`.

The wrapper is traced and not tried, since it may change an observation only rarely, as one that drops readings does.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var

from jaxdqn.envs.device.game import copy_chain
from jaxdqn.envs.suites.gymnax_wrappers import inner
from jaxdqn.spec import PyTree

WITH_RESETS, WITHOUT_RESETS = ("reset", "step"), ("reset_env", "step_env")
"""gymnax's two pairs of methods. Each method returns the observation first."""

_FLAG = "binary_observations"
_MOVES = ("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "reshape", "slice", "squeeze", "transpose")
"""The primitives that only move entries, or change their type."""


def is_inherited(env: Any) -> bool:
    return hasattr(env, _FLAG) and inspect.getattr_static(env, _FLAG, None) is None


def _marking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an environment's method, so that its observation can be found in a trace."""

    def marked(*arguments: Any, **options: Any) -> tuple[Any, ...]:
        with jax.disable_jit(False):
            obs, *rest = method(*arguments, **options)
        return jax.tree.map(lambda x: checkpoint_name(jnp.asarray(x), _FLAG), obs), *rest

    return marked


def _returns_only_marked(jaxpr: Any) -> bool:
    marked: set[Var] = set()

    def are_marked(atoms: list[Any]) -> bool:
        return all(isinstance(atom, Var) and atom in marked for atom in atoms)

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        is_mark = name == "name" and equation.params["name"] == _FLAG
        is_move = name in _MOVES and are_marked(equation.invars)
        is_choice = name == "select_n" and are_marked(equation.invars[1:])
        if is_mark or is_move or is_choice:
            marked.update(equation.outvars)
    return are_marked(jaxpr.outvars)


def is_passed_on(env: Any, params: Any, action: Any, methods: tuple[str, str]) -> bool:
    """Whether each entry that the wrapper's `methods` observe is an entry from the layer that declares the flag."""
    wrapper = declarer = copy_chain(env)
    while is_inherited(declarer):
        declarer = inner(declarer)
    if declarer is None:
        return False
    for name in (*WITH_RESETS, *WITHOUT_RESETS):
        if hasattr(declarer, name):
            vars(declarer)[name] = _marking(getattr(declarer, name))
    reset, step = (getattr(wrapper, name) for name in methods)

    def observations(key: jax.Array, action: Any) -> PyTree:
        with jax.disable_jit():  # writes the wrappers' calls and scans out in one flat trace
            first, state = reset(key, params)
            return first, step(jax.random.clone(key), state, action, params)[0]

    return _returns_only_marked(jax.make_jaxpr(observations)(jax.random.key(0), action).jaxpr)

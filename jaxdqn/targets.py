"""How the target network follows the online one."""

from typing import Annotated

import jax
import optax
from pydantic import Field

from jaxdqn.settings import AUTOMATIC, TRACED, ByWidth, Count, Part
from jaxdqn.settings.width import unless_written
from jaxdqn.spec import PyTree
from jaxdqn.spec.trees import where

USUAL_PERIOD = 100


class Target(Part):
    """How the target network follows the online one."""

    def __call__(self, online: PyTree, target: PyTree, updates: jax.Array) -> PyTree:
        """The target parameters after gradient update number `updates`, counted from 1."""
        raise NotImplementedError


class HardSync(Target, kind="hard"):
    every_updates: Annotated[ByWidth[Count], TRACED] = AUTOMATIC
    """Copy the online network after this many gradient updates: 100, or fewer in a wide run with few updates."""

    def __call__(self, online: PyTree, target: PyTree, updates: jax.Array) -> PyTree:
        return where(updates % unless_written(self.every_updates, USUAL_PERIOD) == 0, online, target)


class Polyak(Target, kind="polyak"):
    tau: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The share of the online network mixed in after each gradient update."""

    def __call__(self, online: PyTree, target: PyTree, updates: jax.Array) -> PyTree:
        return optax.incremental_update(online, target, self.tau)

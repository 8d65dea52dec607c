"""The types that agents and environments exchange."""

from jaxdqn.spec.observations import ACTION_MASK, GRID_SIDE, SCREEN_SIDE, Leaf, Spec
from jaxdqn.spec.transitions import Batch, Transition
from jaxdqn.spec.trees import Metrics, PyTree

__all__ = ["ACTION_MASK", "Batch", "GRID_SIDE", "Leaf", "Metrics", "PyTree", "SCREEN_SIDE", "Spec", "Transition"]

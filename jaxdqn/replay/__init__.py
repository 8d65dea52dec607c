"""Replay: a ring over [time, environment], with pure `init`, `add` and `sample`."""

from jaxdqn.replay.prioritized import Prioritized
from jaxdqn.replay.ring import Replay, ReplayState, Uniform

__all__ = ["Prioritized", "Replay", "ReplayState", "Uniform"]

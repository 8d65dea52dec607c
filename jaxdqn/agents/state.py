"""An agent's state. A checkpoint names its arrays after these fields."""

from typing import Any, NamedTuple

import jax
import optax

from jaxdqn.agents.extents import Evidence
from jaxdqn.networks.qfunction import Weights
from jaxdqn.spec import PyTree

NO_MEMBER = -1


class Draws(NamedTuple):
    """An ensemble's."""

    member: jax.Array  # [N] that acts in each episode, or NO_MEMBER before its first step
    mask_key: jax.Array


class AgentState(NamedTuple):
    """All that an agent keeps."""

    online: Weights  # the network being trained: its `params`, and any running statistics
    optimizer: optax.OptState  # optax's
    target: PyTree  # parameters, or None
    memory: Any  # replay, or a rollout
    carry: PyTree = ()  # [N, ...] what acting remembers of each episode
    target_state: dict[str, PyTree] = {}  # the target network's running statistics
    evidence: Evidence | None = None  # of the extent of returns, where that is needed
    draws: Draws | None = None
    extra: PyTree = None  # for a subclass's own use

    @property
    def target_weights(self) -> Weights:
        return self.online._replace(params=self.target, state=self.target_state)

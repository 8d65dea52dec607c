"""An agent's state. A checkpoint names its arrays after these fields."""

from typing import Any, NamedTuple

import optax

from jaxdqn.networks.qfunction import Weights
from jaxdqn.spec import PyTree

PARTS = "parts"
"""The key in `online.params` that holds the parts' parameters, keyed by part name."""


class AgentState(NamedTuple):
    """All that an agent keeps."""

    online: Weights  # the network being trained: its `params`, and any running statistics
    optimizer: optax.OptState  # the state of the optax optimiser
    target: PyTree  # the target network's parameters, or None
    memory: Any  # replay, or a rollout
    carry: PyTree = ()  # [N, ...] what a core remembers of each episode
    target_state: dict[str, PyTree] = {}  # the target network's running statistics
    parts: dict[str, PyTree] = {}  # the state of each part that has hooks, by its name
    extra: PyTree = None  # free for a subclass to use

    @property
    def target_weights(self) -> Weights:
        return self.online._replace(params=self.target, state=self.target_state)


def without_parts(weights: Weights) -> Weights:
    """`weights` without the parts' own parameters, which a policy does not need."""
    return weights._replace(params={name: tree for name, tree in weights.params.items() if name != PARTS})

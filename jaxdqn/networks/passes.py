"""The role of a forward pass, and how it sets the mode of layers with state or noise.

Only the pass that is differentiated, `nets.online`, uses its batch's statistics and dropout. Acting, targets and
evaluation use running statistics, so that no row's value depends on the other rows.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import flax.linen as nn

from jaxdqn.networks.layers import BatchRenorm

Role = Literal["act", "online", "target", "eval"]

_SWITCHES = {nn.BatchNorm: "use_running_average", BatchRenorm: "use_running_average", nn.Dropout: "deterministic"}


class Pass(NamedTuple):
    """The context of one forward pass: its role, its key, and what a head needs to know."""

    network: Any  # the agent's `Network`, whose `dense` and `activate` a head builds its layers with
    num_actions: int
    reward_scale: Any
    role: Role
    key: Any  # None in evaluation, which draws no random numbers
    extent: Any = None  # [2] the extent of the returns, if the reward scale or a support is automatic
    tails: Any = None  # the `Tails` of a robust scale
    notes: list[Any] | None = None  # where a head reports its output layers to `QFunction.output_layers`

    @property
    def is_learning(self) -> bool:
        return self.role == "online"

    def arguments_for(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The keyword arguments that describe this pass, such as `train`, and that `function` accepts."""
        offered: dict[str, Any] = {"forward": self}
        offered |= dict.fromkeys(("train", "training", "is_training"), self.is_learning)
        offered |= dict.fromkeys(("deterministic", "use_running_average"), not self.is_learning)
        return {name: offered[name] for name in inspect.signature(function).parameters if name in offered}

    def switching_layers(self) -> AbstractContextManager[None]:
        """A context that sets the mode of BatchNorm and Dropout. While learning, a layer's explicit mode is kept."""

        def switch(call: Any, arguments: tuple[Any, ...], options: dict[str, Any], context: Any) -> Any:
            layer = context.module
            name = next((name for kind, name in _SWITCHES.items() if isinstance(layer, kind)), None)
            if name is None or context.method_name != "__call__":
                return call(*arguments, **options)
            bound = inspect.signature(layer.__call__).bind(*arguments, **options)
            asked = bound.arguments.get(name)
            if not self.is_learning or (asked is None and getattr(layer, name) is None):
                object.__setattr__(layer, name, not self.is_learning)  # Flax copies a layer for each pass
                bound.arguments |= {} if asked is None else {name: None}
            return call(*bound.args, **bound.kwargs)

        return nn.intercept_methods(switch)

"""The settings that define a policy. With the environment's `Spec`, they decide what its weights mean."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from jaxdqn.agents.ensembles import Ensemble
from jaxdqn.errors import InputError, under
from jaxdqn.networks import units
from jaxdqn.networks.cores import Core, NoCore
from jaxdqn.networks.heads import Head, OnSupport, Scalar
from jaxdqn.networks.qfunction import QFunction
from jaxdqn.networks.recurrent import Recurrent
from jaxdqn.networks.torsos import Network, default_network
from jaxdqn.objects.dotted import flatten
from jaxdqn.objects.naming import is_reference
from jaxdqn.settings import (
    ACCURACY_ONLY,
    AUTO,
    AUTOMATIC,
    TRAINING_ONLY,
    Auto,
    OrAuto,
    Part,
    Positive,
    fields,
    settle,
    to_table,
    walk,
)
from jaxdqn.spec import Spec


def _differ(old: Any, new: Any) -> bool:
    are_numbers = isinstance(old, float) and isinstance(new, float)
    return not math.isclose(old, new, rel_tol=1e-6) if are_numbers else old != new


class Model(Part):
    """The settings of an agent that make up its Q-function. A saved policy holds all of them."""

    network: Network | Auto = AUTO
    """The torso. By default an MLP for vectors, one convolution for small grids, the Nature CNN for screens."""
    core: Core = NoCore()
    """A recurrent layer between the network and the head."""
    head: Head = Scalar()
    """What the network predicts."""
    ensemble: Ensemble = Ensemble()
    """Several heads, for deep exploration."""
    reward_scale: OrAuto[Positive] = AUTOMATIC
    """Multiplies rewards for learning. `auto` [follows the returns](agents.md#the-unit-of-reward) instead."""
    advantage_scale: OrAuto[Annotated[float, Field(gt=0, le=1)]] = AUTOMATIC
    """Under the robust scale, a factor on the [gaps between](agents.md#small-gaps) a scalar head's outputs."""
    reward_clip: Annotated[Positive | None, TRAINING_ONLY] = None
    """Clips rewards to ± this for learning, before scaling. Reported returns are not clipped."""

    @property
    def has_core(self) -> bool:
        return not isinstance(self.core, NoCore)

    def q_function(self, spec: Spec) -> QFunction:
        assert isinstance(self.network, Network), "call resolve() first"
        shared = spec, self.network, self.head, self.reward_scale
        one = Recurrent(*shared, core=self.core, reward_clip=self.reward_clip) if self.has_core else QFunction(*shared)
        return self.ensemble.q_function(dataclasses.replace(one, advantage_scale=self.advantage_scale))

    def _with_network_and_scale(self, spec: Spec, gamma: float) -> Self:
        """Resolves an automatic network. Fixes the reward scale and support if the head cannot adapt to returns."""
        with under("network"):
            model = self.replace(network=settle(self.network, default_network(spec)))
        if model._head_follows_returns(spec):
            return model
        with under("head"):
            head = self.head.with_fixed_ends(gamma) if isinstance(self.head, OnSupport) else self.head
        return model.replace(head=head, reward_scale=units.fixed_scale(self.reward_scale))

    def _head_follows_returns(self, spec: Spec) -> bool:
        if self.head.has_free_unit is not None:
            return self.head.has_free_unit
        try:
            return Model.q_function(self, spec).output_layers() is not None
        except (TypeError, InputError):  # the head computes with an end of its support that is still "auto"
            return False

    @property
    def _has_own_q_function(self) -> bool:
        return type(self).q_function is not Model.q_function

    def definition(self) -> dict[str, Any]:
        """The settings to save with a policy: the model's, or all the agent's if it overrides `q_function`."""
        return to_table(self if self._has_own_q_function else self._model_settings())

    def _model_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in fields(Model)}

    def modules(self) -> dict[str, Any]:
        """The user's Flax modules, or their names, keyed by the setting that holds each."""
        return {name: part.module for name, part in self._model_settings().items() if hasattr(part, "module")}

    def runs_users_code(self) -> bool:
        """Whether the Q-function runs any of the user's code."""
        classes = [type(part) for part in self._model_settings().values() if isinstance(part, Part)]
        are_ours = all(cls.__module__.startswith("jaxdqn.") for cls in classes)
        return self._has_own_q_function or bool(self.modules()) or not are_ours

    def differences(self, saved: Mapping[str, Any], only_in_accuracy: bool = False) -> dict[str, tuple[Any, Any]]:
        """Maps dotted keys to `(saved value, current value)`, for each difference that changes what weights mean.

        The names of the user's code are not compared: it may have moved, and a probe shows whether it has changed.
        """
        markers = {key: field.types for key, field, _ in walk(self)}
        old, new = flatten(saved), flatten(to_table(self._model_settings()))
        return {
            key: (old[key], value)
            for key, value in new.items()
            if key in old
            and _differ(old[key], value)
            and not (is_reference(old[key]) or is_reference(value) or TRAINING_ONLY in markers.get(key, ()))
            and (ACCURACY_ONLY in markers.get(key, ())) == only_in_accuracy
        }

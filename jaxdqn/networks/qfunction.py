"""A torso and a head, joined into one function of raw observations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxdqn.errors import InputError
from jaxdqn.networks import foreign, inputs, tails, units
from jaxdqn.networks.heads import BuiltInOutput, Head
from jaxdqn.networks.kernels import over_actions
from jaxdqn.networks.layers import BatchRenorm, Watched
from jaxdqn.networks.passes import Pass, Role
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.torsos import Network
from jaxdqn.spec import PyTree, Spec
from jaxdqn.xla.gpu_support import check_compiler
from jaxdqn.xla.precision import in_32_bits


class Weights(NamedTuple):
    """All that a policy has learned."""

    params: PyTree
    stats: inputs.Stats
    state: dict[str, PyTree] = {}  # Flax's other collections, such as "batch_stats"
    extent: Any = None  # [2] the extent of the returns, if the reward scale or a support is automatic. See `units`
    prior: dict[str, PyTree] = {}  # the "params" and any "state" of an ensemble's untrained priors
    tails: Any = None  # the `Tails` of a robust scale

    def are_finite(self, xp: Any = np) -> Any:
        """Whether the parameters are finite, and no statistic is NaN. Inside a trace, pass `jax.numpy` as `xp`."""
        statistics = jax.tree.leaves(self._replace(params=None))
        flags = [*map(xp.isfinite, jax.tree.leaves(self.params)), *(x == x for x in statistics)]
        return xp.concatenate([xp.ravel(x) for x in flags]).all()


class Scope(nn.Module):
    """Calls a part inside a compact Linen module, so that the part can create layers."""

    @nn.compact
    def __call__(self, part: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return part(*arguments, **options)


@dataclasses.dataclass(frozen=True)
class QFunction:
    """Maps weights and raw observations to a `Prediction`.

    To act, `start` a carry, and then alternate `step` and `after`. Without a core, the carry is empty.
    """

    spec: Spec
    network: Network
    head: Head
    reward_scale: Any = 1.0  # or "auto"
    advantage_scale: Any = dataclasses.field(default=1.0, kw_only=True)  # only for weights that have `tails`

    def __post_init__(self) -> None:
        check_compiler()  # checked here, since training, saved policies and users' loops all go through this class

    @property
    def scale(self) -> Any:
        """The fixed reward scale: predicted values are the environment's returns times this factor."""
        return units.fixed_scale(self.reward_scale)

    @property
    def single(self) -> "QFunction":
        """The Q-function of one member of an ensemble, or `self` if this is not an ensemble."""
        return self

    @property
    def _has_unit(self) -> bool:
        return units.is_automatic(self.reward_scale)

    def _pass(self, weights: Weights, role: Role, key: jax.Array | None) -> Pass:
        return Pass(self.network, self.spec.num_actions, self.scale, role, key, weights.extent, weights.tails)

    def _features(self, forward: Pass, x: PyTree) -> jax.Array:
        if self.network.batch_renorm:
            x = Scope(name="inputs")(jax.tree.map, lambda leaf: BatchRenorm()(leaf), x)
        features = Scope(name="torso")(self.network, x, **forward.arguments_for(self.network))
        rows = len(jax.tree.leaves(x)[0])
        chex.assert_shape(features, (rows, None), custom_message="a network must return features [batch, F]")
        return features

    def _values(self, forward: Pass, features: jax.Array) -> Prediction:
        values, shape = Scope(name="head")(self.head, features, forward), (len(features), self.spec.num_actions)
        chex.assert_shape(values.q, shape, custom_message="a head must return q [batch, actions]")
        if forward.notes is not None:
            forward.notes.append(values)
        unit = units.unit_of(forward.extent) if self._has_unit and forward.extent is not None else None
        has_fixed_support = values.logits is not None and not self.head.has_automatic_support
        if unit is None or forward.tails is None or has_fixed_support:
            return values.as_values(unit, self.head.value_rescaling)
        return values.with_tails(unit, self.head.value_rescaling, functools.partial(self._expanded, forward))

    def _expanded(self, forward: Pass, outputs: jax.Array) -> jax.Array:
        """The values, in units, of a scalar head's `outputs` [B, A] or of a quantile head's [B, A, M]."""
        known = forward.tails
        if outputs.ndim == 2:
            # Outliers make large gaps between actions, which the outputs must be free to reach.
            scale = jnp.where(known.are_far[0] | known.are_far[1], 1, self.advantage_scale)
            outputs += (scale - 1) * (outputs - over_actions(outputs)[:, None] / self.spec.num_actions)
        if forward.is_learning:
            is_squared = self.head.loss_degree == 2 and not self.head.value_rescaling
            return tails.expanded_for_learning(outputs, is_squared, known.error_limit)
        return tails.expanded(outputs)

    def _forward(self, forward: Pass, x: PyTree) -> Prediction:
        return self._values(forward, self._features(forward, x))

    def _apply(
        self, weights: Weights, forward: Pass, part: Callable[..., Any], *arguments: Any, also: tuple[str, ...] = ()
    ) -> tuple[Any, Any]:
        """Runs `part` with `weights`. Returns its result, and the updated state plus the collections in `also`."""
        variables, keys = {"params": weights.params, **weights.state}, foreign.streams(forward.key)
        with forward.switching_layers():
            return Scope().apply(variables, part, forward, *arguments, rngs=keys, mutable=[*weights.state, *also])

    def _masked(self, values: Prediction, obs: PyTree) -> Prediction:
        mask = self.spec.legal(obs)
        return values if mask is None else values._replace(mask=mask)

    @in_32_bits
    def init(self, key: jax.Array) -> Weights:
        """Fresh weights. They have no input statistics, so inputs are not normalised."""
        return self._init(key)

    @in_32_bits
    def output_layers(self) -> list[tuple[str, ...]] | None:
        """The paths in `params` of the head's last layers, or None unless its values are a built-in head's."""
        notes: list[Any] = []
        jax.eval_shape(lambda: self.single._init(jax.random.key(0), notes))
        outputs = (note for note in notes if isinstance(note, BuiltInOutput))
        return next((output.layers for output in outputs if output.is_unchanged_in(notes[-1])), None)

    def _init(self, key: jax.Array, notes: list[Any] | None = None) -> Weights:
        extent = jnp.zeros(2) if self._has_unit or self.head.has_automatic_support else None
        x = inputs.scale(self.spec, {}, self.spec.zeros(1))
        forward = self._pass(Weights({}, {}, extent=extent), "eval", None)._replace(notes=notes)
        with forward.switching_layers():
            state = dict(nn.unbox(Scope().init(foreign.streams(key), self._forward, forward, x)))
        return Weights(state.pop("params"), {}, state, extent)

    @in_32_bits
    def __call__(self, weights: Weights, obs: PyTree, role: Role = "eval", key: jax.Array | None = None) -> Prediction:
        """The values of raw observations [B, ...]."""
        x = inputs.scale(self.spec, weights.stats, obs)
        return self._masked(self._apply(weights, self._pass(weights, role, key), self._forward, x)[0], obs)

    def _run_stateful_layers(self, forward: Pass, x: PyTree) -> Any:
        return self._forward(forward, x)

    def updated_state(self, weights: Weights, obs: PyTree, key: jax.Array) -> dict[str, PyTree]:
        """The running statistics, after a learning pass over `obs` [B, ...]."""
        x = inputs.scale(self.spec, weights.stats, obs)
        state = dict(
            nn.unbox(self._apply(weights, self._pass(weights, "online", key), self._run_stateful_layers, x)[1])
        )
        if len(jax.tree.leaves(state)) != len(jax.tree.leaves(weights.state)):
            raise InputError(
                f"has state that grows with every call ({sorted(state)}), as `sow`'s does.", "agent.network"
            )
        return state

    @in_32_bits
    def features(self, weights: Weights, obs: PyTree) -> jax.Array:
        """The network's features [B, F] for raw observations [B, ...]."""
        x = inputs.scale(self.spec, weights.stats, obs)
        return self._apply(weights, self._pass(weights, "eval", None), self._features, x)[0]

    def activations(self, weights: Weights, obs: PyTree) -> list[jax.Array]:
        """The activations [B, ..., units] of each layer of the network. A user's Flax module gives only features."""
        x, forward = inputs.scale(self.spec, weights.stats, obs), self._pass(weights, "eval", None)
        features, sown = self._apply(weights, forward, self._features, x, also=("intermediates",))
        layers = traverse_util.flatten_dict(sown.get("intermediates", {}))
        return [x for path, (x, *_) in layers.items() if path[-1] == Watched.NAME] or [features]

    def start(self, rows: int) -> PyTree:
        """The carry of `rows` episodes that are about to begin."""
        return ()

    def step(
        self, weights: Weights, carry: PyTree, obs: PyTree, role: Role = "eval", key: jax.Array | None = None
    ) -> tuple[PyTree, Prediction]:
        """Reads `obs` [B, ...], and returns the next carry and the prediction."""
        return carry, self(weights, obs, role, key)

    def after(self, carry: PyTree, action: jax.Array, reward: jax.Array, done: jax.Array) -> PyTree:
        """Records a step's action, raw reward and done flag, each [B], and returns the next carry."""
        return carry

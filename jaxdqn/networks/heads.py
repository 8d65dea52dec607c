"""Heads: from features to Q-values or to return distributions. M is the number of atoms or quantiles."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.errors import bad_value
from jaxdqn.networks import tails, units
from jaxdqn.networks.kernels import dot, fence, over_actions
from jaxdqn.networks.passes import Pass
from jaxdqn.networks.predictions import Prediction
from jaxdqn.settings import ACCURACY_ONLY, AUTOMATIC, TRAINING_ONLY, Count, OrAuto, Part, Positive, Widths


class NoisyDense(nn.Module):
    """A linear layer with factorised Gaussian noise (Fortunato et al. 2018, §3)."""

    width: int
    sigma: Any

    @nn.compact
    def __call__(self, x: jax.Array, key: jax.Array | None, per_row: bool) -> jax.Array:
        inputs = x.shape[-1]
        bound = inputs**-0.5

        def pair(name: str, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
            mean = self.param(name, lambda key: jax.random.uniform(key, shape, minval=-bound, maxval=bound))
            return mean, self.param(f"{name}_sigma", lambda _: jnp.full(shape, self.sigma * bound, jnp.float32))

        (w, w_sigma), (b, b_sigma) = pair("kernel", (inputs, self.width)), pair("bias", (self.width,))
        x = x.astype(jnp.float32)
        if key is None:
            return dot(x, w) + b
        noise = jax.random.normal(key, (inputs + (len(x) if per_row else 1) * self.width,))
        noise = jnp.sign(noise) * jnp.sqrt(jnp.abs(noise))
        before, after = noise[:inputs], noise[inputs:]
        if per_row:  # each environment explores on its own
            after = after.reshape(len(x), *[1] * (x.ndim - 2), self.width)
            return dot(x, w) + b + (dot(x * before, w_sigma) + b_sigma) * after
        return dot(x, w + w_sigma * jnp.outer(before, after)) + b + b_sigma * after


class Head(Part):
    """The base of heads, which map features to a `Prediction`."""

    # Multiplying rewards by c multiplies the head's default loss and priority by c to these powers.
    loss_degree: ClassVar[int] = 2
    priority_degree: ClassVar[int] = 1

    hidden: Widths = ()
    """The widths of layers between the network and the output. A dueling head has them in each stream."""
    dueling: bool = False
    """Separate value and advantage streams (Wang et al. 2016, eq. 9)."""
    noisy: bool = False
    """Make the head's layers noisy. The noise is off in evaluation."""
    noise_sigma: Annotated[Positive, TRAINING_ONLY] = 0.5
    """σ₀, the initial scale of that noise."""
    value_rescaling: bool = False
    """Compare signed square roots of the values, as R2D2 does. Q-values are reported without it."""

    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        """The prediction for features [B, F]. This runs inside a compact Linen module."""
        raise NotImplementedError

    @property
    def has_free_unit(self) -> bool | None:
        """Whether the head's values, or its support, may be in a unit that follows the returns.

        None allows that only if the head returns a built-in head's values unchanged. Override this to decide yourself.
        """
        return True if type(self) in (Scalar, Categorical, HLGauss, Quantile, Implicit) else None

    @property
    def has_automatic_support(self) -> bool:
        return False

    def outputs(self, features: jax.Array, forward: Pass, per_action: int) -> jax.Array:
        """Applies the hidden and output layers to features [..., F], and returns [..., A, per_action]."""

        def layer(x: jax.Array, width: int, depth: int, stream_index: int) -> jax.Array:
            is_output = depth == len(self.hidden)
            if self.noisy:
                key = None if forward.key is None else jax.random.fold_in(forward.key, 1 + 2 * depth + stream_index)
                module: nn.Module = NoisyDense(width, self.noise_sigma)
                x = module(x, key, per_row=forward.role == "act")
            elif is_output:
                module = forward.network.output_layer(width)
                x = module(x)
            else:
                x = forward.network.dense(x, width)
            if is_output and forward.notes is not None:
                forward.notes.append(module.path)
            return x if is_output else forward.network.activate(x)

        def stream(index: int, count: int) -> jax.Array:
            x = features
            for depth, width in enumerate((*self.hidden, count * per_action)):
                x = layer(x, width, depth, index)
            x = fence(x) if per_action > 1 else x
            return x.reshape(*x.shape[:-1], count, per_action)

        advantage = stream(0, forward.num_actions)
        if not self.dueling:
            return advantage
        rows = advantage.reshape(-1, forward.num_actions, per_action)
        mean = over_actions(rows).reshape(*advantage.shape[:-2], 1, per_action) / forward.num_actions
        return advantage + (stream(1, 1) - mean)


class BuiltInOutput(NamedTuple):
    """A prediction of a built-in head, and the paths in `params` of the layers that it was read from."""

    values: Prediction
    layers: list[tuple[str, ...]]

    def is_unchanged_in(self, final: Prediction) -> bool:
        return all(getattr(final, name) is getattr(self.values, name) for name in ("q", "logits", "quantiles"))


def _notes_output(call: Callable[[Any, jax.Array, Pass], Prediction]) -> Any:
    """Makes a built-in head's `__call__` add its `BuiltInOutput` to `forward.notes`."""

    @functools.wraps(call)
    def noting(head: Head, features: jax.Array, forward: Pass) -> Prediction:
        layers: list[tuple[str, ...]] = []
        values = call(head, features, forward._replace(notes=layers))
        if forward.notes is not None and type(head).outputs is Head.outputs:
            forward.notes.append(BuiltInOutput(values, layers))
        return values

    return noting


class Scalar(Head, kind="scalar"):
    """One expected value for each action."""

    @_notes_output
    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        return Prediction(self.outputs(features, forward, 1)[..., 0])


class OnSupport(Head):
    """The base of heads that predict probabilities over a support of evenly spaced returns."""

    loss_degree = 0

    atoms: Annotated[int, Field(ge=2, lt=2**31)] = 51
    """The size of the support."""
    v_min: OrAuto[float] = AUTOMATIC
    """The lowest return, in the environment's reward units. By default it follows the returns."""
    v_max: OrAuto[float] = AUTOMATIC
    """The highest return, in the environment's reward units. By default it follows the returns."""

    def with_fixed_ends(self, gamma: float) -> Self:
        """A copy with automatic ends set to ±1 / (1 - γ), which bounds returns of rewards within ±1."""
        automatic = {name: sign for name, sign in (("v_min", -1), ("v_max", 1)) if isinstance(getattr(self, name), str)}
        if automatic and isinstance(gamma, float) and gamma == 1:
            raise bad_value(next(iter(automatic)), "auto", "has no bound when gamma is 1. Give a number.")
        return self.update({name: sign / (1 - gamma) for name, sign in automatic.items()})

    def resolve(self, horizon: int) -> Self:
        if isinstance(self.v_min, float) and isinstance(self.v_max, float) and self.v_min >= self.v_max:
            raise bad_value("v_min", self.v_min, f"must be below v_max, which is {self.v_max}.")
        return super().resolve(horizon)

    @property
    def has_automatic_support(self) -> bool:
        return isinstance(self.v_min, str) or isinstance(self.v_max, str)

    def ends(self, forward: Pass, spare: float = 0.0) -> tuple[Any, Any]:
        """The support's (low, high), in the environment's reward units.

        An automatic end lies beyond the returns by the fraction `spare` of their range.
        """
        low, high = self.v_min, self.v_max
        if not self.has_automatic_support:
            return low, high
        reach = units.reach(forward.extent) / forward.reward_scale
        if forward.tails is None:
            below, above = reach + spare * reach.sum()
        else:
            unit = units.unit_of(forward.extent)
            outputs = tails.compressed(jnp.maximum(reach, forward.tails.extent) / unit)
            below, above = unit * tails.expanded(outputs + spare * outputs.sum())
        if isinstance(low, str):
            low = -below if isinstance(high, str) else jnp.minimum(high, 0) - below
        return low, jnp.maximum(low, 0) + above if isinstance(high, str) else high

    def support(self, forward: Pass) -> jax.Array:
        """The support [M], in the environment's reward units."""
        raise NotImplementedError

    @_notes_output
    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        logits = self.outputs(features, forward, self.atoms)
        support = self.support(forward) * forward.reward_scale
        return Prediction(jnp.sum(jax.nn.softmax(logits) * support, axis=-1), logits=logits, support=support)


class Categorical(OnSupport, kind="c51"):
    """The distribution of returns (Bellemare et al. 2017)."""

    priority_degree = 0

    def support(self, forward: Pass) -> jax.Array:
        low, high = self.ends(forward)
        return jnp.linspace(jnp.asarray(low), jnp.asarray(high), self.atoms)


class HLGauss(OnSupport, kind="hl_gauss"):
    """A histogram trained towards a scalar target (Farebrother et al. 2024). `v_min` and `v_max` are its edges."""

    def support(self, forward: Pass) -> jax.Array:
        # Three spare bins at each end hold the tail of a target at the extent.
        low, high = self.ends(forward, spare=3 / max(self.atoms - 6, 1))
        if forward.tails is None or not self.has_automatic_support:
            return self._centres(low, high)
        unit = units.unit_of(forward.extent)
        return unit * tails.expanded(self._centres(tails.compressed(low / unit), tails.compressed(high / unit)))

    def _centres(self, low: Any, high: Any) -> jax.Array:
        return low + (high - low) * (jnp.arange(self.atoms) + 0.5) / self.atoms


def _midpoints(rows: int, count: int) -> jax.Array:
    return jnp.broadcast_to((jnp.arange(count) + 0.5) / count, (rows, count))


class Quantile(Head, kind="qr"):
    """Evenly spaced quantiles: QR-DQN (Dabney et al. 2018)."""

    loss_degree = 1

    quantiles: Count = 32
    """The number of quantiles."""

    @_notes_output
    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        values = self.outputs(features, forward, self.quantiles)
        return Prediction(values.mean(-1), quantiles=values, taus=_midpoints(len(features), self.quantiles))


class Implicit(Head, kind="iqn"):
    """Quantiles at sampled levels: IQN (Dabney et al. 2018, eq. 4). Evaluation uses evenly spaced levels."""

    loss_degree = 1

    cosines: Count = 64
    """The size of the cosine embedding."""
    act_samples: Annotated[Count, ACCURACY_ONLY] = 32
    """K, the levels averaged for acting."""
    online_samples: Annotated[Count, TRAINING_ONLY] = 8
    """N, the levels of the online network in the loss."""
    target_samples: Annotated[Count, TRAINING_ONLY] = 8
    """N', the levels of the target network in the loss."""

    @_notes_output
    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        count = {"online": self.online_samples, "target": self.target_samples}.get(forward.role, self.act_samples)
        if forward.key is None:
            taus = _midpoints(len(features), count)
        else:
            taus = jax.random.uniform(jax.random.fold_in(forward.key, 0), (len(features), count))
        cosines = _cosines(taus, self.cosines)
        embedding = nn.relu(forward.network.dense(cosines, features.shape[-1]))
        values = self.outputs(features[:, None] * embedding, forward, 1)[..., 0].swapaxes(1, 2)
        return Prediction(values.mean(-1), quantiles=values, taus=taus)


def _cosines(taus: jax.Array, count: int) -> jax.Array:
    """The cosine embedding [..., count]: cos(π·i·τ) for i from 0.

    XLA does not vectorise its cosine on a CPU, so this folds the argument and sums the sine's Taylor series,
    which is accurate to float32 rounding.
    """
    turns = taus[..., None] * (jnp.arange(count) / 2)
    x = (0.25 - jnp.abs(turns - jnp.round(turns))) * (2 * jnp.pi)
    series = jnp.ones_like(x)
    for k in (10, 8, 6, 4, 2):
        series = 1 - series * (x * x) * (1 / (k * (k + 1)))
    return x * series

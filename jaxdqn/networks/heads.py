"""Heads: from features to Q-values or to return distributions. M is the number of atoms or quantiles."""

from typing import Annotated, Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field

from jaxdqn.errors import bad_value
from jaxdqn.networks.kernels import best_action, dot, fence, over_actions
from jaxdqn.networks.passes import Pass
from jaxdqn.networks.rescaling import squash, unsquash
from jaxdqn.settings import Automatic, Count, Part, Positive, Widths


def pick(values: jax.Array, action: jax.Array) -> jax.Array:
    """values [B, A, ...] at action [B]. A masked sum, so that its gradient needs no scatter."""
    chosen = action[:, None] == jnp.arange(values.shape[1])
    return over_actions(jnp.where(chosen.reshape(chosen.shape + (1,) * (values.ndim - 2)), values, 0))


class Prediction(NamedTuple):
    q: jax.Array  # [B, A] expected values
    mask: Any = None  # [B, A] legal actions, if the environment marks them
    logits: Any = None  # [B, A, M] categorical heads
    support: Any = None  # [M]
    quantiles: Any = None  # [B, A, M] quantile heads
    taus: Any = None  # [B, M]
    is_rescaled: Any = None  # not None under value rescaling. The fields above are still plain values

    def squashed(self, values: jax.Array) -> jax.Array:
        """`values` in the space where errors are measured."""
        return values if self.is_rescaled is None else squash(values)

    def unsquashed(self) -> "Prediction":
        """Takes a head's outputs for rescaled values, and its support's ends for plain ones."""
        values = self._replace(is_rescaled=True)
        if self.logits is not None:
            support = unsquash(jnp.linspace(squash(self.support[0]), squash(self.support[-1]), len(self.support)))
            return values._replace(q=jnp.sum(jax.nn.softmax(self.logits) * support, axis=-1), support=support)
        if self.quantiles is not None:
            return values._replace(q=unsquash(self.quantiles).mean(-1), quantiles=unsquash(self.quantiles))
        return values._replace(q=unsquash(self.q))

    def greedy(self) -> jax.Array:
        """[B] the best legal action."""
        return best_action(self._legal(self.q))

    def log_softmax(self, temperature: jax.Array | float) -> jax.Array:
        """[B, A] the log of the softmax policy over the legal actions."""
        return jax.nn.log_softmax(self._legal(self.q / temperature))

    def _legal(self, values: jax.Array) -> jax.Array:
        # Finite, since a terminal state may have no legal action at all.
        return values if self.mask is None else jnp.where(self.mask, values, -1e30)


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
    hidden: Widths = ()
    """The widths of layers between the network and the output. A dueling head has them in each stream."""
    dueling: bool = False
    """Separate value and advantage streams (Wang et al. 2016, eq. 9)."""
    noisy: bool = False
    """Make the head's layers noisy. The noise is off in evaluation."""
    noise_sigma: Positive = 0.5
    """σ₀, the initial scale of that noise."""
    value_rescaling: bool = False
    """Learn a signed square root of the values, as R2D2 does. Q-values are reported without it."""

    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        """Called inside a compact Linen module, with features [B, F]."""
        raise NotImplementedError

    def resolve(self, gamma: float) -> Self:
        return self

    def outputs(self, features: jax.Array, forward: Pass, per_action: int) -> jax.Array:
        """[..., F] to [..., A, per_action]."""

        def stream(index: int, count: int) -> jax.Array:
            x, widths = features, (*self.hidden, count * per_action)
            for depth, width in enumerate(widths):
                last = depth == len(self.hidden)
                if self.noisy:
                    key = None if forward.key is None else jax.random.fold_in(forward.key, 1 + 2 * depth + index)
                    x = NoisyDense(width, self.noise_sigma)(x, key, per_row=forward.role == "act")
                else:
                    x = forward.network.dense(x, width, output=last)
                x = x if last else forward.network.activate(x)
            x = fence(x) if per_action > 1 else x
            return x.reshape(*x.shape[:-1], count, per_action)

        advantage = stream(0, forward.num_actions)
        if not self.dueling:
            return advantage
        rows = advantage.reshape(-1, forward.num_actions, per_action)
        mean = over_actions(rows).reshape(*advantage.shape[:-2], 1, per_action) / forward.num_actions
        return advantage + (stream(1, 1) - mean)


class Scalar(Head, kind="scalar"):
    """One expected value for each action."""

    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        return Prediction(self.outputs(features, forward, 1)[..., 0])


class Categorical(Head, kind="c51"):
    """Probabilities on a fixed support (Bellemare et al. 2017)."""

    atoms: Annotated[int, Field(ge=2, lt=2**31)] = 51
    """The size of the support."""
    v_min: float | Automatic = "auto"
    """The lowest return, in the environment's reward units. By default -1/(1-γ)."""
    v_max: float | Automatic = "auto"
    """The highest return. By default 1/(1-γ), which rewards within ±1 cannot exceed."""

    def resolve(self, gamma: float) -> Self:
        ends = {}
        for name, sign in (("v_min", -1), ("v_max", 1)):
            if isinstance(getattr(self, name), str):
                if isinstance(gamma, float) and gamma == 1:
                    raise bad_value(name, "auto", "has no bound when gamma is 1. Give a number.")
                ends[name] = sign / (1 - gamma)
        head = self.update(ends)
        if isinstance(head.v_min, float) and isinstance(head.v_max, float) and head.v_min >= head.v_max:
            raise bad_value("v_min", head.v_min, f"must be below v_max, which is {head.v_max}.")
        return head

    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        logits = self.outputs(features, forward, self.atoms)
        support = jnp.linspace(jnp.asarray(self.v_min), jnp.asarray(self.v_max), self.atoms) * forward.reward_scale
        return Prediction(jnp.sum(jax.nn.softmax(logits) * support, axis=-1), logits=logits, support=support)


def _midpoints(rows: int, count: int) -> jax.Array:
    return jnp.broadcast_to((jnp.arange(count) + 0.5) / count, (rows, count))


class Quantile(Head, kind="qr"):
    """Evenly spaced quantiles: QR-DQN (Dabney et al. 2018)."""

    quantiles: Count = 32
    """How many."""

    def __call__(self, features: jax.Array, forward: Pass) -> Prediction:
        values = self.outputs(features, forward, self.quantiles)
        return Prediction(values.mean(-1), quantiles=values, taus=_midpoints(len(features), self.quantiles))


class Implicit(Head, kind="iqn"):
    """Quantiles at sampled levels: IQN (Dabney et al. 2018, eq. 4). Evaluation uses evenly spaced levels."""

    cosines: Count = 64
    """The size of the cosine embedding."""
    act_samples: Count = 32
    """K, the levels averaged for acting."""
    online_samples: Count = 8
    """N, the levels of the online network in the loss."""
    target_samples: Count = 8
    """N', the levels of the target network in the loss."""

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
    """[..., count] cos(π·i·τ) for i from 0.

    A Taylor series of the sine on a folded argument, good to float32 rounding: XLA's own cosine
    is not vectorised on a CPU.
    """
    turns = taus[..., None] * (jnp.arange(count) / 2)
    x = (0.25 - jnp.abs(turns - jnp.round(turns))) * (2 * jnp.pi)
    series = jnp.ones_like(x)
    for k in (10, 8, 6, 4, 2):
        series = 1 - series * (x * x) * (1 / (k * (k + 1)))
    return x * series

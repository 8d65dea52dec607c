"""Several heads on one network, each with a fixed random prior (Osband et al. 2016, 2018). K is their number."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxdqn.networks.heads import OnSupport, Scalar
from jaxdqn.networks.passes import Role
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.spec import PyTree
from jaxdqn.xla.precision import in_32_bits


def _with_head(params: PyTree, head: PyTree) -> PyTree:
    return params | {"head": head}


def member_heads(weights: Weights) -> tuple[PyTree, PyTree]:
    """The parameters [K, ...] of the members' heads, and of their priors' heads (None without priors)."""
    return weights.params["head"], weights.prior["params"]["head"] if weights.prior else None


def as_member(weights: Weights, own: tuple[PyTree, PyTree]) -> Weights:
    """The weights of one member, given its slice `own` of `member_heads`."""
    head, priors_head = own
    prior = weights.prior and weights.prior | {"params": _with_head(weights.prior["params"], priors_head)}
    return weights._replace(params=_with_head(weights.params, head), prior=prior)


def _merged(each: Prediction, merge: Callable[[jax.Array], jax.Array]) -> Prediction:
    """Merges the K members' predictions into one. `merge` is linear, and maps [K, B, ...] to [B, ...]."""
    logits = None if each.logits is None else jnp.log(merge(jax.nn.softmax(each.logits)) + 1e-30)
    quantiles = None if each.quantiles is None else merge(each.quantiles)
    return jax.tree.map(lambda x: x[0], each)._replace(q=merge(each.q), logits=logits, quantiles=quantiles)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Members(QFunction):
    """An ensemble's Q-function. Its values are the members' mean, unless `acting` chooses a member for each row."""

    member: QFunction
    count: int
    prior_scale: Any  # None for no priors
    acting: jax.Array | None = None  # [B]

    @property
    def single(self) -> QFunction:
        return self.member

    @property
    def _prior(self) -> QFunction:
        """The prior's Q-function. It has no core, and a separate network, since trained features are not a prior."""
        network, head = self.network.replace(init_output=1.0), self.head
        plain = {"noisy": False, "value_rescaling": False}
        head = head.update(plain) if isinstance(head, OnSupport) else Scalar(hidden=head.hidden)
        return QFunction(self.spec, network, head)

    def with_prior(self, weights: Weights, obs: PyTree, values: Prediction) -> Prediction:
        """Adds one member's prior to its `values`: to the logits if it has them, or else to Q and any quantiles."""
        if not weights.prior:
            return values
        fixed = weights._replace(params=weights.prior["params"], state=weights.prior.get("state", {}))
        prior = self._prior(jax.lax.stop_gradient(fixed), obs)
        if prior.logits is not None:
            return values.with_logits(values.logits + self.prior_scale * prior.logits)
        shift = self.prior_scale * values.one * prior.q
        quantiles = None if values.quantiles is None else values.quantiles + shift[..., None]
        return values._replace(q=values.q + shift, quantiles=quantiles)

    def _init_members(self, q_function: QFunction, key: jax.Array) -> Weights:
        shared_key, heads_key = jax.random.split(key)
        weights = q_function.init(shared_key)
        heads = jax.vmap(lambda key: q_function.init(key).params["head"])(jax.random.split(heads_key, self.count))
        return weights._replace(params=_with_head(weights.params, heads))

    @in_32_bits
    def init(self, key: jax.Array) -> Weights:
        own_key, prior_key = jax.random.split(key)
        weights = self._init_members(self.member, own_key)
        if self.prior_scale is None:
            return weights
        prior = self._init_members(self._prior, prior_key)
        return weights._replace(prior={"params": prior.params} | ({"state": prior.state} if prior.state else {}))

    def _step_members(
        self, weights: Weights, carry: PyTree, obs: PyTree, role: Role, key: Any
    ) -> tuple[PyTree, Prediction]:
        """The next carry, and every member's prediction [K, B, ...]. The shared layers are computed once."""

        def one(own: tuple[PyTree, PyTree]) -> tuple[PyTree, Prediction]:
            members = as_member(weights, own)
            following, values = self.member.step(members, carry, obs, role, key)
            return following, self.with_prior(members, obs, values)

        carries, each = jax.vmap(one)(member_heads(weights))
        return jax.tree.map(lambda x: x[0], carries), each

    def step(
        self, weights: Weights, carry: PyTree, obs: PyTree, role: Role = "eval", key: jax.Array | None = None
    ) -> tuple[PyTree, Prediction]:
        carry, each = self._step_members(weights, carry, obs, role, key)
        if self.acting is None:
            return carry, _merged(each, lambda x: x.mean(0))
        return carry, _merged(each, lambda x: x[self.acting, jnp.arange(x.shape[1])])

    def __call__(self, weights: Weights, obs: PyTree, role: Role = "eval", key: jax.Array | None = None) -> Prediction:
        return self.step(weights, (), obs, role, key)[1]

    def _first_member(self, weights: Weights) -> Weights:
        return as_member(weights, jax.tree.map(lambda x: x[0], member_heads(weights)))

    def updated_state(self, weights: Weights, obs: PyTree, key: jax.Array) -> dict[str, PyTree]:
        return self.member.updated_state(self._first_member(weights), obs, key)

    def start(self, rows: int) -> PyTree:
        return self.member.start(rows)

    def after(self, carry: PyTree, action: jax.Array, reward: jax.Array, done: jax.Array) -> PyTree:
        return self.member.after(carry, action, reward, done)

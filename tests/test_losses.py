"""Each loss and its gradient against rlax, or against NumPy where rlax has none."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
import scipy.special
import scipy.stats

from jaxdqn import losses
from jaxdqn.bootstraps import Double, Max, Munchausen
from jaxdqn.networks import Prediction
from jaxdqn.spec import Batch

B, A, M = 32, 3, 7
RNG = np.random.default_rng(0)
SUPPORT = jnp.linspace(-3, 3, M)
TAUS = jnp.asarray(RNG.uniform(size=(B, M)), jnp.float32)
ACTION = jnp.asarray(RNG.integers(A, size=B))
REWARD = jnp.asarray(2 * RNG.normal(size=B), jnp.float32)
DISCOUNT = jnp.asarray(0.9 * (RNG.uniform(size=B) < 0.8), jnp.float32)
ONLINE, ONLINE_NEXT, TARGET, TARGET_NEXT = jnp.asarray(2 * RNG.normal(size=(4, B, A, M)), jnp.float32)

HEADS = {
    "scalar": lambda x: Prediction(x[..., 0]),
    "c51": lambda x: Prediction(jax.nn.softmax(x) @ SUPPORT, logits=x, support=SUPPORT),
    "quantile": lambda x: Prediction(x.mean(-1), quantiles=x, taus=TAUS),
}


def ours(loss, head, bootstrap, online, mask=None, is_rescaled=False):
    def network(outputs):
        def predict(obs):
            return HEADS[head](outputs[obs]).as_values(None, is_rescaled)._replace(mask=mask if obs == "next" else None)

        return predict

    nets = types.SimpleNamespace(
        online=network({"now": online}),
        frozen=network({"next": ONLINE_NEXT}),
        target=network({"now": TARGET, "next": TARGET_NEXT}),
        bootstrap=bootstrap,
    )
    return loss(nets, Batch("now", ACTION, REWARD, DISCOUNT, "next", None, None, None, None)).loss


def assert_same(found, expected):
    def both(function):
        return jax.jit(lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x)))(ONLINE)

    for a, b in zip(both(found), both(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5)


BOOTSTRAPS = pytest.mark.parametrize(("bootstrap", "selector"), [(Max(), TARGET_NEXT), (Double(), ONLINE_NEXT)])


@BOOTSTRAPS
@pytest.mark.parametrize(
    ("loss", "penalty"),
    [(losses.Squared(), rlax.l2_loss), (losses.Huber(delta=0.7), lambda x: rlax.huber_loss(x, 0.7))],
)
def test_scalar(loss, penalty, bootstrap, selector):
    def expected(x):
        errors = jax.vmap(rlax.double_q_learning)(
            x[..., 0], ACTION, REWARD, DISCOUNT, TARGET_NEXT[..., 0], selector[..., 0]
        )
        return penalty(errors)

    assert_same(lambda x: ours(loss, "scalar", bootstrap, x), expected)


@BOOTSTRAPS
def test_categorical(bootstrap, selector):
    def expected(x):
        one = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))
        return one(SUPPORT, x, ACTION, REWARD, DISCOUNT, SUPPORT, TARGET_NEXT, HEADS["c51"](selector).q)

    assert_same(lambda x: ours(losses.CrossEntropy(), "c51", bootstrap, x), expected)


@BOOTSTRAPS
@pytest.mark.parametrize("kappa", [0.0, 1.0, 2.0])
def test_quantile(kappa, bootstrap, selector):
    def expected(x):
        one = jax.vmap(lambda *arguments: rlax.quantile_q_learning(*arguments, huber_param=kappa))
        loss = one(x.mT, TAUS, ACTION, REWARD, DISCOUNT, selector.mT, TARGET_NEXT.mT)
        return loss / (kappa or 1)  # the IQN paper divides by κ, and rlax does not

    assert_same(lambda x: ours(losses.QuantileHuber(kappa=kappa), "quantile", bootstrap, x), expected)


@pytest.mark.parametrize("head", HEADS)
def test_munchausen(head):
    tau, alpha, rows = 0.5, 0.9, np.arange(B)
    now, following = (np.asarray(HEADS[head](x).q, float) for x in (TARGET, TARGET_NEXT))
    log_next = scipy.special.log_softmax(following / tau, axis=1)
    policy = np.exp(log_next)
    reward = REWARD + alpha * np.clip(tau * scipy.special.log_softmax(now / tau, axis=1)[rows, ACTION], -1, 0)
    if head == "c51":
        loss = losses.CrossEntropy()
        atoms = reward[:, None] + DISCOUNT[:, None] * (SUPPORT - tau * (policy * log_next).sum(1, keepdims=True))
        mixture = np.einsum("ba,bam->bm", policy, scipy.special.softmax(TARGET_NEXT, axis=-1))

        def expected(x):
            return jax.vmap(rlax.categorical_td_learning, (None, 0, None, None, 0, 0))(
                SUPPORT, x[rows, ACTION], 0.0, 1.0, atoms, jnp.log(mixture)
            )
    else:
        soft = np.einsum("ba,bam->bm", policy, TARGET_NEXT - tau * log_next[:, :, None])
        target = reward[:, None] + DISCOUNT[:, None] * soft
        loss = losses.Squared() if head == "scalar" else losses.QuantileHuber()

        def expected(x):
            if head == "scalar":
                return 0.5 * (target[:, 0] - x[rows, ACTION, 0]) ** 2
            return jax.vmap(lambda *a: rlax.quantile_regression_loss(*a, 1.0))(x[rows, ACTION], TAUS, target)

    assert_same(lambda x: ours(loss, head, Munchausen(temperature=tau, alpha=alpha), x), expected)


@pytest.mark.parametrize("bootstrap", [Max(), Double(), Munchausen(alpha=0)])
def test_the_bootstrap_ignores_illegal_actions(bootstrap):
    only_last = (jnp.arange(A) == A - 1) & (DISCOUNT[:, None] > 0)  # and none at all where it terminated
    expected = 0.5 * (REWARD + DISCOUNT * TARGET_NEXT[:, -1, 0] - ONLINE[np.arange(B), ACTION, 0]) ** 2
    np.testing.assert_allclose(ours(losses.Squared(), "scalar", bootstrap, ONLINE, only_last), expected, rtol=1e-4)


@BOOTSTRAPS
def test_hl_gauss(bootstrap, selector):
    rows, edges = np.arange(B), np.linspace(-3.5, 3.5, M + 1)
    value = HEADS["c51"](TARGET_NEXT).q[rows, HEADS["c51"](selector).q.argmax(-1)]
    target = np.clip(np.asarray(REWARD + DISCOUNT * value), -3.5, 3.5)[:, None]
    probs = np.diff(scipy.stats.truncnorm.cdf(edges, (-3.5 - target) / 0.6, (3.5 - target) / 0.6, target, 0.6))
    assert_same(
        lambda x: ours(losses.Histogram(sigma=0.6), "c51", bootstrap, x),
        lambda x: -(probs * jax.nn.log_softmax(x[rows, ACTION])).sum(-1),
    )


def test_value_rescaling_of_each_head_matches_rlax():
    rows, pair = np.arange(B), rlax.SIGNED_HYPERBOLIC_PAIR
    support = pair.apply_inv(jnp.linspace(pair.apply(-3.0), pair.apply(3.0), M))

    def categorical(x):
        selector = jax.nn.softmax(TARGET_NEXT) @ support
        one = jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))
        return one(support, x, ACTION, REWARD, DISCOUNT, support, TARGET_NEXT, selector)

    def quantile(x):
        following = pair.apply_inv(TARGET_NEXT)
        target = REWARD[:, None] + DISCOUNT[:, None] * following[rows, following.mean(-1).argmax(-1)]
        return jax.vmap(lambda *a: rlax.quantile_regression_loss(*a, 1.0))(x[rows, ACTION], TAUS, pair.apply(target))

    for loss, head, expected in [
        (losses.CrossEntropy(), "c51", categorical),
        (losses.QuantileHuber(), "quantile", quantile),
    ]:
        found = jax.jit(lambda x, loss=loss, head=head: ours(loss, head, Max(), x, is_rescaled=True))(ONLINE)
        np.testing.assert_allclose(found, jax.jit(expected)(ONLINE), rtol=2e-3)  # rlax's inverse loses digits

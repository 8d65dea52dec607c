"""The encoders against their papers' shapes, and against the same networks in plain Flax layers."""

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxdqn.networks import Hadamax, Impala, QFunction, Scalar
from jaxdqn.networks.qfunction import Scope
from jaxdqn.spec import Leaf, Spec

KEY = jax.random.key(0)


def conv(size, inputs, outputs):
    return (size * size * inputs + 1) * outputs


@pytest.mark.parametrize(
    ("network", "dense", "others"),
    [
        (Impala(), (11 * 11 * 32, 256), conv(3, 4, 16) + 4 * conv(3, 16, 16) + conv(3, 16, 32) + 9 * conv(3, 32, 32)),
        (Hadamax(), (11 * 11 * 64, 512), 2 * (conv(8, 4, 32) + conv(4, 32, 64) + conv(3, 64, 64) + 2 * 160 + 512)),
    ],
    ids=["impala", "hadamax"],
)
def test_shapes_on_atari_screens(network, dense, others):
    q_function = QFunction(Spec((Leaf((84, 84, 4), "uint8"),), 6), network, Scalar())
    torso = jax.eval_shape(q_function.init, KEY).params["torso"]
    assert torso.pop("Dense_0")["kernel"].shape == dense
    assert sum(x.size for x in jax.tree.leaves(torso)) == others


def plain_impala(x):
    x = nn.max_pool(nn.Conv(3, (3, 3))(x), (3, 3), (2, 2), "SAME")
    inner = nn.Conv(3, (3, 3))(nn.relu(x))
    x = x + nn.Conv(3, (3, 3))(nn.relu(inner))
    return nn.relu(nn.Dense(5)(nn.relu(x).reshape(len(x), -1)))


def plain_hadamax(x):
    for size, pool, stride in [(4, 4, 4), (3, 3, 1)]:
        left, right = (nn.gelu(nn.LayerNorm()(nn.Conv(3, (size, size))(x))) for _ in range(2))
        x = nn.max_pool(left * right, (pool, pool), (stride, stride), "SAME")
    return nn.gelu(nn.LayerNorm()(nn.Dense(5)(x.reshape(len(x), -1))))


@pytest.mark.parametrize(
    ("network", "plain"),
    [
        (Impala(channels=[3], blocks=1, hidden=[5]), plain_impala),
        (Hadamax(channels=[3, 3], kernels=[4, 3], pools=[4, 3], strides=[4, 1], hidden=[5]), plain_hadamax),
    ],
    ids=["impala", "hadamax"],
)
def test_outputs_and_gradients_match_plain_layers(network, plain):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 14, 9, 2)).astype(np.float32)
    shapes = jax.eval_shape(lambda: Scope().init(KEY, plain, x))
    variables = jax.tree.map(lambda like: rng.normal(0, 0.3, like.shape).astype(np.float32), shapes)

    def both(part):
        return jax.jit(jax.value_and_grad(lambda variables: (Scope().apply(variables, part, x) ** 2).sum()))(variables)

    chex.assert_trees_all_close(both(network), both(plain), rtol=1e-3, atol=1e-4)

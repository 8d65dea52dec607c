import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn.networks import MLP, Implicit, Scalar
from jaxdqn.networks.heads import NoisyDense, _cosines
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.request.request import make_request
from jaxdqn.spec import Leaf, Spec

SPEC = Spec((Leaf((3,), "float32"),), 4)
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("preset", "size", "actions", "count"),
    [("runner-onepool", 80, 2, 898_722), ("runner-threepool", 80, 2, 210_594), ("atari", 84, 18, 1_693_362)],
)
def test_parameter_counts(preset, size, actions, count):
    q_function = make_request(preset, {}).base.agent.q_function(Spec((Leaf((size, size, 4), "uint8"),), actions))
    assert sum(x.size for x in jax.tree.leaves(jax.eval_shape(q_function.init, KEY))) == count


def test_truncated_normal_initialisation_reaches_the_output_layer():
    params = jax.jit(QFunction(SPEC, MLP(hidden=[500], init_std=0.01, init_bias=0.01), Scalar()).init)(KEY).params
    for layer in (params["torso"]["Dense_0"], params["head"]["Dense_0"]):
        assert np.abs(layer["kernel"]).max() <= 0.02
        assert np.std(layer["kernel"]) == pytest.approx(0.0088, rel=0.05)  # σ of a normal cut at ±2σ
        np.testing.assert_allclose(layer["bias"], 0.01)


def test_dueling_adds_the_value_to_centred_advantages():
    q_function, x = QFunction(SPEC, MLP(hidden=[]), Scalar(dueling=True)), np.eye(3, dtype=np.float32)
    params = q_function.init(KEY).params
    advantage, value = (x @ params["head"][name]["kernel"] for name in ("Dense_0", "Dense_1"))
    expected = value + advantage - advantage.mean(1, keepdims=True)
    np.testing.assert_allclose(q_function(Weights(params, {}), x).q, expected, atol=1e-6)


@pytest.mark.parametrize("per_row", [False, True])
def test_noisy_layers_have_the_papers_variance(per_row):
    layer, x = NoisyDense(5, 0.5), jnp.ones((2, 4))
    params = layer.init(KEY, x, None, False)
    draws = jax.jit(jax.vmap(lambda key: layer.apply(params, x, key, per_row)))(jax.random.split(KEY, 20_000))
    sigma, second_moment = 0.5 / 2, np.sqrt(2 / np.pi)  # of sign(z)·√|z|
    np.testing.assert_allclose(draws.mean(0), layer.apply(params, x, None, False), atol=0.02)
    np.testing.assert_allclose(draws.var(0), sigma**2 * second_moment * (4 * second_moment + 1), rtol=0.08)
    assert (draws[:, 0] == draws[:, 1]).all() != per_row


def test_iqn_embeds_cosines_and_draws_a_count_for_each_role():
    taus = np.random.default_rng(0).uniform(size=500).astype(np.float32)
    np.testing.assert_allclose(
        _cosines(taus, 64), np.cos(np.pi * taus[:, None].astype(float) * np.arange(64)), atol=2e-5
    )
    q_function = QFunction(SPEC, MLP(), Implicit(act_samples=5, online_samples=6, target_samples=7))
    for role, count in {"act": 5, "online": 6, "target": 7}.items():
        values = jax.eval_shape(lambda role=role: q_function(q_function.init(KEY), SPEC.zeros(2), role, KEY))
        assert values.quantiles.shape == (2, 4, count)

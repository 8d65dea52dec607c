import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from jaxdqn.networks import MLP, Implicit, Scalar, inputs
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


@pytest.mark.parametrize("batch", [1, 8])
def test_running_statistics_match_numpy(batch):
    data = np.random.default_rng(0).normal([5, -100, 7], [0.01, 20, 0], size=(200, batch, 3)).astype(np.float32)
    stats, _ = jax.lax.scan(lambda s, x: (inputs.update_stats(SPEC, s, x), None), inputs.init_stats(SPEC), data)
    flat = data.reshape(-1, 3).astype(float)
    expected = (flat - flat.mean(0)) / np.sqrt(np.maximum(flat.var(0), 1e-6))
    np.testing.assert_allclose(inputs.scale(SPEC, stats, jnp.asarray(flat)), expected, atol=2e-3)


def test_tight_bounds_map_to_one_and_loose_ones_do_little_harm():
    spec = Spec(SPEC.leaves, 2, bounds=((-1, 3), (-900, 900), (0, np.inf)))
    data = jnp.array([[0.0] * 3, [2.0] * 3])  # mean 1, deviation 1
    stats = inputs.update_stats(spec, inputs.init_stats(spec), data)
    np.testing.assert_allclose(inputs.scale(spec, stats, jnp.full((1, 3), 3.0)), [[1, 3 / 16, 2]])


@pytest.mark.parametrize("frames", [1, 2])
def test_one_hot_codes_in_a_box_are_left_as_they_are(frames):
    spec = Spec((Leaf((41 * frames,), "float32"),), 2, frame_stack=frames, bounds=((0.0, 1.0),) * 40 + ((-4, 4),))
    codes = np.eye(40, dtype=np.float32)[np.arange(40) % 20]  # half of the flags are never on
    amount = np.resize(np.float32([-2, 2]), (40, 1))
    data = np.tile(np.hstack([codes, amount]), frames)
    seen = inputs.scale(spec, inputs.update_stats(spec, inputs.init_stats(spec), data), data)
    np.testing.assert_allclose(seen, np.tile(np.hstack([codes, amount / 4]), frames), atol=1e-6)


def test_stored_bounds_decide_the_scaling_of_flags_as_they_did_in_training():
    spec, data = Spec((Leaf((40,), "float32"),), 2, bounds=((0, 1),) * 40), np.eye(40, dtype=np.float32)
    stored = {"0": inputs.Moments(*(np.full(40, x, np.float32) for x in (0.5, 0.25, 1, 0.5, 0.5)))}
    np.testing.assert_array_equal(inputs.scale(spec, stored, data), 2 * data - 1)


def test_binary_pixel_and_discrete_inputs_are_not_normalised():
    spec = Spec((Leaf((4,), "bool"), Leaf((5, 5, 1), "uint8"), Leaf((5, 5, 1), "float32"), Leaf((1,), "int32", 3)), 2)
    assert inputs.init_stats(spec) == {}
    _, pixels, _, state = inputs.scale(spec, {}, [jnp.full((1, *x.shape), 2, x.dtype) for x in spec.leaves])
    np.testing.assert_allclose(pixels, 2 / 255, rtol=1e-6)
    np.testing.assert_array_equal(state, [[0, 0, 1]])


def test_a_one_hot_grid_is_centred_and_its_values_start_at_zero():
    spec, grids = Spec((Leaf((3, 3, 1), "int8", 2),), 2), np.zeros((4, 3, 3, 1), np.int8)
    grids[0, 1, 1] = 1
    seen = inputs.scale(spec, inputs.update_stats(spec, inputs.init_stats(spec), grids), grids)
    assert np.count_nonzero(seen) == 8 and seen[:, 1, 1, 1].tolist() == [0.75, -0.25, -0.25, -0.25]
    agent = jaxdqn.DQN().resolve(spec, 100)
    assert not agent.q_function(spec)(agent.init(spec, jax.random.key(0)).online, grids).q.any()

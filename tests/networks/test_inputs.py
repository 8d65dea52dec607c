"""The unit, offset, shape and outliers of an observation do not matter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from jaxdqn.networks import inputs
from jaxdqn.networks.moments import Moments
from jaxdqn.spec import Leaf, Spec


@jax.jit(static_argnums=(0, 1))
def _scaled(spec, kind, data):
    start = inputs.init_stats(spec, kind)
    stats, _ = jax.lax.scan(lambda stats, x: (inputs.update_stats(spec, stats, x), None), start, data)
    return inputs.scale(spec, stats, data.reshape(-1, *data.shape[2:]))


def scaled(data, kind="robust", bounds=()):
    """The network's inputs [T·N, ...] for the observations `data` [T, N, ...], after it has seen them all."""
    spec = Spec((Leaf(data.shape[2:], "float32"),), 2, bounds=bounds)
    return np.asarray(_scaled(spec, kind, jnp.asarray(data, jnp.float32)))


def standardized(x):
    return (x - x.mean(0)) / x.std(0)


def uniform(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape)


@pytest.mark.parametrize("kind", ["robust", "moments"])
@pytest.mark.parametrize("batch", [1, 8])
def test_running_statistics_match_numpy(kind, batch):
    data = uniform(400, batch, 3) * [0.01, 20, 0] + [5, -100, 7]
    seen = scaled(data, kind)
    np.testing.assert_allclose(seen[:, :2], standardized(data.reshape(-1, 3)[:, :2]), atol=0.03)
    assert np.abs(seen[:, 2]).max() < 1e-6


@pytest.mark.parametrize(("unit", "offset"), [(1e-10, 0), (1e-15, 3e-15), (1e12, -1e14), (1, 1e4)])
def test_the_unit_and_the_offset_do_not_matter(unit, offset):
    data = uniform(400, 8, 3)
    np.testing.assert_allclose(scaled(data * unit + offset), standardized(data.reshape(-1, 3)), atol=0.02)


@pytest.mark.parametrize("outlier", [1e9, -9999, 3e38, np.inf, -np.inf])
@pytest.mark.parametrize("where", ["first", "once", "often", "mostly"])
def test_outliers_and_sentinels_leave_the_other_readings_as_they_were_and_stand_apart(outlier, where):
    data, chance = uniform(400, 8, 3), np.random.default_rng(1).random((400, 8))
    tick = np.arange(400)[:, None] + 0 * chance
    is_outlier = {"first": tick == 0, "once": chance == chance.min(), "often": chance < 0.2, "mostly": chance < 0.8}
    is_outlier = is_outlier[where]
    data[is_outlier, 0] = outlier
    seen, is_outlier = scaled(data)[:, 0], is_outlier.ravel()
    np.testing.assert_allclose(seen[~is_outlier], standardized(data[..., 0].ravel()[~is_outlier]), atol=0.05)
    assert (np.sign(outlier) * seen[is_outlier] > 4).all() and np.abs(seen).max() <= 10.001


def test_a_table_with_three_axes_is_scaled_as_its_flat_form_is():
    data = uniform(50, 4, 3, 4, 2) * [0.01, 1e5] + [0, 1e6]
    np.testing.assert_allclose(scaled(data).reshape(200, -1), scaled(data.reshape(50, 4, -1)), atol=1e-5)


def test_tight_bounds_set_the_scale_and_loose_ones_do_little_harm():
    data = np.tile([[[0.0], [2.0]]], (60, 1, 4))  # mean 1, deviation 1
    seen = scaled(data, bounds=((-1, 3), (-50, 50), (-1e6, 1e6), (0, np.inf)))
    np.testing.assert_allclose(seen[1], [1 / 2, 1 / 16, 1, 1], rtol=0.02)


@pytest.mark.parametrize("bounds", [(), ((0.0, 1.0),) * 3])
def test_a_rare_flag_is_not_magnified(bounds):
    data = np.zeros((400, 8, 3))
    data[100, 5, 0] = 1
    seen = scaled(data, bounds=bounds)
    np.testing.assert_allclose(seen, 2 * data.reshape(-1, 3), atol=1e-3)


def test_flags_pixels_categories_and_scaled_screens_have_no_statistics():
    leaves = Leaf((4,), "bool"), Leaf((5, 5, 1), "uint8"), Leaf((40, 40, 1), "float32"), Leaf((1,), "int32", 3)
    spec = Spec(leaves, 2, ranges=(None, None, (0, 1), None))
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


def test_padding_outside_a_grids_values_has_a_code_of_its_own_and_is_no_larger_than_the_others():
    spec, grid = Spec((Leaf((1, 5, 1), "int8", 11),), 2), np.int8([0, 10, 11, 100, -1]).reshape(1, 1, 5, 1)
    codes = np.asarray(inputs.scale(spec, inputs.init_stats(spec), grid))[0, 0]
    assert np.abs(codes).max() == 1 and len(np.unique(codes, axis=0)) == 5


def test_plain_moments_map_bounds_to_one_and_leave_many_flags_as_they_are():
    seen = scaled(np.tile([[[0.0], [2.0]]], (1, 1, 3)), "moments", ((-1, 3), (-900, 900), (0, np.inf)))
    np.testing.assert_allclose(seen[1], [1 / 2, 2 / 16, 1])
    codes = np.eye(40, dtype=np.float32)
    np.testing.assert_array_equal(scaled(codes[None], "moments", ((0.0, 1.0),) * 40), codes)
    stored = {"0": Moments(*(np.full(40, x, np.float32) for x in (0.5, 0.25, 1, 0.5, 0.5)))}
    np.testing.assert_array_equal(inputs.scale(Spec((Leaf((40,), "float32"),), 2), stored, codes), 2 * codes - 1)


@pytest.mark.parametrize("bad", [np.linspace(1e9, 2e9, 8), [-np.inf, -9999] * 4], ids=["glitches", "sentinels"])
def test_a_flag_survives_more_bad_values_than_it_has_good_ones(bad):
    flags = np.random.default_rng(0).integers(2, size=(400, 8, 1)).astype(float)
    data = flags.copy()
    data[20::50, 3, 0] = bad
    seen, is_good = scaled(data), (data == flags).ravel()
    np.testing.assert_allclose(seen[is_good], 2 * flags.reshape(-1, 1)[is_good] - 1, atol=0.1)

import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxdqn.networks import kernels, layers
from tests.helpers import as_on_a_gpu


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        (layers.Conv(5, size=3), nn.Conv(5, (3, 3), padding="VALID"), (2, 7, 9, 3)),
        (layers.Conv(4, size=4, stride=3), nn.Conv(4, (4, 4), 3, "VALID"), (3, 12, 11, 2)),
        (layers.Conv(4, size=4, stride=2, padding="same"), nn.Conv(4, (4, 4), 2, "SAME"), (2, 9, 10, 1)),
        (layers.Conv(4, size=8, stride=4, padding=2), nn.Conv(4, (8, 8), 4, 2), (1, 17, 16, 4)),
        (layers.Conv(4, size=3, stride=2, padding="same"), nn.Conv(4, (3, 3), 2, "SAME"), (2, 9, 10, 2)),
        (layers.Dense(300), nn.Dense(300), (130, 256)),
        (layers.Dense(7), nn.Dense(7), (6, 4)),
        (layers.Dense(3), nn.Dense(3), (5, 8, 40)),
        (nn.Sequential([nn.Dense(6), kernels.relu]), nn.Sequential([nn.Dense(6), nn.relu]), (9, 5)),
        (layers.LayerNorm(), nn.LayerNorm(), (3, 4, 4, 16)),
    ],
)
def test_layers_have_the_parameters_outputs_gradients_and_tangents_of_flax(ours, theirs, shape, platform, monkeypatch):
    if platform == "gpu":
        as_on_a_gpu(monkeypatch)
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape).astype(np.float32)
    mine, shapes = (jax.eval_shape(layer.init, jax.random.key(0), x) for layer in (ours, theirs))
    assert mine == shapes
    params = jax.tree.map(lambda s: 0.2 * rng.normal(size=s.shape).astype(np.float32), shapes)
    g = rng.normal(size=jax.eval_shape(theirs.apply, params, x).shape).astype(np.float32)

    def outputs(layer):
        y, back = jax.vjp(layer.apply, params, x)
        with kernels.plainly(True):
            plain = layer.apply(params, x)
        return jax.tree.leaves((y, plain, back(g), jax.jvp(layer.apply, (params, x), (params, x[::-1]))))

    for a, b in zip(*jax.jit(lambda: (outputs(ours), outputs(theirs)))(), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_derivatives_of_any_order_and_under_vmap_are_flaxs():
    ours = nn.Sequential([layers.Conv(3, size=2), layers.LayerNorm(), kernels.relu, layers.Dense(2)])
    theirs = nn.Sequential([nn.Conv(3, (2, 2), padding="VALID"), nn.LayerNorm(), nn.relu, nn.Dense(2)])
    x = np.random.default_rng(0).normal(size=(2, 1, 3, 3, 1)).astype(np.float32)
    params = jax.jit(theirs.init)(jax.random.key(0), x[0])

    def derivatives(layer):
        def total(params, x):
            return (jax.vmap(layer.apply, (None, 0))(params, x) ** 2).sum()

        def steepness(params):
            return (jax.grad(total, 1)(params, x) ** 2).sum()

        def slope(params):
            return jax.jvp(lambda x: total(params, x), (x,), (x[::-1],))[1]

        first = jax.grad(total)(params, x), jax.jacfwd(total, 1)(params, x)
        return jax.tree.leaves(
            (first, jax.hessian(total, 1)(params, x), *(jax.grad(f)(params) for f in (steepness, slope)))
        )

    for a, b in zip(*jax.jit(lambda: (derivatives(ours), derivatives(theirs)))(), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3 * np.abs(b).max())


def test_max_pool_matches_flax():
    x = np.random.default_rng(0).normal(size=(2, 5, 7, 3)).astype(np.float32)
    np.testing.assert_array_equal(kernels.max_pool(x, 2), nn.max_pool(x, (2, 2), (2, 2)))


@pytest.mark.parametrize("actions", [1, 3, 20])
def test_the_first_of_the_best_actions_is_taken(actions):
    q = np.random.default_rng(0).integers(-1, 2, (50, actions)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(kernels.gpu.best_action)(q), q.argmax(1))
    np.testing.assert_array_equal(jax.jit(kernels.gpu.over_actions)(q), q.sum(1))


def test_layer_norms_gradient_on_a_gpu_keeps_its_digits_far_from_zero(monkeypatch):
    as_on_a_gpu(monkeypatch)
    x, g = np.random.default_rng(0).integers(-8, 8, (2, 5, 16)).astype(np.float32)
    near, far = (jax.vjp(kernels.standardize, x + offset, np.ones(16, np.float32))[1](g)[0] for offset in (0, 1e5))
    np.testing.assert_allclose(far, near, atol=1e-5)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxdqn.explorers import EpsilonGreedy, Softmax
from jaxdqn.networks import Prediction

Q = np.array([0.0, 2.0, 1.0, -1.0])


def frequencies(explorer, mask):
    rows = 40_000
    values = Prediction(jnp.tile(Q, (rows, 1)), None if mask is None else jnp.tile(jnp.array(mask, bool), (rows, 1)))
    return np.bincount(explorer(jax.random.key(0), values, jnp.float32(0)), minlength=4) / rows


@pytest.mark.parametrize(("mask", "expected"), [(None, [0.1, 0.7, 0.1, 0.1]), ([0, 0, 1, 1], [0, 0, 0.8, 0.2])])
def test_each_environment_tosses_its_own_coin(mask, expected):
    found = frequencies(EpsilonGreedy(epsilon=0.4), mask)
    np.testing.assert_allclose(found, expected, atol=0.01)
    assert (found[np.array(expected) == 0] == 0).all()


@pytest.mark.parametrize("mask", [None, [1, 0, 1, 1]])
def test_softmax_draws_from_the_boltzmann_distribution(mask):
    expected = scipy.special.softmax(np.where(mask or True, Q / 2, -np.inf))
    np.testing.assert_allclose(frequencies(Softmax(temperature=2), mask), expected, atol=0.01)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

from jaxdqn.replay import Prioritized, sumtree
from jaxdqn.spec import Leaf, Spec, Transition

KEY = jax.random.key(0)


@pytest.mark.parametrize("size", [1, 17, 1000])
def test_frequencies_match_priorities_after_millions_of_updates(size):
    rng = np.random.default_rng(0)
    index = rng.integers(size, size=(4000, 512), dtype=np.int32)
    values = np.exp(rng.uniform(-12, 12, index.shape)).astype(np.float32)
    final = rng.uniform(0.1, 1, size).astype(np.float32) * (np.arange(size) % 5 != 3)

    @jax.jit
    def draw(index, values):
        tree, _ = jax.lax.scan(lambda tree, x: (sumtree.assign(tree, *x), None), sumtree.init(size), (index, values))
        tree = sumtree.assign(tree, jnp.arange(size), final)
        shares = jnp.append(jax.random.uniform(KEY, (100_000,)), jnp.array([0.0, 1.0]))
        return sumtree.find(tree, shares)[0], tree[-1].sum()

    drawn, total = draw(index, values)
    counts, expected = (
        np.bincount(drawn, minlength=size),
        final.astype(float) / final.sum(dtype=float) * len(drawn),
    )
    assert total == pytest.approx(final.sum(), rel=1e-5)
    assert len(counts) == size and not counts[final == 0].any()
    assert size == 1 or scipy.stats.chisquare(counts[final > 0], expected[final > 0]).pvalue > 1e-3


def test_weights_anneal_strata_are_even_and_new_steps_get_the_highest_priority():
    spec = Spec((Leaf((1,), "float32"),), 2, num_envs=2)
    replay = Prioritized(capacity=6, alpha=0.5, floor=1e-12).resolve(12)
    flags = jnp.zeros(2, bool)
    step = Transition(spec.zeros(2), jnp.zeros(2, jnp.int32), jnp.zeros(2), flags, flags, spec.zeros(2))

    @jax.jit
    def draw():
        state = replay.add(spec, replay.add(spec, replay.init(spec), step, 0), step, 1)
        state = replay.reprioritize(state, jnp.array([0]), jnp.array([25.0]))
        state = replay.reprioritize(state, jnp.array([0, 1, 1, 2, 3]), jnp.array([1.0, 4, 1, 9, 16]))
        return replay.draw(spec, replay.add(spec, state, step, 2), KEY, 3, 200)

    position, weight = draw()
    priorities = np.array([1, 2, 3, 4, 5, 5])
    np.testing.assert_array_equal(np.bincount(position), 10 * priorities)
    np.testing.assert_allclose(weight, priorities[position] ** -0.7, rtol=1e-5)  # β is halfway from 0.4 to 1

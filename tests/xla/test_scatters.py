import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from jaxdqn.xla.scatters import MOST_WRITES, without_sorts


def sorted_scatters(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("unique_indices = false")


def written_in_turn(grid, rows, columns, values):
    grid = grid.copy()
    for row, column, value in zip(rows.flat, columns.flat, values.reshape(-1, 2), strict=True):
        if -3 <= row < 3 and -3 <= column < 3:
            grid[row, column] = value
    return grid


@pytest.mark.parametrize("writes", [(1,), (5,), (3, 4), (MOST_WRITES + 1,)])
def test_the_last_write_wins_with_no_sort_inside_loops_and_under_vmap(writes):
    def write(grid, rows, columns, values):
        return jax.lax.fori_loop(0, 1, lambda _, grid: grid.at[rows, columns].set(values), grid)

    random, batch = np.random.default_rng(0), (2, 20)
    grids, values = (random.normal(size=(*batch, *shape, 2)).astype(np.float32) for shape in ((3, 3), writes))
    arguments = grids, *random.integers(-3, 4, (2, *batch, *writes)), values
    rewritten = jax.vmap(without_sorts(jax.vmap(write)))
    found = rewritten(*arguments)
    for index in np.ndindex(batch):
        np.testing.assert_array_equal(found[index], written_in_turn(*(x[index] for x in arguments)))
    assert sorted_scatters(jax.vmap(jax.vmap(write)), *arguments) == 1
    assert sorted_scatters(rewritten, *arguments) == (np.prod(writes) > MOST_WRITES)


def test_sums_and_clipped_writes_are_left_alone():
    def write(x, at):
        return x.at[at].add(1), x.at[at].set(7, mode="clip")

    added, clipped = without_sorts(write)(jnp.zeros(3), jnp.array([1, 1, 9]))
    assert (added.tolist(), clipped.tolist()) == ([0, 2, 0], [0, 7, 7])


def test_a_function_applied_at_indexes_and_an_empty_batch_give_what_they_did():
    negated = without_sorts(lambda x, at: x.at[at].apply(jnp.negative))(jnp.arange(1.0, 6), jnp.array([1, 3]))
    assert negated.tolist() == [1, -2, 3, -4, 5]
    write = without_sorts(jax.vmap(lambda x, at: x.at[at].set(1)))
    assert write(jnp.zeros((0, 3)), jnp.zeros((0, 2), int)).shape == (0, 3)


@pytest.mark.parametrize(("platform", "sorts"), [("cpu", 1), ("gpu", 0)])
def test_our_scan_spares_a_gpu_the_sort_too(platform, sorts):
    def loop(x, at):
        return jaxdqn.scan(lambda x, clock: (x.at[at].set(clock), None), x, jnp.arange(1, 3), platform)[0]

    arguments = jnp.zeros(3, int), jnp.array([0, 0, 2])
    assert loop(*arguments).tolist() == [2, 0, 2] and sorted_scatters(loop, *arguments) == sorts

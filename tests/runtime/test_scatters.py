import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn.runtime.scatters import MOST_WRITES, without_sorts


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

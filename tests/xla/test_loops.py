import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import jaxdqn
from jaxdqn.xla import loops


def noise(seed, clock):
    return jax.random.randint(jax.random.fold_in(seed, clock), (3,), 0, 100)


def body(clock, carry):
    """In integers, where the order of the steps shows and rounding does not."""
    seed, x = carry
    return seed, (3 * x + noise(seed, clock) + clock) % 10_007


START = jax.random.PRNGKey(5), np.arange(3, dtype=np.int32)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_blocks_take_the_same_steps_as_a_plain_loop(platform):
    blocks = loops.blocks_for(platform, steps_a_trip=4)
    run = jax.jit(lambda start, stop: loops.in_blocks(body, start, stop, START, blocks)[1])
    for start, stop in [(0, 8), (0, 1), (3, 5), (7, 9), (5, 27), (8, 16), (4, 4), (9, 2)]:
        expected = START
        for clock in range(start, stop):
            expected = body(clock, expected)
        np.testing.assert_array_equal(run(start, stop), expected[1])


def test_only_what_follows_from_the_clock_is_drawn_ahead():
    def draws_in_the_step(step, most=100):
        parts = loops.split(lambda carry, clock: (step(clock, carry), None), START, most)
        return "random_bits" in str(jax.make_jaxpr(parts.rest)(START, parts.ahead(START, jnp.int32(0))))

    assert not draws_in_the_step(body)
    assert draws_in_the_step(body, most=2)
    assert draws_in_the_step(lambda clock, carry: (carry[0] + 1, body(clock, carry)[1]))


@pytest.mark.parametrize("call", [io_callback, jax.pure_callback])
def test_a_users_callback_is_called_once_for_each_step_taken(call):
    def calling(clock, x):
        return x + call(lambda clock: seen.append(int(clock)) or clock, jax.ShapeDtypeStruct((), np.int32), clock)

    seen, blocks = [], loops.blocks_for("gpu", 1)
    totals = jax.jit(jax.vmap(lambda x: loops.in_blocks(calling, 2, 5, x, blocks)))(jnp.arange(2))
    assert totals.tolist() == [9, 10] and sorted(set(seen)) == [2, 3, 4]


def test_outputs_are_summed_by_name():
    def step(count, clock):
        return count + 1, {"square": clock * clock, "count": count}

    with jax.enable_x64():
        count, sums = jax.jit(lambda: loops.over_clocks(step, jnp.int32(0), jnp.arange(1, 5)))()
    assert (count, sums) == (4, {"square": 30, "count": 6})


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("clocks", [np.arange(0), np.arange(7, 12), 3 * np.arange(70)], ids=len)
def test_our_scan_gives_what_jaxs_does(clocks, platform):
    def step(carry, clock):
        seed, x = body(clock, carry)
        return (seed, x), {"x": x, "first": x[0], "is_odd": x[1] % 2 == 1, "more": (clock, x[2] / 2)}

    def over_seeds(scan):
        return jax.jit(jax.vmap(lambda seed: scan(step, (jax.random.PRNGKey(seed), START[1]), clocks)))(jnp.arange(2))

    ours = over_seeds(functools.partial(jaxdqn.scan, platform=platform))
    chex.assert_trees_all_equal(ours, over_seeds(jax.lax.scan), strict=True)


def test_our_scan_promotes_a_python_number_in_the_carry():
    def step(total, clock):
        return total + clock / 2, total

    chex.assert_trees_all_equal(*(scan(step, 0, jnp.arange(40)) for scan in (jaxdqn.scan, jax.lax.scan)), strict=True)

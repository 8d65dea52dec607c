"""Replay against a plain Python model that keeps every transition whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxdqn import Env
from jaxdqn.replay import Prioritized, Uniform
from jaxdqn.replay.ring import Cuts
from jaxdqn.replay.storage import Inline, choose_store, overwrite
from jaxdqn.spec import Leaf, Spec, Transition

LEAVES = [
    (Leaf((3,), "float32"),),
    (Leaf((5, 7), "bool"), Leaf((3,), "uint8"), Leaf((1,), "float16")),
    (Leaf((12, 12, 1), "uint8"),),
    (Leaf((40, 30), "bool"), Leaf((2,), "int32")),
]
GAMMA = 0.5


def plain_episodes(spec, rng, ticks, cut_at):
    """For each environment, its transitions in order, with whole stacks."""

    def frame():
        return [rng.integers(0, 2 if x.dtype == "bool" else 200, x.shape).astype(x.dtype) for x in spec.frame_leaves]

    def stacked(frames):
        return [np.concatenate(leaf, -1) for leaf in zip(*frames, strict=True)]

    histories = []
    for _ in range(spec.num_envs):
        steps, frames, age = [], [frame()] * spec.frame_stack, 0
        for tick in range(ticks):
            following, age = [*frames[1:], frame()], age + 1
            flags = bool(rng.random() < 0.12), age >= spec.time_limit
            action, reward = np.int32(rng.integers(9)), np.float32(rng.normal())
            steps.append(Transition(stacked(frames), action, reward, *flags, stacked(following)))
            frames, age = ([frame()] * spec.frame_stack, 0) if any(flags) or tick + 1 == cut_at else (following, age)
        histories.append(steps)
    return histories


@settings(max_examples=14)
@given(
    leaves=st.sampled_from(LEAVES),
    stack=st.integers(1, 4),
    envs=st.integers(1, 5),
    capacity=st.integers(1, 60),
    limit=st.integers(1, 7),
    n_step=st.integers(1, 5),
    ticks=st.integers(1, 70),
    cut_at=st.integers(1, 70),
    kind=st.sampled_from([Uniform, Prioritized]),
)
@example(leaves=LEAVES[2], stack=4, envs=3, capacity=50, limit=5, n_step=3, ticks=61, cut_at=55, kind=Prioritized)
@example(leaves=LEAVES[1], stack=1, envs=4, capacity=45, limit=4, n_step=4, ticks=40, cut_at=35, kind=Uniform)
@example(leaves=LEAVES[3], stack=1, envs=2, capacity=30, limit=1, n_step=2, ticks=50, cut_at=70, kind=Uniform)
def test_samples_equal_plain_storage(leaves, stack, envs, capacity, limit, n_step, ticks, cut_at, kind):
    leaves = tuple(x._replace(shape=(*x.shape[:-1], x.shape[-1] * stack)) for x in leaves)
    spec = Spec(leaves, 9, envs, stack, limit, jax.tree.structure([0] * len(leaves)))
    replay = kind(capacity=capacity).resolve(100)
    histories = plain_episodes(spec, np.random.default_rng(ticks), ticks, cut_at)
    steps = jax.tree.map(lambda *x: np.stack(x, 1), *(jax.tree.map(lambda *x: np.stack(x), *h) for h in histories))

    @jax.jit
    def fill_and_sample(steps):
        def add(state, item):
            step, tick = item
            state = replay.add(spec, state, step, tick)
            return jax.lax.cond(tick + 1 == cut_at, lambda: replay.cut(spec, state, tick + 1), lambda: state), None

        state, _ = jax.lax.scan(add, replay.init(spec), (steps, jnp.arange(ticks)))
        return replay.sample(spec, state, jax.random.key(0), jnp.int32(ticks), 800, n_step, GAMMA)

    batch, length = jax.device_get(fill_and_sample(steps)), -(-capacity // envs)
    kept = {tick % length * envs + env: (tick, env) for tick in range(ticks) for env in range(envs)}
    assert set(batch.position) == set(kept)
    assert (batch.weight == 1).all()
    for position, row in zip(*np.unique(batch.position, return_index=True), strict=True):
        tick, env = kept[position]
        window = []
        for later, step in enumerate(histories[env][tick : tick + n_step], tick + 1):
            window.append(step)
            if step.terminated or step.truncated or later == cut_at:
                break
        assert batch.action[row] == window[0].action
        assert batch.first_reward[row] == pytest.approx(window[0].reward)
        assert batch.terminated[row] == window[-1].terminated
        assert batch.reward[row] == pytest.approx(sum(GAMMA**k * s.reward for k, s in enumerate(window)), abs=1e-5)
        assert batch.discount[row] == pytest.approx(0 if window[-1].terminated else GAMMA ** len(window))
        np.testing.assert_equal([x[row] for x in batch.obs], window[0].obs)
        is_kept = not window[-1].terminated or isinstance(choose_store(spec, length), Inline)
        expected = window[-1].next_obs if is_kept else list(map(np.zeros_like, window[-1].next_obs))
        np.testing.assert_equal([x[row] for x in batch.next_obs], expected)


@pytest.mark.parametrize(("ticks", "written"), [(5, 15), (1000, 21)])
def test_uniform_draws_are_uniform(ticks, written):
    spec, replay = Spec(LEAVES[0], 2, num_envs=3), Uniform(capacity=20)
    counts = np.bincount(replay.draw(spec, None, jax.random.key(0), jnp.int32(ticks), 50_000)[0])
    assert len(counts) == written
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def bytes_each(spec, replay):
    return (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(lambda: replay.init(spec))))
        / replay.capacity
    )


def test_observations_are_stored_compactly():
    assert bytes_each(Env(id="Breakout-MinAtar", num_envs=128).resolve().build().spec, Uniform(capacity=2**17)) <= 128
    screens = Spec((Leaf((84, 84, 4), "uint8"),), 6, num_envs=32, frame_stack=4, time_limit=100)
    assert bytes_each(screens, Prioritized(capacity=100_000)) <= 7400


@pytest.mark.parametrize("axes", [(0, 0, None), (0, None, None), (None, 0, 0), (0, 0, 0)])
def test_rows_are_overwritten_under_any_vmap(axes):
    given = np.arange(20).reshape(2, 5, 2), -np.arange(8).reshape(2, 2, 2), np.array([1, 3])
    arguments = [x if axis == 0 else x[0] for x, axis in zip(given, axes, strict=True)]
    for run, found in enumerate(jax.vmap(overwrite, axes)(*arguments)):
        expected, rows, start = (x[run if axis == 0 else 0].copy() for x, axis in zip(given, axes, strict=True))
        expected[start : start + 2] = rows
        np.testing.assert_array_equal(found, expected)


def test_a_gradient_passes_through_overwritten_rows():
    def total(array, rows):
        return (overwrite(array, rows, 1) * np.array([1, 2, 3, 4])).sum()

    gradients = jax.grad(total, (0, 1))(np.ones(4), np.ones(2))
    assert [x.tolist() for x in gradients] == [[1, 0, 0, 4], [2, 3]]


@pytest.mark.parametrize("everywhere", [False, True])
def test_returns_stop_before_an_exploratory_action(everywhere):
    spec, replay, explored = Spec(LEAVES[0], 9), Uniform(capacity=8), [1, 0, 0, 0, 1, 1, 0, 0]
    state = replay.init(spec)
    for tick, flag in enumerate(explored):
        obs, never = jnp.full((1, 3), tick, float), jnp.zeros(1, bool)
        step = Transition(obs, jnp.array([8]), jnp.ones(1), never, never, obs + 1)
        cuts = Cuts(jnp.array([flag], bool), jnp.array(everywhere))
        state = replay.add(spec, state._replace(cuts=cuts), step, jnp.int32(tick))
    batch = replay.read(spec, state, jnp.arange(8), jnp.ones(8), jnp.int32(8), 3, GAMMA).batch
    steps = np.ones(8) if everywhere else np.array([3, 3, 2, 1, 1, 3, 2, 1])
    np.testing.assert_allclose(batch.reward, (1 - GAMMA**steps) / (1 - GAMMA))
    np.testing.assert_allclose(batch.discount, GAMMA**steps)
    np.testing.assert_array_equal(batch.next_obs[:, 0], np.arange(8) + steps)
    assert (batch.action == 8).all()

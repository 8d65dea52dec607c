"""Reading a checkpoint's state, and its replay."""

import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxdqn
from jaxdqn.replay import Uniform
from jaxdqn.runtime.program import array_names
from jaxdqn.saved import replay as replay_module
from jaxdqn.spec import Leaf, Spec, Transition
from tests import toys
from tests.helpers import ROOT, TINY, committed, stop_at, tiny


def joined(pieces):
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces)


def test_a_checkpoint_goes_on_in_a_loop_of_ones_own():
    tiny(callbacks=[stop_at(1000)], seeds=2)
    tiny(seeds=2)
    half, end = jaxdqn.load_checkpoint("out", run=1, at=1000), jaxdqn.load_checkpoint("out", run=1)
    assert (half.step, end.step) == (1000, 2000)
    obs = np.ones((1, 4))
    np.testing.assert_array_equal(end.policy.q(obs), jaxdqn.load_policy("out", run=1).q(obs))

    trainer = jaxdqn.Trainer().update({key: x for key, x in TINY.items() if not key.startswith("log")})
    state = jax.jit(lambda state: jax.lax.scan(trainer.step, state, jnp.arange(half.iteration, end.iteration))[0])
    found = state(half.state)
    chex.assert_trees_all_close(
        found._replace(agent=found.agent[:3]), end.state._replace(agent=end.state.agent[:3]), atol=1e-3
    )

    with pytest.raises(jaxdqn.InputError, match="no sound checkpoint from step 500. The latest are from 1000, 2000"):
        jaxdqn.load_checkpoint("out", at=500)
    largest = max(committed("out")[-1].rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    with pytest.warns(UserWarning, match="is damaged"):
        assert joined(jaxdqn.load_replay("out")).time.max() == 1000 // 4 - 1


@pytest.mark.parametrize("name", ["format-1", "0.2.0/frames", "0.2.0/pqn", "0.4.0/recurrent"])
def test_an_older_releases_checkpoint_is_read(name):
    out = Path(shutil.copytree(ROOT / "tests/fixtures" / name / "run", "out"))
    saved = jaxdqn.load_checkpoint(out)
    chex.assert_trees_all_equal(saved.policy.weights.params, jaxdqn.load_policy(out).weights.params)
    if "pqn" in name:
        with pytest.raises(jaxdqn.InputError, match="has no replay"):
            jaxdqn.load_replay(out)
    else:
        steps = joined(jaxdqn.load_replay(out))
        assert (steps.time[-1] + 1) * (steps.env[-1] + 1) == saved.step


class InMemory:
    """As much of a TensorStore as the reader uses."""

    def __init__(self, array):
        self.array, self.shape = np.asarray(array), array.shape
        self.dtype = type("Type", (), {"numpy_dtype": array.dtype})

    def __getitem__(self, rows):
        return InMemory(self.array[rows])

    def read(self):
        return self

    def result(self):
        return self.array


@settings(max_examples=8)
@example(envs=2, length=5, ticks=13, stack=3, dtype="bool", rows=3, seed=0)
@given(
    envs=st.integers(1, 3),
    length=st.integers(1, 9),
    ticks=st.integers(1, 25),
    stack=st.integers(1, 3),
    dtype=st.sampled_from(["float32", "uint8", "bool"]),
    rows=st.integers(1, 30),
    seed=st.integers(0, 99),
)
def test_the_transitions_read_back_are_those_that_were_observed(envs, length, ticks, stack, dtype, rows, seed):
    rng, replay = np.random.default_rng(seed), Uniform(capacity=envs * length)
    spec = Spec((Leaf((5 * stack,), dtype),), 4, envs, stack)

    def frame():
        return rng.integers(2 if dtype == "bool" else 200, size=(envs, 5)).astype(dtype)

    obs, observed = np.tile(frame(), stack), []
    for _ in range(ticks):
        following, ends = np.hstack([obs[:, 5:], frame()]), rng.integers(5, size=envs)
        action, reward = rng.integers(4, size=envs, dtype=np.int32), rng.normal(size=envs).astype(np.float32)
        observed.append(Transition(obs, action, reward, ends == 0, ends == 1, following))
        obs = np.where(ends[:, None] < 2, np.tile(frame(), stack), following)

    def add(state, step):
        return replay.add(spec, state, *step), None

    in_time = jax.tree.map(lambda *arrays: np.stack(arrays), *observed), np.arange(ticks, dtype=np.int32)
    state = jax.jit(lambda: jax.lax.scan(add, replay.init(spec), in_time)[0])()
    stored = dict(zip(array_names({"agent": {"memory": state}}), map(InMemory, jax.tree.leaves(state)), strict=True))
    reader = replay_module._Reader(spec, replay, ticks, 1.0)
    pieces = list(reader.pieces(reader.state(stored), rows))
    found, expected = joined(pieces), joined(observed[-length:])

    assert max(len(piece.time) for piece in pieces) <= rows
    assert (found.time * envs + found.env).tolist() == list(range(max(ticks - length, 0) * envs, ticks * envs))
    np.testing.assert_array_equal(found.has_next_obs, ~expected.terminated | (stack == 1))
    expected = expected._replace(next_obs=expected.next_obs * found.has_next_obs[:, None])
    np.testing.assert_equal({name: getattr(found, name) for name in Transition._fields}, expected._asdict())


def test_a_runs_replay_is_what_its_environments_saw():
    log = []

    class Logged(toys.HostCounter):
        def step(self, action):
            outcome = super().step(action)
            log.append((self.tag, self.time, action))
            return outcome[0], 0.5 * self.time + action, *outcome[2:]

    agent = jaxdqn.DQN(
        warmup_steps=8,
        replay={"kind": "prioritized", "capacity": 60},
        reward_scale=0.1,
        loss=lambda *x: jaxdqn.losses.Squared()(*x),
    )
    env = jaxdqn.Env(id=Logged, num_envs=2, frame_stack=2)
    jaxdqn.run(jaxdqn.Trainer(env, agent=agent, steps=86), seeds=2, out="out", quiet=True)
    with pytest.raises(jaxdqn.InputError, match="env.id: .*no importable name"):
        jaxdqn.load_replay("out")
    found = joined(jaxdqn.load_replay("out", 1, {"env.id": Logged}, rows=7))
    time, tag = found.time % 5, found.obs[:, 1]
    assert found.time.tolist() == np.repeat(range(13, 43), 2).tolist() and len(set(tag)) == 14
    np.testing.assert_array_equal(found.obs.T, [np.maximum(time - 1, 0), tag, time, tag])
    np.testing.assert_array_equal(found.next_obs.T, [time, tag, time + 1, tag])
    assert set(zip(tag, time + 1, found.action, strict=True)) <= set(log)
    np.testing.assert_allclose(found.reward, 0.5 * (time + 1) + found.action, rtol=1e-6)
    np.testing.assert_equal((found.truncated, found.action_index), (time == 4, found.action - 5))
    assert jaxdqn.load_checkpoint("out", 1, {"env.id": Logged}).state.obs[:, 1].tolist() == tag[-2:].tolist()

"""Every pair of options trains, sweeps, resumes exactly and loads; those that make no sense are refused."""

import itertools

import numpy as np
import pytest

import jaxdqn
from tests import toys
from tests.helpers import contents, stop_at

SHARED = ["agent.head.dueling", "agent.explorer", "env.options.masked"]
DQN_KEYS = [
    "agent.head",
    "agent.bootstrap",
    "agent.head.noisy",
    "agent.replay",
    "agent.n_step",
    "agent.target",
    *SHARED,
]
FLAGS = [
    (False, True),
    ("uniform", "prioritized"),
    (1, 3),
    ("hard", "polyak"),
    (False, True),
    ("epsilon_greedy", "softmax"),
    (False, True),
]
PATTERNS = [
    "1010001",
    "1111101",
    "0001110",
    "1111110",
    "1001001",
    "0010000",
    "0101011",
    "0000101",
    "1110010",
    "1100111",
    "0010110",
    "0101001",
]
DQN_CASES = [
    dict(
        zip(
            DQN_KEYS,
            [*pair, *(values[int(bit)] for values, bit in zip(FLAGS, bits, strict=True))],
            strict=True,
        )
    )
    for pair, bits in zip(
        itertools.product(["scalar", "c51", "qr", "iqn"], ["max", "double", "munchausen"]),
        PATTERNS,
        strict=True,
    )
]
# The same cases carry the later axes, so that each head and each bootstrap meets a core and an ensemble.
SEQUENCES = {"agent.sequences.length": 3, "agent.sequences.burn_in": 1}
STATEFUL = {"agent.network.batch_renorm": True, "agent.resets.every_steps": 100, "agent.dormant_below": 0.1}
LATER = {
    0: {"agent.ensemble.members": 2, "agent.head": "hl_gauss"},
    1: {"agent.core": "lstm", "agent.core.width": 4, **SEQUENCES},
    3: {"agent.core": "gru", "agent.core.width": 4, "agent.head.value_rescaling": True, **SEQUENCES},
    4: {"agent.ensemble.members": 2, **STATEFUL},
    8: {"agent.core": "gru", "agent.core.width": 4, "agent.ensemble.members": 2, **SEQUENCES},
    9: {"agent.core": "gru", "agent.core.width": 4, **SEQUENCES},
    11: {"agent.ensemble.members": 2},
    13: {"agent.core": "lstm", "agent.core.width": 4, "agent.head": "hl_gauss", **STATEFUL},
}
PQN_CASES = [
    dict(zip(SHARED, (values[int(bit)] for values, bit in zip(FLAGS[-3:], bits, strict=True)), strict=True))
    for bits in ("000", "011", "101", "110")
]


@pytest.mark.parametrize("cases", [DQN_CASES, PQN_CASES])
def test_the_cases_cover_every_pair(cases):
    for a, b in itertools.combinations(cases[0], 2):
        assert {(c[a], c[b]) for c in cases} == set(itertools.product({c[a] for c in cases}, {c[b] for c in cases})), (
            a,
            b,
        )


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case | LATER.get(i, {}), marks=[pytest.mark.slow] * bool(i % 10))
        for i, case in enumerate(DQN_CASES + PQN_CASES)
    ],
    ids=lambda case: "-".join(map(str, case.values())),
)
def test_a_combination_works(case, monkeypatch):
    # What is checked here is the plumbing, so the compiler need not optimise.
    options = {"xla_backend_optimization_level": 0}
    monkeypatch.setattr("jaxdqn.runtime.compiled.compiler_options", lambda *_, **__: options)
    agent = jaxdqn.DQN(batch_size=8, warmup_steps=0) if "agent.replay" in case else jaxdqn.PQN(rollout_steps=4)
    trainer = jaxdqn.Trainer(
        "tests.toys:maze", num_envs=4, steps=320, agent=agent.replace(network=jaxdqn.MLP(hidden=8))
    )
    request = {
        "overrides": case | {"log.every_steps": 80},
        "sweep": {"agent.lr": [1e-3, 1e-2]},
        "quiet": True,
    }

    whole = jaxdqn.run(trainer, out="whole", **request)
    assert set(jaxdqn.run(trainer, out="parts", callbacks=[stop_at(160)], **request).summary.status) == {"stopped"}
    jaxdqn.run(trainer, out="parts", **request)
    assert contents("parts") == contents("whole")
    assert np.isfinite(whole.metrics.loss).all() and not whole.metrics["env/illegal"].any()

    env = toys.maze(case["env.options.masked"])
    policy = jaxdqn.load_policy("whole", 1)
    q = policy.q(env.all_observations(), carry=policy.start(3))
    np.testing.assert_array_equal(np.isfinite(q), np.ones((3, 2)) if env.legal is None else env.legal)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"agent.head": "c51", "agent.loss": "huber"}, "does not fit a 'c51' head"),
        ({"agent.head": "c51", "agent.head.v_min": 500, "agent.head.v_max": 5}, "must be below v_max"),
        ({"agent.core": "gru", "agent.replay.capacity": 100}, "cannot hold 40 steps"),
        ({"agent.core.sees_action": True}, "belongs to kind 'gru'"),
        ({"agent": "pqn", "agent.core": "gru", "agent.minibatches": 32}, "must divide num_envs, with a core"),
        ({"agent": "pqn", "agent.ensemble.members": 2}, "only the member that acted"),
        ({"agent": "pqn", "agent.head": "iqn"}, "λ-returns are scalar"),
        ({"agent": "pqn", "agent.head.noisy": True}, "noise-free"),
        ({"agent": "pqn", "agent.replay": "prioritized"}, "belongs to kind 'dqn'"),
        ({"agent": "pqn", "agent.minibatches": 7}, "must divide"),
        ({"agent": "pqn", "eval.network": "target"}, "no target network"),
    ],
)
def test_a_senseless_combination_is_refused(changes, message):
    with pytest.raises(jaxdqn.InputError, match=message):
        jaxdqn.Trainer("CartPole-v1").update(changes).resolve()

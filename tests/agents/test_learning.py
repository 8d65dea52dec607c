"""What agents learn, against value iteration and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxdqn import DQN, MLP, PQN, Trainer
from jaxdqn.networks.units import fixed_scale
from tests import toys
from tests.helpers import predict, train

COMMON = {"gamma": 0.8, "lr": 5e-3, "network": MLP(hidden=[32]), "explorer": {"epsilon": 1.0}}


def dqn(**changes):
    return DQN(**COMMON | {"n_step": 1, "batch_size": 128, "target": {"every_updates": 20}} | changes)


def learn(env, agent, steps=100_000):
    trainer = Trainer(env, num_envs=64, agent=agent, steps=steps)
    state, metrics = train(trainer)
    assert not metrics["env/illegal"].any()
    return predict(trainer, state, env.all_observations())


@pytest.mark.parametrize(
    ("agent", "masked"),
    [
        (dqn(), False),
        (dqn(bootstrap="double", target="polyak", loss="huber", reward_scale=0.5), True),
        (
            dqn(bootstrap="double", replay="prioritized", head={"kind": "c51", "dueling": True, "noisy": True}),
            False,
        ),
        (PQN(**COMMON, trace_decay=0, rollout_steps=8), False),
        (PQN(**COMMON, trace_decay=0, rollout_steps=4), True),
    ],
    ids=["dqn", "double-masked", "rainbow", "pqn", "pqn-masked"],
)
def test_q_values_match_value_iteration(agent, masked):
    env = toys.maze(masked)
    legal = env.legal if masked else np.ones((3, 2), bool)
    np.testing.assert_allclose(
        (learn(env, agent).q / fixed_scale(agent.reward_scale))[legal], env.optimal_q(0.8)[legal], atol=0.03
    )


def test_munchausen_reaches_the_fixed_point_of_its_operator():
    env, tau, alpha, q = toys.maze(), 0.2, 0.5, np.zeros((3, 2))
    for _ in range(500):
        bonus = alpha * np.clip(tau * scipy.special.log_softmax(q / tau, axis=1), -1, 0)
        soft = tau * scipy.special.logsumexp(q / tau, axis=1)
        q = bonus + (env.moves * (env.rewards + 0.8 * np.append(soft, 0))).sum(-1)
    learned = learn(env, dqn(bootstrap={"kind": "munchausen", "temperature": tau, "alpha": alpha}))
    np.testing.assert_allclose(learned.q, q, atol=0.03)


@pytest.mark.parametrize("agent", [dqn(n_step=4), PQN(**COMMON, rollout_steps=16)], ids=["dqn", "pqn"])
def test_a_time_limit_is_not_death(agent):
    np.testing.assert_allclose(learn(toys.endless(), agent).q, 1 / (1 - 0.8), atol=0.02)


@pytest.mark.parametrize(
    "head",
    [
        {"kind": "c51", "v_min": -1, "v_max": 3, "atoms": 17},
        {"kind": "qr", "quantiles": 16},
        {"kind": "iqn", "act_samples": 16},
    ],
    ids=lambda head: head["kind"],
)
def test_return_distributions_are_learned(head):
    # State 1 pays 0 or 2, with chances 1/4 and 3/4. State 0 pays 0.5 and leads there, so it returns 0.5 or 1.5.
    moves, rewards = np.zeros((2, 3, 1, 4))
    moves[0, 0, 1], rewards[0, 0, 1] = 1, 0.5
    moves[1, 0, 2:], rewards[1, 0, 3] = (0.25, 0.75), 2
    moves[2, 0, 3] = 1
    loss = "auto" if head["kind"] == "c51" else {"kind": "quantile_huber", "kappa": 0}
    values = learn(toys.Tabular(moves, rewards), dqn(gamma=0.5, head=head, loss=loss), 160_000)
    for state, (low, high) in enumerate([(0.5, 1.5), (0, 2)]):
        assert values.q[state, 0] == pytest.approx(0.25 * low + 0.75 * high, abs=0.06)
        if head["kind"] == "c51":
            expected = 0.25 * jnp.isclose(values.support, low, atol=1e-5) + 0.75 * jnp.isclose(values.support, high)
            np.testing.assert_allclose(jax.nn.softmax(values.logits[state, 0]), expected, atol=0.03)
        else:
            taus = values.taus[state]
            clear = np.abs(taus - 0.25) > 0.05  # a network smooths the jump itself
            np.testing.assert_allclose(
                values.quantiles[state, 0][clear], np.where(taus < 0.25, low, high)[clear], atol=0.1
            )

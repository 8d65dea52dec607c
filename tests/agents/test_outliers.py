"""Small and large values are learned side by side, and Q stays the mean return."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from jaxdqn import DQN, MLP, PQN, Addon, Trainer
from jaxdqn.agents.outliers import LEAST_LIMIT, RewardSizes, Window
from jaxdqn.networks import tails
from tests import toys
from tests.helpers import predict, train


def sizes_of(rewards, goes_on=False):
    """The statistics after `rewards` [windows, steps, N]."""

    def add(sizes, steps):
        window = Window.empty(steps.shape[1])
        window, _ = jax.lax.scan(lambda window, x: (window.with_rewards(x, sizes.cutoff), None), window, steps)
        return sizes.with_window(window, jnp.full(1, goes_on), jnp.zeros(1, bool)), None

    sizes = jax.jit(lambda x: jax.lax.scan(add, RewardSizes.empty(), x)[0])(jnp.asarray(rewards, jnp.float32))
    return sizes, sizes.error_limit(Window.empty(1))


def drawn(values, chances):
    return np.random.default_rng(0).choice(values, (60, 4, 16), p=chances)


@pytest.mark.parametrize(
    ("values", "chances", "usual"),
    [
        ([0, 1, -1e5], [0.3, 0.3, 0.4], [0, 1, 0]),
        ([0, 1, -1e5], [0.09, 0.01, 0.9], [0, 1, 0]),
        ([-1, -1e9], [0.3, 0.7], [-1, 0]),
        ([-1, -10, 20], [0.6, 0.39, 0.01], [-1, -10, 20]),
        ([1e-12, 1], [0.01, 0.99], [1e-12, 1]),
    ],
)
@pytest.mark.parametrize("unit", [1, 3e-7])
def test_outliers_are_the_rewards_far_above_the_small_ones_that_are_often_seen(values, chances, usual, unit):
    sizes, limit = sizes_of(unit * drawn(values, chances))
    np.testing.assert_allclose(sizes.without_outliers(unit * np.float32(values)), unit * np.float32(usual), rtol=1e-6)
    assert np.isinf(limit).all() == (usual == values)


def test_the_limit_on_errors_follows_the_rarity_of_a_prize_but_not_that_of_a_stray():
    rewards = drawn([1, 1e6], [0.99, 0.01])
    share = (rewards[1:] > 1).mean()
    np.testing.assert_allclose(sizes_of(rewards)[1], [LEAST_LIMIT, LEAST_LIMIT / share], rtol=1e-5)
    rewards = np.ones((60, 4, 16))
    rewards[5, 0] = 1e9
    sizes, limit = sizes_of(rewards)
    assert limit.tolist() == [LEAST_LIMIT] * 2 and sizes.without_strays(np.float32([1, 1e9])).tolist() == [1, 0]


def test_common_positive_rewards_are_usual_where_episodes_go_on_however_small_the_others():
    shaping = np.exp(-(np.random.default_rng(0).uniform(0, 8, (60, 4, 16)) ** 2))
    assert [sizes_of(shaping, goes_on)[0].cutoff > 1 for goes_on in (False, True)] == [False, True]


def test_a_glitch_in_every_environment_at_once_is_no_goal():
    rewards = -np.ones((60, 4, 16))
    rewards[5, 3] = 1e9
    assert sizes_of(rewards, goes_on=True)[0].cutoff < 100


def test_rewards_that_dwindle_late_leave_the_earlier_ones_usual():
    rewards = np.ones((60, 4, 16))
    rewards[50:] = 1e-8
    assert sizes_of(rewards)[0].without_outliers(np.float32([1])) == 1


def test_outputs_are_values_within_the_extent_and_reach_any_size_beyond_it():
    within, values = np.float32([-10, -0.3, 0, 7]), np.float32([-1e15, -1e5, 11, 1e9])
    np.testing.assert_array_equal(tails.expanded(within), within)
    np.testing.assert_allclose(tails.expanded(tails.compressed(values)), values, rtol=1e-4)
    assert np.isfinite(tails.expanded(np.float32([-3e38, 1e4]))).all()


@pytest.mark.parametrize("output", [3.0, -40.0, 200.0])
def test_the_gradient_vanishes_at_the_mean_of_the_targets_and_has_the_size_of_an_outputs_error(output):
    def gradient(targets, limit=np.inf):
        def loss(x):
            q = tails.expanded_for_learning(jnp.full(100, x), True, jnp.full(2, limit))
            return 0.5 * jnp.mean((q - targets) ** 2)

        return jax.grad(loss)(output)

    value = tails.expanded(output)
    assert gradient(np.eye(100)[0] * 100 * value) == pytest.approx(0, abs=1e-4)
    assert gradient(np.zeros(100)) == pytest.approx(np.clip(output, -10, 10), rel=1e-4)
    assert gradient(np.full(100, 1e15), limit=30.0) == pytest.approx(-30, rel=1e-4)


@pytest.mark.parametrize("output", [40.0, -200.0])
def test_a_histogram_in_a_tail_keeps_its_targets_mean(output):
    offsets = np.linspace(-15, 15, 301)
    weights = np.exp(-0.5 * (offsets / 3) ** 2)
    values = tails.expanded(output - tails.smoothing_bias(output, 3.0) + offsets)
    assert np.average(values, weights=weights) == pytest.approx(float(tails.expanded(output)), rel=1e-3)


def learned(env, agent, steps):
    trainer = Trainer(env, agent=agent, steps=steps)
    return np.asarray(predict(trainer, train(trainer)[0], env.all_observations()).q)


def forbidden():
    """In each of two states, one action pays 1, another 0, and a third costs 100,000."""
    rewards = np.zeros((2, 3, 3))
    rewards[:, :, 2] = [[1, 0, -1e5], [0, 1, -1e5]]
    return toys.Tabular(np.broadcast_to([0, 0, 1], (2, 3, 3)), rewards)


def lottery(prize):
    """Action 0 pays 1. Action 1 pays `prize` one time in a hundred, and then goes on to a state that pays nothing."""
    moves, rewards = np.zeros((2, 2, 2, 3))
    moves[..., 2], rewards[0, 0] = 1, 1
    moves[0, 1], rewards[0, 1, 1] = [0, 0.01, 0.99], prize
    return toys.Tabular(moves, rewards)


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        *map(
            slowly, [{"replay": "prioritized"}, {"loss": "huber"}, {"head": "qr"}, {"head": {"value_rescaling": True}}]
        ),
    ],
    ids=str,
)
def test_a_huge_penalty_is_learned_beside_a_small_reward(changes):
    env = forbidden()
    np.testing.assert_allclose(
        learned(env, DQN(**changes), 60_000 if changes else 20_000), env.optimal_q(0.99), rtol=0.05, atol=0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize("agent", [PQN(), DQN(head="c51"), DQN(head="hl_gauss")], ids=["pqn", "c51", "hl_gauss"])
def test_a_huge_penalty_does_not_hide_the_best_action(agent):
    assert learned(forbidden(), agent, 60_000).argmax(1).tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("head", ["scalar", "c51"])
@pytest.mark.parametrize("prize", [400, 1e6])
def test_a_rare_prize_is_valued_at_its_mean(head, prize):
    sure, gamble = learned(lottery(prize), DQN(head=head), 60_000)[0]
    assert gamble == pytest.approx(0.01 * prize, rel=0.25) and gamble > sure


@pytest.mark.slow
def test_a_penalty_that_was_once_greedy_does_not_leak_into_the_returns_before_it():
    moves, rewards = np.zeros((2, 3, 2, 4))
    moves[range(3), 0, range(1, 4)], rewards[2, 0, 3] = 1, 1
    moves[range(3), 1, range(3)], rewards[:, 1] = 1, -1e5
    env = toys.Tabular(moves, rewards)
    np.testing.assert_allclose(learned(env, DQN(), 30_000), env.optimal_q(0.99), rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("cost", [1e-9, -1e-6])
def test_a_goal_sets_the_unit_however_small_the_cost_or_bonus_of_a_step(cost):
    moves, rewards = np.zeros((8, 2, 9)), np.full((8, 2, 9), -cost)
    moves[range(8), 0, range(1, 9)], moves[range(8), 1, [0, *range(7)]], rewards[7, 0] = 1, 1, 1
    env = toys.Tabular(moves, rewards)
    trainer = Trainer({"id": env, "params": {"max_steps_in_episode": 40}}, steps=40_000)
    state = train(trainer)[0]
    assert 1 <= state.agent.online.extent.max() <= 1.25
    np.testing.assert_allclose(predict(trainer, state, env.all_observations()).q, env.optimal_q(0.99), atol=0.02)


@pytest.mark.slow
def test_a_run_that_starts_from_a_policy_with_outliers_keeps_its_values():
    env = forbidden()
    first = jaxdqn.run(Trainer(env), steps=10_000, out="first", quiet=True)
    changes = {"start_from.dir": "first", "agent.lr": 1e-12}
    second = jaxdqn.run(Trainer(env), steps=2000, out="second", overrides=changes, quiet=True)
    before, after = (jaxdqn.load_policy(x).q(env.all_observations()) for x in (first, second))
    assert before.min() < -1e4
    np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-5)


class Stray(Addon):
    size: float = 1e9
    at: int = 100

    def reward(self, step):
        return step.reward.at[0].add(jnp.where(self.tick == self.at, self.size, 0))


@pytest.mark.slow
@pytest.mark.parametrize(("head", "at"), [("scalar", 100), ("hl_gauss", 100), ("c51", 10)])
def test_one_stray_reward_leaves_the_values_as_they_were(head, at):
    env = toys.maze()
    agent = DQN(head=head, gamma=0.9, addons={"stray": Stray(at=at)})
    np.testing.assert_allclose(learned(env, agent, 40_000), env.optimal_q(0.9), atol=0.1)


class OwnBatches(DQN):
    def lesson(self, spec, state, key, tick):
        lesson = super().lesson(spec, state, key, tick)
        return lesson._replace(batch=lesson.batch._replace(reward=jnp.full_like(lesson.batch.reward, 500)))


@pytest.mark.parametrize("head", ["c51", slowly("scalar")])
def test_the_scale_follows_the_batches_that_an_agent_brings(head):
    silent = toys.Tabular([[[1, 0]]], [[[0, 0]]])
    agent = OwnBatches(head=head, gamma=0.5, n_step=1, network=MLP(hidden=[8]), target={"every_updates": 20})
    assert learned(silent, agent, 20_000).item() == pytest.approx(500 / (1 - 0.5), rel=0.03)

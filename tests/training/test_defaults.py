"""What is chosen when only `env.id` and `steps` are given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn import Trainer
from jaxdqn.training.evaluation import UNPLAYED, EpisodeBudget, Episodes, Played
from jaxdqn.training.loop import Loop
from tests.helpers import tiny


@pytest.mark.parametrize(
    ("env", "steps", "changes", "updates"),
    [
        ("CartPole-v1", 100_000, {}, 4),
        ("CartPole-v1", 500_000, {}, 3),
        ("CartPole-v1", 2_000_000, {}, 1),
        ("gymnasium:CartPole-v1", 2_000_000, {}, 2),
        ("Runner", 100_000, {}, 1),
        ("CartPole-v1", 100_000, {"agent.batch_size": 32}, 1),
        ("CartPole-v1", 100_000, {"agent.batch_size": 64, "agent.rollout_steps": 1}, 4),  # as config.toml has them
        ("CartPole-v1", 100_000, {"horizon": 2_000_000}, 1),  # so that an extension changes nothing
    ],
)
def test_short_runs_and_dear_steps_get_more_updates(env, steps, changes, updates):
    assert Trainer(env, steps=steps).update(changes).resolve().agent.updates() == updates


@pytest.mark.parametrize(
    ("env", "steps", "size"),
    [
        ("CartPole-v1", 100_000, 20),
        ("gymnasium:CartPole-v1", 100_000, 20),
        ({"id": "CartPole-v1", "params": {"max_steps_in_episode": "none"}}, 2000, 1),
        ("gymnasium:Blackjack-v1", 2000, 1),
    ],
)
def test_a_round_of_evaluation_is_small_where_episodes_may_be_long(env, steps, size):
    assert Loop(Trainer(env, steps=steps).resolve()).rounds.size == size


@pytest.mark.parametrize(
    ("length", "is_final", "count"), [(2, True, 100), (2, False, 20), (400, True, 24), (30_000, True, 4)]
)
def test_rounds_go_on_while_the_budget_lasts_and_no_episode_is_shortened(length, is_final, count):
    def one_round(key):
        episodes = Episodes(jax.random.uniform(key, (4,)), jnp.array([1, 1, 1, length]), jnp.zeros(4, bool))
        return Played(episodes, fault=jnp.zeros(4, int))

    episodes = EpisodeBudget(4, budget=10_000).play(one_round, jax.random.key(0), is_final).episodes
    played = np.asarray(episodes.lengths != UNPLAYED)
    assert len(set(episodes.returns[played].tolist())) == played.sum() == count and episodes.lengths.max() == length


def test_the_final_score_is_the_mean_of_100_short_episodes():
    changes = {"env.id": "gymnasium:Blackjack-v1", "eval.episodes": "auto", "eval.max_steps": 30_000, "steps": 400}
    scores = tiny(changes=changes | {"eval.every_steps": "50%"}).metrics.dropna(subset="eval_return")
    assert scores.eval_episodes.tolist() == [20, 100] and (scores.eval_length >= 1).all()
    totals = scores.eval_return * scores.eval_episodes
    np.testing.assert_allclose(totals, totals.round(), atol=1e-4)

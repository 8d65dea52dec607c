import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from jaxdqn import MLP, PQN, Trainer
from jaxdqn.agents.pqn import lambda_returns
from jaxdqn.spec import Transition
from jaxdqn.training.loop import Loop
from tests.helpers import train


def test_lambda_returns_match_rlax_on_each_stretch_between_time_limits():
    rng = np.random.default_rng(0)
    reward, values = rng.normal(size=(2, 30, 1)).astype(np.float32)
    terminated, truncated = (np.isin(np.arange(30), ticks)[:, None] for ticks in ([4, 19, 25], [9, 19]))
    found = lambda_returns(Transition(None, None, reward, terminated, truncated, None), values, 0.9, 0.7)
    for part in (slice(0, 10), slice(10, 20), slice(20, 30)):
        expected = rlax.lambda_returns(reward[part, 0], jnp.float32(0.9) * ~terminated[part, 0], values[part, 0], 0.7)
        np.testing.assert_allclose(found[part, 0], expected, atol=1e-5)


def test_values_kept_from_acting_equal_those_of_the_true_successors():
    trainer = Trainer({"id": "MountainCar-v0", "params": {"max_steps_in_episode": 5}}, agent=PQN(normalize_obs=False))
    loop = Loop(trainer.resolve())

    @jax.jit
    def both():
        state = loop.collect(loop.start(0), jnp.int32(0))[0].agent
        direct = loop.agent.q_function(loop.spec)(state.online, state.memory.steps.next_obs.reshape(-1, 2))
        return loop.agent.next_values(loop.spec, state).ravel(), direct.q.max(-1)

    np.testing.assert_allclose(*both(), atol=1e-5)


@pytest.mark.parametrize("optimizer", ["radam", "lamb"])
def test_tying_small_arrays_together_changes_no_update(optimizer, monkeypatch):
    """LAMB scales each array's step by that array's norm, so its arrays must stay apart."""
    agent = PQN(optimizer=optimizer, rollout_steps=2, network=MLP(hidden=[8]))
    trainer = Trainer("CartPole-v1", num_envs=4, steps=8, horizon=1000, agent=agent)
    monkeypatch.setattr("jaxdqn.agents.bundles.SMALL", 16)
    tied = train(trainer)[0].agent
    monkeypatch.setattr("jaxdqn.agents.bundles.SMALL", 0)
    chex.assert_trees_all_close(tied[:2], train(trainer)[0].agent[:2], rtol=1e-4, atol=1e-6)


def test_a_subclass_keeps_what_it_changes_in_each_update():
    class Counting(PQN):
        def init(self, *arguments):
            return super().init(*arguments)._replace(extra=jnp.int32(5))

        def study(self, spec, state, *arguments):
            return super().study(spec, state._replace(extra=state.extra + 1), *arguments)

    agent = Counting(rollout_steps=2, epochs=3, minibatches=2, network=MLP(hidden=[]))
    assert train(Trainer("CartPole-v1", num_envs=4, steps=16, agent=agent))[0].agent.extra == 5 + 2 * 3 * 2


def test_a_loss_can_see_each_steps_own_reward_and_end():
    def loss(nets, batch):
        x, _, angle, _ = batch.next_obs.T
        has_fallen = (abs(x) > 2.4) | (abs(angle) > np.radians(12))
        checks = {"fallen": has_fallen, "wrong": has_fallen != batch.terminated, "reward": batch.first_reward}
        q = nets.online(batch.obs).q[:, 0]
        return q**2, q, checks

    agent = PQN(loss=loss, reward_scale=2, epochs=1, network=MLP(hidden=[]))
    metrics = train(Trainer("CartPole-v1", num_envs=4, steps=128, horizon=10**6, agent=agent))[1]
    assert metrics["fallen"] > 0 and metrics["wrong"] == 0 and metrics["reward"] == 2

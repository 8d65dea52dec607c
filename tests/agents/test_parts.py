"""Ensembles, resets and dormant units, against plain references."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from jaxdqn import DQN, MLP, PQN, Trainer
from jaxdqn.agents.ensembles import Ensemble
from jaxdqn.agents.hooks import Parts
from jaxdqn.agents.plasticity import Resets
from jaxdqn.losses import Squared
from tests import toys
from tests.agents.test_update import COMMON, ENVS, SPEC, TICKS, assert_descended, experience, observed, plain_q
from tests.helpers import train

KEY = jax.random.key(2)


def of_member(params, member):
    return params | {"head": jax.tree.map(lambda x: x[member], params["head"])}


def test_each_member_learns_from_its_own_transitions_target_and_prior():
    ensemble = {"members": 3, "prior_scale": 2, "share": 0.6}
    agent = DQN(**COMMON, n_step=1, batch_size=32, ensemble=ensemble).resolve(SPEC, 100)
    state = observed(agent, experience())
    state = state._replace(target=jax.tree.map(lambda x: 0.5 * x, state.target))

    @jax.jit
    def update():
        lesson = Parts(agent, SPEC, state, jnp.int32(TICKS)).lesson(agent.lesson(SPEC, state, KEY, jnp.int32(TICKS)))
        after = agent.learn(SPEC, state, KEY, jnp.int32(TICKS), jnp.int32(0))[0]
        return lesson.batch, lesson.masks, after, agent.q_function(SPEC)(state.online, lesson.batch.obs).q

    batch, masks, after, evaluated = update()

    def q(params, member, obs):
        return plain_q(of_member(params, member), obs) + 2 * plain_q(
            of_member(state.online.prior["params"], member), obs
        )

    def loss(params):
        def error(k):
            now, following = q(params, k, batch.obs), q(state.target, k, batch.next_obs)
            return jax.vmap(rlax.q_learning)(now, batch.action, batch.reward, batch.discount, following)

        return jnp.mean(masks / 0.6 * rlax.l2_loss(jax.vmap(error)(jnp.arange(3))))

    assert_descended(state.online.params, after.online.params, jax.jit(loss))
    chex.assert_trees_all_equal(after.online.prior, state.online.prior)
    each = np.array([q(state.online.params, k, batch.obs) for k in range(3)])
    np.testing.assert_allclose(evaluated, each.mean(0), atol=1e-5)
    assert each.std(0).min() > 0 and 0 < masks.mean() < 1


def test_masks_are_independent_coins_that_a_transition_keeps():
    ticks, envs = np.divmod(np.arange(4000), 40)
    masks = Ensemble(members=4, share=0.3).masks(KEY, np.tile(ticks, 2), np.tile(envs, 2)).reshape(4, 2, 100, 40)
    masks, again = np.asarray(masks).swapaxes(0, 1)
    assert (masks == again).all() and masks.mean() == pytest.approx(0.3, abs=0.015)
    for axis in range(3):
        assert (masks & np.roll(masks, 1, axis)).mean() == pytest.approx(0.09, abs=0.01)


def test_one_member_acts_for_a_whole_episode():
    agent = DQN(**COMMON, ensemble={"members": 3, "prior_scale": "none"}, explorer={"epsilon": 0}).resolve(SPEC, 100)
    steps = experience()

    def take(state, tick):
        step = jax.tree.map(lambda x: jnp.asarray(x)[tick % TICKS], steps)
        state, action = agent.act(SPEC, state, step.obs, jax.random.key(tick), tick)
        return agent.observe(SPEC, state, step, tick), action

    @jax.jit
    def actions():
        state = agent.init(SPEC, KEY)
        head = {"Dense_0": {"kernel": jnp.zeros((3, 5, 3)), "bias": jnp.eye(3)}}  # member k prefers action k
        online = state.online._replace(params=state.online.params | {"head": head})
        return jax.lax.scan(take, state._replace(online=online), jnp.arange(300 * TICKS))[1]

    is_same = np.diff(actions(), axis=0) == 0
    ended = np.tile(steps.terminated | steps.truncated, (300, 1))[:-1]
    assert is_same[~ended].all() and is_same[ended].mean() == pytest.approx(1 / 3, abs=0.04)


@pytest.mark.parametrize("steps_each", [1, 7, 64])
def test_resets_come_at_the_asked_rate_and_stop_in_time(steps_each):
    resets = Resets(every_steps="20%").resolve(44_800)
    due = np.flatnonzero(resets.is_due(np.arange(44_800 // steps_each + 1), steps_each))
    np.testing.assert_array_equal(due * steps_each, [8960, 17_920, 26_880, 35_840])


def test_a_reset_shrinks_and_perturbs_both_networks_and_restarts_the_optimiser():
    agent = DQN(network=MLP(hidden=[200]), resets={"every_steps": 2 * ENVS, "keep": 0.75}).resolve(SPEC, 100)
    state = jax.jit(lambda: agent.init(SPEC, KEY))()
    online, target, optimizer = (
        jax.tree.map(lambda x, n=n: jnp.full_like(x, n), tree)
        for n, tree in [(4, state.target), (8, state.target), (1, state.optimizer)]
    )
    state = state._replace(online=state.online._replace(params=online), target=target, optimizer=optimizer)
    prepare = jax.jit(lambda tick: agent.prepare(SPEC, state, jax.random.key(tick), tick))
    chex.assert_trees_all_equal(prepare(2), state)

    after = prepare(3)
    mixed, layer = after.online.params, after.online.params["torso"]["Dense_0"]
    assert (layer["bias"] == 3).all() and (mixed["torso"]["LayerNorm_0"]["scale"] == 3.25).all()
    assert (layer["kernel"] - 3).std() == pytest.approx(0.25 * 3**-0.5, rel=0.1)  # a quarter of LeCun's normal
    assert mixed["head"]["Dense_0"]["kernel"].std() == pytest.approx(200**-0.5, rel=0.1)
    expected = mixed | {"torso": jax.tree.map(lambda x: x + 3, mixed["torso"])}
    chex.assert_trees_all_close(after.target, expected, atol=1e-5)
    assert not any(x.any() for x in jax.tree.leaves(after.optimizer))
    assert (prepare(5).online.params["torso"]["Dense_0"]["kernel"] != layer["kernel"]).all()


def test_the_dormant_share_counts_units_that_are_quiet_beside_their_layer():
    agent = PQN(
        **COMMON | {"network": MLP(hidden=[5, 3], layer_norm=False)},
        dormant_below=0.1,
        rollout_steps=TICKS,
        epochs=1,
        minibatches=1,
    )
    agent = agent.resolve(SPEC, 100)
    state = observed(agent, experience())
    params = jax.tree.map(jnp.zeros_like, state.online.params)
    params["torso"]["Dense_0"]["bias"], params["torso"]["Dense_1"]["bias"] = (
        jnp.array([-1, 0.1, 0.3, 5, 5]),
        jnp.array([0.01, 0.02, 0]),
    )
    state = state._replace(online=state.online._replace(params=params))
    assert jax.jit(lambda: agent.learn(SPEC, state, KEY, jnp.int32(TICKS), jnp.int32(0))[1])()["dormant"] == 3 / 8


def test_a_pqn_loss_sees_the_prediction_the_action_and_the_target():
    class Pulled(Squared):
        def compare(self, online, backup, batch, error):
            loss, priority = super().compare(online, backup, batch, error)
            return loss + 0.5 * (online.q[jnp.arange(len(error)), batch.action] - 3 * backup.reward) ** 2, priority

    env = toys.Tabular([[[0, 1], [0, 1]]], [[[0, 1], [0, 3]]])  # one step, which pays 1 or 3
    agent = PQN(
        loss=Pulled(), lr=0.02, rollout_steps=4, network=MLP(hidden=[]), reward_scale=1, explorer={"epsilon": 1}
    )
    head = train(Trainer(env, agent=agent, steps=6400))[0].agent.online.params["head"]["Dense_0"]
    np.testing.assert_allclose(head["kernel"][0] + head["bias"], [2, 6], atol=0.02)

"""The unit of reward does not matter, and automatic supports cover the returns."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdqn import DQN, MLP, PQN, Agent, Trainer
from jaxdqn.agents.unit import ReturnStats
from jaxdqn.networks import Categorical, Scalar
from jaxdqn.spec import Leaf, Spec, Transition
from tests import toys
from tests.helpers import predict, train

SMALL = {"network": MLP(hidden=[8])}
BRIEF = SMALL | {"batch_size": 8, "warmup_steps": 16, "replay": {"kind": "prioritized", "capacity": 200}}
CORE = {"kind": "gru", "width": 4, "sees_reward": True}


@pytest.mark.parametrize(
    "agent",
    [
        DQN(**BRIEF, loss="huber", bootstrap="munchausen", explorer="softmax", max_grad_norm=0.1),
        DQN(**BRIEF, head={"kind": "c51", "atoms": 9, "value_rescaling": True}),
        pytest.param(
            DQN(**BRIEF, head={"kind": "qr", "quantiles": 3}, ensemble={"members": 2}), marks=pytest.mark.slow
        ),
        pytest.param(DQN(**BRIEF, head={"kind": "iqn", "noisy": True, "dueling": True}), marks=pytest.mark.slow),
        pytest.param(PQN(**SMALL, rollout_steps=4, epochs=1, core=CORE), marks=pytest.mark.slow),
        PQN(**SMALL, rollout_steps=4, epochs=1, head={"kind": "hl_gauss", "atoms": 15}),
    ],
    ids=["scalar", "c51", "qr", "iqn", "pqn", "hl_gauss"],
)
def test_scaling_late_rewards_scales_the_values_and_changes_nothing_else(agent):
    """Powers of two near 1e-4 and 1e4 round alike, so that the runs can be compared step by step."""

    @jax.jit
    def trained(factor):
        trainer = Trainer(
            {"id": toys.Late(), "params": {"bonus": factor}}, num_envs=4, steps=240, agent=agent
        ).resolve()
        state, metrics = jax.lax.scan(trainer.step, trainer.init(0), jnp.arange(trainer.iterations))
        q_function = trainer.agent.q_function(trainer.env.build().spec)
        values = q_function.step(state.agent.online, state.agent.carry, state.obs)[1]
        return values.q / factor, state.episode_return / factor, state.agent.online.params, metrics["grad_norm"]

    plain = trained(1.0)
    assert plain[1].any() and np.isfinite(plain[3]).all()
    for factor in (2.0**-13, 2.0**13):
        chex.assert_trees_all_close(trained(factor), plain, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("head", ["c51", "hl_gauss"])
def test_a_support_grows_to_values_that_no_episode_has_earned(head):
    """Episodes of six steps earn under -4,700, but a time limit is not death."""
    agent = DQN(head=head, gamma=0.95, network=MLP(hidden=[8]), target={"every_updates": 10}, batch_size=16)
    trainer = Trainer({"id": toys.endless(), "params": {"bonus": -1001}}, agent=agent, steps=50_000)
    values = predict(trainer, train(trainer)[0], np.ones((1, 1), bool))
    assert values.q.item() == pytest.approx(-20_000, rel=0.03)
    assert values.support[0] > -23_000 and values.support[-1] < 4_000


def test_the_extent_is_a_margin_beyond_discounted_sums_but_never_beyond_what_is_possible():
    stats = ReturnStats.empty(2)
    for reward, terminated in [([-5, 0], [0, 0]), ([1, 0], [0, 0]), ([1, -7], [0, 1]), ([1, 0], [0, 0])]:
        step = Transition(None, None, jnp.float32(reward), jnp.array(terminated) > 0, jnp.zeros(2, bool), None)
        stats = stats.with_step(step, gamma=0.9)
    np.testing.assert_allclose(stats.extent(jnp.zeros(2), 1), [1.25 * 7, 1.25 * 2.71], rtol=1e-6)
    np.testing.assert_allclose(stats.extent(jnp.array([9.0, 4]), 1), [9, 4])
    last = Transition(None, None, jnp.float32([-7, 3]), jnp.ones(2, bool), jnp.zeros(2, bool), None)
    np.testing.assert_allclose(ReturnStats.empty(2).with_step(last, gamma=0.9).extent(jnp.zeros(2), 1), [7, 3])


class WithModel(Scalar):
    """Has layers of its own before and after the built-in ones, and passes their values on."""

    def __call__(self, features, forward):
        before = nn.Dense(3, name="before")(features)
        values = super().__call__(nn.relu(before), forward)
        return values._replace(extra=self.outputs(features, forward, 3) if not self.noisy else before)


@pytest.mark.parametrize("kind", ["scalar", "qr", "iqn", WithModel])
@pytest.mark.parametrize(
    "options",
    [{}, {"dueling": True, "hidden": [3]}, {"noisy": True, "dueling": True, "value_rescaling": True}],
    ids=range(3),
)
def test_a_larger_reward_leaves_both_networks_values_as_they_were(kind, options):
    spec = Spec((Leaf((3,), "float32"),), 2, num_envs=2)
    agent = DQN(network=MLP(hidden=[4], init_bias=0.3), head={"kind": kind} | options, replay={"capacity": 8})
    agent, key = agent.resolve(spec, 100), jax.random.key(0)

    def grown(state, size):
        ended = jnp.ones(2, bool)
        step = Transition(spec.zeros(2), jnp.zeros(2, int), jnp.full(2, size), ended, ~ended, spec.zeros(2))
        state = agent.prepare(spec, agent.observe(spec, state, step, jnp.int32(0)), key, jnp.int32(1))
        return state, [agent.q_function(spec)(w, jnp.eye(3), "act", key) for w in (state.online, state.target_weights)]

    @jax.jit
    def both():
        state, before = grown(agent.init(spec, key), 2.0)
        return before, grown(state, 30.0)[1]

    for before, after in zip(*both(), strict=True):
        assert (before.unit, after.unit) == pytest.approx((0.2, 3))
        np.testing.assert_allclose(after.q, before.q, rtol=1e-4, atol=1e-6)


def test_an_explicit_scale_and_support_stay_fixed():
    agent = DQN(head={"kind": "c51", "v_min": -2, "v_max": 6, "atoms": 3}, reward_scale=0.5)
    trainer = Trainer({"id": toys.endless(), "params": {"bonus": 1e3}}, agent=agent, steps=1200)
    values = predict(trainer, train(trainer)[0], np.ones((1, 1), bool))
    assert values.unit is None and values.support.tolist() == [-1, 1, 3]


class OwnLayers(Scalar):
    def outputs(self, features, forward, per_action):
        return features[:, :2, None]


class Bounded(Scalar):
    def __call__(self, features, forward):
        values = super().__call__(features, forward)
        return values._replace(q=jax.nn.sigmoid(values.q))


class PassedOn(Categorical):
    def __call__(self, features, forward):
        return super().__call__(features, forward)._replace(extra=features)


class ReadsItsEnds(Categorical):
    def __call__(self, features, forward):
        return super().__call__(features, forward)._replace(extra=features / self.v_max)


def test_a_head_follows_the_returns_if_its_values_are_a_built_in_heads_or_it_says_so():
    def resolved(head):
        agent = DQN(head=head, gamma=0.75).resolve(Spec((Leaf((3,), "float32"),), 2), 100)
        return agent.reward_scale, getattr(agent.head, "v_max", None)

    assert resolved(OwnLayers()) == resolved(Bounded()) == (1, None) and resolved(ReadsItsEnds()) == (1, 4)
    assert resolved(WithModel()) == ("auto", None) and resolved(PassedOn()) == ("auto", "auto")
    assert resolved(type("Declared", (OwnLayers,), {"has_free_unit": True})()) == ("auto", None)


def test_an_agent_that_writes_observe_anew_still_follows_the_returns():
    class Idle(Agent):
        def updates(self):
            return 1

        def observe(self, spec, state, step, tick):
            return state

        def learn(self, spec, state, key, tick, updates):
            return state, {}

    trainer = Trainer({"id": toys.endless(), "params": {"bonus": 99}}, agent=Idle(gamma=0.5, **SMALL), steps=160)
    np.testing.assert_allclose(train(trainer)[0].agent.online.extent, [0, 100 / (1 - 0.5)])

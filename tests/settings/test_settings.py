import jax
import numpy as np
import pytest

from jaxdqn import DQN, InputError, Loss, Trainer
from jaxdqn.schedules import Constant, Exponential, Linear, Schedule
from jaxdqn.settings import to_table


def test_hyperparameters_are_leaves_and_shapes_are_structure():
    def structure(changes):
        return jax.tree.structure(Trainer("CartPole-v1").update(changes).resolve())

    traced = {
        "agent.lr": 0.5,
        "agent.gamma": 0.5,
        "agent.target.every_updates": 3,
        "agent.explorer.epsilon.steps": 7,
        "env.params.gravity": 1,
    }
    assert structure(traced) == structure({})
    for key, value in {"agent.n_step": 2, "env.num_envs": 3, "env.params.max_steps_in_episode": 9}.items():
        assert structure({key: value}) != structure({})


def test_a_table_of_settings_reads_back_the_same():
    changes = {
        "agent.head": "iqn",
        "agent.replay": "prioritized",
        "agent.explorer": "softmax",
        "agent.max_grad_norm": 2,
    }
    trainer = Trainer("Breakout-MinAtar").update(changes).resolve()
    assert Trainer().update(to_table(trainer)).resolve() == trainer


def test_a_change_of_kind_keeps_only_what_was_set():
    agent = Trainer(agent=DQN(gamma=0.5, lr=3e-3, batch_size=7)).update({"agent.kind": "pqn"}).agent
    assert (agent.kind, agent.gamma, agent.lr, agent.rollout_steps) == ("pqn", 0.5, 3e-3, "auto")


def test_a_change_to_an_automatic_part_applies_to_whatever_is_chosen():
    network = Trainer("Breakout-MinAtar").update({"agent.network.hidden": 9}).resolve().agent.network
    assert (network.kind, network.hidden) == ("cnn", (9,))


def test_iqn_has_its_own_default_epsilon():
    agent = Trainer("CartPole-v1", agent=DQN(head="iqn")).resolve().agent
    assert agent.explorer.epsilon == Linear(start=1, end=0.02, steps=100_000)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lr": -1}, "lr = -1: .*greater than 0"),
        ({"lr": float("nan")}, "lr = nan: .*finite"),
        ({"gamma": 1.5}, "gamma = 1.5"),
        ({"batch_size": 2.5}, "batch_size = 2.5"),
        ({"batch_size": True}, "expected a number"),
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"capacity": 9}, "Did you mean 'replay.capacity'"),
        ({"target": {"tau": 0.1}}, "belongs to kind 'polyak'"),
        ({"replay": "prioritised"}, "Did you mean 'prioritized'"),
        ({"loss": "nowhere:loss"}, "cannot be imported"),
    ],
)
def test_a_python_call_is_checked(given, message):
    with pytest.raises(InputError, match=message):
        DQN(**given)


def test_numbers_are_taken_in_any_usual_form():
    agent = DQN(lr=1, gamma=np.float64(0.5), batch_size=1e2, n_step=np.int64(2))
    assert [(x, type(x)) for x in (agent.lr, agent.gamma, agent.batch_size, agent.n_step)] == [
        (1.0, float),
        (0.5, float),
        (100, int),
        (2, int),
    ]
    with pytest.raises(AttributeError, match="immutable"):
        agent.lr = 2


def test_schedules_follow_their_closed_forms():
    steps = np.array([0, 50, 200, 1000, 5e9])
    linear, exponential = (
        Linear(start=1, end=0.2, steps="20%").resolve(1000),
        Exponential(start=0.9, steps=200),
    )
    np.testing.assert_allclose(linear(steps), [1, 0.8, 0.2, 0.2, 0.2], rtol=1e-6)
    np.testing.assert_allclose(exponential(steps), 0.05 + 0.85 * np.exp(-steps / 200), rtol=1e-6)
    assert Constant(value=0.25)(7) == 0.25


def test_a_default_has_the_type_that_its_field_declares():
    class Mine(Loss):
        weight: float = 0
        count: int = 2
        ramp: Schedule = 1

    assert [(x, type(x)) for x in jax.tree.leaves(Mine())] == [(0, float), (1, float)]
    assert jax.tree.structure(Mine()) == jax.tree.structure(Mine(weight=0.5, ramp=0.5))


def test_a_tree_map_marks_only_the_leaves_that_it_changes_as_set():
    trainer = Trainer("CartPole-v1")
    assert jax.tree.map(lambda x: x, trainer).agent.given() == {}
    assert jax.tree.map(lambda x: x / 2, trainer).agent.given()["gamma"] == 0.495

"""A user's part gets the same hooks, checkpoints and schedules as the built-in ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from jaxdqn import DQN, PQN, Addon, Trainer
from jaxdqn.agents import AgentState
from jaxdqn.explorers import Explorer
from jaxdqn.losses import Squared
from jaxdqn.schedules import Linear, Schedule
from jaxdqn.settings import Duration
from jaxdqn.targets import Target
from tests import toys
from tests.agents.bonus import Novelty
from tests.agents.test_update import COMMON, ENVS, SPEC, TICKS, assert_descended, experience, observed
from tests.helpers import contents, policy_bits, stop_at, tiny, train

KEY = jax.random.key(2)
ADDONS = {"addons": {"novelty": Novelty()}}


@pytest.mark.parametrize(
    "agent",
    [
        DQN(**COMMON | {"reward_scale": "auto"}, **ADDONS, batch_size=8),
        PQN(**COMMON, **ADDONS, rollout_steps=TICKS, epochs=1, minibatches=1),
    ],
    ids=["dqn", "pqn"],
)
def test_its_parameters_descend_its_own_loss_in_any_unit_and_the_network_learns_as_without_it(agent):
    steps, tick = experience(), jnp.int32(TICKS)

    def updated(agent):
        state = observed(agent, steps)
        state = state._replace(
            online=state.online._replace(extent=state.online.extent if agent.kind == "pqn" else jnp.full(2, 70.0))
        )
        return state, *jax.jit(lambda: agent.learn(SPEC, state, KEY, tick, jnp.int32(0)))()

    agent = agent.resolve(SPEC, 100)
    before, after, metrics = updated(agent)
    _, plain, plain_metrics = updated(agent.update({"addons.novelty": "none"}))
    obs = steps.obs if agent.kind == "pqn" else agent.lesson(SPEC, before, KEY, tick).batch.obs

    def loss(params):
        return jnp.mean((obs @ (params - before.parts["novelty"]["projection"])) ** 2)

    assert_descended(jnp.zeros(3), after.online.params.pop("parts")["novelty"], loss)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), after.online.params, plain.online.params)
    assert metrics["novelty/error"] == pytest.approx(float(loss(jnp.zeros(3))), rel=1e-5)
    assert metrics["loss"] == pytest.approx(float(plain_metrics["loss"]), rel=1e-5)
    assert before.parts["novelty"]["seen"] == ENVS * TICKS


def test_its_bonus_is_learned_from_on_its_schedule_and_is_not_reported():
    agent = PQN(**ADDONS, network={"hidden": [2]}, rollout_steps=4, epochs=1, minibatches=1)
    trainer = Trainer("CartPole-v1", num_envs=2, steps=8, agent=agent)
    state, _ = train(trainer)
    steps = state.agent.memory.steps
    bonus = np.array([1, 0.5, 0, 0])[:, None] * (steps.next_obs @ state.agent.parts["novelty"]["projection"]) ** 2
    np.testing.assert_allclose(steps.reward, 1 + bonus, rtol=1e-6)
    assert bonus[:2].min() > 1e-4 and state.episode_return.tolist() == [4, 4]


def test_named_in_a_config_it_sweeps_resumes_exactly_and_stays_out_of_the_policy():
    changes = {"agent.addons.novelty": "tests.agents.bonus:Novelty", "steps": 400, "eval.keep": "best"}
    options = {
        "changes": changes | {"agent.resets.every_steps": 200},
        "sweep": {"agent.addons.novelty.weight.start": [0.5, 9]},
    }
    tiny(**options, callbacks=[stop_at(240)])
    result = tiny(**options)
    jaxdqn.run("out/config.toml", out="whole", quiet=True)

    assert contents("out") == contents("whole") and result.metrics.groupby("run").q_mean.last().nunique() == 2
    assert result.summary.best_return.notna().all() and result.metrics["novelty/error"].iloc[-1] > 0
    saved = jaxdqn.load_checkpoint("out").state.agent
    assert saved.parts["novelty"]["seen"] == 400 and saved.online.params["parts"]["novelty"].any()
    assert not any("novelty" in name for name in policy_bits("out", 0))


class Ramped(jaxdqn.Loss, Addon):
    ramp: Schedule = Linear(start=0.0, end=1.0, steps="50%")
    delay: Duration = "25%"

    def init_params(self, key):
        return jnp.zeros(())

    def __call__(self, nets, batch):
        loss, priority, _ = Squared()(nets, batch)
        return loss + self.params, priority, {"ramp": self.ramp(nets.step), "delay": self.delay, "own": self.params}


class InTurn(Explorer, Addon):
    def init(self, key):
        return jnp.int32(0)

    def observe(self, step):
        return self.state + 1

    def __call__(self, key, values, step):
        return jnp.full(len(values.q), 2 + self.state % 2)


class Counted(Target, Addon):
    def init(self, key):
        return jnp.float32(0)

    def prepare(self, key, state):
        return self.state + 1, state

    def __call__(self, online, target, updates):
        return jax.tree.map(lambda x: jnp.full_like(x, self.state), target)


def test_a_loss_an_explorer_and_a_target_have_state_parameters_and_percentages_too():
    settings = COMMON | {"lr_schedule": 1, "warmup_steps": 0, "updates_per_iteration": 1, "replay": {"capacity": 16}}
    agent = DQN(**settings, loss=Ramped(), explorer=InTurn(), target=Counted())
    state, metrics = train(Trainer(toys.Counter(), num_envs=2, steps=8, agent=agent))

    assert metrics["ramp"].tolist() == [0.5, 1, 1, 1] and set(metrics["delay"].tolist()) == {2}
    np.testing.assert_allclose(metrics["own"], [0, -0.1, -0.2, -0.3], atol=1e-6)
    assert state.obs[:, 2].tolist() == [3, 3] and (state.agent.target["head"]["Dense_0"]["bias"] == 4).all()


@pytest.mark.parametrize(
    ("addons", "message"),
    [({"loss": Novelty()}, "addons.loss: is the name of a built-in"), ([Novelty()], "expected a table")],
)
def test_a_name_that_is_taken_or_missing_is_refused(addons, message):
    with pytest.raises(jaxdqn.InputError, match=message):
        DQN(addons=addons).resolve(SPEC, 100)


class Reversed(Addon):
    def lesson(self, lesson):
        return lesson._replace(batch=jax.tree.map(lambda x: x[::-1], lesson.batch))


def test_priorities_and_an_ensembles_masks_follow_a_batch_that_a_hook_has_changed():
    def after_one_update(**addons):
        agent = DQN(**COMMON, batch_size=8, replay="prioritized", ensemble={"members": 2}, addons=addons)
        agent = agent.resolve(SPEC, 100).replace(updates_per_iteration=1)
        state, metrics = jax.jit(lambda x: agent.learn(SPEC, x, KEY, jnp.int32(TICKS), jnp.int32(0)))(
            observed(agent, experience())
        )
        return state.memory, metrics["loss"]

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), after_one_update(), after_one_update(z=Reversed())
    )


class Column(Addon):
    def own_loss(self, batch):
        return batch.reward[:, None], {}


class Gauged(InTurn):
    def gauges(self, step):
        return {"turn": self.state}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"core": "gru", "addons": {"a": Reversed()}}, "A `lesson` must keep them"),
        ({"addons": {"a": Column()}}, r"must return \(loss \[batch\]"),
        ({"explorer": Gauged()}, "only in its hooks"),
    ],
)
def test_a_hook_that_cannot_be_obeyed_is_refused(settings, message):
    trainer = Trainer("CartPole-v1", agent=DQN(**settings))
    with pytest.raises((jaxdqn.InputError, AssertionError), match=message):
        jax.eval_shape(lambda: trainer.step(trainer.init(0), 0))


def test_a_field_may_not_hide_a_hook():
    with pytest.raises(jaxdqn.InputError, match=r"Mine\.weights: is the name of"):
        type("Mine", (Addon,), {"__annotations__": {"weights": float}})


def test_percentages_are_resolved_inside_tuples_and_tables():
    class Staged(Addon):
        stages: tuple[Duration, ...] = ("10%", 7)
        ends: dict[str, Duration] = {"a": "50%"}
        ramps: tuple[Schedule, ...] = (Linear(steps="20%"),)
        label: str = "5%"

    staged = Staged().resolve(1000)
    assert (staged.stages, staged.ends, staged.ramps[0].steps, staged.label) == ((100, 7), {"a": 500}, 200, "5%")


class Bare(jaxdqn.Agent):
    def updates(self):
        return 1

    def init(self, spec, key, weights=None):
        return AgentState(self.q_function(spec).init(key), None, None, None)

    def observe(self, spec, state, step, tick):
        return jax.tree.map(lambda x: x, state)

    def learn(self, spec, state, key, tick, updates):
        return state, {}


def test_parts_run_for_an_agent_that_calls_neither_of_the_bases_methods():
    state, _ = train(Trainer("CartPole-v1", num_envs=1, steps=1, agent=Bare(head="c51")))
    assert state.agent.parts["unit"].usual.largest.tolist() == [0, 1]

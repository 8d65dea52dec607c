"""Whole updates, through the agents' own `learn`, against rlax and plain optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax

from jaxdqn import DQN, MLP, PQN
from jaxdqn.agents.optimizers import Optimizer
from jaxdqn.spec import Leaf, Spec, Transition

ENVS, TICKS, ACTIONS, GAMMA, SCALE = 4, 6, 3, 0.9, 0.5
SPEC = Spec((Leaf((3,), "float32"),), ACTIONS, ENVS)
COMMON = {
    "network": MLP(hidden=[5], layer_norm=False),
    "normalize_obs": False,
    "optimizer": "sgd",
    "lr": 0.1,
    "lr_schedule": {"start": 1, "end": 0, "steps": 4 * ENVS * TICKS},  # 3/4 by the time of the update
    "gamma": GAMMA,
    "reward_scale": SCALE,
    "max_grad_norm": None,
}


def plain_q(params, obs):
    torso, head = params["torso"]["Dense_0"], params["head"]["Dense_0"]
    return jax.nn.relu(obs @ torso["kernel"] + torso["bias"]) @ head["kernel"] + head["bias"]


def experience():
    """[TICKS, ENVS, ...], with terminations and time limits. A successor is the next observation, unless it ended."""
    rng, shape = np.random.default_rng(0), (TICKS, ENVS)
    seen, finals = rng.normal(size=(2, TICKS + 1, ENVS, 3)).astype(np.float32)
    terminated, truncated = rng.random((2, *shape)) < 0.2
    following = np.where((terminated | truncated)[..., None], finals[1:], seen[1:])
    action, reward = rng.integers(ACTIONS, size=shape, dtype=np.int32), rng.normal(size=shape).astype(np.float32)
    return Transition(seen[:-1], action, reward, terminated, truncated, following)


def observed(agent, steps):
    def take(state, item):
        step, tick = item
        state, _ = agent.act(SPEC, state, step.obs, jax.random.key(0), tick)
        return agent.observe(SPEC, state, step, tick), None

    return jax.jit(lambda: jax.lax.scan(take, agent.init(SPEC, jax.random.key(1)), (steps, jnp.arange(TICKS)))[0])()


def assert_descended(before, after, loss):
    expected = jax.tree.map(lambda x, g: x - 0.1 * 0.75 * g, before, jax.grad(loss)(before))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), after, expected)


@pytest.mark.parametrize("bootstrap", ["max", "double"])
def test_a_dqn_update_matches_rlax(bootstrap):
    replay = {"kind": "prioritized", "capacity": ENVS * TICKS, "alpha": 0.7, "beta": 0.6}
    agent = DQN(**COMMON, bootstrap=bootstrap, replay=replay, n_step=2, batch_size=32, target="polyak")
    agent, steps, key = agent.resolve(SPEC, 100), experience(), jax.random.key(2)
    priorities = np.random.default_rng(1).uniform(0.1, 3, ENVS * TICKS).astype(np.float32)
    state = observed(agent, steps)
    state = state._replace(
        target=agent.init(SPEC, jax.random.key(3)).online.params,
        memory=agent.replay.reprioritize(state.memory, jnp.arange(ENVS * TICKS), priorities),
    )
    after, metrics = jax.jit(lambda: agent.learn(SPEC, state, key, jnp.int32(TICKS), jnp.int32(0)))()

    position = np.asarray(agent.replay.draw(SPEC, state.memory, key, TICKS, 32)[0])
    weights = priorities[position] ** (-0.7 * 0.6)
    weights /= weights.max()
    first = np.divmod(position, ENVS)
    goes_on = ~(steps.terminated | steps.truncated)[first] & (first[0] < TICKS - 1)
    last = first[0] + goes_on, first[1]
    reward = SCALE * (steps.reward[first] + goes_on * GAMMA * steps.reward[last])
    discount = GAMMA ** (1 + goes_on) * ~steps.terminated[last]
    valued = plain_q(state.target, steps.next_obs[last])
    choosing = plain_q(state.online.params, steps.next_obs[last]) if bootstrap == "double" else valued
    assert (
        weights.min() < 0.5 and (plain_q(state.online.params, steps.next_obs[last]).argmax(1) != valued.argmax(1)).any()
    )

    def errors(params):
        q = plain_q(params, steps.obs[first])
        return jax.vmap(rlax.double_q_learning)(q, steps.action[first], reward, discount, valued, choosing)

    def loss(params):
        return jnp.mean(weights * rlax.l2_loss(errors(params)))

    assert_descended(state.online.params, after.online.params, loss)
    np.testing.assert_allclose(metrics["loss"], loss(state.online.params), rtol=1e-4)
    np.testing.assert_allclose(metrics["td_error"], abs(errors(state.online.params)).mean() / SCALE, rtol=1e-4)
    np.testing.assert_allclose(
        after.memory.priorities.tree[0][position], abs(errors(state.online.params)) ** 0.7, rtol=1e-3
    )
    mixed = optax.incremental_update(after.online.params, state.target, 0.01)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), after.target, mixed)


def test_a_pqn_update_matches_a_plain_backward_pass():
    agent = PQN(**COMMON, rollout_steps=TICKS, epochs=1, minibatches=1, trace_decay=0.7).resolve(SPEC, 100)
    steps = experience()
    state = observed(agent, steps)
    after, _ = jax.jit(lambda: agent.learn(SPEC, state, jax.random.key(2), jnp.int32(TICKS), jnp.int32(0)))()
    values, targets = np.asarray(plain_q(state.online.params, steps.next_obs).max(-1)), np.zeros((TICKS, ENVS))
    for t, env in reversed(list(np.ndindex(TICKS, ENVS))):
        is_cut = t == TICKS - 1 or steps.truncated[t, env]
        following = values[t, env] if is_cut else 0.3 * values[t, env] + 0.7 * targets[t + 1, env]
        targets[t, env] = SCALE * steps.reward[t, env] + GAMMA * following * (not steps.terminated[t, env])

    def loss(params):
        return rlax.l2_loss(targets - rlax.batched_index(plain_q(params, steps.obs), steps.action)).mean()

    assert_descended(state.online.params, after.online.params, loss)


def injected(lr):
    return optax.chain(optax.clip(9), optax.inject_hyperparams(optax.adam)(2 * lr))


@pytest.mark.parametrize(
    ("reference", "scaled"),
    [
        (injected, lambda factor: optax.adam(lambda count: 0.2 * factor(count))),
        ("rprop", lambda factor: optax.chain(optax.rprop(0.1), optax.scale_by_schedule(factor))),
        ("adam", lambda factor: optax.adam(lambda count: 0.1 * factor(count))),
    ],
    ids=["injected", "rprop", "adam"],
)
def test_the_schedule_reaches_an_optimiser_wherever_it_keeps_its_rate(reference, scaled):
    ours, theirs = Optimizer(reference, {}, 0.1), scaled(lambda count: 1 - count / 4)
    params = {"w": jnp.array([1.0, -2.0])}
    state, expected_state = ours.init(params), theirs.init(params)
    for count in range(4):
        found, state = ours.update(params, state, params, 0.1 * (1 - count / 4))
        expected, expected_state = theirs.update(params, expected_state, params)
        np.testing.assert_allclose(found["w"], expected["w"], rtol=1e-4)
    assert found["w"].all()

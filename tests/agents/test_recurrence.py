"""Recurrent updates against a plain loop over single steps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax

from jaxdqn import DQN, MLP, PQN, InputError, Trainer
from jaxdqn.spec import Leaf, Spec, Transition
from tests import toys
from tests.helpers import train

ENVS, ACTIONS, GAMMA, WIDTH, LIMIT = 4, 3, 0.9, 3, 5
LENGTH, BURN_IN, KEPT = 4, 2, 14
COMMON = {
    "network": MLP(hidden=[]),
    "core": {"kind": "gru", "width": WIDTH, "span": 2, "sees_reward": True},
    "normalize_obs": False,
    "optimizer": "sgd",
    "lr": 1.0,
    "lr_schedule": 1,
    "gamma": GAMMA,
    "reward_scale": 0.5,
    "max_grad_norm": None,
}
FRESH = np.zeros(WIDTH, np.float32), None, 0.0  # a state, the last action and the last reward


def plain_step(params, carry, obs):
    """The next state, and Q."""
    (state, action, reward), core, head = carry, params["core"], params["head"]["Dense_0"]
    x = np.hstack([obs, np.arange(ACTIONS) == action, np.sign(reward) * np.log1p(abs(reward))]).astype(np.float32)
    a, b = (
        (x @ core["input"]["kernel"] + core["input"]["bias"]).reshape(3, -1),
        (state @ core["recurrent"]["value"]).reshape(3, -1),
    )
    reset, keep = 1 / (1 + np.e ** -(a[:2] + b[:2]))
    state = keep * state + (1 - keep) * np.tanh(a[2] + reset * (b[2] + core["bias"]["value"]))
    return state, state @ head["kernel"] + head["bias"]


def walk(params, steps, env, carry, ticks):
    """By tick: the carry before it, its Q, and the Q of its true successor."""
    found = {}
    for tick in ticks:
        step = Transition(*(x[tick, env] for x in steps))
        state, q = plain_step(params, carry, step.obs)
        following = state, step.action, 0.5 * step.reward
        found[tick] = carry, q, plain_step(params, following, step.next_obs)[1]
        carry = FRESH if step.terminated or step.truncated else following
    return found


def experience(ticks, size, cut_after=None):
    rng, shape = np.random.default_rng(0), (ticks, ENVS)
    seen, finals = (rng.normal(size=(2, ticks + 1, ENVS, size)) * size**-0.5).astype(np.float32)
    terminated, truncated, age = rng.random(shape) < 0.12, np.zeros(shape, bool), np.zeros(ENVS, int)
    for tick in range(ticks):
        truncated[tick] = (age == LIMIT - 1) | (tick == cut_after)
        age = np.where(terminated[tick] | truncated[tick], 0, age + 1)
    following = np.where((terminated | truncated)[..., None], finals[1:], seen[1:])
    action, reward = rng.integers(ACTIONS, size=shape, dtype=np.int32), rng.normal(size=shape).astype(np.float32)
    return Transition(seen[:-1], action, reward, terminated, truncated, following)


def observed(agent, spec, steps, cut_after=-1):
    """At `cut_after` the agent sees no flag, and is then told that its environments were lost."""

    def take(state, item):
        step, tick = item
        state, _ = agent.act(spec, state, step.obs, jax.random.key(0), tick)
        state = agent.observe(spec, state, step._replace(truncated=step.truncated & (tick != cut_after)), tick)
        return jax.lax.cond(tick == cut_after, lambda: agent.cut(spec, state, tick + 1), lambda: state), None

    items = steps, jnp.arange(len(steps.action))
    return jax.jit(lambda: jax.lax.scan(take, agent.init(spec, jax.random.key(1)), items)[0])()


def exact(params):
    return jax.tree.map(lambda x: np.asarray(x, float), params)


def assert_descended(before, after, loss):
    """By central differences along random directions. The rate is 1, so the step is the gradient."""
    rng, before = np.random.default_rng(0), exact(before)
    for name in ("core", "core", "head"):
        way = jax.tree.map(np.zeros_like, before) | {
            name: jax.tree.map(lambda x: rng.normal(size=x.shape), before[name])
        }
        ahead, behind = (loss(jax.tree.map(lambda x, d, h=h: x + h * d, before, way)) for h in (1e-5, -1e-5))
        slope = sum(jax.tree.leaves(jax.tree.map(lambda x, y, d: ((x - y) * d).sum(), before, exact(after), way)))
        assert slope == pytest.approx((ahead - behind) / 2e-5, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("ticks", "size", "time_limit", "cut_after", "is_rescaled"),
    [(23, 40, LIMIT, -1, False), (11, 2, 1, 6, True)],
    ids=["wrapped-frames", "resumed-rescaled"],
)
def test_a_dqn_update_matches_the_plain_loop(ticks, size, time_limit, cut_after, is_rescaled):
    spec = Spec((Leaf((size,), "float32"),), ACTIONS, ENVS, time_limit=time_limit)
    agent = DQN(
        **COMMON,
        head={"value_rescaling": is_rescaled},
        bootstrap="double",
        n_step=3,
        batch_size=48,
        replay={"kind": "prioritized", "capacity": KEPT * ENVS, "alpha": 1},
        sequences={"length": LENGTH, "burn_in": BURN_IN},
    ).resolve(spec, 1000)
    steps, key = experience(ticks, size, cut_after), jax.random.key(2)
    state = observed(agent, spec, steps, cut_after)
    acting, rng = exact(state.online.params), np.random.default_rng(1)
    online, target = (jax.tree.map(lambda x: np.float32(x + 0.3 * rng.normal(size=x.shape)), acting) for _ in range(2))
    state = state._replace(online=state.online._replace(params=online), target=target)

    @jax.jit
    def update(state, now):
        return agent.lesson(spec, state, key, now).batch.position, *agent.learn(spec, state, key, now, jnp.int32(0))

    position, after, metrics = update(state, jnp.int32(ticks))
    slots, envs = np.divmod(np.asarray(position[:48]), ENVS)
    drawn = list(zip(ticks - 1 - (ticks - 1 - slots) % KEPT, envs, strict=True))
    whole = [tick for tick in range(0, ticks, LENGTH) if ticks <= KEPT or tick - BURN_IN >= ticks - KEPT]
    assert set(drawn) == {(tick, env) for tick in whole for env in range(ENVS)}
    squash = (lambda x: np.sign(x) * (np.sqrt(abs(x) + 1) - 1) + 1e-3 * x) if is_rescaled else lambda x: x
    unsquash = rlax.signed_parabolic if is_rescaled else lambda x: x

    def errors(params, start, env):
        begin = max(start - BURN_IN, 0)
        stored, span = walk(acting, steps, env, FRESH, range(ticks))[begin][0], range(begin, ticks)
        choosing, valuing = (walk(exact(fixed), steps, env, stored, span) for fixed in (online, target))
        learning, found = walk(params, steps, env, choosing[start][0], range(start, ticks)), []
        for tick in range(start, min(start + LENGTH, ticks)):
            last = tick
            while last < min(tick + 2, ticks - 1) and not (steps.terminated | steps.truncated)[last, env]:
                last += 1
            rewards = 0.5 * steps.reward[tick : last + 1, env]
            value = float(unsquash(valuing[last][2][choosing[last][2].argmax()])) * (not steps.terminated[last, env])
            returned = rewards @ GAMMA ** np.arange(len(rewards)) + GAMMA ** len(rewards) * value
            found.append(squash(returned) - learning[tick][1][steps.action[tick, env]])
        return np.array(found)

    def loss(params):
        each = {sequence: errors(params, *sequence) for sequence in set(drawn)}
        return np.mean(0.5 * np.concatenate([each[sequence] for sequence in drawn]) ** 2)

    assert metrics["loss"] == pytest.approx(loss(exact(online)), rel=1e-3)
    assert_descended(online, after.online.params, loss)
    for start, env in set(drawn):
        sizes = abs(errors(exact(online), start, env))
        places = np.arange(start, start + len(sizes)) % KEPT * ENVS + env
        priorities = np.asarray(after.memory.priorities.tree[0])[places]
        np.testing.assert_allclose(priorities, 0.9 * sizes.max() + 0.1 * sizes.mean(), rtol=2e-3)


def test_a_pqn_update_matches_the_plain_loop():
    spec, length = Spec((Leaf((2,), "float32"),), ACTIONS, ENVS, time_limit=LIMIT), 7
    agent = PQN(**COMMON, rollout_steps=length, epochs=1, minibatches=1, trace_decay=0.7).resolve(spec, 1000)
    steps, rollout = experience(2 * length, 2), range(length, 2 * length)  # the second begins within episodes
    assert steps.terminated[rollout].any() and steps.truncated[rollout].any()
    state = observed(agent, spec, steps)
    after, _ = jax.jit(lambda: agent.learn(spec, state, jax.random.key(2), jnp.int32(2 * length), jnp.int32(0)))()

    def loss(params):
        errors = []
        for env in range(ENVS):
            acted = walk(exact(state.online.params), steps, env, FRESH, range(2 * length))
            learning, later = walk(params, steps, env, acted[length][0], rollout), None
            for tick in reversed(rollout):
                value = acted[tick][2].max()
                value = value if later is None or steps.truncated[tick, env] else 0.3 * value + 0.7 * later
                later = 0.5 * steps.reward[tick, env] + GAMMA * value * (not steps.terminated[tick, env])
                errors.append(later - learning[tick][1][steps.action[tick, env]])
        return np.mean(0.5 * np.array(errors) ** 2)

    assert_descended(state.online.params, after.online.params, loss)


def test_pqn_deals_each_environment_whole_once_an_epoch():
    spec = Spec((Leaf((2,), "float32"),), ACTIONS, num_envs=6)
    agent = PQN(core="gru", rollout_steps=5, epochs=2).resolve(spec, 1000)
    ticks, envs = np.divmod(np.asarray(agent._minibatch_positions(spec, jax.random.key(0))).reshape(2, 2, 5, 3), 6)
    assert (ticks == np.arange(5)[:, None]).all() and (envs == envs[:, :, :1]).all()
    np.testing.assert_array_equal(np.sort(envs[:, :, 0].reshape(2, 6)), [range(6)] * 2)


LEARNING = {"gamma": 0.8, "lr": 5e-3, "network": MLP(hidden=[16]), "core": {"kind": "lstm", "width": 16, "span": 4}}


@pytest.mark.parametrize(
    "agent",
    [
        DQN(**LEARNING, n_step=1, rollout_steps=1, sequences={"length": 6, "burn_in": 2}, target={"every_updates": 20}),
        PQN(**LEARNING, trace_decay=0, rollout_steps=8, minibatches=2),
    ],
    ids=["dqn", "pqn"],
)
def test_the_values_of_a_partly_observed_task_are_learned(agent):
    trainer = Trainer(toys.Cue(), agent=agent.replace(explorer={"epsilon": 1}), steps=40_000).resolve()
    weights, q_function = train(trainer)[0].agent.online, trainer.agent.q_function(trainer.env.build().spec)

    @jax.jit
    def along_both_episodes():
        carry, found = q_function.start(2), []
        for obs in toys.Cue.episodes():
            carry, values = q_function.step(weights, carry, obs)
            carry = q_function.after(carry, jnp.zeros(2), jnp.zeros(2), jnp.zeros(2, bool))
            found.append(values.q)
        return jnp.stack(found)

    # Naming the cue pays 1 or 2 at the third step.
    expected = [[[0.64] * 2, [1.28] * 2], [[0.8] * 2, [1.6] * 2], [[1, 0], [0, 2]]]
    chex.assert_trees_all_close(along_both_episodes(), np.float32(expected), atol=0.05)


def test_a_loss_that_asks_about_other_observations_is_refused():
    def augmented(nets, batch):
        return nets.online(batch.obs + 1).q[:, 0], batch.reward, {}

    trainer = Trainer(toys.Cue(), agent=DQN(core="gru", loss=augmented))
    with pytest.raises(InputError, match="agent.loss: .*batch.obs and batch.next_obs themselves"):
        jax.eval_shape(lambda: trainer.step(trainer.init(0), 0))

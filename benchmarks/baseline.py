"""The baseline: what a competent user writes today.

One `scan` over gymnax, `flax.linen` layers, optax and a flashbax flat buffer, with seeds under `vmap`.
Each builder returns `init(key) -> carry` and `step(carry, _) -> (carry, metrics)`. A carry is a
dictionary, and counts its own environment steps and updates.
"""

from collections.abc import Callable
from typing import Any

import flashbax
import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

Carry = dict[str, Any]
Algorithm = tuple[Callable[[jax.Array], Carry], Callable[[Carry, None], tuple[Carry, Any]]]


class QNetwork(nn.Module):
    config: Any
    actions: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def activate(x: jax.Array) -> jax.Array:
            return nn.relu(nn.LayerNorm()(x) if self.config["layer_norm"] else x)

        x = x / 255 if x.dtype == jnp.uint8 else x
        convolutions = (self.config.get(name, ()) for name in ("channels", "kernels", "strides"))
        for channels, size, stride in zip(*convolutions, strict=True):
            x = activate(nn.Conv(channels, (size, size), stride, "VALID")(x))
        x = x.reshape(len(x), -1)
        for width in self.config["hidden"]:
            x = activate(nn.Dense(width)(x))
        return nn.Dense(self.actions)(x)


class RecurrentQNetwork(nn.Module):
    """As purejaxql's: the dense layers take a whole sequence [T, B, ...], and Flax's cell is scanned along it."""

    config: Any
    width: int
    actions: int

    @nn.compact
    def __call__(self, state: jax.Array, x: jax.Array, is_first: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(cell: nn.Module, state: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
            return cell(jnp.where(now[1][:, None], 0, state), now[0])

        for width in self.config["hidden"]:
            x = nn.relu(nn.LayerNorm()(nn.Dense(width)(x)))
        along = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        state, x = along(nn.GRUCell(self.width), state, (x, is_first))
        return state, nn.Dense(self.actions)(x)


class Setup:
    def __init__(self, config: dict[str, Any]) -> None:
        self.agent, self.count = config["agent"], config["env"]["num_envs"]
        self.stack, self.steps = config["env"].get("frame_stack", 1), config["steps"]
        if config["env"]["id"].startswith("craftax:"):
            from benchmarks.optimistic import Optimistic

            self.env = Optimistic(config["env"]["id"].removeprefix("craftax:"))
            self.params = self.env.env.default_params
        elif ":" in config["env"]["id"]:
            from benchmarks.screens import make

            self.env, self.params = make()
        else:
            self.env, self.params = gymnax.make(config["env"]["id"])
            self.params = self.params.replace(**config["env"].get("params", {}))
        self.network = QNetwork(self.agent["network"], self.env.num_actions)
        self.optimizer = optax.adam(self.agent["lr"])

    def init(self, key: jax.Array) -> Carry:
        key, env_key, weight_key = jax.random.split(key, 3)
        obs, env = jax.vmap(self.env.reset, (0, None))(jax.random.split(env_key, self.count), self.params)
        obs = jnp.concatenate([obs] * self.stack, -1)
        weights = self.first_weights(weight_key, obs)
        counts = {"steps": jnp.int32(0), "updates": jnp.int32(0), "returns": jnp.zeros(self.count)}
        return {
            "key": key,
            "obs": obs,
            "env": env,
            "weights": weights,
            "adam": self.optimizer.init(weights),
            **counts,
        }

    def first_weights(self, key: jax.Array, obs: jax.Array) -> Any:
        return self.network.init(key, obs)

    def values(self, c: Carry) -> tuple[Carry, jax.Array]:
        return c, self.network.apply(c["weights"], c["obs"])

    def taken(self, weights: Any, obs: Any, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.network.apply(weights, obs), action[:, None], axis=1)[:, 0]

    def act(self, c: Carry) -> tuple[Carry, dict[str, jax.Array], jax.Array]:
        key, coin, draw, env_key = jax.random.split(c["key"], 4)
        c, q = self.values(c)
        epsilon = jnp.clip(1 - 0.95 * c["steps"] / (0.2 * self.steps), 0.05)
        random = jax.random.randint(draw, (self.count,), 0, q.shape[-1])
        action = jnp.where(jax.random.uniform(coin, (self.count,)) < epsilon, random, q.argmax(-1))
        step = getattr(self.env, "step_all", None) or jax.vmap(self.env.step, (0, 0, 0, None))
        obs, env, reward, terminated, truncated, _ = step(
            jax.random.split(env_key, self.count), c["env"], action, self.params
        )
        done = terminated | truncated
        if self.stack > 1:
            obs = jnp.where(done[:, None, None, None], obs, jnp.concatenate([c["obs"][..., 1:], obs], -1))
        seen = {"obs": c["obs"], "action": action, "reward": reward, "done": done}
        returns = jnp.where(done, 0, c["returns"] + reward)
        return (
            c | {"key": key, "obs": obs, "env": env, "steps": c["steps"] + self.count, "returns": returns},
            seen,
            q,
        )

    def update(self, c: Carry, obs: jax.Array, action: jax.Array, target: jax.Array) -> tuple[Carry, jax.Array]:
        def loss(weights: Any) -> jax.Array:
            return jnp.mean((self.taken(weights, obs, action) - target) ** 2)

        value, grads = jax.value_and_grad(loss)(c["weights"])
        changes, adam = self.optimizer.update(grads, c["adam"])
        return c | {
            "weights": optax.apply_updates(c["weights"], changes),
            "adam": adam,
            "updates": c["updates"] + 1,
        }, value


class RecurrentSetup(Setup):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.width = self.agent["core"]["width"]
        self.network = RecurrentQNetwork(self.agent["network"], self.width, self.env.num_actions)

    def _fresh(self) -> Carry:
        return {"state": jnp.zeros((self.count, self.width)), "is_first": jnp.ones(self.count, bool)}

    def init(self, key: jax.Array) -> Carry:
        return super().init(key) | self._fresh()

    def first_weights(self, key: jax.Array, obs: jax.Array) -> Any:
        fresh = self._fresh()
        return self.network.init(key, fresh["state"], obs[None], fresh["is_first"][None])

    def values(self, c: Carry) -> tuple[Carry, jax.Array]:
        state, q = self.network.apply(c["weights"], c["state"], c["obs"][None], c["is_first"][None])
        return c | {"state": state}, q[0]

    def taken(self, weights: Any, obs: Any, action: jax.Array) -> jax.Array:
        return jnp.take_along_axis(self.network.apply(weights, *obs)[1], action[..., None], axis=2)[..., 0]

    def act(self, c: Carry) -> tuple[Carry, dict[str, jax.Array], jax.Array]:
        following, seen, q = super().act(c)
        return following | {"is_first": seen["done"]}, seen | {"is_first": c["is_first"]}, q


def dqn(config: dict[str, Any]) -> Algorithm:
    setup, agent = Setup(config), config["agent"]
    size = agent["batch_size"]
    buffer = flashbax.make_flat_buffer(agent["replay"]["capacity"], size, size, add_batch_size=setup.count)

    def collect(c: Carry, _: None) -> tuple[Carry, None]:
        c, seen, _ = setup.act(c)
        return c | {"replay": buffer.add(c["replay"], seen)}, None

    def fit(learner: Carry, batch: Any) -> tuple[Carry, jax.Array]:
        now, best = batch.first, setup.network.apply(learner["target"], batch.second["obs"]).max(-1)
        c, loss = setup.update(learner, now["obs"], now["action"], now["reward"] + 0.99 * (1 - now["done"]) * best)
        target = optax.periodic_update(c["weights"], c["target"], c["updates"], agent["target"]["every_updates"])
        return c | {"target": target}, loss

    def learn(c: Carry, _: None) -> tuple[Carry, jax.Array]:
        key, draw = jax.random.split(c["key"])
        batch = buffer.sample(c["replay"], draw).experience
        learner = {name: c[name] for name in ("weights", "adam", "target", "updates")}
        if config["seeds"] == 1 and agent["network"]["kind"] == "mlp" and config["platform"] == "cpu":
            # purejaxrl branches on the warm-up, and in this case that is faster than not branching.
            due = c["steps"] > agent["warmup_steps"]
            learner, loss = jax.lax.cond(due, fit, lambda learner, _: (learner, 0.0), learner, batch)
        else:
            learner, loss = fit(learner, batch)
        return c | learner | {"key": key}, loss

    def init(key: jax.Array) -> Carry:
        c = setup.init(key)
        example = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), jax.eval_shape(setup.act, c)[1])
        c |= {"target": c["weights"], "replay": buffer.init(example)}
        return jax.lax.scan(collect, c, None, agent["warmup_steps"] // setup.count)[0]

    def step(c: Carry, _: None) -> tuple[Carry, Any]:
        c, _ = collect(c, None)
        c, loss = jax.lax.scan(learn, c, None, agent.get("updates_per_iteration", 1))
        return c, (loss.mean(), c["returns"].mean())

    return init, step


def pqn(config: dict[str, Any]) -> Algorithm:
    agent = config["agent"]
    setup, trace_decay = (RecurrentSetup if "core" in agent else Setup)(config), agent.get("trace_decay", 0.65)

    def collect(c: Carry, _: None) -> tuple[Carry, Any]:
        c, seen, q = setup.act(c)
        return c, (seen, q.max(-1))

    def back(carry: tuple[jax.Array, jax.Array], row: Any) -> tuple[Any, jax.Array]:
        (later, next_value), (reward, done, value) = carry, row
        result = reward + 0.99 * (1 - done) * (next_value + trace_decay * (later - next_value))
        return (result, value), result

    def step(c: Carry, _: None) -> tuple[Carry, Any]:
        first_state = c.get("state")
        c, (seen, values) = jax.lax.scan(collect, c, None, agent["rollout_steps"])
        last = setup.values(c)[1].max(-1)
        targets = jax.lax.scan(back, (last, last), (seen["reward"], seen["done"], values), reverse=True)[1]
        data = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (seen["obs"], seen["action"], targets))

        def epoch(c: Carry, _: None) -> tuple[Carry, jax.Array]:
            key, draw = jax.random.split(c["key"])
            order = jax.random.permutation(draw, targets.size).reshape(agent["minibatches"], -1)
            return jax.lax.scan(
                lambda c, b: setup.update(c, *b), c | {"key": key}, jax.tree.map(lambda x: x[order], data)
            )

        def along_environments(c: Carry, envs: jax.Array) -> tuple[Carry, jax.Array]:
            sequences = first_state[envs], seen["obs"][:, envs], seen["is_first"][:, envs]
            return setup.update(c, sequences, seen["action"][:, envs], targets[:, envs])

        def recurrent_epoch(c: Carry, _: None) -> tuple[Carry, jax.Array]:
            key, draw = jax.random.split(c["key"])
            order = jax.random.permutation(draw, setup.count).reshape(agent["minibatches"], -1)
            return jax.lax.scan(along_environments, c | {"key": key}, order)

        c, loss = jax.lax.scan(recurrent_epoch if "core" in agent else epoch, c, None, agent["epochs"])
        return c, (loss.mean(), c["returns"].mean())

    return setup.init, step

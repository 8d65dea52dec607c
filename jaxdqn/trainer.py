"""The fused loop: act, step, store, learn. Everything here is pure."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxdqn import loops
from jaxdqn.agents import DQN, Agent
from jaxdqn.agents.state import AgentState
from jaxdqn.envs import Env
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.evaluation import Episodes, Evaluation, Rounds, evaluate
from jaxdqn.naming import lookup
from jaxdqn.networks.qfunction import Weights
from jaxdqn.policy import Policy
from jaxdqn.precision import in_32_bits, narrowed
from jaxdqn.settings import AUTOMATIC, Automatic, OrAuto, Part, Steps, in_steps
from jaxdqn.spec import Metrics, PyTree, Transition
from jaxdqn.width import Tuned, at_tuned_width, unless_written

# Every key is folded from (seed, stream, clock), so no cadence of logging or saving changes what is learned.
_WEIGHTS, _RESET, _ACT, _ENV, _LEARN, _EVAL, _MEASURE = range(7)


class TrainState(NamedTuple):
    seed: jax.Array  # [2] uint32, the run's key
    agent: AgentState
    env: PyTree
    obs: PyTree  # [N, ...]
    episode_return: jax.Array  # [N] so far
    episode_length: jax.Array  # [N] so far


class Trainer(Part):
    """An environment, an agent and a duration. `jaxdqn.run` trains it; so can your own `scan` over `step`."""

    steps: OrAuto[Steps] = AUTOMATIC
    """Environment steps in each run, summed over its environments and rounded up to a whole iteration.
    By default `tuned.steps`, or more in a wide run."""
    horizon: Steps | Automatic = "auto"
    """The environment steps that percentages refer to. By default `steps`, as it was first given."""
    follow_width: bool = True
    """Let automatic and relative settings [follow `env.num_envs`](agents.md#width). Otherwise they stay as tuned."""
    tuned: Tuned = Tuned()
    env: Env = Env()
    """The environment."""
    agent: Agent = DQN()
    """The learner."""
    eval: Evaluation = Evaluation()
    """Greedy evaluation."""

    def __init__(self, env: Any = None, *, num_envs: int | None = None, **settings: Any) -> None:
        with under("env"):
            env = env if isinstance(env, Env) else Env(**env) if isinstance(env, dict) else Env(id=env)
            env = env if num_envs is None else env.replace(num_envs=num_envs)
        super().__init__(env=env, **settings)

    def resolve(self) -> Self:
        """A copy with everything automatic settled, or an InputError if the settings cannot work."""
        width = self.env.num_envs if self.follow_width else self.tuned.num_envs
        steps = unless_written(self.steps, self.tuned.steps_for(width))
        horizon = unless_written(self.horizon, steps)
        with under("env"):
            env = self.env.resolve()
            spec = env.build().spec
            env.build(self.eval.rounds(env, horizon).size)
        with under("agent"):
            is_wide = width > self.tuned.num_envs
            agent = self.agent.widened(spec, self.tuned.widening(width, horizon)) if is_wide else self.agent
            agent = at_tuned_width(agent).resolve(spec, horizon)
        evaluation = self.eval.replace(every_steps=in_steps(self.eval.every_steps, horizon))
        trainer = self.replace(steps=steps, horizon=horizon, env=env, agent=agent, eval=evaluation)
        loop = Loop(trainer)
        if loop.iterations <= loop.warmup:
            warmup = loop.warmup * loop.steps_per_iteration
            reason = (
                f"no update would happen, since the first {warmup} only observe. Raise it, or lower agent.warmup_steps."
            )
            raise bad_value("steps", steps, reason)
        if loop.iterations * max(agent.rollout_steps, agent.updates()) >= 2**31:
            reason = "each environment's steps, and the updates, must stay below 2^31. Use more environments."
            raise bad_value("steps", steps, reason)
        if self.eval.network == "target" and not isinstance(agent, DQN):
            raise bad_value("eval.network", "target", "this agent has no target network. Use 'online'.")
        return trainer

    @property
    def iterations(self) -> int:
        """The calls of `step`, after `init`, that make up `steps`."""
        loop = Loop(self.resolve())
        return loop.iterations - loop.warmup

    def init(self, seed: int | jax.Array) -> TrainState:
        """The state for an integer seed or a key, after the phase that only observes."""
        loop = Loop(self.resolve())
        return jax.lax.scan(loop.collect, loop.start(seed), jnp.arange(loop.warmup))[0]

    def step(self, state: TrainState, iteration: int | jax.Array) -> tuple[TrainState, Metrics]:
        """Iteration number `iteration`, counted from 0: a body for `jax.lax.scan`.

        The metrics are scalars. `episode_return`, `episode_length` and the environment's episode metrics are
        means over the `episodes` that ended in this iteration, and NaN if none did.
        """
        loop = Loop(self.resolve())
        since_start = jnp.asarray(iteration) + loop.warmup
        state, played = loop.collect(state, since_start)
        state, learned = loop.learn(state, since_start)
        ended = played["episodes"]
        return state, learned | {column(name): x / ended if is_per_episode(name) else x for name, x in played.items()}

    def evaluate(self, state: TrainState, key: jax.Array) -> Episodes:
        """The `returns` and `lengths` of `eval.episodes` greedy episodes, or of 16 where that is automatic."""
        trainer = self.update({"eval.episodes": 16}) if self.eval.episodes == AUTOMATIC else self
        return Loop(trainer.resolve()).evaluate(state, key)


_ENDED = "#ended/"


def is_per_episode(metric: str) -> bool:
    """Whether `Loop` gives it as a sum over `episodes`."""
    return metric in ("episode_return", "episode_length") or metric.startswith(_ENDED)


def column(metric: str) -> str:
    """What users call one of `Loop`'s metrics."""
    return metric.removeprefix(_ENDED)


def _key(seed: jax.Array, stream: Any, clock: Any = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), stream), clock)


class Loop:
    """The pure functions of a resolved `Trainer`. Iterations count from the first one of the warm-up."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.agent = trainer, narrowed(trainer.agent)
        self.env = trainer.env.build()
        self.spec = self.env.spec
        self.steps_per_iteration = self.spec.num_envs * self.agent.rollout_steps
        self.iterations = -(-trainer.steps // self.steps_per_iteration)
        self.warmup = self.agent.warmup_iterations(self.spec)

    def start(self, seed: Any, weights: Weights | None = None) -> TrainState:
        if jax.dtypes.issubdtype(jnp.result_type(seed), jax.dtypes.prng_key):
            seed = jax.random.key_data(seed)
        elif jnp.ndim(seed) == 0:
            seed = jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))
        agent = in_32_bits(self.agent.init)(self.spec, _key(seed, _WEIGHTS), weights)
        zeros = jnp.zeros(self.spec.num_envs, jnp.float32)
        return TrainState(seed, agent, *self.env.reset(_key(seed, _RESET)), zeros, jnp.zeros_like(zeros, jnp.int32))

    def restart(self, state: TrainState, iteration: jax.Array) -> TrainState:
        """Begins new episodes, for environments whose state was lost. No transition spans the gap."""
        tick = iteration * self.agent.rollout_steps
        env, obs = self.env.reset(_key(state.seed, _RESET, tick))
        zeros = map(jnp.zeros_like, (state.episode_return, state.episode_length))
        return TrainState(state.seed, in_32_bits(self.agent.cut)(self.spec, state.agent, tick), env, obs, *zeros)

    def _advance(self, state: TrainState, tick: jax.Array) -> tuple[TrainState, Metrics]:
        """One step of every environment."""
        act_key, env_key = jax.vmap(_key, (None, 0, None))(state.seed, jnp.array([_ACT, _ENV]), tick)
        agent, action = in_32_bits(self.agent.act)(self.spec, state.agent, state.obs, act_key, tick)
        env, step = self.env.step(env_key, state.env, action)
        transition = Transition(state.obs, action, step.reward, step.terminated, step.truncated, step.final_obs)
        agent = in_32_bits(self.agent.observe)(self.spec, agent, transition, tick)

        so_far = state.episode_return + step.reward, state.episode_length + 1
        at_end = {"episodes": jnp.ones_like(step.reward), "episode_return": so_far[0], "episode_length": so_far[1]}
        at_end |= {f"{_ENDED}env/{name}": x.reshape(len(x), -1).mean(1) for name, x in step.episode_metrics.items()}
        at_end = dict(sorted(at_end.items()))  # as JAX orders them, so that a loop adds them up with no shuffle
        sums = jnp.where(step.done, jnp.stack(list(at_end.values()), dtype=jnp.float32), 0).sum(axis=1)
        metrics = {
            f"env/{k}": jnp.mean(v, dtype=jnp.float32) / self.agent.rollout_steps for k, v in step.metrics.items()
        }
        metrics |= zip(at_end, sums, strict=True)
        return TrainState(state.seed, agent, env, step.obs, *(jnp.where(step.done, 0, x) for x in so_far)), metrics

    def collect(self, state: TrainState, iteration: jax.Array) -> tuple[TrainState, Metrics]:
        """An iteration that only observes."""
        count = self.agent.rollout_steps
        if count == 1:
            return self._advance(state, iteration)
        return loops.over_clocks(self._advance, state, iteration * count + jnp.arange(count))

    def learn(self, state: TrainState, iteration: jax.Array) -> tuple[TrainState, Metrics]:
        tick = (iteration + 1) * self.agent.rollout_steps
        updates = (iteration - self.warmup) * self.agent.updates()
        key = _key(state.seed, _LEARN, iteration)
        agent = in_32_bits(self.agent.prepare)(self.spec, state.agent, key, tick)
        agent, metrics = in_32_bits(self.agent.learn)(self.spec, agent, key, tick, updates)
        return state._replace(agent=agent), metrics

    def trainers_step(self, state: TrainState, iteration: jax.Array) -> tuple[TrainState, Metrics]:
        """A subclass's `Trainer.step`, in place of `collect` and `learn`: on this clock, and with sums for means."""
        state, metrics = self.trainer.step(state, iteration - self.warmup)
        metrics, ended = dict(metrics), metrics["episodes"]
        for name in filter(is_per_episode, jax.eval_shape(self.collect, state, iteration)[1]):
            metrics[name] = jnp.where(ended > 0, metrics.pop(column(name)) * ended, 0)
        return state, {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}

    def policy(self, state: TrainState) -> Weights:
        return state.agent.target_weights if self.trainer.eval.network == "target" else state.agent.online

    def evaluation_key(self, seed: jax.Array, iteration: jax.Array) -> jax.Array:
        return _key(seed, _EVAL, iteration)

    @functools.cached_property
    def rounds(self) -> Rounds:
        return self.trainer.eval.rounds(self.trainer.env, int(self.trainer.horizon))

    def evaluate(self, state: TrainState, key: jax.Array, is_final: Any = True) -> Episodes:
        env, q_function = self.trainer.env.build(self.rounds.size), self.agent.q_function(self.spec)
        play = functools.partial(evaluate, env, q_function, self.policy(state), max_steps=self.trainer.eval.max_steps)
        return self.rounds.play(play, key, is_final)

    @in_32_bits
    def measure(self, state: TrainState, iteration: jax.Array) -> Metrics:
        """What `eval.measure` gives after `iteration` iterations, as scalars under the names of their columns."""
        settings = self.trainer.eval
        if settings.measure is None:
            return {}
        with under("eval.measure"):
            if not callable(function := lookup(settings.measure)):
                raise bad_value("", settings.measure, "expected a function of `(policy, batch)`.")
        key, tick = _key(state.seed, _MEASURE, iteration), iteration * self.agent.rollout_steps
        batch = self.agent.sample(self.spec, state.agent, key, tick, settings.measure_size)
        values = function(Policy(self.agent.q_function(self.spec), self.policy(state)), batch)
        if not isinstance(values, Mapping):
            raise InputError("must return a dictionary from names to numbers, such as {'rank': rank}.", "eval.measure")
        return {f"eval/{name}": jnp.asarray(x, jnp.float32).mean() for name, x in values.items()}

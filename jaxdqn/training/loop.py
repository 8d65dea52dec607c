"""The fused loop: act, step, store, learn. Everything here is pure. N is the number of environments."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.agents.hooks import Parts
from jaxdqn.agents.state import AgentState, without_parts
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.networks.qfunction import Weights
from jaxdqn.objects.naming import lookup
from jaxdqn.policy import Policy
from jaxdqn.spec import Metrics, PyTree, Transition
from jaxdqn.training import faults
from jaxdqn.training.evaluation import EpisodeBudget, Played, play_episodes
from jaxdqn.training.settings import TrainerSettings
from jaxdqn.xla import loops
from jaxdqn.xla.precision import in_32_bits, narrowed

# Every key is folded from (seed, stream, clock), so no cadence of logging or saving changes what is learned.
_WEIGHTS, _RESET, _ACT, _ENV, _LEARN, _EVAL, _MEASURE = range(7)


class TrainState(NamedTuple):
    seed: jax.Array  # [2] uint32, the run's key
    agent: AgentState
    env: PyTree
    obs: PyTree  # [N, ...]
    episode_return: jax.Array  # [N] the running episode's return so far
    episode_length: jax.Array  # [N] the running episode's steps so far
    fault: jax.Array  # [2] the first NaN or infinity, from `faults.first`, or zeros


_ENDED = "#ended/"


def is_per_episode(metric: str) -> bool:
    """Whether `Loop` reports `metric` as a sum over the episodes that ended."""
    return metric in ("episode_return", "episode_length") or metric.startswith(_ENDED)


def column(metric: str) -> str:
    """The column name that users see for one of `Loop`'s metrics."""
    return metric.removeprefix(_ENDED)


def _key(seed: jax.Array, stream: Any, clock: Any = 0) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), stream), clock)


Phase = Callable[[Any, TrainState, jax.Array], tuple[TrainState, Metrics]]
"""A method of `Loop` that takes the state and the iteration's number."""


class Loop:
    """The pure functions of a resolved `Trainer`. Iterations count from the start of the warm-up."""

    def __init__(self, trainer: TrainerSettings) -> None:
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
        agent = self._init_agent(_key(seed, _WEIGHTS), weights)
        zeros = jnp.zeros(self.spec.num_envs, jnp.float32)
        env, obs = self.env.reset(_key(seed, _RESET))
        fault = faults.first(faults.none_yet(), faults.in_reset(self.spec, obs).max(), tick=0)
        return TrainState(seed, agent, env, obs, zeros, jnp.zeros_like(zeros, jnp.int32), fault)

    def restart(self, state: TrainState, iteration: jax.Array) -> TrainState:
        """Begins new episodes, for environments whose state was lost. No transition spans the gap."""
        tick = iteration * self.agent.rollout_steps
        env, obs = self.env.reset(_key(state.seed, _RESET, tick))
        agent = in_32_bits(self.agent.cut)(self.spec, state.agent, tick)
        returns, lengths = map(jnp.zeros_like, (state.episode_return, state.episode_length))
        fault = faults.first(state.fault, faults.in_reset(self.spec, obs).max(), tick)
        return TrainState(state.seed, agent, env, obs, returns, lengths, fault)

    @in_32_bits
    def _observe(self, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        parts = Parts(self.agent, self.spec, state, tick)
        return parts.with_agents_observe(parts.reward(step))

    @in_32_bits
    def _init_agent(self, key: jax.Array, weights: Weights | None) -> AgentState:
        """The agent's `init`, with the parts' states added if the agent overrides it and leaves them out."""
        state = self.agent.init(self.spec, key, weights)
        if state.parts:
            return state
        state = state._replace(online=self.agent.with_tails(state.online))
        states, params = Parts(self.agent, self.spec, state, jnp.int32(0)).init(key)
        for name in params:
            raise InputError("has parameters, so the agent's `init` must start from `super().init`.", name)
        return state._replace(parts=states)

    def _advance(self, state: TrainState, tick: jax.Array) -> tuple[TrainState, Metrics]:
        """Acts, steps every environment once, and lets the agent observe the transitions."""
        act_key, env_key = jax.vmap(_key, (None, 0, None))(state.seed, jnp.array([_ACT, _ENV]), tick)
        agent, action = in_32_bits(self.agent.act)(self.spec, state.agent, state.obs, act_key, tick)
        env, step = self.env.step(env_key, state.env, action)
        transition = Transition(state.obs, action, step.reward, step.terminated, step.truncated, step.final_obs)
        agent = self._observe(agent, transition, tick)

        so_far = state.episode_return + step.reward, state.episode_length + 1
        at_end = {"episodes": jnp.ones_like(step.reward), "episode_return": so_far[0], "episode_length": so_far[1]}
        at_end |= {f"{_ENDED}env/{name}": x.reshape(len(x), -1).mean(1) for name, x in step.episode_metrics.items()}
        at_end = dict(sorted(at_end.items()))  # JAX's key order, so that a loop sums them without reordering
        sums = jnp.where(step.done, jnp.stack(list(at_end.values()), dtype=jnp.float32), 0).sum(axis=1)
        metrics = {
            f"env/{k}": jnp.mean(v, dtype=jnp.float32) / self.agent.rollout_steps for k, v in step.metrics.items()
        }
        metrics |= zip(at_end, sums, strict=True)
        returns, lengths = (jnp.where(step.done, 0, x) for x in so_far)
        fault = faults.first(state.fault, faults.in_step(self.spec, step), tick + 1)
        return TrainState(state.seed, agent, env, step.obs, returns, lengths, fault), metrics

    def collect(self, state: TrainState, iteration: jax.Array) -> tuple[TrainState, Metrics]:
        """Takes one iteration's environment steps, without learning."""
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
        fault = faults.first(state.fault, faults.in_updates(metrics), tick)
        return state._replace(agent=agent, fault=fault), metrics

    def policy(self, state: TrainState) -> Weights:
        is_target = self.trainer.eval.network == "target"
        return without_parts(state.agent.target_weights if is_target else state.agent.online)

    @functools.cached_property
    def rounds(self) -> EpisodeBudget:
        return self.trainer.eval.rounds(self.trainer.env, int(self.trainer.horizon))

    def evaluate(self, state: TrainState, iteration: jax.Array) -> Played:
        """The evaluation that follows `iteration` iterations."""
        return self.play(state, _key(state.seed, _EVAL, iteration), is_final=iteration == self.iterations)

    def play(self, state: TrainState, key: jax.Array, is_final: Any = True) -> Played:
        env, q_function = self.trainer.env.build(self.rounds.size), self.agent.q_function(self.spec)
        weights, max_steps = self.policy(state), self.trainer.eval.max_steps
        play = functools.partial(play_episodes, env, q_function, weights, max_steps=max_steps)
        return self.rounds.play(play, key, is_final)

    @in_32_bits
    def measure(self, state: TrainState, iteration: jax.Array) -> Metrics:
        """The results of `eval.measure` after `iteration` iterations, as scalars keyed by column name."""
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

"""`Trainer`: the loop as users call it, and as they may override it."""

import contextlib
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxdqn.agents import DQN
from jaxdqn.envs import Env
from jaxdqn.envs.config import KeptEnv, one_call
from jaxdqn.errors import InputError, bad_value, under
from jaxdqn.networks.qfunction import Weights
from jaxdqn.objects.naming import is_reference
from jaxdqn.settings import resolve_fields
from jaxdqn.settings.width import at_tuned_width, unless_written
from jaxdqn.spec import Metrics, PyTree
from jaxdqn.training.evaluation import Episodes, Played
from jaxdqn.training.loop import Loop, Phase, TrainState, column, is_per_episode
from jaxdqn.training.settings import TrainerSettings


class Trainer(TrainerSettings):
    """An environment, an agent and a duration. `jaxdqn.run` trains it; so can your own `scan` over `step`."""

    __slots__ = ("_kept_env",)

    def __init__(self, env: Any = None, *, num_envs: int | None = None, **settings: Any) -> None:
        with under("env"):
            env = env if isinstance(env, Env) else Env(**env) if isinstance(env, dict) else Env(id=env)
            env = env if num_envs is None else env.replace(num_envs=num_envs)
        super().__init__(env=env, **settings)

    @one_call(within_another=True)
    def resolve(self) -> Self:  # type: ignore[override]
        """A copy with every automatic setting resolved. Raises an InputError if the settings cannot work."""
        with under("env"):
            env = self.env.resolve()
        width = env.num_envs if self.follow_width else self.tuned.num_envs
        steps = unless_written(self.steps, self.tuned.steps_for(width))
        horizon = unless_written(self.horizon, steps)
        with under("env"):
            spec = env.build().spec
            env.build(self.eval.rounds(env, horizon).size)
        with under("agent"):
            is_wide = width > self.tuned.num_envs
            agent = self.agent.widened(spec, self.tuned.widening(width, horizon)) if is_wide else self.agent
            agent = at_tuned_width(agent).resolve(spec, horizon)
        trainer = self.replace(steps=steps, horizon=horizon, env=env, agent=agent)
        trainer = resolve_fields(trainer, horizon, leave=("env", "agent"))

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

    def _with_same_env(self) -> contextlib.AbstractContextManager[None]:
        if not hasattr(self, "_kept_env"):
            object.__setattr__(self, "_kept_env", KeptEnv(self.env))
        return self._kept_env.one_call()  # type: ignore[attr-defined]

    def _loop(self) -> Loop:
        with self._with_same_env():
            return Loop(self.resolve())

    @property
    def iterations(self) -> int:
        """The number of calls of `step`, after `init`, that complete `steps`."""
        loop = self._loop()
        return loop.iterations - loop.warmup

    def init(self, seed: int | jax.Array) -> TrainState:
        """The initial state for an integer seed or a key. It includes the warm-up, which observes without learning."""
        loop = self._loop()
        return jax.lax.scan(loop.collect, loop.start(seed), jnp.arange(loop.warmup))[0]

    def step(self, state: TrainState, iteration: int | jax.Array) -> tuple[TrainState, Metrics]:
        """Runs iteration number `iteration`, counted from 0. Use it as the body of `jax.lax.scan`.

        The metrics are scalars. `episode_return`, `episode_length` and the environment's episode metrics are
        means over the `episodes` that ended in this iteration, and NaN if none did.
        """
        loop = self._loop()
        since_start = jnp.asarray(iteration) + loop.warmup
        following, played = loop.collect(_with_env_classes(loop, state), since_start)
        following, learned = loop.learn(following, since_start)
        ended = played["episodes"]
        return _arranged_as(state, following), learned | {
            column(name): x / ended if is_per_episode(name) else x for name, x in played.items()
        }

    def evaluate(self, state: TrainState, key: jax.Array) -> Episodes:
        """The `returns` and `lengths` of `eval.episodes` greedy episodes: by default 100, or fewer if they are long."""
        with self._with_same_env():
            loop = self._loop()
            sized = Loop(loop.trainer.update({"eval.episodes": loop.rounds.fitting_episodes}))
            return sized.play(state, key).episodes


def _arranged_as(like: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def _with_env_classes(loop: Loop, state: TrainState) -> TrainState:
    """Rebuilds `state` with the classes of `loop`'s environment, since a factory may define new ones on each call."""
    if isinstance(loop.trainer.env.id, str) and not is_reference(loop.trainer.env.id):
        return state
    env, obs = _arranged_as(jax.eval_shape(loop.env.reset, jax.random.key(0)), (state.env, state.obs))
    return state._replace(env=env, obs=obs)


class TrainersLoop(Loop):
    """The loop that `run` drives. It goes through any `init`, `step` or `evaluate` that a subclass has overridden."""

    trainer: Trainer

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.trainer), method) is not getattr(Trainer, method)

    @property
    def first_iteration(self) -> int:
        """The iteration that follows `start`. `Trainer.init` includes the warm-up."""
        return self.warmup if self._overrides("init") else 0

    @property
    def phases(self) -> list[Phase]:
        """The phases of an iteration after the warm-up, in order. A warm-up iteration only collects."""
        return [TrainersLoop.step] if self._overrides("step") else [Loop.collect, Loop.learn]

    def start(self, seed: Any, weights: Weights | None = None) -> TrainState:
        if not self._overrides("init"):
            return super().start(seed, weights)
        if weights is not None:
            raise InputError("cannot be used with a Trainer that has an `init` of its own.", "start_from")
        return self.trainer.init(seed)

    def step(self, state: TrainState, iteration: jax.Array) -> tuple[TrainState, Metrics]:
        """`Trainer.step`, with its means over episodes turned back into sums, which can be added over iterations."""
        state, metrics = self.trainer.step(state, iteration - self.warmup)
        metrics, ended = dict(metrics), metrics["episodes"]
        for name in filter(is_per_episode, jax.eval_shape(self.collect, state, iteration)[1]):
            metrics[name] = jnp.where(ended > 0, metrics.pop(column(name)) * ended, 0)
        return state, {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}

    def play(self, state: TrainState, key: jax.Array, is_final: Any = True) -> Played:
        if self._overrides("evaluate"):
            return Played(self.trainer.evaluate(state, key), fault=jnp.int32(0))
        return super().play(state, key, is_final)

    @property
    def has_users_evaluation(self) -> bool:
        return self._overrides("evaluate")

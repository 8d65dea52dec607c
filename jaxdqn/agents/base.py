"""What every agent does: act, observe and learn.

`tick` is the number of steps that each environment has taken so far. N is the number of environments, and B the size
of a batch. The settings are in `settings.py`, and `Parts` calls whatever else is switched on, such as an ensemble.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxdqn.agents.hooks import Parts
from jaxdqn.agents.lessons import Lesson
from jaxdqn.agents.metrics import averaged
from jaxdqn.agents.optimizers import clipped
from jaxdqn.agents.plasticity import with_dormant_share
from jaxdqn.agents.settings import AgentSettings
from jaxdqn.agents.state import PARTS, AgentState
from jaxdqn.agents.unit import damped, unit_free, unit_free_priority
from jaxdqn.errors import InputError
from jaxdqn.networks import inputs, units
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import Weights
from jaxdqn.spec import Batch, Metrics, PyTree, Spec, Transition
from jaxdqn.spec.transitions import shaped_reward

Objective = Callable[[Weights], tuple[jax.Array, tuple[Any, Metrics]]]


def noise_key_of(key: jax.Array) -> jax.Array:
    """A key for the network's noise, independent of what the explorer or replay draws from `key` itself."""
    return jax.random.fold_in(key, 2**31)  # `split` and random bits count up from 0, so they never reach this


class Agent(AgentSettings):
    """The base of all agents. A new one writes `updates`, `observe` and `learn`; a variant subclasses DQN or PQN."""

    def init(self, spec: Spec, key: jax.Array, weights: Weights | None = None) -> AgentState:
        """The agent's initial state, starting from `weights` if they are given."""
        q_function = self.q_function(spec)
        if weights is None:
            stats = inputs.init_stats(spec, self.obs_scale) if self.normalize_obs else {}
            weights = self.with_tails(q_function.init(key)._replace(stats=stats))
        state = AgentState(weights, optimizer=None, target=None, memory=None, carry=q_function.start(spec.num_envs))
        states, params = Parts(self, spec, state, jnp.int32(0)).init(key)
        if params:
            weights = weights._replace(params=weights.params | {PARTS: params})
        return state._replace(online=weights, optimizer=self.built_optimizer.init(weights.params), parts=states)

    def act(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array]:
        """The next state, and the explorer's actions [N] for observations [N, ...]."""
        state, action, _ = self.explore(spec, state, obs, key, tick)
        return state, action

    def explore(
        self, spec: Spec, state: AgentState, obs: PyTree, key: jax.Array, tick: jax.Array
    ) -> tuple[AgentState, jax.Array, Prediction]:
        """Like `act`, but also returns the Q-values [N, A] that the actions were drawn from."""
        online = state.online._replace(stats=inputs.update_stats(spec, state.online.stats, obs, tick))
        state = state._replace(online=online)
        state, q_function = Parts(self, spec, state, tick).before_act(key, self.q_function(spec))
        carry, values = q_function.step(online, state.carry, obs, "act", noise_key_of(key))
        state = Parts(self, spec, state._replace(carry=carry), tick).after_act(values)
        explorer = Parts(self, spec, state, tick).bound("explorer", self.explorer)
        action = explorer(key, values._replace(q=values.q / q_function.scale), self._explorer_step(spec, tick))
        return state, action.astype(jnp.int32), values

    def shaped(self, step: Transition) -> Transition:
        """`step`, with its rewards clipped and scaled for learning."""
        return step._replace(reward=shaped_reward(step.reward, self.reward_clip, units.fixed_scale(self.reward_scale)))

    def observe(self, spec: Spec, state: AgentState, step: Transition, tick: jax.Array) -> AgentState:
        """Updates the carry and the parts with N transitions. A subclass calls this, then stores `shaped(step)`."""
        carry = self.q_function(spec).after(state.carry, step.action, step.reward, step.done)
        return Parts(self, spec, state._replace(carry=carry), tick).observe(step)

    def stores_what_it_observes(self) -> bool:
        """Whether the agent's memory is known to hold only the transitions that the parts have observed."""
        return False

    def cut(self, spec: Spec, state: AgentState, tick: jax.Array) -> AgentState:
        """Ends every running episode, because the environments are about to be reset."""
        return Parts(self, spec, state._replace(carry=self.q_function(spec).start(spec.num_envs)), tick).cut()

    def prepare(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array) -> AgentState:
        """Runs before each `learn`, and lets the parts change the weights, as a reset does."""
        return Parts(self, spec, state, tick).prepare(key)

    def scale_stored_values(self, state: AgentState, factor: jax.Array) -> AgentState:
        """Multiplies any Q-values stored while acting by `factor`, to match a rescaling of the network's outputs."""
        return state

    def learn(
        self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, updates: jax.Array
    ) -> tuple[AgentState, Metrics]:
        """Makes one iteration's updates, and returns the state and scalar metrics. `updates` counts earlier ones."""
        raise NotImplementedError

    def sample(self, spec: Spec, state: AgentState, key: jax.Array, tick: jax.Array, size: int) -> Batch:
        """A batch of `size` stored transitions, drawn uniformly, for `eval.measure`."""
        raise InputError("needs a batch, and this agent has no `sample` method to give one.", "eval.measure")

    def study(
        self,
        spec: Spec,
        state: AgentState,
        tick: jax.Array,
        lesson: Lesson,
        unpack: Callable[[Weights], Weights] = lambda weights: weights,
    ) -> tuple[AgentState, jax.Array, Metrics]:
        """Takes one gradient step on the agent's `loss`. Returns the state, the priorities [B] and the metrics.

        `unpack` restores the network's layout of the weights, if the optimiser holds them in another (see `Bundle`).
        """
        q_function, before = self.q_function(spec), unpack(state.online)
        target = before if state.target is None else state.target_weights
        parts = Parts(self, spec, state._replace(online=before), tick)
        lesson = parts.lesson(lesson)
        state = state._replace(parts=parts.before_update(lesson).parts)

        def objective(packed: Weights) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
            online = unpack(packed)
            parts = Parts(self, spec, state._replace(online=online), tick)
            loss, (priority, metrics) = lesson.objective(parts.bound("loss", self.loss), q_function, online, target)
            own_losses, own_metrics = parts.own_losses(lesson.batch)
            for own in own_losses:  # adds a gradient but no value; the division cancels `descend`'s scaling
                scaling = unit_free(1.0, self.head.loss_degree, self.reward_scale, online)
                loss += (own - jax.lax.stop_gradient(own)) / scaling
            return loss, (priority, metrics | own_metrics)

        state_after, priority, metrics = self.descend(spec, state, tick, objective)
        if before.state:  # update running statistics once, on `batch.obs`, however often the loss calls the network
            updated = q_function.updated_state(before, lesson.batch.obs, jax.random.fold_in(lesson.key, 0))
            state_after = state_after._replace(online=state_after.online._replace(state=updated))
        if self.dormant_below is not None:
            metrics = with_dormant_share(metrics, q_function.activations(before, lesson.batch.obs), self.dormant_below)
        return state_after, unit_free_priority(priority, self.head.priority_degree, self.reward_scale, before), metrics

    def descend(
        self, spec: Spec, state: AgentState, tick: jax.Array, objective: Objective
    ) -> tuple[AgentState, Any, Metrics]:
        """Takes one gradient step on `objective`, which returns `(loss, (extra, metrics))`. `extra` is passed on."""
        online, params = state.online, state.online.params

        def unit_free_loss(params: PyTree) -> tuple[jax.Array, Any]:
            loss, passed = objective(online._replace(params=params))
            return unit_free(loss, self.head.loss_degree, self.reward_scale, online), (loss, *passed)

        grads, (loss, extra, metrics) = jax.grad(unit_free_loss, has_aux=True)(params)
        grads, norm = clipped(damped(grads, self.head.loss_degree, online), self.max_grad_norm)
        changes, optimizer = self.built_optimizer.update(grads, state.optimizer, params, self.gauges(spec, tick)["lr"])
        state = state._replace(online=online._replace(params=optax.apply_updates(params, changes)), optimizer=optimizer)
        return state, extra, averaged(metrics, units.fixed_scale(self.reward_scale)) | {"loss": loss, "grad_norm": norm}

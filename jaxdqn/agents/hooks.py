"""Parts of an agent that keep state or have parameters of their own, and how an agent calls them.

N is the number of environments, and B the size of a batch.
"""

import contextvars
import copy
import dataclasses
import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxdqn.agents.lessons import Lesson
from jaxdqn.agents.state import PARTS, AgentState
from jaxdqn.errors import InputError
from jaxdqn.networks import inputs
from jaxdqn.networks.predictions import Prediction
from jaxdqn.networks.qfunction import QFunction, Weights
from jaxdqn.settings import Part
from jaxdqn.spec import Batch, Metrics, PyTree, Spec, Transition


class _Binding(NamedTuple):
    parts: "Parts"
    name: str


class Hooks(Part):
    """A part that the agent calls at each stage of training. Every hook does nothing unless it is overridden."""

    __slots__ = ("_binding",)  # set on a copy by `Parts.bound`

    stream: ClassVar[int | None] = None
    """The number folded into the agent's keys to derive this part's keys. By default, a hash of the part's name."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__(kind)
        for name in inspect.get_annotations(cls).keys() & vars(Hooks).keys() - {"stream", "kind", "kinds"}:
            raise InputError("is the name of a hook or a property of `Addon`. Rename it.", f"{cls.__name__}.{name}")

    @property
    def _parts(self) -> "Parts":
        if not hasattr(self, "_binding"):
            reason = "can read its state, its parameters and the agent only in its hooks and in `__call__`."
            raise InputError(reason, type(self).__name__)
        return self._binding.parts

    @property
    def _name(self) -> str:
        return self._binding.name  # type: ignore[attr-defined]

    @property
    def state(self) -> PyTree:
        """The part's own state, as `init` or the last hook returned it."""
        return self._parts.state.parts[self._name]

    @property
    def params(self) -> PyTree:
        """The part's own parameters, which the agent's optimiser trains."""
        return self.weights.params[PARTS][self._name]

    @property
    def agent(self) -> Any:
        """The agent that the part belongs to."""
        return self._parts.agent

    @property
    def spec(self) -> Spec:
        """The environment's `num_envs`, `num_actions` and observations. `spec.zeros(1)` is a batch of one."""
        return self._parts.spec

    @property
    def tick(self) -> jax.Array:
        """The steps that each environment has taken."""
        return self._parts.tick

    @property
    def step(self) -> jax.Array:
        """The total steps over all environments, which is what a `Schedule` takes."""
        return steps_at(self.spec, self.tick)

    @property
    def weights(self) -> Weights:
        """The online network's weights."""
        return self._parts.state.online

    def scaled(self, obs: PyTree) -> PyTree:
        """Scales raw observations [B, ...] to the floats that the agent's network takes."""
        return inputs.scale(self.spec, self.weights.stats, obs)

    def is_on(self) -> bool:
        """Whether the hooks are called at all. A part that is off has no state, and is not in the compiled loop."""
        return True

    def init(self, key: jax.Array) -> PyTree:
        """The part's initial state: any tree of arrays."""
        return ()

    def init_params(self, key: jax.Array) -> PyTree:
        """The part's initial parameters: any tree of float arrays, or None."""
        return None

    def before_act(self, key: jax.Array, q_function: QFunction) -> tuple[PyTree, QFunction]:
        """The part's next state, and the Q-function to act with."""
        return self.state, q_function

    def after_act(self, values: Prediction) -> PyTree:
        """The part's next state, given the Q-values [N, A] that the agent acted on."""
        return self.state

    def reward(self, step: Transition) -> jax.Array:
        """The rewards [N] to learn from, in the environment's units. Reported returns do not change."""
        return step.reward

    def observe(self, step: Transition) -> PyTree:
        """The part's next state, given one transition from every environment."""
        return self.state

    def cut(self) -> PyTree:
        """The part's next state when every running episode is abandoned, as on resuming with Gymnasium."""
        return self.state

    def prepare(self, key: jax.Array, state: AgentState) -> tuple[PyTree, AgentState]:
        """Runs before each iteration's updates. Returns the part's next state and the agent's."""
        return self.state, state

    def lesson(self, lesson: Lesson) -> Lesson:
        """Returns the `Lesson` that an update learns from. Replace `lesson.batch` to change the transitions."""
        return lesson

    def before_update(self, lesson: Lesson) -> PyTree:
        """The part's next state, given the `Lesson` that an update is about to learn from."""
        return self.state

    def own_loss(self, batch: Batch) -> tuple[jax.Array, Metrics] | None:
        """A loss [B] that trains `params` in each update, and metrics, which are logged as `NAME/metric`."""
        return None


class Addon(Hooks, kind="none"):
    """A part with state or parameters of its own, such as a learned bonus. Give it a name in `agent.addons`.

    Several are called in the alphabetical order of their names.
    A loss, a bootstrap, an explorer or a target gets the same hooks if it also inherits from `Addon`.
    """

    kinds: ClassVar[dict[str, type[Any]]] = {}

    def is_on(self) -> bool:
        return type(self) is not Addon


def steps_at(spec: Spec, tick: jax.Array) -> jax.Array:
    """The total steps over all environments at `tick`, as a float so that it cannot overflow."""
    return jnp.asarray(tick, jnp.float32) * spec.num_envs


def _key_for(part: Hooks, key: jax.Array) -> jax.Array:
    # `split` and random bits count up from 0, so they never reach a number of 2^31 or more.
    return jax.random.fold_in(key, part.stream or zlib.crc32(part._name.encode()) | 2**31)


_have_observed = contextvars.ContextVar("have_observed", default=False)


@dataclasses.dataclass(frozen=True)
class Parts:
    """An agent's parts at one moment. Each method calls the hook of that name on every part, in order."""

    agent: Any
    spec: Spec
    state: AgentState
    tick: jax.Array

    def bound(self, name: str, part: Any) -> Any:
        """A copy of `part` that can read its `state` and `params`. A part without hooks is returned unchanged."""
        if isinstance(part, Hooks):
            part = copy.copy(part)
            object.__setattr__(part, "_binding", _Binding(self, name))
        return part

    def __iter__(self) -> Iterator[Hooks]:
        return (self.bound(name, part) for name, part in self.agent.parts().items() if name in self.state.parts)

    def _next_states(self, hook: Callable[[Hooks], PyTree]) -> AgentState:
        return self.state._replace(parts={part._name: hook(part) for part in self})

    def init(self, key: jax.Array) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        """The parts' initial states and initial parameters, each keyed by the part's name."""
        every = (self.bound(name, part) for name, part in self.agent.parts().items())
        parts = [part for part in every if part.is_on()]
        states = {part._name: part.init(_key_for(part, key)) for part in parts}
        params = {part._name: part.init_params(jax.random.fold_in(_key_for(part, key), 2**31)) for part in parts}
        return states, {name: tree for name, tree in params.items() if tree is not None}

    def before_act(self, key: jax.Array, q_function: QFunction) -> tuple[AgentState, QFunction]:
        states = {}
        for part in self:
            states[part._name], q_function = part.before_act(_key_for(part, key), q_function)
        return self.state._replace(parts=states), q_function

    def after_act(self, values: Prediction) -> AgentState:
        return self._next_states(lambda part: part.after_act(values))

    def reward(self, step: Transition) -> Transition:
        for part in self:
            step = step._replace(reward=part.reward(step))
        return step

    def observe(self, step: Transition) -> AgentState:
        _have_observed.set(True)
        return self._next_states(lambda part: part.observe(step))

    def with_agents_observe(self, step: Transition) -> AgentState:
        """Calls the agent's `observe`, and then the parts' if the agent overrides it without calling them."""
        _have_observed.set(False)
        state = self.agent.observe(self.spec, self.state, step, self.tick)
        return state if _have_observed.get() else dataclasses.replace(self, state=state).observe(step)

    def cut(self) -> AgentState:
        return self._next_states(lambda part: part.cut())

    def prepare(self, key: jax.Array) -> AgentState:
        state = self.state
        for earlier in self:
            part = dataclasses.replace(self, state=state).bound(earlier._name, earlier)
            own, state = part.prepare(_key_for(part, key), state)
            state = state._replace(parts=state.parts | {part._name: own})
        return state

    def lesson(self, lesson: Lesson) -> Lesson:
        """Passes `lesson` through the hooks, unless it has been. Addons come first, since they may change the batch."""
        if lesson.step is not None:
            return lesson
        bootstrap = self.bound("bootstrap", lesson.bootstrap)
        lesson = lesson._replace(bootstrap=bootstrap, step=steps_at(self.spec, self.tick))
        for part in sorted(self, key=lambda part: not isinstance(part, Addon)):
            lesson = part.lesson(lesson)
        return lesson

    def before_update(self, lesson: Lesson) -> AgentState:
        return self._next_states(lambda part: part.before_update(lesson))

    def own_losses(self, batch: Batch) -> tuple[list[jax.Array], Metrics]:
        """The weighted mean of each part's `own_loss`, and the metrics of all those losses."""
        losses, metrics = [], Metrics()
        for part in self:
            if found := part.own_loss(batch):
                loss, own_metrics = found
                message = f"the `own_loss` of {part._name!r} must return (loss [batch], metrics)"
                chex.assert_shape(loss, batch.weight.shape, custom_message=message)
                losses.append(jnp.mean(batch.weight * loss))
                metrics |= {f"{part._name}/{name}": value for name, value in own_metrics.items()}
        return losses, metrics

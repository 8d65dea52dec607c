"""One run's program, traced once and shared by all runs whose static settings match.

A program's functions take flat lists of plain arrays, the form that devices exchange and checkpoints hold.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxdqn.agents.state import without_parts
from jaxdqn.envs.wrappers import inner_state
from jaxdqn.identity.probes import probe_values
from jaxdqn.identity.tables import digest
from jaxdqn.networks.qfunction import Weights
from jaxdqn.replay.storage import overwrite
from jaxdqn.request.experiment import Experiment
from jaxdqn.runtime.tally import COLLECTS, LEARNS, Tally
from jaxdqn.settings import to_table
from jaxdqn.spec import Metrics, PyTree
from jaxdqn.training.evaluation import Played
from jaxdqn.training.loop import Loop, TrainState, column
from jaxdqn.training.trainer import TrainersLoop
from jaxdqn.xla import loops

Arrays = list[Any]

TALLY = ("tally-total", "tally-error")
"""The names of the tally's arrays in a checkpoint."""

_UNSAVED = "fault"
"""The array that checkpoints leave out. It holds zeros, since a run with a fault is never checkpointed."""


_LEADING_COLUMNS = (
    "episode_return",
    "episode_length",
    "episodes",
    "eval_return",
    "eval_length",
    "eval_cut",
    "eval_episodes",
    "loss",
)


class RunState(NamedTuple):
    """Everything that a run needs to continue training."""

    state: Arrays  # the leaves of a `TrainState`, with PRNG keys as raw integers
    tally: Tally


class Span(NamedTuple):
    """Iterations that are tallied together. Each field is a scalar, shared by all runs."""

    start: Any
    stop: Any
    fresh: Any  # whether a row was logged at `start`, so that the tally begins again


def span_table(spans: Sequence[Span], length: int) -> np.ndarray:
    """Packs spans into one [length, 3] array, padded with -1, since each transfer to a device costs time."""
    return np.array([*spans, *[Span(-1, -1, -1)] * (length - len(spans))], np.int32)


class Reading(NamedTuple):
    """What the host reads after a chunk of S spans."""

    sums: Any  # [S, tallied]
    gauges: Any  # [S, gauges]
    finite: Any  # [] whether the weights are finite at the end of the chunk
    fault: Any  # [2] the run's first NaN or infinity, for `faults.code_and_tick`


class Evaluated(NamedTuple):
    played: Played
    measures: Metrics


def hyperparameters(settings: Experiment) -> Arrays:
    """Returns the settings that are traced, not static, as a flat list of arrays."""
    return [np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x))) for x in jax.tree.leaves(settings)]


def signature(settings: Experiment) -> Any:
    """Returns the static settings and the shapes of the traced ones. Settings with equal signatures share a program."""
    return jax.tree.structure(settings.replace(name="")), *((x.dtype, x.shape) for x in hyperparameters(settings))


def array_names(tree: PyTree) -> list[str]:
    """Returns each leaf's name in a checkpoint."""
    return [jax.tree_util.keystr(path, simple=True, separator="-") for path, _ in jax.tree.leaves_with_path(tree)]


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain_leaves(tree: PyTree) -> Arrays:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)]


def _abstract(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


class _Traced:
    """A function traced once to a jaxpr. A call evaluates the jaxpr, which is faster than tracing again."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self.result = _abstract(shapes)

    def __call__(self, *arguments: Any) -> Any:
        leaves = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)


class Program:
    """One run's traced functions. `start`, `restart`, `advance` and `evaluate` take the run's hyperparameters first."""

    def __init__(self, settings: Experiment) -> None:
        self.settings, self.loop, self.source = settings, TrainersLoop(settings), settings.env.source()
        self.key = digest(to_table(jax.tree.map(lambda _: 0, settings)), ignore=["steps", "horizon", "name"])
        self.hyper = hyperparameters(settings)
        seed, iteration = np.uint32(0), np.int32(0)
        self._start = _Traced(self._first_state, self.hyper, seed, None)
        self.weights: Weights = without_parts(self.typed_state.agent.online)
        if settings.start_from.dir:
            self._start = _Traced(self._first_state, self.hyper, seed, self.weights)

        arguments = self.hyper, self._start.result, iteration
        traced = functools.cache(lambda phase: _Traced(functools.partial(self._phase, phase), *arguments))
        self.collect, self._phases = traced(Loop.collect), list(map(traced, self.loop.phases))
        self.learn = self._phases[-1]
        self._measure = _Traced(self._measures, *arguments)
        self.measured = list(self._measure.result)
        self.jaxprs = [self._start.jaxpr, self.collect.jaxpr, self.learn.jaxpr]
        self.jaxprs += [_Traced(self._play, *arguments).jaxpr] if self.loop.has_users_evaluation else []
        self.jaxprs += [self._measure.jaxpr] if self.measured else []

        self.played = list(self.collect.result[1])
        self.learned = [name for name in self.learn.result[1] if name not in self.played]
        self.tallied = [*self.played, COLLECTS, *self.learned, LEARNS]
        self.gauges = list(jax.eval_shape(lambda: self.loop.agent.gauges(self.loop.spec, jnp.int32(0))))
        self.carry = RunState(self._start.result, jax.eval_shape(lambda: Tally.empty(len(self.tallied))))
        self._names = [*array_names(self.typed_state), *TALLY]

    @property
    def columns(self) -> list[str]:
        """The columns of metrics.csv that this program fills, in order."""
        leading = [name for name in _LEADING_COLUMNS if name != "eval_episodes" or self.loop.rounds.budget]
        later = [*self.learned, *self.gauges, *map(column, self.played), *self.measured]
        return list(dict.fromkeys(["updates", *leading, *later]))

    def _bind(self, hyper: Arrays) -> Loop:
        return TrainersLoop(jax.tree.unflatten(jax.tree.structure(self.settings), hyper))

    def _first_state(self, hyper: Arrays, seed: jax.Array, weights: Weights | None) -> Arrays:
        state = self._bind(hyper).start(seed, weights)
        self.typed_state: TrainState = _abstract(state)
        return _plain_leaves(state)

    def _phase(
        self, method: Callable[..., Any], hyper: Arrays, state: Arrays, iteration: Any
    ) -> tuple[Arrays, Metrics]:
        following, metrics = method(self._bind(hyper), self.typed(state), iteration)
        return _plain_leaves(following), metrics

    def typed(self, state: Arrays) -> TrainState:
        likes, structure = jax.tree.flatten(self.typed_state)
        pairs = zip(state, likes, strict=True)
        leaves = [jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x for x, like in pairs]
        return jax.tree.unflatten(structure, leaves)

    def _unflatten(self, carry: RunState) -> TrainState:
        return jax.tree.unflatten(jax.tree.structure(self.typed_state), carry.state)

    def policy(self, carry: RunState) -> Weights:
        return self.loop.policy(self._unflatten(carry))

    def state_for_rescoring(self, carry: RunState, policy: Weights) -> Arrays:
        """Returns a state whose evaluation plays `policy`, on episodes that no earlier evaluation has played."""
        state = self._unflatten(carry)
        policy = policy._replace(params=state.agent.online.params | policy.params)  # keeps the parts' parameters
        agent = state.agent._replace(online=policy)
        if self.settings.eval.network == "target":
            agent = agent._replace(target=policy.params, target_state=policy.state)
        return jax.tree.leaves(state._replace(seed=~state.seed, agent=agent))

    def env_state(self, carry: RunState) -> PyTree:
        """Returns the state of the environment that `source` built, without the state of jaxdqn's wrappers."""
        return inner_state(self.loop.env, self._unflatten(carry).env)

    def by_name(self, carry: RunState) -> dict[str, Any]:
        """Returns the arrays to checkpoint, by name. Empty arrays are left out, since Orbax cannot save them."""
        pairs = zip(self._names, jax.tree.leaves(carry), strict=True)
        return {name: x for name, x in pairs if math.prod(x.shape) and name != _UNSAVED}

    def from_names(self, arrays: Mapping[str, np.ndarray]) -> RunState:
        """Rebuilds one run's carry from named arrays. Missing arrays are filled with zeros."""
        likes, structure = jax.tree.flatten(self.carry)
        pairs = zip(self._names, likes, strict=True)
        leaves = [arrays[name] if name in arrays else np.zeros(like.shape, like.dtype) for name, like in pairs]
        return jax.tree.unflatten(structure, leaves)

    def start(self, hyper: Arrays, seed: jax.Array, weights: Weights | None) -> RunState:
        return RunState(self._start(hyper, seed, weights), Tally.empty(len(self.tallied)))

    def restart(self, hyper: Arrays, carry: RunState, iteration: jax.Array) -> RunState:
        state = self._bind(hyper).restart(self.typed(carry.state), iteration)
        return carry._replace(state=_plain_leaves(state))

    def iterate(self, hyper: Arrays, learning: bool, iteration: jax.Array, carry: RunState) -> RunState:
        state, metrics = carry.state, {COLLECTS: 1, LEARNS: learning}
        for phase in self._phases if learning else [self.collect]:
            state, more = phase(hyper, state, iteration)
            metrics |= more
        values = jnp.array([metrics.get(name, 0) for name in self.tallied], jnp.float32)
        return RunState(state, carry.tally.add(values))

    def _span(self, hyper: Arrays, carry: RunState, span: Span, blocks: loops.Blocks) -> tuple[RunState, Arrays]:
        """Trains for one span. Returns the carry, and the sums [tallied] and gauges [gauges] at the span's end."""
        warmup = self.loop.warmup
        carry = carry._replace(tally=carry.tally.cleared_if(span.fresh > 0))
        if warmup:
            observe = functools.partial(self.iterate, hyper, False)
            plain = blocks if blocks.is_fixed else blocks._replace(length=1)  # warm-up is too short to repay compiling
            carry = loops.in_blocks(observe, span.start, jnp.minimum(span.stop, warmup), carry, plain)
        learn = functools.partial(self.iterate, hyper, True)
        carry = loops.in_blocks(learn, jnp.maximum(span.start, warmup), span.stop, carry, blocks)
        agent = self._bind(hyper).agent
        gauges = agent.gauges(self.loop.spec, span.stop * agent.rollout_steps)
        return carry, [carry.tally.total, jnp.array([gauges[name] for name in self.gauges], jnp.float32)]

    def advance(
        self, hyper: Arrays, carry: RunState, spans: jax.Array, blocks: loops.Blocks
    ) -> tuple[RunState, Reading]:
        """Trains for one chunk. `spans` [S, 3] comes from `span_table`."""

        def take(index: Any, so_far: tuple[RunState, Arrays]) -> tuple[RunState, Arrays]:
            carry, tables = so_far
            carry, rows = self._span(hyper, carry, Span(*spans[index]), blocks)
            return carry, [overwrite(table, row[None], index) for table, row in zip(tables, rows, strict=True)]

        empty = [jnp.zeros((len(spans), len(names)), jnp.float32) for names in (self.tallied, self.gauges)]
        if len(spans) == 1:
            carry, (sums, gauges) = take(0, (carry, empty))
        else:
            carry, (sums, gauges) = jax.lax.fori_loop(0, jnp.sum(spans[:, 0] >= 0), take, (carry, empty))
        state = self._unflatten(carry)
        finite = state.agent.online.are_finite(jnp)
        if self.settings.eval.network == "target":
            finite &= state.agent.target_weights.are_finite(jnp)
        return carry, Reading(sums, gauges, finite, state.fault)

    def evaluate(self, hyper: Arrays, state: Arrays, iteration: jax.Array) -> Evaluated:
        return Evaluated(self._play(hyper, state, iteration), self._measure(hyper, state, iteration))

    def _measures(self, hyper: Arrays, state: Arrays, iteration: jax.Array) -> Metrics:
        return self._bind(hyper).measure(self.typed(state), iteration)

    def _play(self, hyper: Arrays, state: Arrays, iteration: jax.Array) -> Played:
        return self._bind(hyper).evaluate(self.typed(state), iteration)

    def probe(self, settings: Experiment, weights: Weights, observations: Arrays) -> jax.Array:
        """Returns the Q-values [rows, A] that `weights` give for `observations` under `settings`, for a `Probe`."""
        return self._probe(hyperparameters(settings), weights, observations)

    @functools.cached_property
    def _probe(self) -> Callable[..., jax.Array]:
        spec = self.loop.spec
        return jax.jit(lambda hyper, *rest: probe_values(self._bind(hyper).agent.q_function(spec), spec, *rest))

"""One run's program, traced once and shared by all runs whose static settings match.

It works on flat lists of plain arrays, which is what devices exchange and checkpoints hold.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jaxdqn.networks.qfunction import Weights
from jaxdqn.request.config import Experiment
from jaxdqn.request.identity import digest
from jaxdqn.runtime import fingerprint
from jaxdqn.settings import to_table
from jaxdqn.spec import Metrics, PyTree
from jaxdqn.trainer import Loop, TrainState

Arrays = list[Any]

TALLY = ("tally-total", "tally-error")
COLLECTS, LEARNS = "#collects", "#learns"
"""Tallied beside the metrics, to count the iterations that each was summed over."""


class Tally(NamedTuple):
    """Sums of the metrics since the last row, with Kahan compensation so that long windows stay exact."""

    total: jax.Array  # [metrics]
    error: jax.Array  # [metrics]

    def add(self, values: jax.Array) -> "Tally":
        values = values - self.error
        total = self.total + values
        return Tally(total, jnp.where(jnp.isfinite(total), total - self.total - values, 0))


def hyperparameters(settings: Experiment) -> Arrays:
    """The traced settings."""
    return [np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x))) for x in jax.tree.leaves(settings)]


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(tree: PyTree) -> Arrays:
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(tree)]


def _trace(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any, Callable[..., Any]]:
    """The jaxpr, the shapes of the result, and a function that replays the trace instead of repeating it."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
    return (
        jaxpr,
        shapes,
        lambda *a: jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)(*jax.tree.leaves(a))),
    )


def _repeat(body: Callable[[Any, Any], Any], start: Any, stop: Any, carry: Any, block: int) -> Any:
    """A GPU asks the host whether to go on unless a loop's length is fixed, so it runs in fixed blocks."""
    if block > 1:
        blocks = jnp.maximum(stop - start, 0) // block

        def run_block(index: Any, carry: Any) -> Any:
            return jax.lax.fori_loop(0, block, lambda i, c: body(start + index * block + i, c), carry)

        carry = jax.lax.fori_loop(0, blocks, run_block, carry)
        return jax.lax.fori_loop(start + blocks * block, stop, body, carry)
    return jax.lax.fori_loop(start, stop, body, carry)


def _nbytes(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


class Program:
    def __init__(self, settings: Experiment) -> None:
        self.settings, self.loop = settings, Loop(settings)
        self.key = digest(to_table(jax.tree.map(lambda _: 0, settings)), ignore=["steps", "horizon", "name"])
        self.hyper = hyperparameters(settings)
        self._typed_state: TrainState

        def start(hyper: Arrays, seed: jax.Array, weights: Weights | None) -> Arrays:
            state = self._bind(hyper).start(seed, weights)
            self._typed_state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
            return _plain(state)

        def phase(method: Callable[..., Any]) -> Callable[..., tuple[Arrays, Metrics]]:
            def run(hyper: Arrays, state: Arrays, iteration: jax.Array) -> tuple[Arrays, Metrics]:
                following, metrics = method(self._bind(hyper), self._typed(state), iteration)
                return _plain(following), metrics

            return run

        seed, iteration = np.uint32(0), np.int32(0)
        started, state, self._start = _trace(start, self.hyper, seed, None)
        self.weights: Weights = self._typed_state.agent.online
        if settings.start_from.dir:
            started, state, self._start = _trace(start, self.hyper, seed, self.weights)
        collected, (_, played), self._collect = _trace(phase(Loop.collect), self.hyper, state, iteration)
        learned, (_, losses), self._learn = _trace(phase(Loop.learn), self.hyper, state, iteration)
        self._jaxprs = started, collected, learned

        self.played, self.learned = list(played), list(losses)
        self.tallied = [*played, COLLECTS, *losses, LEARNS]
        self.gauges = list(jax.eval_shape(lambda: settings.agent.gauges(self.loop.spec, jnp.int32(0))))
        self.shapes: Arrays = [*state, *[jax.ShapeDtypeStruct((len(self.tallied),), jnp.float32)] * 2]
        paths = [
            jax.tree_util.keystr(p, simple=True, separator="-") for p, _ in jax.tree.leaves_with_path(self._typed_state)
        ]
        self.names = [*paths, *TALLY]

    def _bind(self, hyper: Arrays) -> Loop:
        return Loop(jax.tree.unflatten(jax.tree.structure(self.settings), hyper))

    def _typed(self, state: Arrays) -> TrainState:
        likes, structure = jax.tree.flatten(self._typed_state)
        pairs = zip(state, likes, strict=True)
        return jax.tree.unflatten(
            structure, [jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x for x, like in pairs]
        )

    def view(self, carry: Arrays) -> TrainState:
        """The training state within a carry, which is that state followed by the tally."""
        return jax.tree.unflatten(jax.tree.structure(self._typed_state), carry[:-2])

    def start(self, hyper: Arrays, seed: jax.Array, weights: Weights | None) -> Arrays:
        return [*self._start(hyper, seed, weights), *jnp.zeros((2, len(self.tallied)), jnp.float32)]

    def restart(self, hyper: Arrays, carry: Arrays, iteration: jax.Array) -> Arrays:
        return [*_plain(self._bind(hyper).restart(self._typed(carry[:-2]), iteration)), *carry[-2:]]

    def advance(self, hyper: Arrays, carry: Arrays, span: jax.Array, block: int = 1) -> tuple[Arrays, jax.Array]:
        """Runs iterations span[0] to span[1], clearing the tally first if span[2] is set.

        Also returns one vector: the tally, the gauges, and whether the parameters are finite.
        """

        def iterate(learning: bool, iteration: jax.Array, carry: tuple[Arrays, Tally]) -> tuple[Arrays, Tally]:
            state, played = self._collect(hyper, carry[0], iteration)
            state, losses = (
                self._learn(hyper, state, iteration) if learning else (state, dict.fromkeys(self.learned, 0))
            )
            values = [*played.values(), 1, *losses.values(), learning]
            return state, carry[1].add(jnp.array(values, jnp.float32))

        (start, stop, fresh), warmup = span, self.loop.warmup
        inner = carry[:-2], Tally(*(jnp.where(fresh, 0, x) for x in carry[-2:]))
        if warmup:
            inner = jax.lax.fori_loop(start, jnp.minimum(stop, warmup), functools.partial(iterate, False), inner)
        state, tally = _repeat(functools.partial(iterate, True), jnp.maximum(start, warmup), stop, inner, block)

        agent, carry = self._bind(hyper).agent, [*state, *tally]
        gauges = agent.gauges(self.loop.spec, stop * agent.rollout_steps)
        params = jax.tree.leaves(self.view(carry).agent.online.params)
        finite = jnp.isfinite(jnp.concatenate([x.ravel() for x in params])).all()
        return carry, jnp.concatenate(
            [tally.total, jnp.array([*(gauges[name] for name in self.gauges), finite], jnp.float32)]
        )

    def evaluate(self, hyper: Arrays, weights: Weights, seed: jax.Array, iteration: jax.Array) -> Any:
        loop = self._bind(hyper)
        return loop.evaluate(weights, loop.evaluation_key(seed, iteration))

    @functools.cached_property
    def code(self) -> dict[str, str]:
        env = self.settings.env
        host_code = fingerprint.of_source(env.source().code()) if env.on_host else ""
        return {
            "program": fingerprint.of_program(*self._jaxprs, host_code),
            "source": fingerprint.of_source(self.settings) + host_code,
            "runtime": " ".join(f"{name}={version}" for name, version in fingerprint.versions().items()),
        }

    @property
    def state_bytes(self) -> int:
        return sum(map(_nbytes, self.shapes))

    @functools.cached_property
    def working_bytes(self) -> int:
        """An estimate of the temporaries: what the products and gathers of an iteration write, half as much again."""

        def sizes(jaxpr: Any) -> Iterator[int]:
            for equation in jaxpr.eqns:
                inner = [sum(sizes(sub)) for sub in jaxprs_in_params(equation.params)]
                yield max(inner, default=0)
                if equation.primitive.name in ("dot_general", "gather", "conv_general_dilated"):
                    yield _nbytes(equation.outvars[0].aval)

        return int(1.5 * sum(sum(sizes(closed.jaxpr)) for closed in self._jaxprs[1:]))

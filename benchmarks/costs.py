"""jaxdqn against itself: curves, and what its features cost. Each runs in a process of its own."""

import functools
import json
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

from benchmarks.compare import python, spread
from benchmarks.original import BEST_PUBLISHED
from benchmarks.sides import Config, peak_megabytes, timed_run, workload_path

QUIET = {"eval": {"every_steps": "100%", "episodes": 1, "max_steps": 10}}


def _rate(name: str, changes: Config) -> float:
    return timed_run(workload_path(name), changes)["rate"]


def _interleaved(cases: dict[str, Callable[[], float]], repeats: int) -> dict[str, Any]:
    """Each case's rate, and its ratio to the first case's in the same round."""
    rounds = [{name: case() for name, case in cases.items()} for _ in range(repeats)]
    first = next(iter(cases))
    return {
        name: {
            "rate": statistics.median(r[name] for r in rounds),
            "ratio": spread([r[name] / r[first] for r in rounds]),
        }
        for name in cases
    }


def curves(repeats: int) -> dict[str, Any]:
    """Steps a second, from one timing each."""

    def over_envs(count: int) -> float:
        sizes = {"env.num_envs": count, "agent.batch_size": max(count, 128), "agent.warmup_steps": 2 * count}
        return _rate("wide", sizes | {"steps": count * max(100, min(8000, 2**21 // count))})

    from jaxdqn.runtime import devices

    devices.configure()
    import jax

    _rate("wide", {"steps": 10_240})  # compiles the evaluation, which all of these share
    seeds = (1, 2, 4, 8) if jax.default_backend() == "cpu" else (1, 32, 1024)
    return {
        "environments": {count: over_envs(count) for count in (1, 16, 128, 1024, 16_384)},
        "seeds": {count: _rate("sweep", {"seeds": count}) for count in seeds},
        "capacity": {size: _rate("wide", {"agent.replay.capacity": size}) for size in (2**14, 2**17, 2**20)},
    }


def capacity(repeats: int) -> dict[str, Any]:
    """Both buffers start full, so that sampling ranges over all of each."""

    def full(size: int) -> float:
        return _rate("wide", {"agent.replay.capacity": size, "agent.warmup_steps": size, "steps": size + 1024 * 1500})

    return _interleaved({f"{size:,}": functools.partial(full, size) for size in (2**20, 10 * 2**20)}, repeats)


def variants(repeats: int) -> dict[str, Any]:
    changes = {
        "dqn": {},
        "double": {"agent.bootstrap": "double"},
        "munchausen": {"agent.bootstrap": "munchausen"},
        "5-step": {"agent.n_step": 5},
        "prioritized": {"agent.replay.kind": "prioritized"},
        "layer norm": {"agent.network.layer_norm": True},
        "dueling": {"agent.head.dueling": True},
        "noisy": {"agent.head.noisy": True},
        "c51": {"agent.head": "c51"},
        "qr": {"agent.head": "qr"},
        "iqn": {"agent.head": "iqn"},
        "bfloat16": {"agent.network.dtype": "bfloat16"},
    }
    cases = {
        name: functools.partial(_rate, "small", own | {"steps": 20_000, "seeds": 2}) for name, own in changes.items()
    }
    for case in cases.values():
        case()  # these runs are short enough to end while their evaluation still compiles
    return _interleaved(cases, repeats)


def overhead(repeats: int) -> dict[str, Any]:
    """Default logging with a checkpoint every 5 s, sixty times the default rate, against two rows and none."""
    bare = {"steps": 300_000, "log.every_steps": "50%", "checkpoint.seconds": 1e9}
    cases = {"bare": bare, "logged": {"steps": 300_000, "checkpoint.seconds": 5}}
    return _interleaved({name: functools.partial(_rate, "small", own) for name, own in cases.items()}, repeats)


def workers(repeats: int) -> dict[str, Any]:
    """`host` on an environment that computes for 1 ms at every step."""
    slow = {"env.id": "benchmarks.burning:make", "steps": 10_000}
    cases = {f"{count} workers": functools.partial(_rate, "host", slow | {"env.workers": count}) for count in (0, 2)}
    return _interleaved(cases, repeats)


def minatar(repeats: int) -> dict[str, Any]:
    """On each game, `minatar` against `minatar-rainbow`, with a run on each of two cores."""

    def rate(preset: str, game: str) -> float:
        changes = {"env.id": f"{game}-MinAtar", "steps": 4096 * 24, "log.every_steps": 4096 * 4, "seeds": 2}
        return timed_run(preset, QUIET | changes)["rate"]

    presets = ("minatar-rainbow", "minatar")
    return {
        game: _interleaved({preset: functools.partial(rate, preset, game) for preset in presets}, repeats)
        for game in BEST_PUBLISHED
    }


def _fresh(function: str, *arguments: Any, **variables: str) -> Any:
    script = f"import json; from benchmarks import costs; print(json.dumps(costs.{function}(*{arguments!r})))"
    return json.loads(python("-c", script, **variables))


def _peak(changes: Config) -> dict[str, float]:
    from jaxdqn.request.request import make_request
    from jaxdqn.runtime import footprint, program

    timed_run("cartpole", QUIET | changes)
    import jax

    traced = program.Program(make_request("cartpole", changes).base.resolve())
    return {"peak_mb": peak_megabytes(), "estimate_mb": footprint.run_bytes(traced, jax.default_backend()) / 1e6}


def memory(repeats: int) -> dict[str, Any]:
    """Peak memory of fresh processes: over a run ten times longer, and with a large, full buffer."""
    often = {"log.every_steps": 2000, "checkpoint.seconds": 0.5}
    _fresh("_peak", often)  # fills the compilation cache
    large = {
        "env.id": "Runner",
        "env.num_envs": 256,
        "agent.network": "mlp",
        "agent.network.hidden": [1],
        "steps": 200_000,
    }
    sizes = [large | {"agent.replay.capacity": size, "checkpoint.seconds": 20} for size in (2000, 200_000)]
    short, long = (_fresh("_peak", often | {"steps": steps}) for steps in (200_000, 2_000_000))
    runtime, filled = (_fresh("_peak", changes) for changes in sizes)
    used, estimate = (filled[key] - runtime[key] for key in ("peak_mb", "estimate_mb"))
    return {
        "short_mb": short["peak_mb"],
        "ten_times_longer_mb": long["peak_mb"],
        "used_mb": used,
        "estimate_mb": estimate,
    }


def _first_step() -> float:
    from jaxdqn import experiment  # noqa: F401
    from jaxdqn.runtime import devices

    devices.configure()
    import gymnax  # noqa: F401

    return timed_run("cartpole", {"agent.warmup_steps": 0, "steps": 3200})["compile"]


def startup(repeats: int) -> dict[str, Any]:
    def help_seconds() -> float:
        return timeit.timeit(lambda: python("-m", "jaxdqn", "--help"), number=1)

    _fresh("_first_step")
    return {
        "help_seconds": spread([help_seconds() for _ in range(repeats)]),
        "repeated_first_step_seconds": spread([_fresh("_first_step") for _ in range(repeats)]),
    }


def _on_cores(count: int) -> float:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    return _rate("sweep", {"seeds": 4})


def scaling(repeats: int) -> dict[str, Any]:
    cases = {f"{n} core(s)": functools.partial(_fresh, "_on_cores", n, JAX_PLATFORMS="cpu") for n in (1, 2)}
    return _interleaved(cases, repeats)


def _loop_rate(step: Callable[[Any, Any], Any], carry: Any, length: int, per_step: int = 1) -> Callable[[], float]:
    import jax

    loop = jax.jit(
        lambda carry, start: jax.lax.fori_loop(0, length, lambda i, c: step(start + i, c), carry), donate_argnums=0
    )
    state = [jax.block_until_ready(loop(jax.tree.map(jax.numpy.copy, carry), 0)), length]

    def rate() -> float:
        began = time.perf_counter()
        state[:] = jax.block_until_ready(loop(*state)), state[1] + length
        return length * per_step / (time.perf_counter() - began)

    return rate


def replay(repeats: int) -> dict[str, Any]:
    """Rounds a second of add, sample and update at capacity 2^20, with 128 environments and batches of 128."""
    import flashbax
    import jax
    import jax.numpy as jnp

    from jaxdqn.replay import Prioritized
    from jaxdqn.spec import Leaf, Spec, Transition

    size, count, key = 2**20, 128, jax.random.key(0)
    spec, ours = Spec((Leaf((4,), "float32"),), 2, count), Prioritized(capacity=size).resolve(size)
    theirs = flashbax.make_prioritised_flat_buffer(
        size, count, count, add_batch_size=count, device=jax.default_backend()
    )

    def data(tick: jax.Array) -> tuple[jax.Array, Transition]:
        draw, own = jax.random.split(jax.random.fold_in(key, tick))
        obs, flag = jax.random.uniform(own, (count, 4)), jnp.zeros(count, bool)
        return draw, Transition(obs, flag.astype(jnp.int32), obs[:, 0], flag, flag, obs)

    def our_step(tick: jax.Array, state: Any) -> Any:
        draw, step = data(tick)
        state = ours.add(spec, state, step, tick)
        batch = ours.sample(spec, state, draw, tick + 1, count)
        return ours.reprioritize(
            state, batch.position, (batch.obs + batch.next_obs).sum(-1) + batch.reward + batch.weight
        )

    def their_step(tick: jax.Array, state: Any) -> Any:
        draw, step = data(tick)
        state = theirs.add(state, step._replace(next_obs=None))
        batch = theirs.sample(state, draw)
        first, second = batch.experience.first, batch.experience.second
        return theirs.set_priorities(
            state, batch.indices, (first.obs + second.obs).sum(-1) + first.reward + batch.probabilities
        )

    example = jax.tree.map(lambda x: x[0], data(0)[1]._replace(next_obs=None))
    length = size // count  # the first, untimed call fills the buffer
    cases = {
        "flashbax": _loop_rate(their_step, theirs.init(example), length),
        "jaxdqn": _loop_rate(our_step, ours.init(spec), length),
    }
    return _interleaved(cases, repeats)


def environments(repeats: int) -> dict[str, Any]:
    """Steps a second with random actions, every observation being kept."""
    import gymnax
    import jax

    import jaxdqn

    def rate(reference: Any, length: int) -> float:
        env, key = jaxdqn.Env(id=reference, num_envs=128).resolve().build(), jax.random.key(0)

        def step(tick: jax.Array, carry: Any) -> Any:
            draw, own = jax.random.split(jax.random.fold_in(key, tick))
            state, result = env.step(own, carry[0], jax.random.randint(draw, (128,), 0, env.spec.num_actions))
            return state, jax.tree.map(jax.numpy.maximum, carry[1], result.obs)

        timing = _loop_rate(step, jax.jit(env.reset)(key), length, 128)
        return statistics.median(timing() for _ in range(repeats))

    stock = gymnax.make("Seaquest-MinAtar")
    return {
        "Runner": rate("Runner", 500),
        "Seaquest": rate("Seaquest-MinAtar", 100),
        "gymnax's Seaquest": rate(stock, 30),
    }


def saving(repeats: int) -> dict[str, Any]:
    from benchmarks.saving import measure_all

    return measure_all(repeats)


SECTIONS = (
    *(curves, capacity, variants, overhead, saving, workers),
    *(minatar, memory, startup, scaling, replay, environments),
)


def measure(name: str, repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return _fresh(name, repeats, JAX_COMPILATION_CACHE_DIR=cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1")

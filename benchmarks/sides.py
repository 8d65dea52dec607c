"""One side of a comparison, in a process of its own: `python -m benchmarks.sides SIDE WORKLOAD CHANGES`.

A side is a generator. It first yields its compile time, and then one timing each time it is asked.
jaxdqn trains the whole workload for each timing. The others, up to ten times slower, train it once
in `slices` equal parts. `steps` and `updates` are each side's own counts for one run, at the end.
"""

import json
import os
import resource
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Config = dict[str, Any]
Side = Iterator[dict[str, Any]]


def workload_path(name: str) -> Path:
    return Path(__file__).parent / "workloads" / f"{name}.toml"


def read_workload(name: str, changes: Config) -> Config:
    config = tomllib.loads(workload_path(name).read_text(encoding="utf-8"))
    for key, value in changes.items():
        *tables, last = key.split(".")
        table = config
        for part in tables:
            table = table[part]
        table[last] = value
    return config


def timed_run(config: Any, changes: Config) -> dict[str, Any]:
    """One `jaxdqn.run`, timed from its first row with an update to its last row."""
    import jaxdqn

    marks: list[tuple[float, int]] = []
    reached: dict[int, int] = {}

    def mark(rows: list[dict[str, Any]]) -> None:
        reached.update({row["run"]: row["step"] for row in rows})
        if rows[0]["updates"]:
            marks.append((time.perf_counter(), sum(reached.values())))

    run = jaxdqn.run
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        last = run(config, overrides=changes, out=out, callbacks=[mark], quiet=True).summary.iloc[-1]
    (start, first), (stop, total) = marks[0], marks[-1]
    counts = {"steps": int(last.step), "updates": int(last.updates)}
    return {"rate": (total - first) / (stop - start), "compile": start - began, **counts}


def jaxdqn_side(name: str, changes: Config, slices: int) -> Side:
    from jaxdqn.runtime import devices

    devices.configure()
    import gymnax  # noqa: F401 (so that importing it is not timed as compiling)

    while True:
        yield timed_run(workload_path(name), changes)


def scanned(init: Callable, step: Callable, seeds: int) -> tuple[Callable[[], Any], Callable[[int], Any]]:
    """What makes every seed's carry, and what makes a function that advances them by so many steps."""
    import jax

    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    over_seeds, keys = (jax.vmap, keys) if seeds > 1 else (lambda function: function, keys[0])

    def scan(length: int) -> Any:
        return jax.jit(over_seeds(lambda carry: jax.lax.scan(step, carry, None, length)), donate_argnums=0)

    return lambda: jax.jit(over_seeds(init))(keys), scan


def _scan_side(config: Config, slices: int, init: Callable, step: Callable, counts: Callable) -> Side:
    import jax

    agent, seeds = config["agent"], config["seeds"]
    size = config["env"]["num_envs"] * agent.get("rollout_steps", 1)
    length, rest = divmod((config["steps"] - agent.get("warmup_steps", 0)) // size, slices)
    start, scan = scanned(init, step, seeds)
    began = time.perf_counter()
    carry = jax.tree.map(jax.numpy.copy, start())
    advance = scan(length).lower(carry).compile()
    yield {"compile": time.perf_counter() - began}
    if rest:
        carry = jax.block_until_ready(scan(rest)(carry)[0])
    while True:
        began = time.perf_counter()
        carry, _ = jax.block_until_ready(advance(carry))
        rate = seeds * length * size / (time.perf_counter() - began)
        yield {"rate": rate, **dict(zip(("steps", "updates"), (int(x.max()) for x in counts(carry)), strict=True))}


def baseline_of(config: Config, platform: str) -> tuple[Callable, Callable]:
    from benchmarks import baseline

    return getattr(baseline, config["agent"].get("kind", "dqn"))(config | {"platform": platform})


def baseline_side(name: str, changes: Config, slices: int) -> Side:
    import jax

    config = read_workload(name, changes)
    init, step = baseline_of(config, jax.default_backend())
    return _scan_side(config, slices, init, step, lambda carry: (carry["steps"], carry["updates"]))


def rejax_side(name: str, changes: Config, slices: int) -> Side:
    import jax
    import rejax

    config = read_workload(name, changes)
    agent, count = config["agent"], config["env"]["num_envs"]
    dqn = rejax.DQN.create(
        env=config["env"]["id"],
        agent_kwargs={"activation": "relu"},
        num_envs=count,
        batch_size=agent["batch_size"],
        buffer_size=agent["replay"]["capacity"],
        fill_buffer=agent["warmup_steps"] - 1,
        total_timesteps=config["steps"],
        learning_rate=agent["lr"],
        target_update_freq=agent["target"]["every_updates"] * count,
        polyak=0.0,
        ddqn=False,
    )
    dqn = dqn.replace(agent=dqn.agent.clone(hidden_layer_sizes=tuple(agent["network"]["hidden"])))

    def step(state: Any, _: None) -> tuple[Any, None]:
        return dqn.train_iteration(state), None

    def init(key: Any) -> Any:
        return jax.lax.scan(step, dqn.init_state(key), None, agent["warmup_steps"] // count)[0]

    return _scan_side(config, slices, init, step, lambda state: (state.global_step, state.q_ts.step))


def sb3_side(name: str, changes: Config, slices: int) -> Side:
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env

    config = read_workload(name, changes)
    agent, count = config["agent"], config["env"]["num_envs"]
    model = DQN(
        "MlpPolicy",
        make_vec_env("CartPole-v1", count),
        learning_rate=agent["lr"],
        buffer_size=agent["replay"]["capacity"],
        learning_starts=agent["warmup_steps"],
        batch_size=agent["batch_size"],
        train_freq=1,
        target_update_interval=agent["target"]["every_updates"] * count,
        policy_kwargs={"net_arch": agent["network"]["hidden"]},
    )
    length, rest = divmod((config["steps"] - agent["warmup_steps"]) // count, slices)
    model.learn(agent["warmup_steps"] + rest * count)
    yield {"compile": 0.0}
    while True:
        began = time.perf_counter()
        model.learn(length * count, reset_num_timesteps=False)
        yield {
            "rate": length * count / (time.perf_counter() - began),
            "steps": model.num_timesteps,
            "updates": model._n_updates,
        }


def peak_megabytes() -> float:
    """On the accelerator if there is one, and otherwise of this process."""
    device = sys.modules["jax"].local_devices()[0] if "jax" in sys.modules else None
    if device and device.platform != "cpu":
        return (device.memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever libraries print stays out of the answers
    side = globals()[f"{sys.argv[1]}_side"](sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4]))
    for _ in sys.stdin:
        print(json.dumps(next(side) | {"peak_mb": peak_megabytes()}), file=answers, flush=True)

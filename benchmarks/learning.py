"""`python -m benchmarks.learning`: trains the presets on fresh seeds, and writes each seed's final score.

Training resumes from `runs/results`, so asking again only redraws the tables and plots.
"""

import itertools
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
import pandas as pd

import jaxdqn
from benchmarks import original, width
from benchmarks.race import race_to_pass
from jaxdqn.analysis import stats

FIRST_SEED = 2000  # the presets and the defaults were chosen on seeds below this
CLASSIC = {"cartpole": "CartPole-v1", "acrobot": "Acrobot-v1", "mountaincar": "MountainCar-v0"}
BROAD = {
    "Catch-bsuite": 100_000,
    "gymnasium:LunarLander-v3": 300_000,
    "gymnasium:MiniGrid-Empty-5x5-v0": 100_000,
    "Breakout-MinAtar": 1_000_000,
}
UNTIDY = {  # steps and seeds
    "gymnasium:Taxi-v4": (200_000, 4),
    "gymnasium:CliffWalking-v1": (100_000, 4),
    "jumanji:Game2048-v1": (300_000, 3),
    "jumanji:Snake-v1": (1_000_000, 3),
}
SMALL_ENCODERS = {
    "impala": {"channels": [16], "blocks": 1},
    "hadamax": {"channels": [16], "kernels": [3], "pools": [2], "strides": [2]},
}
EPISODES = 100


def train(name: str, config: Any, seeds: int, **options: Any) -> Any:
    overrides = {"eval.episodes": EPISODES, "eval.every_steps": "100%", "checkpoint.keep": 1} | options.pop(
        "overrides", {}
    )
    seed_list = range(FIRST_SEED, FIRST_SEED + seeds)
    return jaxdqn.run(config, seeds=seed_list, overrides=overrides, out=Path("runs/results") / name, **options)


def scores(name: str, result: Any) -> pd.DataFrame:
    envs = [result.manifest.settings[result.manifest.runs[run].setting].values["env"]["id"] for run in result.runs]
    return result.summary.assign(config=name, env=envs)[["config", "env", "seed", "step", "status", "eval_return"]]


def _draw(result: Any, path: Path) -> None:
    jaxdqn.report(result, size=6.75).plots["curves"].savefig(path, dpi=200)


def classic(out: Path) -> pd.DataFrame:
    return pd.concat(scores(name, train(name, name, 100)) for name in CLASSIC)


def defaults(out: Path) -> pd.DataFrame:
    """Only `env.id` and `steps` are set. Multiplied returns are divided again."""
    classics = train("defaults", jaxdqn.Trainer(steps=500_000), 8, sweep={"env.id": list(CLASSIC.values())})
    _draw(classics, out / "defaults.png")
    tables = [scores("defaults", classics)]
    for task, factor in itertools.product(("CartPole", "Acrobot"), (1e-4, 1e4)):
        env = {"id": f"benchmarks.altered:Scaled{task}", "options": {"factor": factor}}
        table = scores(f"rewards × {factor:g}", train(f"{task}-{factor:g}", jaxdqn.Trainer(env, steps=500_000), 8))
        tables.append(table.assign(env=CLASSIC[task.lower()], eval_return=table.eval_return / factor))
    for env, steps in BROAD.items():
        tables.append(scores("defaults", train(env.rpartition(":")[2], jaxdqn.Trainer(env, steps=steps), 8)))
    return pd.concat(tables)


def untidy(out: Path) -> pd.DataFrame:
    """Only `env.id` and `steps` are set, on tasks with outliers, costly actions, masks or small gaps."""
    tables = []
    for where in ("reward", "observation"):
        env = {"id": "benchmarks.altered:Glitch", "options": {"where": where}}
        result = train(f"glitch-{where}", jaxdqn.Trainer(env, steps=200_000), 8, overrides={"eval.episodes": 16})
        tables.append(scores(f"{where} of 1e9", result).assign(env="gymnasium:CartPole-v1"))
    for env, (steps, seeds) in UNTIDY.items():
        trainer, limit = jaxdqn.Trainer(env, steps=steps), {"eval.max_steps": 4000}
        tables.append(scores("defaults", train(env.rpartition(":")[2], trainer, seeds, overrides=limit)))
    return pd.concat(tables)


def thresholds(out: Path) -> pd.DataFrame:
    """The defaults on many seeds, to count those that pass Gymnasium's thresholds."""
    sweep = {"env.id": [CLASSIC["cartpole"], CLASSIC["mountaincar"]]}
    return scores("defaults", train("thresholds", jaxdqn.Trainer(steps=500_000), 32, sweep=sweep))


def widths(out: Path) -> pd.DataFrame:
    """Only the task, the agent's kind, `num_envs` and `steps` are set. It is timed, so it trains afresh each time."""
    seeds, agents = range(FIRST_SEED, FIRST_SEED + 8), ("dqn", "pqn")
    cases = itertools.product(width.TASKS, agents, width.WIDTHS)
    tables = [width.measure(env, agent, count, width.steps_for(count), seeds) for env, agent, count in cases]
    tables += [width.measure("Breakout-MinAtar", agent, 1024, 3_000_000, seeds[:3]) for agent in agents]
    width.draw(table := pd.concat(tables), out / "widths.png")
    return table


def memory(out: Path) -> pd.DataFrame:
    blind = jaxdqn.Trainer("benchmarks.altered:BlindCartPole", steps=500_000)
    longer = {"env.params.memory_length": 500, "env.num_envs": 4}
    longer |= {"agent.rollout_steps": 501, "agent.epochs": 8, "agent.core.span": 5000}
    results = {
        "memory-chain": train("memory-chain", "memory-chain", 8),
        "memory-chain (500)": train("memory-chain-500", "memory-chain", 8, overrides=longer),
    }
    for kind in ("dqn", "pqn"):
        results[f"{kind} with a GRU"] = train(f"blind-{kind}", blind, 8, overrides={"agent": kind, "agent.core": "gru"})
    return pd.concat(scores(*item) for item in results.items())


def parts(out: Path) -> pd.DataFrame:
    plain = {"agent.ensemble.members": 1, "agent.explorer.epsilon": "auto"}
    results = {
        "deep-sea": train("deep-sea", "deep-sea", 8),
        "deep-sea (ε-greedy)": train("deep-sea-plain", "deep-sea", 8, overrides=plain),
    }
    for kind, sizes in SMALL_ENCODERS.items():
        agent = jaxdqn.PQN(network={"kind": kind, "hidden": [64], **sizes}, epochs=2)
        results[kind] = train(kind, jaxdqn.Trainer("Breakout-MinAtar", agent=agent, steps=150_000), 2)
    return pd.concat(scores(*item) for item in results.items())


def family(out: Path) -> pd.DataFrame:
    names = ("cartpole-iqn", "cartpole-rainbow", "cartpole-pqn", "cartpole-exponential", "cartpole-linear")
    results = {name: train(name, name, 8) for name in names}
    for name, change in {
        "bfloat16": {"agent.network.dtype": "bfloat16"},
        "host": {"env.id": "gymnasium:CartPole-v1"},
    }.items():
        results[f"cartpole ({name})"] = train(f"cartpole-{name}", "cartpole", 4, overrides=change)
    return pd.concat(scores(*item) for item in results.items())


def runner(out: Path) -> pd.DataFrame:
    from jaxdqn.networks import MLP, Scalar
    from jaxdqn.networks.qfunction import QFunction, Weights
    from jaxdqn.training.evaluation import evaluate

    counts = {"runner": 3, "runner-onepool": 2, "runner-threepool": 2}
    tables = [scores(name, train(name, name, seeds, overrides={"eval.episodes": 32})) for name, seeds in counts.items()]
    env = jaxdqn.Env(id="Runner", num_envs=1000).resolve().build()
    fixed, inputs = QFunction(env.spec, MLP(hidden=[]), Scalar()), env.spec.leaves[0].size
    for name, (action, epsilon) in {"idle": (0, 0), "always jump": (1, 0), "random": (0, 1)}.items():
        params = {"head": {"Dense_0": {"kernel": np.zeros((inputs, 2)), "bias": np.eye(2)[action]}}}
        played = evaluate(env, fixed, Weights(params, {}), jax.random.key(0), 2000, epsilon)
        tables.append(pd.DataFrame([{"config": name, "env": "Runner", "eval_return": float(played.returns.mean())}]))
    return pd.concat(tables)


def minatar(out: Path) -> pd.DataFrame:
    result = train("minatar", "minatar", 3, sweep={"env.id": [f"{game}-MinAtar" for game in original.BEST_PUBLISHED]})
    _draw(result, out / "minatar.png")
    return _with_original(scores("minatar", result), result)


def race(out: Path) -> pd.DataFrame:
    """A timing, so it trains afresh each time, and needs an idle machine."""
    return pd.DataFrame(race_to_pass(game, FIRST_SEED) for game in original.BEST_PUBLISHED)


def breakout(out: Path) -> pd.DataFrame:
    results = {name: train(name, name, 4) for name in (f"minatar-{x}" for x in ("dqn", "iqn", "rainbow", "pqn"))}
    return pd.concat(_with_original(scores(name, result), result) for name, result in results.items())


def _with_original(table: pd.DataFrame, result: Any) -> pd.DataFrame:
    rows = zip(result.runs, table.env, table.seed, strict=True)
    played = [original.play(jaxdqn.load_policy(result.path, run), env, seed) for run, env, seed in rows]
    return table.join(pd.DataFrame(played))


def craftax(out: Path) -> pd.DataFrame:
    return scores("craftax-classic", train("craftax-classic", "craftax-classic", 3))


_ON_DEFAULTS = (defaults, untidy, thresholds, widths)
_PRESETS = (classic, memory, parts, family, runner, minatar, race, breakout, craftax)
SUITES = {suite.__name__: suite for suite in (*_ON_DEFAULTS, *_PRESETS)}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--out", type=click.Path(path_type=Path), default="benchmarks/out", show_default=True)
def main(suites: tuple[str, ...], out: Path) -> None:
    """Train each of SUITES, or all, and write OUT/SUITE.csv with its plot."""
    out.mkdir(parents=True, exist_ok=True)
    for name in suites or SUITES:
        table = SUITES[name](out).convert_dtypes()
        table.to_csv(out / f"{name}.csv", index=False, float_format="%.3f")
        columns = [column for column in table if column.endswith("_return")]
        summary = table.groupby(["config", "env"], sort=False)[columns]
        click.echo(
            summary.agg([("iqm", lambda x: stats.iqm(x.to_numpy(float))), "min", "max", "size"]).round(2).to_string()
        )


if __name__ == "__main__":
    main()

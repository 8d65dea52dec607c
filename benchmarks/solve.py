"""Wall-clock time from a cold process to a CartPole policy, with each library's own recommended settings."""

import statistics
import sys
import tempfile
import time
from typing import Any

from benchmarks.compare import Options, python


def with_jaxdqn(seed: int) -> float:
    import jaxdqn

    with tempfile.TemporaryDirectory() as out:
        return jaxdqn.run("cartpole", seeds=[seed], out=out, quiet=True).summary.eval_return[0]


def with_rejax(seed: int) -> float:
    """The settings of rejax's configs/gymnax/cartpole.yaml, evaluated only at the end."""
    import jax
    import rejax

    dqn = rejax.DQN.create(
        env="CartPole-v1",
        agent="DuelingQNetwork",
        num_envs=10,
        buffer_size=50_000,
        fill_buffer=5_000,
        batch_size=100,
        max_grad_norm=10,
        learning_rate=1e-3,
        num_epochs=5,
        total_timesteps=100_000,
        eval_freq=100_000,
        skip_initial_evaluation=True,
        polyak=0.98,
        eps_end=0.05,
        exploration_fraction=0.5,
    )
    _, (_, returns) = jax.jit(dqn.train)(jax.random.PRNGKey(seed))
    return float(returns[-1].mean())


def with_sb3(seed: int) -> float:
    """The settings of RL Baselines3 Zoo's hyperparams/dqn.yml."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.evaluation import evaluate_policy

    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
    ).learn(50_000)
    return evaluate_policy(model, model.get_env(), 16)[0]


def solve(options: Options) -> dict[str, Any]:
    results = {}
    for side in ("jaxdqn", "rejax", "sb3") if options.peers else ("jaxdqn",):
        seconds, returns = [], []
        for seed in range(3):
            script = f"from benchmarks import solve; print(solve.with_{side}({seed}))"
            executable = sys.executable if side == "jaxdqn" else options.peers
            with tempfile.TemporaryDirectory() as cache:
                began = time.perf_counter()
                returns.append(float(python("-c", script, executable=executable, JAX_COMPILATION_CACHE_DIR=cache)))
                seconds.append(time.perf_counter() - began)
        results[side] = {"seconds": statistics.median(seconds), "returns": returns}
    return results

"""Scoring a policy in the `minatar` package, with its defaults of six actions and sticky actions."""

from typing import Any

import numpy as np

BEST_PUBLISHED = {"Asterix": 50, "Breakout": 14.4, "Freeway": 61, "Seaquest": 20, "SpaceInvaders": 92}
"""The best of the rows in docs/results.md."""

EPISODES, EPSILON, MAX_STEPS = 100, 0.01, 20_000


def play(policy: Any, env_id: str, seed: int, episodes: int = EPISODES) -> dict[str, float]:
    import minatar

    game, rng = env_id.removesuffix("-MinAtar"), np.random.default_rng(seed)
    envs = [minatar.Environment({"SpaceInvaders": "space_invaders"}.get(game, game.lower())) for _ in range(episodes)]
    for env in envs:
        env.seed(int(rng.integers(2**31)))
        env.reset()
    obs, returns, running = np.stack([env.state() for env in envs]), np.zeros(episodes), set(range(episodes))
    for _ in range(MAX_STEPS):
        actions = np.where(rng.random(episodes) < EPSILON, rng.integers(6, size=episodes), policy.act(obs))
        for index in sorted(running):
            reward, done = envs[index].act(actions[index])
            returns[index], obs[index] = returns[index] + reward, envs[index].state()
            running -= {index} if done else set()
        if not running:
            break
    return {"original_return": returns.mean(), "original_cut": len(running)}

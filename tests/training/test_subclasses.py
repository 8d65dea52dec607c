"""`run` trains a subclass of `Trainer` as its own methods would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdqn
from tests.helpers import TINY, contents, train

SETTINGS = {key: value for key, value in TINY.items() if not key.startswith("log")} | {"steps": 400}


class Shrinking(jaxdqn.Trainer):
    keep: float = 1

    def init(self, seed):
        state = super().init(seed)
        return state._replace(agent=state.agent._replace(target=jax.tree.map(jnp.zeros_like, state.agent.target)))

    def step(self, state, iteration):
        state, metrics = super().step(state, iteration)
        online = state.agent.online._replace(params=jax.tree.map(lambda x: self.keep * x, state.agent.online.params))
        return state._replace(agent=state.agent._replace(online=online)), metrics | {"iteration": iteration}

    def evaluate(self, state, key):
        episodes = super().evaluate(state, key)
        return episodes._replace(returns=-episodes.returns)


@pytest.mark.slow
def test_its_settings_and_methods_are_used_and_recorded():
    trainer, options = Shrinking().update(SETTINGS), {"overrides": {"log.every_steps": 200}, "quiet": True}
    result = jaxdqn.run(trainer, sweep={"keep": [0.9]}, out="out", **options)
    state, metrics = train(trainer.replace(keep=0.9))
    found = jaxdqn.load_policy("out").weights.params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, state.agent.online.params)
    last = result.metrics.iloc[-1]
    assert last.iteration == np.mean(range(55, 75)) and last.eval_return == -last.eval_length
    assert last.episode_return == pytest.approx(
        np.nansum((metrics["episode_return"] * metrics["episodes"])[55:]) / last.episodes
    )

    jaxdqn.run("out/config.toml", out="again", quiet=True)
    assert contents("again") == contents("out")

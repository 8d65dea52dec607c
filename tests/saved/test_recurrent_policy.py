"""A user's cell and BatchNorm on a Gymnasium environment, from training to a saved policy."""

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import pytest

import jaxdqn
from tests.helpers import stop_at


class Echo(gymnasium.Env):
    """Shows a sign, then nothing. At the second and third steps it pays 1 for naming the sign."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2, start=5)

    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"

    def render(self):
        return np.full((4, 4, 3), self.time, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.integers(2)
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), float(self.time > 1 and action == 5 + self.cue), self.time == 3, False, {}


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(8)(x)))


@pytest.mark.slow
def test_a_recurrent_agent_resumes_on_the_host_and_its_policy_remembers():
    objects = {"agent.core": nn.GRUCell(8), "agent.network": Normalised(), "env.id": Echo}
    settings = {
        "agent.core.sees_reward": True,
        "agent.sequences": {"length": 6, "burn_in": 2},
        "agent.rollout_steps": 1,
    }
    settings |= {"agent.lr": 0.01, "agent.warmup_steps": 100, "agent.n_step": 1, "env.num_envs": 8, "steps": 4000}
    request = {"overrides": objects | settings | {"eval.network": "target"}, "out": "out", "quiet": True}
    jaxdqn.run(jaxdqn.Trainer(), callbacks=[stop_at(1000)], **request)
    assert jaxdqn.run(jaxdqn.Trainer(), **request).summary.eval_return[0] == 2
    assert jaxdqn.score("out", episodes=8, overrides=objects).eval_return[0] == 2
    assert jaxdqn.play("out", overrides=objects)[1] == 2

    with pytest.raises(jaxdqn.InputError, match="different code"):
        jaxdqn.load_policy("out", overrides=objects | {"agent.core": nn.GRUCell(8, gate_fn=nn.tanh)})
    policy, cues, blank = jaxdqn.load_policy("out"), [[-1.0], [1.0]], np.zeros((2, 1))
    for method in (policy.act, policy.q):
        with pytest.raises(jaxdqn.InputError, match="policy.step"):
            method(cues)
    carry, _ = policy.step(policy.start(2), cues)
    with pytest.raises(jaxdqn.InputError, match="reward="):
        policy.step(carry, blank)
    with pytest.raises(jaxdqn.InputError, match="carry is for 2 rows"):
        policy.step(carry, blank[:1], reward=[0])
    np.testing.assert_allclose(policy.q(blank, carry=carry, reward=[0, 0]), [[2, 1], [1, 2]], atol=0.3)
    carry, actions = jax.jit(policy.step)(carry, blank, reward=np.zeros(2))
    assert actions.tolist() == [5, 6]

    # The first row begins anew with the other sign, whatever it had seen and earned. The second goes on.
    shown, news = [[1.0], [0.0]], {"reward": [1, 1], "reset": [True, False]}
    np.testing.assert_allclose(
        policy.q(shown, carry=carry, **news)[0], policy.q(cues, carry=policy.start(2))[1], rtol=1e-5
    )
    assert policy.step(carry, shown, **news)[1][1] == 6

"""Networks with running statistics or noise, and which passes use them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdqn import DQN, MLP, PQN
from jaxdqn.networks import BatchRenorm, Network
from jaxdqn.networks.nets import Nets
from jaxdqn.spec import Leaf, Spec, Transition

SPEC, KEY = Spec((Leaf((3,), "float32"),), 2, num_envs=8), jax.random.key(0)
OBS = np.random.default_rng(0).normal(5, 2, (8, 3)).astype(np.float32)


class Flagged(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return nn.Dropout(0.5, deterministic=not train)(x)


class AlwaysTraining(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5)(nn.BatchNorm(use_running_average=False, momentum=0.5)(x), False)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dropout = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(x))


class NnxWithRngs(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.dropout = nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.5)

    def __call__(self, x, rngs):
        return self.dropout(self.norm(x), rngs=rngs)


class OwnPart(Network):
    def __call__(self, x, forward):
        x = nn.BatchNorm(momentum=0.5)(x)
        return x * 2 * jax.random.bernoulli(forward.key, 0.5, x.shape) if forward.is_learning else x


BARE = nn.Sequential([nn.BatchNorm(momentum=0.5), nn.Dropout(0.5)])


@pytest.mark.parametrize("network", [Flagged, AlwaysTraining(), BARE, Nnx, NnxWithRngs, OwnPart()], ids=range(6))
def test_only_the_learning_pass_uses_its_batch_and_dropout(network):
    q_function = DQN(network=network, reward_scale=1).resolve(SPEC, 100).q_function(SPEC)

    @jax.jit
    def passes():
        weights = q_function.init(KEY)
        head = {"Dense_0": {"kernel": jnp.eye(3, 2), "bias": jnp.zeros(2)}}
        weights = weights._replace(params=weights.params | {"head": head})
        weights = weights._replace(state=q_function.updated_state(weights, OBS, KEY))
        nets = Nets(q_function, weights, weights, KEY, None, {}, 0)
        trips = jax.lax.map(lambda key: nets.online(OBS, key).q, jax.random.split(nets.key))
        steady = [nets.target(OBS), nets.frozen(OBS), q_function(weights, OBS, "act", KEY), q_function(weights, OBS)]
        return [nets.online(OBS).q, nets.online(OBS).q, *trips], [values.q for values in steady]

    (learning, steady), x = passes(), OBS[:, :2]
    np.testing.assert_allclose(steady, [(x - x.mean(0) / 2) / np.sqrt((1 + x.var(0)) / 2)] * 4, rtol=1e-3)
    for q in learning:
        np.testing.assert_allclose(q, np.where(q == 0, 0, 2 * (x - x.mean(0)) / x.std(0)), atol=1e-3)
    assert len({(q == 0).tobytes() for q in learning}) == 4


@pytest.mark.parametrize(
    "agent",
    [DQN(target={"kind": "polyak", "tau": 0.25}, batch_size=4), PQN(rollout_steps=1, epochs=1, minibatches=1)],
    ids=["dqn", "pqn"],
)
def test_statistics_move_once_an_update_and_the_target_network_follows_them(agent):
    agent = agent.replace(network=BARE, normalize_obs=False).resolve(SPEC, 100)
    obs, zeros = jnp.full((8, 3), 6.0), jnp.zeros(8, int)

    @jax.jit
    def updated():
        step = Transition(obs, zeros, 0.0 * zeros, zeros > 0, zeros > 0, -obs)
        state = agent.observe(SPEC, agent.init(SPEC, KEY), step, jnp.int32(0))
        return agent.learn(SPEC, state, KEY, jnp.int32(1), jnp.int32(0))[0]

    state = updated()
    np.testing.assert_allclose(jax.tree.leaves(state.online.state), [[3] * 3, [0.5] * 3])
    if isinstance(agent, DQN):
        np.testing.assert_allclose(jax.tree.leaves(state.target_weights.state), [[0.75] * 3, [0.875] * 3])


def test_batch_renormalisation_follows_the_papers_algorithm():
    layer, rng = BatchRenorm(momentum=0.6, epsilon=0), np.random.default_rng(0)
    variables, running = layer.init(KEY, OBS, True), None
    for count, (centre, spread) in enumerate([(3, 2), (4, 1), (50, 20)]):  # the last is clipped
        x = rng.normal(centre, spread, (16, 3)).astype(np.float32)
        moments = np.stack([x.mean(0), x.var(0)])
        running = moments if running is None else running
        ratio = np.clip(x.std(0) / np.sqrt(running[1]), 1 / 3, 3)
        shift = np.clip((x.mean(0) - running[0]) / np.sqrt(running[1]), -5, 5)
        (y, state), pull = jax.vjp(lambda x, v=variables: layer.apply(v, x, False, mutable="batch_stats"), x)
        np.testing.assert_allclose(y, (x - x.mean(0)) / x.std(0) * ratio + shift, atol=1e-4)
        (shifting_all,) = pull((jnp.ones_like(y), jax.tree.map(jnp.zeros_like, state)))
        np.testing.assert_allclose(shifting_all, 0, atol=1e-5)  # the correction passes no gradient
        variables, running = variables | state, running + max(1 / (count + 1), 0.4) * (moments - running)
        np.testing.assert_allclose(layer.apply(variables, x, True), (x - running[0]) / np.sqrt(running[1]), atol=1e-4)


def test_renormalised_inputs_reach_the_network():
    q_function = PQN(network=MLP(hidden=[], batch_renorm=True)).resolve(SPEC, 100).q_function(SPEC)
    weights = q_function.init(KEY)
    (features,) = q_function.activations(weights._replace(state=q_function.updated_state(weights, OBS, KEY)), OBS)
    np.testing.assert_allclose(features, (OBS - OBS.mean(0)) / OBS.std(0), atol=2e-3)

"""Cores against Flax's cells, taken a step at a time."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdqn import DQN, MLP, InputError
from jaxdqn.networks.recurrent import NO_ACTION, CoreInputs
from jaxdqn.spec import Leaf, Spec

SPEC, WIDTH = Spec((Leaf((3,), "float32"),), 2), 4
KEY = jax.random.key(0)


def q_function_of(core):
    return DQN(network=MLP(hidden=[]), core=core, reward_scale=1).resolve(SPEC, 100).q_function(SPEC)


def gates(params, inputs, recurrents):
    """Our joined matrices, as Flax's separate ones."""
    columns = np.arange(len(inputs) * WIDTH).reshape(-1, WIDTH)
    kernel, recurrent = params["input"]["kernel"], params["recurrent"]["value"]
    found = {name: {"kernel": kernel[:, part]} for name, part in zip(inputs, columns, strict=True)}
    found |= {name: {"kernel": recurrent[:, part]} for name, part in zip(recurrents, columns, strict=True)}
    return found, params["input"]["bias"][columns]


def flax_gru(params, state, x):
    found, biases = gates(params, ["ir", "iz", "in"], ["hr", "hz", "hn"])
    for name, bias in zip(["ir", "iz", "in", "hn"], [*biases, params["bias"]["value"]], strict=True):
        found[name]["bias"] = bias
    return (nn.GRUCell(WIDTH).apply({"params": found}, state[0], x)[0],)


def flax_lstm(params, state, x):
    found, biases = gates(params, ["ii", "if", "ig", "io"], ["hi", "hf", "hg", "ho"])
    for name, bias in zip(["hi", "hf", "hg", "ho"], biases, strict=True):
        found[name]["bias"] = bias
    return nn.LSTMCell(WIDTH).apply({"params": found}, state[::-1], x)[0][::-1]


class LearnedStart(nn.Module):
    def setup(self):
        self.first, self.dense = self.param("first", nn.initializers.ones, (1, WIDTH)), nn.Dense(WIDTH)

    def initialize_carry(self, key, shape):
        return self.first

    def __call__(self, state, x):
        return (0.5 * state + self.dense(x),) * 2


def plain_linen(params, state, x):
    dense = params["looped"]["cell"]["dense"]
    return 0.5 * state + x @ dense["kernel"] + dense["bias"]


def plain_nnx(params, state, x):
    cell = params["looped"]["cell"]
    return jnp.tanh(x @ cell["dense_i"]["kernel"] + cell["dense_i"]["bias"] + state @ cell["dense_h"]["kernel"])


@pytest.mark.parametrize(
    ("core", "plain"),
    [
        ({"kind": "gru", "width": WIDTH}, flax_gru),
        ({"kind": "lstm", "width": WIDTH}, flax_lstm),
        ({"kind": LearnedStart}, plain_linen),
        ({"kind": functools.partial(nnx.SimpleCell, hidden_features=WIDTH)}, plain_nnx),
    ],
    ids=["gru", "lstm", "linen", "nnx"],
)
def test_outputs_and_gradients_match_a_cell_that_is_reset_by_hand(core, plain):
    q_function, rng = q_function_of(core | {"sees_action": True, "sees_reward": True}), np.random.default_rng(0)

    def random(like):
        return rng.normal(size=like.shape).astype(np.float32)

    weights, state = jax.tree.map(random, jax.eval_shape(lambda: (q_function.init(KEY), q_function.start(2).state)))
    actions = np.array([[NO_ACTION, 1], [0, 0], [1, NO_ACTION], [NO_ACTION, 1]])
    seen, pull = CoreInputs(random(np.zeros((4, 2, 3))), actions, 5 * random(actions)), random(np.zeros((4, 2, WIDTH)))

    def ours(params, state):
        return (q_function.unroll(weights._replace(params=params), state, seen, "online", KEY).outputs * pull).sum()

    def theirs(params, state):
        total, initial = 0, params["core"].get("looped", {}).get("cell", {}).get("first", 0)
        for obs, action, reward, weight in zip(*seen, pull, strict=True):
            is_first = (action == NO_ACTION)[:, None]
            reward = np.where(is_first, 0, (np.sign(reward) * np.log1p(abs(reward)))[:, None])
            state = jax.tree.map(lambda x, is_first=is_first: jnp.where(is_first, initial, x), state)
            state = plain(params["core"], state, np.hstack([obs, action[:, None] == [0, 1], reward]))
            total += (jax.tree.leaves(state)[0] * weight).sum()
        return total

    found, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(weights.params, state) for f in (ours, theirs))
    chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("core", "message"),
    [
        (nn.Dense(3), "initialize_carry"),
        (nnx.GRUCell(3, 3, rngs=nnx.Rngs(0)), "not an instance"),
        (nn.GRUCell, "features"),
        (nnx.GRUCell, "hidden_features"),
    ],
    ids=["layer", "instance", "linen class", "nnx class"],
)
def test_what_is_not_a_cell_is_refused(core, message):
    with pytest.raises(InputError, match=f"agent.core.*{message}"):
        jax.eval_shape(q_function_of(core).init, KEY)

"""Policies outside jaxdqn: as ONNX, and through JAX's own export."""

import functools
import logging
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdqn
from jaxdqn.onnx.export import to_onnx
from jaxdqn.policy import Policy
from jaxdqn.spec import Leaf, Spec
from jaxdqn.spec.actions import ActionPart, Actions
from tests.helpers import finish, spawn, tiny


class Own(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(4, (3, 3), 2)(x))
        x = nn.max_pool(nn.elu(x), (2, 2), padding="SAME") + nn.avg_pool(nn.GroupNorm(2)(x), (3, 3), padding="SAME")
        x = nn.MultiHeadAttention(2)(nn.ConvTranspose(2, (2, 2), (2, 2))(x).reshape(len(x), -1, 4))
        x = jnp.einsum("bti,btj->btij", x, jnp.stack([x[..., 0] % 7, x[..., 1]], -1)).reshape(len(x), -1, 8)
        return nn.Dropout(0.5, deterministic=not train)(nn.softplus(nn.RMSNorm()(x))).mean(1)


class OwnNnx(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.norm = nnx.Linear(3, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)

    def __call__(self, x):
        return nnx.silu(self.norm(self.linear(x)))


def spec_of(given, leaves, actions=3, **options):
    structure, given = jax.tree.structure(given, is_leaf=lambda x: isinstance(x, Leaf)), named_leaves(given)
    return Spec(tuple(leaves or given), actions, structure=structure, given=tuple(given), **options)


def named_leaves(tree):
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Leaf))


VECTOR = spec_of(Leaf((3,), "float32"), None, bounds=((-1, 1), (0, 5), (-np.inf, np.inf)))
SCREEN = spec_of(Leaf((2, 9, 10), "uint8"), [Leaf((9, 10, 2), "uint8", trailing=1)])
FLAGS = spec_of(Leaf((5, 5, 2), "float32"), [Leaf((5, 5, 2), "bool")])
MIXED = spec_of(
    {"action_mask": Leaf((8,), "bool"), "grid": Leaf((4, 4), "int32"), "place": Leaf((), "int32")},
    [Leaf((8,), "bool"), Leaf((4, 4, 1), "int8", categories=3, start=1), Leaf((1,), "int32", categories=4)],
    8,
)
PARTS = Actions((ActionPart((), (2,), (5,)), ActionPart((2,), (1, 4), (0, -1))), jax.tree.structure((0, 0)))
MIXED = Spec(**vars(MIXED) | {"actions": PARTS})
SMALL = {"channels": [3], "hidden": [5]}
MLP = {"kind": "mlp", "hidden": [5], "batch_renorm": True}
CASES = {
    "mlp": (VECTOR, {"network": MLP, "head": {"dueling": True, "value_rescaling": True}}),
    "cnn, c51": (MIXED, {"network": {"kind": "cnn", "pools": [2], **SMALL}, "head": {"kind": "c51", "noisy": True}}),
    "impala, qr": (SCREEN, {"network": {"kind": "impala", "blocks": 1, **SMALL}, "head": "qr", "reward_scale": 0.1}),
    "hadamax, iqn": (
        FLAGS,
        {"network": {"kind": "hadamax", "kernels": [3], "pools": [3], "strides": [2], **SMALL}, "head": "iqn"},
    ),
    "gru, hl_gauss, ensemble": (
        VECTOR,
        {"network": MLP, "core": {"kind": "gru", "width": 4}, "head": "hl_gauss", "ensemble": {"members": 2}},
    ),
    "nnx, lstm": (VECTOR, {"network": OwnNnx, "core": {"kind": "lstm", "width": 4, "sees_reward": True}}),
    "linen, cell": (SCREEN, {"network": Own(), "core": nn.OptimizedLSTMCell(4)}),
}


@functools.cache
def policy_of(name):
    """With random weights and statistics, so that none is idle at 0 or 1."""
    spec, settings = CASES[name] if name in CASES else (VECTOR, {"network": MLP | {"dtype": name}})
    agent, rng = jaxdqn.DQN(replay={"capacity": 64}, **settings).resolve(spec, 10_000), np.random.default_rng(0)
    likes = jax.eval_shape(lambda: agent.init(spec, jax.random.key(0)).online)
    weights = jax.tree.map(lambda x: rng.uniform(0.2, 1, x.shape).astype(x.dtype), likes)
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), likes.params)
    return Policy(agent.q_function(spec), weights._replace(params=params))


def observations(spec, rows, seed):
    rng, arrays = np.random.default_rng(seed), []
    for given, leaf in zip(spec.given, spec.leaves, strict=True):
        shape, high = (rows, *given.shape), leaf.categories or (2 if leaf.dtype == "bool" else 256)
        x = rng.normal(size=shape) if leaf.dtype == "float32" else leaf.start + rng.integers(high, size=shape)
        arrays.append(x.astype(given.dtype))
    return spec.structure.unflatten(arrays)


def session_of(policy):
    pytest.importorskip("jax2onnx")
    onnx, runtime = (pytest.importorskip(name) for name in ("onnx", "onnxruntime"))
    content = to_onnx(policy)
    onnx.checker.check_model(content)
    return runtime.InferenceSession(content)


@pytest.mark.slow
def test_onnx_gives_the_policys_answers_along_episodes_at_any_batch_size():
    """One test for every case, since each process takes ten seconds to load the converter."""
    before = jnp.cumsum, list(logging.root.handlers)
    for name, (spec, _) in CASES.items():
        policy, session = policy_of(name), session_of(policy_of(name))
        inputs, outputs = ([x.name for x in side] for side in (session.get_inputs(), session.get_outputs()))
        widths = {x.name: x.shape[-1] for x in session.get_inputs()}
        carry, packed = policy.start(5), np.zeros((5, widths.get("carry", 0)), np.float32)
        for time in range(3):
            obs, reward, reset = observations(spec, 5, time), np.float32(np.arange(5) - time), np.arange(5) < time - 1
            packed[reset] = 0
            given = dict(zip(inputs, [*jax.tree.leaves(obs), packed, reward], strict=False))
            found = dict(zip(outputs, session.run(None, given), strict=True))
            q = policy.q(obs, carry=carry, reward=reward, reset=reset)
            carry, actions = policy.step(carry, obs, reward=reward, reset=reset)
            np.testing.assert_allclose(found["q"], q, rtol=0, atol=1e-4, err_msg=name)
            np.testing.assert_equal(
                [found[x] for x in outputs if x.startswith("action")], jax.tree.leaves(jax.device_get(actions))
            )
            alone = session.run(["q"], {key: x[:1] for key, x in given.items()})[0]
            np.testing.assert_allclose(alone, q[:1], rtol=0, atol=1e-4, err_msg=name)
            packed = found.get("next_carry", packed)
        assert ("carry" in inputs, "reward" in inputs) == (bool(carry), "lstm" in name)
    assert (jnp.cumsum, logging.root.handlers) == before

    obs = observations(VECTOR, 3, 0)
    (q,) = session_of(policy_of("bfloat16")).run(["q"], {"observation": obs})
    np.testing.assert_allclose(q, policy_of("bfloat16").q(obs), atol=0.03 * np.abs(q).max())

    def on_the_host(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential")

    odd = jaxdqn.DQN(network=nn.Sequential([on_the_host])).resolve(VECTOR, 10_000).q_function(VECTOR)
    with pytest.raises(jaxdqn.InputError, match="cannot be converted"):
        to_onnx(Policy(odd, odd.init(jax.random.key(0))))


PLAYER = """
import sys
sys.modules["jax"] = sys.modules["jaxdqn"] = None  # importing either is now an error
import gymnasium, onnxruntime
session, env = onnxruntime.InferenceSession("policy.onnx"), gymnasium.make("CartPole-v1")
for seed in range(5):
    (obs, _), total, is_over = env.reset(seed=seed), 0, False
    while not is_over:
        obs, reward, terminated, truncated, _ = env.step(session.run(["action"], {"observation": obs[None]})[0][0])
        total, is_over = total + reward, terminated or truncated
    print(total)
"""


@pytest.mark.slow
def test_an_exported_policy_balances_gymnasiums_cartpole_without_jax():
    pytest.importorskip("jax2onnx")
    jaxdqn.run("cartpole", overrides={"eval.keep": "best"}, out="out", quiet=True)
    assert finish(spawn("export", "out", "--at", "best", "--out", "policy.onnx")) == "The model is policy.onnx\n"
    returns = subprocess.run([sys.executable, "-c", PLAYER], capture_output=True, check=True).stdout.split()
    assert len(returns) == 5 and np.mean(list(map(float, returns))) >= 475


def test_the_missing_extra_is_named(monkeypatch):
    tiny()
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(jaxdqn.InputError, match=r"pip install .*\[onnx\]"):
        jaxdqn.export("out")


@pytest.mark.parametrize("name", ["cnn, c51", "linen, cell", "gru, hl_gauss, ensemble"])
def test_jax_exports_a_policy_with_a_free_batch_size(name):
    policy, obs, (rows,) = policy_of(name), observations(CASES[name][0], 3, 0), jax.export.symbolic_shape("rows")

    def twice(obs):
        carry, actions = policy.step(policy.start(jax.tree.leaves(obs)[0].shape[0]), obs)
        return actions, policy.q(obs, carry=carry), policy.predict(obs, carry=carry).support, policy.features(obs)

    likes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), obs)
    restored = jax.export.deserialize(jax.export.export(jax.jit(twice))(likes).serialize())
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), restored.call(obs), twice(obs))


def test_a_recurrent_policys_forward_derivative_is_its_finite_difference():
    policy, obs, direction = policy_of("gru, hl_gauss, ensemble"), *(observations(VECTOR, 4, seed) for seed in (0, 1))

    @jax.jit
    def q(obs):
        return policy.q(obs, carry=policy.step(policy.start(4), obs)[0])

    difference = (q(obs + 1e-3 * direction) - q(obs - 1e-3 * direction)) / 2e-3
    assert np.abs(difference).max() > 0.01
    np.testing.assert_allclose(jax.jvp(q, (obs,), (direction,))[1], difference, atol=2e-3)

"""A policy as a function from named arrays to named arrays, for a runtime without pytrees."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.errors import InputError
from jaxdqn.identity.probes import probe_observations
from jaxdqn.networks.recurrent import NO_ACTION, Carry, Recurrent
from jaxdqn.policy import Policy
from jaxdqn.spec import Leaf
from jaxdqn.spec.trees import paths_of

Named = dict[str, Any]


def _names(stem: str, structure: Any) -> list[str]:
    return [".".join([stem, *map(str, path)]) for path in paths_of(structure)]


class Interface:
    """A policy's named inputs and outputs. The carry is one float array [batch, width], zero as an episode begins."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._spec, single = policy, policy.q_function.spec, policy.q_function.single
        if self._spec.structure is None and len(self._spec.leaves) > 1:
            advice = "Train from its weights for a moment, with start_from.dir, and export that run."
            raise InputError(f"this policy is of format 1, which did not record its observation's keys. {advice}")
        self._structure: Any = self._spec.structure or jax.tree.structure(0)
        self._observations = _names("observation", self._structure)
        self._carry = jax.eval_shape(lambda: policy.start(1))

        self.inputs = dict(zip(self._observations, self._spec.given or self._spec.leaves, strict=True))
        self.outputs = [*_names("action", self._spec.action_parts.structure), "q"]
        if isinstance(single, Recurrent):
            width = 1 + sum(math.prod(x.shape) for x in jax.tree.leaves(self._carry.state))
            self.inputs["carry"] = Leaf((width,), "float32")
            self.inputs |= {"reward": Leaf((), "float32")} if single.core.sees_reward else {}
            self.outputs.append("next_carry")

    def _packed(self, carry: Carry) -> jax.Array:
        parts = [*jax.tree.leaves(carry.state), carry.action - NO_ACTION]
        return jnp.concatenate([x.reshape(len(x), -1).astype(jnp.float32) for x in parts], axis=1)

    def _unpacked(self, packed: jax.Array) -> Carry:
        likes, structure = jax.tree.flatten(self._carry.state)
        *parts, action = jnp.split(packed, np.cumsum([math.prod(x.shape) for x in likes]), axis=1)
        state = [x.reshape(-1, *like.shape[1:]).astype(like.dtype) for x, like in zip(parts, likes, strict=True)]
        last_action = action[:, 0].astype(jnp.int32) + NO_ACTION
        return Carry(jax.tree.unflatten(structure, state), last_action, jnp.zeros(len(packed), jnp.float32))

    def __call__(self, inputs: Named) -> Named:
        obs = [leaf.arrange(inputs[name]) for name, leaf in zip(self._observations, self._input_leaves(), strict=True)]
        carry = self._unpacked(inputs["carry"]) if self._carry else ()
        answer = self._policy.answer(carry, self._structure.unflatten(obs), inputs.get("reward"))
        carries = [self._packed(answer.carry)] if self._carry else []
        return dict(zip(self.outputs, [*jax.tree.leaves(answer.actions), answer.q, *carries], strict=True))

    def _input_leaves(self) -> list[Leaf]:
        """The observation's leaves. If the environment's layout of a screen is unknown, its channels come last."""
        return [leaf if self._spec.given else leaf._replace(trailing=0) for leaf in self._spec.leaves]

    def example(self) -> Named:
        """A small batch of example inputs, as from the middle of an episode."""
        arrays = probe_observations(self._spec, self._policy.weights)
        inputs = dict(zip(self._observations, arrays, strict=True))
        inputs |= {name: np.ones((len(arrays[0]), *x.shape)) for name, x in self.inputs.items() if name not in inputs}
        return {name: inputs[name].reshape(-1, *x.shape).astype(x.dtype) for name, x in self.inputs.items()}

"""Concatenates small parameter arrays into one, so that the optimiser updates them all in one kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdqn.agents.optimizers import Optimizer
from jaxdqn.spec import PyTree

SMALL = 4096
"""Arrays with at most this many entries are concatenated."""


class Bundle:
    """`tie` packs each subtree that is structured like the parameters, such as Adam's moments. `untie` undoes it."""

    def __init__(self, params: PyTree, optimizer: Optimizer) -> None:
        leaves = jax.tree.leaves(params)
        self._structure: Any = jax.tree.structure(params)
        limit = SMALL if optimizer.is_elementwise else 0
        self._shapes = {i: x.shape for i, x in enumerate(leaves) if 0 < x.size <= limit and x.dtype == jnp.float32}

    def _packed(self, params: PyTree) -> PyTree:
        leaves = dict(enumerate(jax.tree.leaves(params)))
        small = jnp.concatenate([leaves.pop(i).reshape(-1) for i in self._shapes])
        return {"#small": small, "#large": leaves}

    def unpacked(self, tied: PyTree) -> PyTree:
        if not self._shapes:
            return tied
        pieces = jnp.split(
            tied["#small"], np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])[:-1]
        )
        small = {i: x.reshape(shape) for (i, shape), x in zip(self._shapes.items(), pieces, strict=True)}
        return self._structure.unflatten(x for _, x in sorted((small | tied["#large"]).items()))

    def _each(self, change: Callable[[PyTree], PyTree], applies: Callable[[Any], bool], tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: change(x) if applies(x) else x, tree, is_leaf=applies) if self._shapes else tree

    def tie(self, tree: PyTree) -> PyTree:
        return self._each(self._packed, lambda node: jax.tree.structure(node) == self._structure, tree)

    def untie(self, tree: PyTree) -> PyTree:
        return self._each(self.unpacked, lambda node: isinstance(node, dict) and "#small" in node, tree)

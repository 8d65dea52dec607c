"""Actions as an environment takes them. An agent chooses one index among all their combinations."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxdqn.errors import InputError
from jaxdqn.spec.trees import paths_of

MAX_COMBINATIONS = 16_384


class ActionPart(NamedTuple):
    """One array of an action. `sizes` and `starts` have an entry for each of its elements."""

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Actions:
    """The structure of an action. An index counts through the combinations, with the last element changing fastest."""

    parts: tuple[ActionPart, ...]
    structure: Any = jax.tree.structure(0)

    def __post_init__(self) -> None:
        if len(self.sizes) > 1 and self.count > MAX_COMBINATIONS:
            reason = (
                f"whose combinations are over the limit of {MAX_COMBINATIONS:,}. A Q-network has an output for each"
            )
            raise InputError(f"has actions of {len(self.sizes)} parts, {reason}.", "id")

    @classmethod
    def single(cls, count: int) -> "Actions":
        """A single choice among `count` actions, which the environment takes as the index itself."""
        return cls((ActionPart((), (count,), (0,)),))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(size for part in self.parts for size in part.sizes)

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def layout(self) -> tuple[list[tuple[Any, ...]], tuple[int, ...]]:
        """The paths to the action's arrays, and the size of each element. Together they decide what an index means."""
        return paths_of(self.structure), self.sizes

    def decode(self, index: Any) -> Any:
        """The actions [B, ...] that `index` [B] stands for. They are NumPy or JAX arrays, to match `index`."""
        xp, stride, arrays = index.__array_namespace__(), self.count, []
        for part in self.parts:
            digits = []
            for size, start in zip(part.sizes, part.starts, strict=True):
                stride //= size
                digit = index if size == self.count else index // stride % size
                digits.append(digit + start if start else digit)
            arrays.append(xp.stack(digits, axis=-1).reshape(-1, *part.shape) if part.shape else digits[0])
        return self.structure.unflatten(arrays)


def is_joint(shapes: Sequence[tuple[int, ...]], sizes: tuple[int, ...]) -> bool:
    """Whether a mask with these arrays has a flag for each combination, rather than for each choice of each part."""
    count, flat = math.prod(sizes), [(math.prod(sizes),)]
    is_per_part = sum(map(math.prod, shapes)) == sum(sizes)
    if shapes == [sizes] or (shapes == flat and not is_per_part):
        return True
    if is_per_part and shapes != flat:
        return False
    wanted = f"({count},)" if len(sizes) == 1 else f"{sizes}, or a tuple with a mask for each part"
    raise InputError(f"gives an action_mask shaped {', '.join(map(str, shapes))}, not {wanted}.", "id")


def joint_mask(masks: Sequence[jax.Array], sizes: tuple[int, ...]) -> jax.Array:
    """The legal combinations [B, A], from the arrays [B, ...] of an observation's mask."""
    rows = len(masks[0])
    flags = jnp.concatenate([x.reshape(rows, -1).astype(bool) for x in masks], axis=1)
    if is_joint([x.shape[1:] for x in masks], sizes):
        return flags
    legal = jnp.ones((rows, 1), bool)
    for size in sizes:
        legal, flags = (legal[:, :, None] & flags[:, None, :size]).reshape(rows, -1), flags[:, size:]
    return legal

"""Chooses how each array of an observation is encoded for the network, from its declared shape and range."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxdqn.spec import Leaf
from jaxdqn.spec.observations import Bounds

MAX_LEVELS = 32  # a grid with more distinct values than this is a picture, or holds amounts
_MAX_CHOICES = 256  # the most categories per entry for which a vector is made one-hot
_MAX_TOP = 2**16  # beyond this, a declared bound is a stand-in for infinity
_SCREEN_SIDE = 32


class Range(NamedTuple):
    """The lowest and highest values of any entry of an array, inclusive."""

    low: float
    high: float
    is_index: bool = False  # the values are categories, not quantities
    entries: Bounds | None = None  # each entry's own bounds, if they are known


def range_of(low: Any, high: Any) -> Range:
    return Range(np.min(low).item(), np.max(high).item(), entries=(low, high))


def bounds_for(leaf: Leaf, given: tuple[int, ...], values: Range | None) -> Bounds | None:
    """Arranges the bounds of an array that the environment gives in the shape `given`, as `leaf` arranges the array."""
    if values is None:
        return None
    ends = values.entries or (values.low, values.high)
    if any(np.shape(end) not in ((), given) for end in ends):  # some environments declare another shape
        ends = values.low, values.high
    with np.errstate(over="ignore"):
        low, high = leaf._replace(dtype="float32").arrange(np.stack([np.broadcast_to(end, given) for end in ends]))
    return low, high


def _channels_last(leaf: Leaf) -> Leaf:
    """Moves channels last in a screen [C, H, W], or in a stack of screens [T, H, W, C] or [T, C, H, W]."""
    shape = leaf.shape
    for axis in (1, 2) if len(shape) in (3, 4) else ():
        sides, others = shape[axis : axis + 2], shape[:axis] + shape[axis + 2 :]
        if len(sides) < 2 or min(sides) <= max(others):
            continue
        if sides[0] == sides[1] or min(sides) >= min(_SCREEN_SIDE, 8 * max(others)):
            return leaf._replace(shape=(*sides, math.prod(others)), trailing=math.prod(shape[axis + 2 :]))
    return leaf


def encoded(leaf: Leaf, values: Range | None) -> Leaf:
    """Returns the raw `leaf` with a suitable encoding: channels last, and integers one-hot or scaled."""
    leaf = _channels_last(leaf)
    if values is None or np.dtype(leaf.dtype).kind not in "iu":
        return leaf
    if not -(2**31) <= values.low <= values.high < 2**31:
        return leaf._replace(dtype="float32", categories=0)
    low, levels = int(values.low), int(values.high - values.low) + 1
    if values.is_index and (leaf.size == 1 or levels <= _MAX_CHOICES):
        return leaf._replace(categories=levels, start=low)

    is_grid = len(leaf.shape) in (2, 3) and min(leaf.shape[:2]) >= 3
    if is_grid and levels <= MAX_LEVELS:
        grid = leaf._replace(shape=(*leaf.shape, 1)[:3])
        if (values.low, values.high) == (0, 1):
            return grid._replace(dtype="int8")  # not bool, since many grids hold values that they do not declare
        fits_a_byte = values.low >= -128 and values.high < 128
        return grid._replace(dtype="int8" if fits_a_byte else grid.dtype, categories=levels, start=low)
    top = int(max(-values.low, values.high))
    is_pixels = leaf.dtype == "uint8" and top == 255
    needs_scale = (leaf.is_image or leaf.dtype == "uint8") and not is_pixels
    return leaf._replace(top=top) if needs_scale and top <= _MAX_TOP else leaf

"""Values that change with the number of environment steps taken."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdqn.errors import bad_value
from jaxdqn.settings import FOLLOWS_WIDTH, Part, Percent, Positive

_ROUNDING = 1e-3
"""A value at most this share of its value an iteration earlier counts as 0, to allow for rounding error."""


class Schedule(Part):
    """A function of the environment steps taken. A bare number stands for `Constant`."""

    def __call__(self, step: ArrayLike) -> jax.Array:
        raise NotImplementedError

    def unless_zero(self, step: jax.Array, steps_back: int) -> jax.Array:
        """The value at `step` or, where that has fallen to 0, the value one iteration (`steps_back` steps) earlier.

        A rate that decays to 0 would otherwise waste the last iteration, which may be much of a wide run.
        """
        value = self(step)
        for iterations in (1, 2):  # the value may already be almost 0 at the start of the last iteration
            back = iterations * jnp.maximum(steps_back, step * 1e-6)  # float32 loses a few steps among billions
            earlier = self(jnp.maximum(step - back, 0))
            value = jnp.where(value <= _ROUNDING * earlier, earlier, value)
        return value

    def check_range(self, low: float, high: float = float("inf")) -> None:
        for name in ("value", "start", "end"):
            value = getattr(self, name, None)
            if isinstance(value, float) and not low <= value <= high:
                raise bad_value(name, value, f"must lie between {low} and {high}.")

    @classmethod
    def adopt(cls, thing: Any) -> Part:
        return Constant(value=thing)


class Constant(Schedule, kind="constant"):
    value: float = 1.0
    """The value at every step."""

    def __call__(self, step: ArrayLike) -> jax.Array:
        return jnp.asarray(self.value, jnp.float32)


class _Decay(Schedule):
    start: float = 1.0
    """The value at step 0."""
    end: float = 0.05
    """The final value."""
    steps: Annotated[Positive | Percent, FOLLOWS_WIDTH] = "20%"
    """The duration (linear) or time constant (exponential), in environment steps."""

    def _elapsed(self, step: ArrayLike) -> jax.Array:
        return jnp.asarray(step, jnp.float32) / jnp.asarray(self.steps, jnp.float32)


class Linear(_Decay, kind="linear"):
    """Goes from `start` to `end` in a straight line, then stays at `end`."""

    def __call__(self, step: ArrayLike) -> jax.Array:
        return self.end + (self.start - self.end) * jnp.maximum(1 - self._elapsed(step), 0)


class Exponential(_Decay, kind="exponential"):
    """end + (start - end)·exp(-step / steps)."""

    def __call__(self, step: ArrayLike) -> jax.Array:
        return self.end + (self.start - self.end) * jnp.exp(-self._elapsed(step))

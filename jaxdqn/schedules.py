"""Values that change with the number of environment steps taken."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdqn.errors import bad_value
from jaxdqn.settings import Part, Percent, Positive, in_steps


class Schedule(Part):
    """A function of the environment steps taken. A bare number stands for `Constant`."""

    def __call__(self, step: ArrayLike) -> jax.Array:
        raise NotImplementedError

    def resolve(self, horizon: int) -> Self:
        """Turns a duration given as a percentage into steps."""
        return self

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
    steps: Positive | Percent = "20%"
    """The duration (linear) or time constant (exponential), in environment steps."""

    def resolve(self, horizon: int) -> Self:
        return self.replace(steps=in_steps(self.steps, horizon))

    def _elapsed(self, step: ArrayLike) -> jax.Array:
        return jnp.asarray(step, jnp.float32) / jnp.asarray(self.steps, jnp.float32)


class Linear(_Decay, kind="linear"):
    """From `start` to `end` in a straight line, then level."""

    def __call__(self, step: ArrayLike) -> jax.Array:
        return self.end + (self.start - self.end) * jnp.maximum(1 - self._elapsed(step), 0)


class Exponential(_Decay, kind="exponential"):
    """end + (start - end)·exp(-step / steps)."""

    def __call__(self, step: ArrayLike) -> jax.Array:
        return self.end + (self.start - self.end) * jnp.exp(-self._elapsed(step))

"""How settings follow the width, which is the number of environments in a run.

The defaults, and a preset's values, are tuned at one width. A wider run imitates a narrow run at the tuned width: it
makes as many updates, but may take more steps, since each environment must still play some whole episodes.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from jaxdqn.errors import under
from jaxdqn.objects.dotted import flatten
from jaxdqn.settings.hints import FOLLOWS_WIDTH, Count, Steps, is_relative, relative_number
from jaxdqn.settings.part import Auto, Part, walk

P = TypeVar("P", bound=Part)

WARMUP_EACH = 32
"""The steps that each environment takes before a wide run learns from replay."""

LEAST_UPDATES = 3000
"""A wide run needs about this many updates. With under half of them, it gets a warning."""


@dataclasses.dataclass(frozen=True)
class Widening:
    """The ratios between a wide run and the narrow run, at the tuned width, that it imitates."""

    narrow_envs: int
    num_envs: int
    horizon: int  # the wide run's horizon, in environment steps
    stretch: float  # the wide run's steps, as a multiple of the narrow run's

    @property
    def narrow_horizon(self) -> int:
        return round(self.horizon / self.stretch)

    @property
    def ratio(self) -> float:
        return self.num_envs / self.narrow_envs

    @property
    def updates_ratio(self) -> float:
        """How many times fewer steps each environment takes, and so how many times more updates follow each step."""
        return self.ratio / self.stretch

    @property
    def batch_growth(self) -> int:
        """The factor on the batch size, to use some extra steps: a power of two, 4 for a run 64 times as long."""
        return 2 ** round(math.log2(self.stretch) / 3)

    def warmup(self, narrow_steps: int) -> int:
        """The wide run's warm-up steps. Environments start together, so their first steps are much alike."""
        return max(narrow_steps, min(WARMUP_EACH * self.num_envs, self.horizon // 40))

    def durations(self, part: Part) -> dict[str, float]:
        """The relative schedule lengths under `part`, by key, stretched to keep their fraction of the run."""
        relative = {key: x for key, x in following(part) if key.endswith(".steps") and is_relative(x)}
        return {key: relative_number(x) * self.stretch for key, x in relative.items()}


class Tuned(Part):
    num_envs: Count = 16
    """The width that automatic values, and those given as `"~128"`, are for. In a wider run they follow the width."""
    steps: Steps = 100_000
    """The length of a run at that width."""
    steps_each: Count = 1250
    """The steps that each environment needs in a wider run."""

    def steps_for(self, num_envs: int) -> int:
        return max(self.steps, self.steps_each * num_envs) if num_envs > self.num_envs else self.steps

    def widening(self, num_envs: int, horizon: int) -> Widening:
        """Compares a run with the tuned run. Only steps beyond `steps` stretch it, so a short run keeps its updates."""
        stretch = max(1, min(self.steps_for(num_envs), horizon) / self.steps)
        return Widening(self.num_envs, num_envs, horizon, stretch)

    def shortfall(self, num_envs: int, steps: int, updates: int) -> str | None:
        """A warning, with a better length, if a run of `steps` and `updates` is too short for its width. Else None."""
        has_few_steps, has_few_updates = 2 * steps < self.steps_each * num_envs, 2 * updates < LEAST_UPDATES
        if num_envs <= self.num_envs or not (has_few_steps or has_few_updates):
            return None
        enough, remedy = self.steps_for(num_envs), "fewer environments"
        if 2 * steps >= enough:  # the steps suffice, so an explicit setting is limiting the updates
            remedy = 'leave the agent\'s sizes and counts of updates unset, or write them as "~N" to follow the width'
        if has_few_updates:
            enough = max(enough, num_envs * math.ceil(steps / num_envs * LEAST_UPDATES / updates))
        return (
            f"steps = {steps:_} may be too few to learn from with {num_envs:,} environments: each takes "
            f"{steps // num_envs:,} steps, and the run makes {updates:,} updates. Use steps={enough:_}, or {remedy}."
        )


def following(part: Part) -> Iterator[tuple[str, Any]]:
    """The dotted key and the value of each setting under `part` that may follow the width."""
    for key, field, value in walk(part):
        if isinstance(value, Auto):  # its changes have no declared types yet
            yield from ((inner, x) for inner, x in flatten(value.changes, f"{key}.").items() if is_relative(x))
        elif FOLLOWS_WIDTH in field.types:
            yield key, value


def unless_written(setting: Any, value: Any) -> Any:
    """Returns `value` if `setting` is "auto" or relative, or else the number that the user wrote."""
    return value if isinstance(setting, str) else setting


def at_tuned_width(part: P) -> P:
    """`part`, with each "~128" read as 128."""
    numbers = {}
    for key, value in following(part):
        if is_relative(value):
            with under(key):
                numbers[key] = relative_number(value)
    return part.update(numbers) if numbers else part

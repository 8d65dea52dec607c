"""How settings follow the width, which is the number of environments in a run.

The defaults, and a preset's values, are tuned at one width. A wider run stands for a run at that width: it makes as
many updates, but it may be longer, since each environment must still play some whole episodes.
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
    """A wide run, measured against the narrow one that it stands for."""

    narrow_envs: int
    num_envs: int
    horizon: int  # the wide run's
    stretch: float  # the wide run's steps, as a multiple of the narrow run's

    @property
    def narrow_horizon(self) -> int:
        return round(self.horizon / self.stretch)

    @property
    def ratio(self) -> float:
        return self.num_envs / self.narrow_envs

    @property
    def haste(self) -> float:
        """How many times fewer steps each environment takes, and so how many times more updates follow each step."""
        return self.ratio / self.stretch

    @property
    def batch_growth(self) -> int:
        """A power of two, which lets the updates use some of the extra steps: 4 for a run that is 64 times as long."""
        return 2 ** round(math.log2(self.stretch) / 3)

    def warmup(self, narrow_steps: int) -> int:
        """All environments begin together, so their first steps show one moment many times over."""
        return max(narrow_steps, min(WARMUP_EACH * self.num_envs, self.horizon // 40))

    def durations(self, part: Part) -> dict[str, float]:
        """The lengths of the schedules under `part` that are relative. They keep their share of the run."""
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
        """The first `steps` count in full, so a short run keeps all its updates."""
        stretch = max(1, min(self.steps_for(num_envs), horizon) / self.steps)
        return Widening(self.num_envs, num_envs, horizon, stretch)

    def shortfall(self, num_envs: int, steps: int, updates: int) -> str | None:
        """Why a run of `steps` and `updates` is too short for its width, if it is, and how long it should be."""
        has_few_steps, has_few_updates = 2 * steps < self.steps_each * num_envs, 2 * updates < LEAST_UPDATES
        if num_envs <= self.num_envs or not (has_few_steps or has_few_updates):
            return None
        enough, remedy = self.steps_for(num_envs), "fewer environments"
        if 2 * steps >= enough:  # the steps are not the cause, so a written number holds the updates down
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
    """`value`, if `setting` is "auto" or relative. A number that the user wrote stays."""
    return value if isinstance(setting, str) else setting


def at_tuned_width(part: P) -> P:
    """`part`, with each "~128" read as 128."""
    numbers = {}
    for key, value in following(part):
        if is_relative(value):
            with under(key):
                numbers[key] = relative_number(value)
    return part.update(numbers) if numbers else part

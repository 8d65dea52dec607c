"""The iterations at which something is due. A period is in environment steps, which advance many at a time."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Cadence:
    periods: tuple[int, ...]
    steps_per_iteration: int

    def _reaching(self, step: int) -> int:
        return -(-step // self.steps_per_iteration)

    def after(self, iteration: int) -> int:
        step = iteration * self.steps_per_iteration
        return min(self._reaching((step // period + 1) * period) for period in self.periods)

    def before(self, iteration: int) -> int:
        """The last due iteration before this one, or 0."""
        step = (iteration - 1) * self.steps_per_iteration
        return max(self._reaching(step // period * period) for period in self.periods)

    def is_due(self, iteration: int) -> bool:
        return iteration > 0 and self.after(iteration - 1) == iteration

"""Finds the iterations at which logging or evaluation is due, given periods in environment steps."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Cadence:
    periods: tuple[int, ...]
    steps_per_iteration: int

    def _first_iteration_reaching(self, step: int) -> int:
        return -(-step // self.steps_per_iteration)

    def after(self, iteration: int) -> int:
        step = iteration * self.steps_per_iteration
        return min(self._first_iteration_reaching((step // period + 1) * period) for period in self.periods)

    def before(self, iteration: int) -> int:
        """Returns the last due iteration before `iteration`, or 0."""
        step = (iteration - 1) * self.steps_per_iteration
        return max(self._first_iteration_reaching(step // period * period) for period in self.periods)

    def is_due(self, iteration: int) -> bool:
        return iteration > 0 and self.after(iteration - 1) == iteration

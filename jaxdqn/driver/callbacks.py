"""The rows that a callback receives, and how its return value is read."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxdqn.objects.dotted import flatten
from jaxdqn.store.journal import SINCE, Row
from jaxdqn.store.manifest import Manifest, StoredPoint
from jaxdqn.store.text import setting_names


class LoggedRow(dict[str, Any]):
    """A row of metrics.csv, as a dictionary. Its attributes tell a dashboard which run it is from."""

    def __init__(self, row: Row, manifest: Manifest, groups: "Groups") -> None:
        super().__init__(manifest.identity(row["run"]) | {name: x for name, x in row.items() if name != SINCE})
        self._point, self._groups = manifest.runs[row["run"]].setting, groups
        self._values, self._seed = manifest.values(row["run"]), self["seed"]

    def __reduce__(self) -> Any:
        return dict, (dict(self),)

    @property
    def group(self) -> str:
        """A label for the run's setting, shared by all seeds: the `name`, or else the swept values, or else empty."""
        return self._groups()[self._point]

    @property
    def name(self) -> str:
        """The `group` and the seed."""
        return f"{self.group} seed={self._seed}".lstrip()

    @property
    def settings(self) -> dict[str, Any]:
        """Every resolved setting by its dotted key, and the `seed`, as plain data."""
        return copy.deepcopy(flatten(self._values)) | {"seed": self._seed}


Groups = Callable[[], list[str]]

Callback = Callable[[list[LoggedRow]], Any]
"""Gets the rows that were just added to metrics.csv. Returning True, and nothing else, stops training."""


def group_names(points: list[StoredPoint]) -> Groups:
    """Returns a function that gives each point's group name. The names are computed on the first call."""
    return functools.cache(lambda: setting_names([(point.values["name"], point.labels) for point in points]))


def is_true(answer: Any) -> bool:
    """Whether `answer` is a boolean True. A callback may return a truthy value by accident, as `file.write` does."""
    return isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array) and np.asarray(answer).tolist() is True

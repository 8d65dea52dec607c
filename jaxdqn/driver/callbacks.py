"""What a callback is given, and what its answer means."""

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
        """What the seeds of its setting share: the `name`, or the swept values. It is empty if there are neither."""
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
    """Each point's, worked out when first asked for."""
    return functools.cache(lambda: setting_names([(point.values["name"], point.labels) for point in points]))


def is_true(answer: Any) -> bool:
    """A callback may end in any call, and `file.write`, for one, returns a count."""
    return isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array) and np.asarray(answer).tolist() is True

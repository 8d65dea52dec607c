"""Defers gymnax's imports of pyplot and seaborn, which take longer than training CartPole."""

import contextlib
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

_SLOW = ("matplotlib.pyplot", "seaborn")


def _unregister(stand_in: types.ModuleType) -> None:
    if sys.modules.get(stand_in.__name__) is stand_in:
        del sys.modules[stand_in.__name__]


class _StandIn(types.ModuleType):
    """Imports the real module when it is first used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that look through every module ask for these
            raise AttributeError(name)
        _unregister(self)
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this block, importing pyplot or seaborn gives a lazy stand-in. Later imports get the real module."""
    stand_ins = {name: _StandIn(name) for name in _SLOW if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for stand_in in stand_ins.values():
            _unregister(stand_in)

"""Globals and class attributes that an environment's own code changes, such as a cache or a level.

What building and training do to them is no edit, and what the user does to them in between is. So each is read
before and after we use any environment.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator

_KEPT = 16  # environments. One that is forgotten counts as it now is.


@dataclasses.dataclass
class _Watch:
    read: Callable[[], str]
    as_left: str
    as_first_seen: str


_watches: dict[Hashable, _Watch] = {}
_lock = threading.RLock()


def before_use() -> None:
    with _lock:
        for key, watch in list(_watches.items()):
            if watch.read() != watch.as_left:
                del _watches[key]


def after_use() -> None:
    with _lock:
        for watch in _watches.values():
            watch.as_left = watch.read()


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    before_use()
    try:
        yield
    finally:
        after_use()


def as_first_seen(key: Hashable, read: Callable[[], str], now: str) -> str:
    """`now`, or what it was before we began to change the values that `read` digests."""
    with _lock:
        watch = _watches.setdefault(key, _Watch(read, read(), now))
        if len(_watches) > _KEPT:
            del _watches[next(iter(_watches))]
        return watch.as_first_seen

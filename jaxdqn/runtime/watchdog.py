"""Ends a process of a cluster that is stuck, since its heartbeat would go on and the others would wait for ever.

Compiling, evaluating or saving may rightly take many minutes. What tells a stuck process is that it does no work,
or that one callback or one step of its environments does not end.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from jaxdqn.envs.base import user_calls

IDLE_SECONDS = 80.0
_LOOKS = 16  # within IDLE_SECONDS
_BUSY_SHARE = 0.02  # of a core. Heartbeats take far less


class Watchdog:
    def __init__(self, farewell: Callable[[], None]) -> None:
        """`farewell` tells the other processes, which would otherwise wait for this one's heartbeat to stop."""
        self._farewell = farewell
        self._waiting, self._meetings = False, 0

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Waiting for the other processes is not being stuck."""
        self._waiting = True
        try:
            yield
        finally:
            self._waiting, self._meetings = False, self._meetings + 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        over = threading.Event()
        threading.Thread(target=self._watch, args=(over,), daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _watch(self, over: threading.Event) -> None:
        interval, idle_looks = IDLE_SECONDS / _LOOKS, 0
        while idle_looks < _LOOKS:
            seconds, counts = time.process_time(), (self._meetings, user_calls.count)
            if over.wait(interval):
                return
            computed = time.process_time() - seconds > _BUSY_SHARE * interval
            moved = computed or self._waiting or counts != (self._meetings, user_calls.count)
            idle_looks = 0 if moved else idle_looks + 1
            if any(time.monotonic() - began > IDLE_SECONDS for began in list(user_calls.began.values())):
                break
        message = (
            f"jaxdqn: this host has made no progress for {IDLE_SECONDS:.0f} s. A file system, callback or "
            "environment is stuck. Run the same command again to resume from the last checkpoint.\n"
        )
        # Each has a thread of its own, since what is stuck may be stderr or the network.
        for last_words in (lambda: os.write(2, message.encode()), self._farewell):
            thread = threading.Thread(target=last_words, daemon=True)
            thread.start()
            thread.join(1)
        os._exit(1)

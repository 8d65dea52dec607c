"""Kills a stuck process of a cluster. Its heartbeat would continue, so the other processes would wait for ever.

Compiling, evaluating or saving can take many minutes. So a process counts as stuck only if it uses no CPU time,
or if a single callback or environment step does not return.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from jaxdqn.envs.base import user_calls

IDLE_SECONDS = 80.0
_CHECKS = 16  # within IDLE_SECONDS
_BUSY_SHARE = 0.02  # the share of a core above which a process is working. Heartbeats use far less


class Watchdog:
    def __init__(self, farewell: Callable[[], None]) -> None:
        """`farewell` tells the other processes that this one is stuck, so they need not wait for a missed heartbeat."""
        self._farewell = farewell
        self._waiting, self._meetings = False, 0

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Marks a wait for the other processes, which does not count as being stuck."""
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
        interval, idle_checks = IDLE_SECONDS / _CHECKS, 0
        while idle_checks < _CHECKS:
            seconds, counts = time.process_time(), (self._meetings, user_calls.count)
            if over.wait(interval):
                return
            computed = time.process_time() - seconds > _BUSY_SHARE * interval
            moved = computed or self._waiting or counts != (self._meetings, user_calls.count)
            idle_checks = 0 if moved else idle_checks + 1
            if any(time.monotonic() - began > IDLE_SECONDS for began in list(user_calls.began.values())):
                break
        message = (
            f"jaxdqn: this host has made no progress for {IDLE_SECONDS:.0f} s. A file system, callback or "
            "environment is stuck. Run the same command again to resume from the last checkpoint.\n"
        )
        # Each message is sent on a separate thread, since stderr or the network may be what is stuck.
        for last_words in (lambda: os.write(2, message.encode()), self._farewell):
            thread = threading.Thread(target=last_words, daemon=True)
            thread.start()
            thread.join(1)
        os._exit(1)

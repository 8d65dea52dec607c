"""Defers signals until the end of a chunk, when the runs can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ALWAYS = (signal.SIGINT, signal.SIGTERM)
_OTHERS = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]
"""Signals from a closing terminal or a job scheduler. An ignored signal, as under `nohup`, stays ignored."""


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the last signal that asked to stop, or 0
        self._handlers: dict[int, Any] = {}  # the handlers from before `held`, by signal
        self._to_pass_on: list[int] = []

    def _hold(self, number: int, _: Any) -> None:
        if number == signal.SIGINT == self.received:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        if number in _OTHERS and callable(self._handlers[number]):
            self._to_pass_on.append(number)
        else:
            self.received = number

    def pass_on(self) -> None:
        """Calls the handlers that the user's program had set, for the signals that came since the last call."""
        while self._to_pass_on:
            number = self._to_pass_on.pop(0)
            self._handlers[number](number, None)

    @contextmanager
    def held(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            numbers = [*_ALWAYS, *(number for number in _OTHERS if signal.getsignal(number) != signal.SIG_IGN)]
            self._handlers = {number: signal.getsignal(number) for number in numbers}
        try:
            for number in self._handlers:
                signal.signal(number, self._hold)
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self.pass_on()


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

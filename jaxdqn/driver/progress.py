"""What is shown while training: a bar on a terminal, and plain lines elsewhere."""

import datetime
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxdqn.store.journal import Row
from jaxdqn.store.text import printable

_LINE_SECONDS = 10


class _Stderr:
    """Standard error that ignores failed writes. Ctrl-C also kills a piped `tee`, and the runs must still be saved."""

    def __init__(self) -> None:
        self._stream = sys.stderr

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except (OSError, ValueError, AttributeError):  # a broken pipe, a closed file, or none at all
            # Redirect to the null device, or flushing the buffer at exit would fail and change the exit status.
            with suppress(OSError, ValueError, AttributeError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def flush(self) -> None:
        pass


class Display:
    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        stream: Any = _Stderr()
        self.console = Console(file=stream, stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._total = self._done = 0
        self._began = self._shown = 0.0
        self._latest = "-"

    def say(self, message: str) -> None:
        if not self.quiet:
            self.warn(message)

    def warn(self, message: str) -> None:
        """Prints `message`, even when quiet."""
        self.console.print(printable(message))

    @contextmanager
    def training(self, total_steps: int) -> Iterator[None]:
        self._total, self._done, self._began = total_steps, 0, 0.0
        if self.quiet or not self.console.is_terminal:
            self.say("Compiling.")
            yield
            return
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        with Progress(*columns, console=self.console, refresh_per_second=3) as self._bar:
            self._bar.add_task("compiling", total=total_steps or 1)
            yield

    def start_clock(self) -> None:
        self._began = self._began or time.monotonic()

    def advance(self, steps: int, rows: list[Row]) -> None:
        self._done += steps
        if returns := [row["episode_return"] for row in rows if row["episode_return"] is not None]:
            self._latest = f"{statistics.fmean(returns):.1f}"
        now = time.monotonic()
        rate = self._done / max(now - self._began, 1e-9)
        left = datetime.timedelta(seconds=round((self._total - self._done) / rate)) if rate else "-"
        text = f"{rate:,.0f} steps/s  return {self._latest}  {left} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done, description=text)
        elif steps and (now - max(self._shown, self._began) >= _LINE_SECONDS or self._done == self._total):
            self._shown = now
            self.say(f"{self._done / self._total:4.0%}  {text}")

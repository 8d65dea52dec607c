"""Recognises a reading of a clock, such as a global `START = time.time()`, which differs in every process."""

import datetime
import re
import time
from typing import Any

import psutil

_STARTED = psutil.Process().create_time() - 2  # the OS reports the start time only to about a second


def is_clock_reading(value: Any) -> bool:
    """Whether `value` could be a time that was read from a clock since this process started."""
    if isinstance(value, datetime.datetime):
        return value.year >= 2000 and _STARTED <= value.timestamp() <= time.time()
    if type(value) not in (int, float):
        return False
    age = time.time() - _STARTED
    is_unround = abs(value) < 1e30 and len(repr(value)) > 10  # small round constants could match the monotonic clock
    clocks = [time.time(), time.monotonic()] if is_unround else [time.time()]
    return any(max(now - age, 1) * unit <= value <= now * unit for now in clocks for unit in (1, 1e3, 1e9))


_EPOCH_SECONDS = re.compile(r"(?<!\d)\d{10}")
_TIME_OF_DAY = re.compile(r"(?:\d{8}|(?<!\d))(\d\d)([-:_.]?)(\d\d)\2(\d\d)(?!\d)")


def has_timestamp(text: str) -> bool:
    """Whether `text` could be a name with a time since this process started, as `log-1735689600.csv` has."""
    if len(text) > 1000:
        return False
    if any(_STARTED <= int(seconds) <= time.time() for seconds in _EPOCH_SECONDS.findall(text)):
        return True
    began = datetime.datetime.fromtimestamp(_STARTED)
    stamps = (f"{hour}{minute}{second}" for hour, _, minute, second in _TIME_OF_DAY.findall(text))
    return any(f"{began:%H%M%S}" <= stamp <= time.strftime("%H%M%S") for stamp in stamps)

"""Notices which files the user's code opens, through Python's audit events."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdqn.objects.content import is_library_file

_MAX_HASHED_BYTES = 2**26  # a larger file is identified by its size and modification time


@dataclasses.dataclass(eq=False)
class OpenedFiles:
    read: set[str] = dataclasses.field(default_factory=set)
    written: set[str] = dataclasses.field(default_factory=set)

    @property
    def logs(self) -> set[str]:
        """The files that were written, and their folders."""
        files = list(map(Path, self.written))
        return {os.path.normpath(path) for file in files for path in (file, *file.parents) if path.name}

    def digests(self) -> dict[str, str]:
        """Returns a digest, by path, of each of the user's data files that was read and not written."""
        return {path: _digest(path) for path in sorted(self.read - self.written) if _is_data(path)}


def _is_data(path: str) -> bool:
    whole = os.path.abspath(path)
    is_systems = whole.startswith(("/proc/", "/sys/", "/etc/", "/usr/")) and not whole.startswith(os.getcwd() + "/")
    is_systems = is_systems or is_library_file(whole)
    return os.path.isfile(path) and not is_systems and not path.endswith((".py", ".pyc"))


def _digest(path: str) -> str:
    status = os.stat(path)
    if status.st_size > _MAX_HASHED_BYTES or not os.access(path, os.R_OK):
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


_listeners: list[OpenedFiles] = []


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _listeners and event == "open" and not isinstance(arguments[0], int):
        path, _, flags = arguments
        for opened in _listeners:
            (opened.written if flags & (os.O_WRONLY | os.O_RDWR) else opened.read).add(os.fsdecode(path))


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)  # an audit hook cannot be removed, so it is added only when first needed


@contextlib.contextmanager
def watching_files() -> Iterator[OpenedFiles]:
    _install()
    _listeners.append(opened := OpenedFiles())
    try:
        yield opened
    finally:
        _listeners.remove(opened)

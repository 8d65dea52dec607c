"""Writes that a crash cannot leave half done."""

import os
from pathlib import Path

PARTIAL = ".partial"


def replace_file(path: Path, content: bytes) -> None:
    """Replaces `path` atomically, once the new content is complete and on disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def read_if_there(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""

"""Resolves `out` for the commands that write a figure, a GIF or a model."""

import os
from pathlib import Path


def destination(out: str | os.PathLike[str] | None, default_folder: Path, name: str) -> Path:
    """The path to write: `out` if it is a file, `out/name` if it is a folder, and by default `default_folder/name`."""
    path = Path(out or default_folder).expanduser()
    is_folder = not out or path.is_dir() or str(out).endswith(os.sep)
    return path / name if is_folder else path

"""What `out` means to the commands that write a figure, a film or a model."""

import os
from pathlib import Path


def destination(out: str | os.PathLike[str] | None, default_folder: Path, name: str) -> Path:
    """`out` itself, or `name` inside it if it is a folder, or else `name` in the default folder."""
    path = Path(out or default_folder).expanduser()
    is_folder = not out or path.is_dir() or str(out).endswith(os.sep)
    return path / name if is_folder else path

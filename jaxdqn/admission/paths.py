"""For a request without `out`, finds the directories under `runs/` that it may resume, and names a new one."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from jaxdqn.admission.reconcile import was_begun_by
from jaxdqn.errors import InputError
from jaxdqn.identity import fingerprint
from jaxdqn.identity.tables import digest
from jaxdqn.request.request import Request
from jaxdqn.settings import to_table
from jaxdqn.store.manifest import read_manifest

_RUNS = Path("runs")


def _numbered(name: str, digits: str) -> dict[Path, int]:
    """Maps the directories `name`-`digits`, `name`-`digits`-2 and so on to their numbers (1, 2, ...), in order."""
    pattern = re.compile(rf"{re.escape(name)}-{digits}(?:-([0-9]+))?")
    matches = {path: pattern.fullmatch(path.name) for path in _RUNS.glob(f"{name}-*")}
    numbers = {path: int(match[1] or 1) for path, match in matches.items() if match}
    return dict(sorted(numbers.items(), key=lambda item: (item[1], item[0])))


def named_after(request: Request) -> tuple[list[Path], Path]:
    """Returns the existing directories that are named after these settings, oldest first, and the next unused name."""
    digits = digest(to_table(request.base, exact=False) | {"swept": sorted(request.keys)}, request.keys)[:8]
    used = _numbered(request.name, digits)
    return list(used), _RUNS / (f"{request.name}-{digits}" + (f"-{max(used.values()) + 1}" if used else ""))


def from_other_releases(request: Request) -> Iterator[Path]:
    """Yields the directories that another jaxdqn release created for these settings, under a different hash."""
    for path in _numbered(request.name, "[0-9a-f]{8}"):
        is_same = False
        with contextlib.suppress(InputError, LookupError):  # damaged, or not jaxdqn's
            manifest = read_manifest(path)
            is_other_release = manifest.history[0]["versions"]["jaxdqn"] != fingerprint.versions()["jaxdqn"]
            is_same = is_other_release and was_begun_by(request, manifest)
        if is_same:
            yield path

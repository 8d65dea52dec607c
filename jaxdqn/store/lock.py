"""One process at a time writes to a run directory."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from jaxdqn.errors import InputError

LOCK, LEASE = ".lock", ".lease"
LEASE_SECONDS = 30.0

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def _lease(path: Path) -> filelock.BaseFileLock:
    """Acquires a marker file that its holder keeps touching. A killed job's, on any node, expires once untouched."""
    lease = filelock.SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 15, thread_local=False
    )
    touches = set()

    def holder_is_alive() -> bool:
        try:
            touches.add(path.stat().st_mtime_ns)
        except FileNotFoundError:
            return False
        return len(touches) > 1

    lease.acquire(timeout=2 * LEASE_SECONDS, cancel_check=holder_is_alive)
    return lease


def _acquire(directory: Path) -> filelock.BaseFileLock:
    """Takes the operating system's lock, which dies with its holder, or a lease on file systems without locks."""
    lock = filelock.FileLock(directory / LOCK, fallback_to_soft=False, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _lease(directory / LEASE)
    return lock


@contextmanager
def holding(directory: Path) -> Iterator[filelock.BaseFileLock]:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = _acquire(directory)
    except filelock.Timeout:
        raise InputError(
            f"{directory} is in use by another live process. Wait for it, or use another --out (or out=)."
        ) from None
    except OSError as error:
        raise InputError(f"cannot write to {directory} ({error.strerror}). Use another --out (or out=).") from None
    try:
        yield lock
    finally:
        lock.release()


def was_taken_over(lock: filelock.BaseFileLock) -> bool:
    """Whether this process was paused for so long that another process took its lease."""
    return getattr(lock, "compromise", None) is not None

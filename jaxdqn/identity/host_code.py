"""Fingerprints Python code that runs during training but is in no jaxpr: a Gymnasium environment, or a callback.

The fingerprint is an inventory of the user's objects, the data files that they read, and a short seeded rollout. Any
difference counts as an edit, except in a value that has been seen to change by itself, such as a log or a counter.
"""

import contextlib
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdqn.identity.files import watching_files
from jaxdqn.identity.inventory import CODE, NO_CODE, VARIES, Inventory, changed, inventory
from jaxdqn.objects.content import digest_of, joined

ROLLOUT_STEPS = 32
_LIBRARY, _ROLLOUT = "library/", "rollout/"  # these entries can be compared only under the same versions
_FILE, _ALL_FILES = "file/", "the set of files read"


class Trial(NamedTuple):
    """Objects that are ready to run, such as an environment that has just been built and reset with a fixed seed."""

    own: Mapping[str, Any]  # the user's objects, by name
    play: Callable[[], Mapping[str, Any]] = dict  # runs a seeded rollout, and returns each step's result by name
    packages: Collection[str] = ()  # installed packages whose code counts as the user's
    library: Mapping[str, Any] = {}  # a library's objects, which a script can change too
    library_modules: Collection[str] = ()  # the modules whose code is hashed for `library`
    skip: Sequence[Any] = ()  # objects to leave out of the inventory


class HostCode(NamedTuple):
    trial: Callable[[], contextlib.AbstractContextManager[Trial]] | None = None  # None where there is no host code
    options: Mapping[str, Any] = {}
    entry_point: Any = None  # the class or function whose source text is compared after Python has been upgraded


def trial_of(own: Mapping[str, Any], play: Callable[[], Mapping[str, Any]] = dict) -> Callable[[], Any]:
    """Returns a `HostCode.trial` for objects that are already built."""
    return lambda: contextlib.nullcontext(Trial(own, play))


_known_to_vary: dict[str, set[str]] = {}
"""Maps a digest of code to the names of the values that changed while this process ran that code."""
_files_read: dict[str, Inventory] = {}
"""Maps a digest of code to the files that it has read in this process: their digests when last read, by path."""


def _inventory(trial: Trial, logs: Collection[str] = ()) -> Inventory:
    library = inventory(trial.library, trial.library_modules, trial.skip) if trial.library else {}
    own = inventory(trial.own, trial.packages, trial.skip, logs)
    return own | {_LIBRARY + name: digest for name, digest in library.items()}


class HostFingerprint:
    """Takes the host code's inventory twice. Entries that differ, such as times or counters, are marked `VARIES`."""

    def __init__(self, host: HostCode) -> None:
        self.entries = Inventory()
        self._trial: Trial | None = None  # the latest trial, from whose objects all the code can be reached
        if host.trial is None:
            return
        self._logs: set[str] = set()
        (first, first_files), (second, second_files) = self._read(host.trial), self._read(host.trial)
        self._varying = _known_to_vary.setdefault(second[CODE], set())
        self._mark_varying(first, second)
        files = self._file_entries(second[CODE], first_files, second_files)
        self.entries = second | files | dict.fromkeys(sorted(self._varying), VARIES)
        if digest_of(dict(host.options)).unread:  # an unreadable option may have changed, so it never matches
            self.entries["an option that hides its contents"] = secrets.token_hex(8)
        assert self._trial
        self._before_training: Inventory = _inventory(self._trial, self._logs)

    @property
    def has_users_code(self) -> bool:
        return self.entries.get(CODE, NO_CODE) != NO_CODE

    def _read(self, begin: Callable[[], contextlib.AbstractContextManager[Trial]]) -> tuple[Inventory, Inventory]:
        """Returns the entries of one trial, and the digests of the files that it read, by path."""
        with watching_files() as opened, begin() as trial:
            self._trial = trial
            found = _inventory(trial, self._logs)
            found |= {_ROLLOUT + name: digest_of(step).value for name, step in trial.play().items()}
        self._logs |= opened.logs
        return found, opened.digests()

    def _file_entries(self, code: str, first: Inventory, second: Inventory) -> Inventory:
        """The entries for the files that two trials read. A loader with a cache reads its file only once a process."""
        files = _files_read.setdefault(code, {})
        files |= first | second
        self._varying.update(_FILE + path for path in first.keys() & second.keys() if first[path] != second[path])
        steady = sorted(digest for path, digest in second.items() if _FILE + path not in self._varying)
        is_same_set = first.keys() >= second.keys()  # false if the code picks its files at random
        return {_FILE + path: x for path, x in files.items()} | {_ALL_FILES: joined(steady) if is_same_set else VARIES}

    def _mark_varying(self, before: Inventory, after: Inventory) -> None:
        self._varying.update(name for name in changed(before, after) if name != CODE)

    def note_changes(self) -> None:
        """Notes the values that training changed, such as a log or a cache, so they do not count as edits later."""
        if self._trial:
            self._mark_varying(self._before_training, _inventory(self._trial, self._logs))


def edits(old: Inventory, new: Inventory, same_versions: bool) -> Iterable[str]:
    """Returns the names of the entries that differ. Library and rollout entries count only if `same_versions`."""
    return [name for name in changed(old, new) if same_versions or not name.startswith((_LIBRARY, _ROLLOUT))]

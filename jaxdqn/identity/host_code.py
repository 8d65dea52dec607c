"""Fingerprints the Python that runs during training, which no trace shows: a Gymnasium environment, or a callback.

The fingerprint is an inventory of the user's objects, the data files that they read, and a short seeded rollout. Any
difference counts as an edit, except in a value that has been seen to change by itself, such as a log or a counter.
"""

import contextlib
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxdqn.identity.files import watching_files
from jaxdqn.identity.inventory import CODE, VARIES, Inventory, changed, inventory
from jaxdqn.objects.content import digest_of

ROLLOUT_STEPS = 32
_LIBRARY, _ROLLOUT = "library/", "rollout/"  # these entries can be compared only under the same versions


class Trial(NamedTuple):
    """Objects that are ready to run, such as an environment that has just been built and reset with a fixed seed."""

    own: Mapping[str, Any]  # the user's, by name
    play: Callable[[], Mapping[str, Any]] = dict  # gives what came of each step of a seeded rollout, by name
    packages: Collection[str] = ()  # installed packages whose code counts as the user's
    library: Mapping[str, Any] = {}  # a library's objects, which a script can change too
    library_modules: Collection[str] = ()  # the modules whose code is read for those
    skip: Sequence[Any] = ()  # objects that are not looked into


class HostCode(NamedTuple):
    trial: Callable[[], contextlib.AbstractContextManager[Trial]] | None = None  # None where there is no host code
    options: Mapping[str, Any] = {}
    entry_point: Any = None  # the class or function whose source text is compared after Python has been upgraded


def as_they_are(own: Mapping[str, Any], play: Callable[[], Mapping[str, Any]] = dict) -> Callable[[], Any]:
    """A `HostCode.trial` of objects that need no building."""
    return lambda: contextlib.nullcontext(Trial(own, play))


_known_to_vary: dict[str, set[str]] = {}
"""By the digest of some code, the values that have changed while this process was running that code."""


def _inventory(trial: Trial, logs: Collection[str] = ()) -> Inventory:
    library = inventory(trial.library, trial.library_modules, trial.skip) if trial.library else {}
    own = inventory(trial.own, trial.packages, trial.skip, logs)
    return own | {_LIBRARY + name: digest for name, digest in library.items()}


class HostFingerprint:
    """Reads the host code twice. What differs between the two readings follows a clock, chance or its own use."""

    def __init__(self, host: HostCode) -> None:
        self.entries = Inventory()
        self._trial: Trial | None = None  # the last one, whose objects lead to all the code
        if host.trial is None:
            return
        self._logs: set[str] = set()
        first, second = self._read(host.trial), self._read(host.trial)
        self._varying = _known_to_vary.setdefault(second[CODE], set())
        self._note(first, second)
        self.entries = second | dict.fromkeys(sorted(self._varying), VARIES)
        if digest_of(dict(host.options)).unread:  # it may have changed, so it never counts as the same
            self.entries["an option that hides its contents"] = secrets.token_hex(8)
        assert self._trial
        self._before_training: Inventory = _inventory(self._trial, self._logs)

    def _read(self, begin: Callable[[], contextlib.AbstractContextManager[Trial]]) -> Inventory:
        with watching_files() as opened, begin() as trial:
            self._trial = trial
            found = _inventory(trial, self._logs)
            found |= {_ROLLOUT + name: digest_of(step).value for name, step in trial.play().items()}
        self._logs |= opened.written
        return found | {f"file/{path}": digest for path, digest in opened.digests().items()}

    def _note(self, before: Inventory, after: Inventory) -> None:
        self._varying.update(name for name in changed(before, after) if name != CODE)

    def note_changes(self) -> None:
        """Call after training, so that what training did to a log or a cache is not taken for an edit later."""
        if self._trial:
            self._note(self._before_training, _inventory(self._trial, self._logs))


def edits(old: Inventory, new: Inventory, same_versions: bool) -> Iterable[str]:
    """The names of the entries that differ."""
    return [name for name in changed(old, new) if same_versions or not name.startswith((_LIBRARY, _ROLLOUT))]

"""A directory keeps the defaults that it began with, when a later release has others.

Each stored point records which keys the user set. After an upgrade, the other keys keep their stored values wherever
the new defaults differ. So a release can change a default without any migration code.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxdqn.errors import InputError
from jaxdqn.identity.tables import result_settings
from jaxdqn.objects.dotted import flatten, is_under
from jaxdqn.request.experiment import Experiment
from jaxdqn.settings import to_table
from jaxdqn.store.manifest import StoredPoint

_NOT_OUR_DEFAULTS = ("steps", "horizon", "env.params", "env.options")


def given_keys(settings: Experiment) -> set[str]:
    """Returns the dotted keys that the user set. Setting one field of an "auto" part does not set the part's kind."""
    table = flatten(to_table(settings, only_given=True))
    return {key for key, value in table.items() if not (key.endswith(".kind") and value == "auto")}


def resolved_with(asked: Experiment, kept: Mapping[str, Any]) -> Experiment:
    """Resolves `asked`, using the `kept` values for the settings that the user left unset."""
    given = given_keys(asked) if kept else ()
    kept = {key: value for key, value in kept.items() if key not in given}
    if not kept:
        return asked.resolve()
    known = flatten(to_table(asked))
    asked = asked.update({key: value for key, value in kept.items() if key in known})
    resolved = asked.resolve()
    # The remaining keys belong to parts that `resolve` chooses. Apply only those of the parts that it did choose.
    chosen = flatten(to_table(resolved)).keys() - known.keys()
    later = {key: value for key, value in kept.items() if key in chosen}
    return asked.update(later).resolve() if later else resolved


def note_upgrade(stored: StoredPoint, asked: Experiment, release: str) -> None:
    """Sets `stored.kept` to the older defaults needed under `release`. `asked` is the same point in this request."""
    values = result_settings(stored.values, _NOT_OUR_DEFAULTS)
    unset = {key: value for key, value in values.items() if key not in stored.given}
    set_now = unset.keys() & given_keys(asked)
    try:
        while changed := _changed(unset, resolved_with(asked, stored.kept), [*stored.kept, *set_now]):
            stored.kept = stored.kept | changed  # keeping these may change other automatic values
    except InputError:  # the current defaults are invalid for this point
        stored.kept = unset
    if not set_now:  # otherwise check again later, when a request leaves those keys unset
        stored.release = release


def _changed(values: Mapping[str, Any], today: Experiment, ignore: Collection[str]) -> dict[str, Any]:
    table = flatten(to_table(today))
    return {key: x for key, x in values.items() if table.get(key, x) != x and not is_under(key, ignore)}


def kept_by_all(points: Sequence[StoredPoint]) -> dict[str, Any]:
    """Returns the older defaults on which the stored points agree. A new point of the sweep keeps these too."""
    kept = {key: value for stored in points for key, value in stored.kept.items()}
    for stored in points if kept else ():
        values = flatten(stored.values)
        kept = {key: x for key, x in kept.items() if key in stored.given or values.get(key, x) == x}
    return kept

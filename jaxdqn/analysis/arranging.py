"""What a report calls its settings and environments, and the order in which it shows them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxdqn.analysis.comparison import Entry
from jaxdqn.errors import InputError, bad_value, suggest

Labels = Mapping[str, str] | Sequence[str]


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def settings_of(entries: Iterable[Entry]) -> list[str]:
    return _distinct(entry.setting for entry in entries)


def envs_of(entries: Iterable[Entry]) -> list[str]:
    return _distinct(entry.env for entry in entries)


def _check_known(key: str, names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise bad_value(key, name, f"no setting or environment is called that. {suggest(name, known[:200])}")


def _renaming(entries: Sequence[Entry], labels: Labels) -> dict[str, str]:
    settings = settings_of(entries)
    if isinstance(labels, Mapping):
        _check_known("labels", labels, [*settings, *envs_of(entries)])
        return {name: str(label) for name, label in labels.items()}
    listed = [labels] if isinstance(labels, str) else list(map(str, labels))
    if len(listed) > len(settings):
        raise bad_value("labels", listed, f"there are only {len(settings)} settings: {', '.join(settings)}.")
    return dict(zip(settings, listed, strict=False))


class Arranged(NamedTuple):
    entries: list[Entry]
    envs: dict[str, str]  # maps each environment's new name to its old name, in display order


def arranged(entries: Sequence[Entry], labels: Labels, order: Sequence[str]) -> Arranged:
    """Renames and sorts the entries. Settings and environments in `order`, by old or new name, come first."""
    new, order = _renaming(entries, labels), [order] if isinstance(order, str) else order
    _check_known("order", order, [*settings_of(entries), *envs_of(entries), *new.values()])
    envs = {new.get(env, env): env for env in envs_of(entries)}
    if len(envs) < len(envs_of(entries)):
        raise InputError("two environments would have the same name.", "labels")
    renamed = [replace(x, setting=new.get(x.setting, x.setting), env=new.get(x.env, x.env)) for x in entries]
    for (setting, env), count in Counter((entry.setting, entry.env) for entry in renamed).items():
        if count > 1:
            raise InputError(f"two results on {env} are both called {setting!r}.", "labels")

    names = _distinct([*(new.get(name, name) for name in order), *settings_of(renamed), *envs])
    place = {name: index for index, name in enumerate(names)}
    renamed.sort(key=lambda entry: (place[entry.setting], place[entry.env]))
    return Arranged(renamed, {env: envs[env] for env in sorted(envs, key=place.__getitem__)})

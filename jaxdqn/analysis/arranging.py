"""What a report calls its settings and environments, and the order in which it shows them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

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


def arranged(entries: Sequence[Entry], labels: Labels, order: Sequence[str]) -> tuple[list[Entry], list[str]]:
    """The entries and the environments. Those in `order`, by either name, come first."""
    new, order = _renaming(entries, labels), [order] if isinstance(order, str) else order
    _check_known("order", order, [*settings_of(entries), *envs_of(entries), *new.values()])
    entries = [
        dataclasses.replace(x, setting=new.get(x.setting, x.setting), env=new.get(x.env, x.env)) for x in entries
    ]
    seen = set()
    for entry in entries:
        if (entry.setting, entry.env) in seen:
            raise InputError(f"two results on {entry.env} are both called {entry.setting!r}.", "labels")
        seen.add((entry.setting, entry.env))
    names = _distinct([*(new.get(name, name) for name in order), *settings_of(entries), *envs_of(entries)])
    place = {name: index for index, name in enumerate(names)}
    envs = sorted(envs_of(entries), key=place.__getitem__)
    return sorted(entries, key=lambda entry: (place[entry.setting], place[entry.env])), envs

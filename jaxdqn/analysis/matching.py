"""Which of the names in someone's table stand for a report's environments."""

import re
from collections.abc import Iterable, Sequence

from jaxdqn.analysis.sheets import plain
from jaxdqn.errors import InputError

ENV_TITLES = ("env", "envid", "envname", "environment", "game", "task")


def _spellings(env: str, by_plain: dict[str, list[str]]) -> list[str]:
    """Its whole name, or else that without its suite or version. One with parameters must be spelled exactly."""
    if " " in env:
        return [name for name in by_plain.get(plain(env), []) if name.split() == env.split()]
    unprefixed = re.sub(r"^(\w+:)?(ALE/)?", "", env)
    bare = re.sub(r"(NoFrameskip)?-(v\d+|MinAtar|bsuite|misc)$", "", unprefixed)
    return next((by_plain[plain(form)] for form in (env, unprefixed, bare) if plain(form) in by_plain), [])


def matching(envs: Sequence[str], names: Iterable[str], source: object) -> dict[str, list[str]]:
    """For each of `names` that stands for any of `envs`, those. They can differ only in where they run."""
    by_plain: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        by_plain.setdefault(plain(name), []).append(name)
    found: dict[str, list[str]] = {}
    for env in envs:
        for name in _spellings(env, by_plain):
            found.setdefault(name, []).append(env)
    for name, meant in found.items():
        if len({env.removeprefix("gymnasium:") for env in meant}) > 1:
            raise InputError(f"{source}: {name!r} could be {' or '.join(meant)}. Give each its whole name.")
    return found

"""Matches the names in someone's table to a report's environments. An unclear name gets an error or a warning."""

import difflib
import functools
import re
import warnings
from collections.abc import Iterable, Sequence

from jaxdqn.errors import InputError
from jaxdqn.store.sheets import plain
from jaxdqn.store.text import printable

ENV_TITLES = ("env", "envid", "envname", "environment", "game", "task")

_MINATAR = {"asterix", "breakout", "freeway", "seaquest", "spaceinvaders"}
IN_SEVERAL_SUITES = _MINATAR | {
    *("backgammon", "blackjack", "othello", "pacman", "pong", "tetris"),
    *("fourrooms", "frozenlake", "reacher", "snake", "swimmer"),
}
"""Games of these names differ between suites, as Atari's Breakout does from MinAtar's."""


def _unprefixed(env: str) -> str:
    return re.sub(r"^(\w+:)?(ALE/)?", "", env)


def _bare(env: str) -> str:
    """The game's name alone, without its suite or version."""
    return plain(re.sub(r"^minatar-|(NoFrameskip)?-(v\d+|MinAtar|bsuite|misc)$", "", _unprefixed(env)))


def _owns_bare_name(env: str) -> bool:
    """Whether the game's name alone identifies `env`. "Pong" means Atari's: no published table has gymnax's."""
    is_ataris_pong = _bare(env) == "pong" and env.startswith(("gymnasium:", "ALE/"))
    return _bare(env) not in IN_SEVERAL_SUITES or is_ataris_pong


def _spellings(env: str, by_plain: dict[str, list[str]], source: object) -> list[str]:
    """The table's names for `env`, matched by its whole id, else by the id without a prefix, else by the game."""
    if " " in env:  # an environment with parameters must be spelled exactly
        return [name for name in by_plain.get(plain(env), []) if name.split() == env.split()]
    for form in (env, env.partition(":")[2], _unprefixed(env)):
        if form and plain(form) in by_plain and (form == env or plain(form) != _bare(env)):
            return by_plain[plain(form)]
    names = by_plain.get(_bare(env), [])
    if names and not _owns_bare_name(env):
        reason = f"{names[0]!r} could be {env}, or another suite's game of that name"
        raise InputError(f"{source}: {reason}. If it is this one, write {env!r}.")
    return names


def _is_typo_of(name: str, wanted: str) -> bool:
    """Whether the plain names differ by a letter or two. Other digits make another task, as in 5x5 and 6x6."""
    if re.sub(r"\d", "", name) == re.sub(r"\d", "", wanted) or min(len(name), len(wanted)) < 4:
        return False
    shared = sum(block.size for block in difflib.SequenceMatcher(None, name, wanted).get_matching_blocks())
    return max(len(name), len(wanted)) - shared <= (1 if len(wanted) < 10 else 2)


def _is_near(name: str, env: str) -> bool:
    """Whether `name` may have been meant for `env`: it has the game's name among its words, or has a typo."""
    game = _bare(env.partition(" ")[0])
    words = list(map(plain, re.split(r"[\W_]+", name)))
    has_game = any(game == "".join(words[i:j]) for j in range(len(words) + 1) for i in range(j))
    pairs = [(plain(name), plain(env)), (plain(name), plain(_unprefixed(env))), (_bare(name), game)]
    return has_game or game == _bare(name) or any(_is_typo_of(*pair) for pair in pairs)


def matching(envs: Sequence[str], names: Iterable[str], source: object) -> dict[str, list[str]]:
    """Maps each of `names` to the `envs` that it stands for, which may differ only by the prefix `gymnasium:`."""
    by_plain: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        by_plain.setdefault(plain(name), []).append(name)
    found: dict[str, list[str]] = {}
    for env in envs:
        for name in _spellings(env, by_plain, source):
            found.setdefault(name, []).append(env)
    for name, meant in found.items():
        if len({env.removeprefix("gymnasium:") for env in meant}) > 1:
            raise InputError(f"{source}: {name!r} could be {' or '.join(meant)}. Give each its whole name.")
    return found


@functools.cache
def _known_games() -> set[str]:
    import gymnasium

    return IN_SEVERAL_SUITES | {_bare(name) for name in gymnasium.registry}


def names_a_game(name: str, envs: Sequence[str]) -> bool:
    """Whether `name` is that of one of `envs` or of a well-known game, or ends as a suite's ids do."""
    return _bare(name) in _known_games() | set(map(_bare, envs)) or name.endswith(("-MinAtar", "-bsuite", "-misc"))


def warn_of_near_misses(envs: Sequence[str], passed_over: Iterable[str], source: object) -> None:
    """Warns of each name in `passed_over` that matched no environment, but is close to one."""
    for name in dict.fromkeys(passed_over):
        if env := next((env for env in envs if _is_near(name[:100], env)), None):
            message = f"{source}: {name!r} is left out. If it means {env}, write {env!r}."
            warnings.warn(printable(message), stacklevel=5)

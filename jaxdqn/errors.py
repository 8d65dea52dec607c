"""The errors that reach users as a message rather than a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

ALLOW_CODE_CHANGE = "--allow-code-change (or allow_code_change=True)"


class InputError(ValueError):
    """Something the user asked for is refused. `key` is the dotted path at fault, if there is one."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.message, self.key = message, key

    def __str__(self) -> str:
        gap = " " if self.message.startswith("=") else ": "
        return f"{self.key}{gap}{self.message}" if self.key else self.message


class RunError(RuntimeError):
    """Training could not continue. The last checkpoint is intact, and the same command resumes from it."""


def bad_value(key: str, value: object, reason: str) -> InputError:
    shown = repr(value)
    return InputError(f"= {shown if len(shown) <= 200 else shown[:200] + '...'}: {reason}", key)


def how_to_install(extra: str) -> str:
    return f'In the jaxdqn checkout: pip install ".[{extra}]"'


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(f"{what} needs its extra. {how_to_install(extra)}")


@contextmanager
def under(key: str) -> Iterator[None]:
    """Prefixes `key` to the path of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        error.key = f"{key}.{error.key}" if error.key else key
        raise


def suggest(word: object, choices: Iterable[str]) -> str:
    """Returns a hint for a misspelt `word`: the nearest choice, or else the list of all choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    typed = str(word).lower()
    near = difflib.get_close_matches(typed, by_lower, n=1) or [c for c in by_lower if typed and typed in c]
    if near:
        return f"Did you mean {by_lower[near[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}." if by_lower else "There are none to set."


@contextmanager
def fitting_options(options: Mapping[str, object], name: str) -> Iterator[None]:
    """Turns a TypeError from passing `options` to the environment `name` into an InputError."""
    try:
        yield
    except TypeError as error:
        raise bad_value("options", dict(options), f"do not fit {name}: {str(error).rstrip('.')}.") from None

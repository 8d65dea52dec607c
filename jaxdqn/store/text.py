"""Formats users' text and values so that no terminal or spreadsheet executes them."""

import functools
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any


def printable(text: object) -> str:
    """Escapes control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def label(value: Any) -> Any:
    """Formats a swept value, given as plain data, to fit one table cell."""
    if isinstance(value, dict):
        settings = " ".join(f"{name}={label(item)}" for name, item in value.items() if name != "kind")
        return f"{value.get('kind', '')}({settings})" if settings else value.get("kind", "")
    if isinstance(value, str) and value.startswith("<value "):  # see `objects.literals`
        number = re.fullmatch(r"<value number\(([-+.\de]+), '\w+'\)>", value)
        return json.loads(number[1]) if number else value.removeprefix("<value ").removesuffix(">")
    return json.dumps(value) if isinstance(value, list) else value


def cell(value: Any) -> str:
    """Formats a CSV cell. A quote goes before text that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    if isinstance(value, str):
        text = printable(value).replace("\n", " ")
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
    return str(value)


_FLOAT = re.compile(r"(?<![\w.])\d+\.\d+(?:e[-+]?\d+)?(?![\w.])")


def _rounded(digits: int, found: re.Match[str]) -> str:
    """Rounds a float to `digits` figures, not counting the leading nines of a number near 1, such as a discount.

    A number with up to six figures was probably typed, and is left as it is.
    """
    number = found[0]
    figures = number.partition("e")[0].replace(".", "").strip("0")
    if len(figures) <= 6:
        return number
    nines = len(figures) - len(figures.lstrip("9")) if number.startswith("0.9") else 0
    return repr(float(f"{float(number):.{digits + (nines if nines < 6 else 0)}g}"))


def shortened(names: Sequence[str]) -> list[str]:
    """Rounds the long floats in `names` to three digits, or as many more as keep the names distinct."""
    for digits in range(3, 17):
        short = [_FLOAT.sub(functools.partial(_rounded, digits), name) for name in names]
        if len(set(short)) == len(set(names)):
            return short
    return list(names)


def setting_names(settings: Sequence[tuple[str, Mapping[str, Any]]], among: Sequence[Any] | None = None) -> list[str]:
    """Names each setting from its `name` and swept values. A `name` unique within its `among` group is used alone."""
    swept = [" ".join(f"{k.removeprefix('agent.')}={x}" for k, x in row.items() if k != "name") for _, row in settings]
    places = list(zip((name for name, _ in settings), among or [None] * len(settings), strict=True))
    uses = Counter(places)
    return [
        name if name and uses[name, place] == 1 else f"{name} {values}".strip()
        for (name, place), values in zip(places, shortened(swept), strict=True)
    ]

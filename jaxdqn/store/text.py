"""Users' text, kept as text wherever it is shown."""

import functools
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any


def printable(text: object) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def label(value: Any) -> Any:
    """A swept value (as plain data) in one cell."""
    if isinstance(value, dict):
        settings = " ".join(f"{name}={label(item)}" for name, item in value.items() if name != "kind")
        return f"{value.get('kind', '')}({settings})" if settings else value.get("kind", "")
    if isinstance(value, str) and value.startswith("<value "):  # see `literals`
        number = re.fullmatch(r"<value number\(([-+.\de]+), '\w+'\)>", value)
        return json.loads(number[1]) if number else value.removeprefix("<value ").removesuffix(">")
    return json.dumps(value) if isinstance(value, list) else value


def cell(value: Any) -> str:
    """A CSV cell. A quote goes before text that a spreadsheet would run as a formula."""
    if value is None:
        return ""
    if isinstance(value, str):
        text = printable(value).replace("\n", " ")
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
    return str(value)


_FLOAT = re.compile(r"(?<![\w.])\d+\.\d+(?:e[-+]?\d+)?(?![\w.])")


def _rounded(digits: int, found: re.Match[str]) -> str:
    """A number that someone typed stays as it is. Next to 1, as a discount is, the digits after the nines count."""
    number = found[0]
    figures = number.partition("e")[0].replace(".", "").strip("0")
    if len(figures) <= 6:
        return number
    nines = len(figures) - len(figures.lstrip("9")) if number.startswith("0.9") else 0
    return repr(float(f"{float(number):.{digits + (nines if nines < 6 else 0)}g}"))


def shortened(names: Sequence[str]) -> list[str]:
    """With three digits of each long float, or as many more as it takes to keep the names apart."""
    for digits in range(3, 17):
        short = [_FLOAT.sub(functools.partial(_rounded, digits), name) for name in names]
        if len(set(short)) == len(set(names)):
            return short
    return list(names)


def setting_names(settings: Sequence[tuple[str, Mapping[str, Any]]], among: Sequence[Any] | None = None) -> list[str]:
    """From each one's `name` and swept values. A name stands alone unless it is shared within one value of `among`."""
    swept = [" ".join(f"{k.removeprefix('agent.')}={x}" for k, x in own.items() if k != "name") for _, own in settings]
    places = list(zip((name for name, _ in settings), among or [None] * len(settings), strict=True))
    uses = Counter(places)
    return [
        name if name and uses[name, place] == 1 else f"{name} {values}".strip()
        for (name, place), values in zip(places, shortened(swept), strict=True)
    ]

"""Users' text, kept as text wherever it is shown."""

import json
import re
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

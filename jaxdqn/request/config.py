"""Reads a config file or a preset."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from jaxdqn.errors import InputError, suggest
from jaxdqn.objects.dotted import MAX_DEPTH
from jaxdqn.request.presets import presets

MAX_BYTES = 32_000_000

_LONG_KEY = re.compile(rf"""(?m)^[ \t\[]*+(?:[\w"' -]++\.){{{MAX_DEPTH}}}""")
_TOO_DEEP = f"its tables or lists are nested more than {MAX_DEPTH} deep"


def _stray_character(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Returns a hint that names a non-ASCII character, probably pasted in, where the parser stopped, or ""."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    if not place:
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    for character in line[column:].partition("#")[0]:
        if not character.isascii():
            name = unicodedata.name(character, "character").lower()
            return f". That line has a {name} (U+{ord(character):04X}), probably pasted in. Retype it."
    return ""


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 10**6} MB, the limit for a config.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if _LONG_KEY.search(text):  # the parser's time grows with the square of a key's length
            raise InputError(f"{path} cannot be read: {_TOO_DEEP}.")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} cannot be read: {_TOO_DEEP}.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} cannot be read as TOML: {error}{_stray_character(text, error)}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def read_config(config: str | os.PathLike[str]) -> tuple[str, dict[str, Any]]:
    """Returns the name and the contents of a TOML file or a preset."""
    path = Path(config).expanduser()
    if not path.is_file():
        if str(config) not in presets():
            hint = f"Use {path / 'config.toml'}." if (path / "config.toml").exists() else suggest(config, presets())
            raise InputError(f"{str(config)!r} is neither a file nor a preset. {hint}")
        path = presets()[str(config)]
    return path.stem, _parse(path)

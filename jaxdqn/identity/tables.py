"""What makes two tables of settings the same experiment."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxdqn.objects.dotted import flatten, is_under

FREE_KEYS = ("checkpoint", "memory_gb", "env.workers")
"""Settings that change no result, and so may differ from one start of an experiment to the next."""


def result_settings(table: Mapping[str, Any], ignore: Collection[str] = ()) -> dict[str, Any]:
    """Returns `table` flattened to dotted keys, without `FREE_KEYS` or anything under `ignore`."""
    left_out = (*FREE_KEYS, *ignore)
    return {key: value for key, value in flatten(table).items() if not is_under(key, left_out)}


def digest(table: Mapping[str, Any], ignore: Collection[str] = ()) -> str:
    text = json.dumps(result_settings(table, ignore), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""Turns on JAX's compilation cache, limits its size, and deletes its damaged entries."""

import contextlib
import os
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache

MAX_BYTES = 1_000_000_000

_SUFFIX = "-cache"
_read_entry = compilation_cache.get_executable_and_time


def _read_or_discard(key: str, *arguments: Any, **options: Any) -> Any:
    """Reads a cache entry, or deletes a damaged one. JAX never overwrites entries, and would recompile every time."""
    try:
        return _read_entry(key, *arguments, **options)
    except Exception:
        Path(jax.config.values["jax_compilation_cache_dir"], key + _SUFFIX).unlink(missing_ok=True)
        return None, None


def _trim(folder: str) -> None:
    """Deletes the least recently used entries. JAX's size limit needs a lock, which a killed job can leave held."""
    with contextlib.suppress(OSError):  # no cache yet, or another process is trimming it
        entries = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(_SUFFIX)]
        room = MAX_BYTES
        for status, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
            room -= status.st_size
            if room < 0:
                os.unlink(path)


def configure() -> None:
    """Turns on the cache. If the user chose a cache directory, it is used and never trimmed."""
    ours = platformdirs.user_cache_dir("jaxdqn")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", ours)
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if jax.config.values["jax_compilation_cache_dir"] == ours:
        _trim(ours)
    # XLA reads its autotuning cache even in deterministic mode, so a nondeterministic run could change later kernels.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.get_executable_and_time = _read_or_discard  # type: ignore[assignment]

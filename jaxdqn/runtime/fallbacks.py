"""What to do when a device fails: go on without CUDA graphs, or with fewer runs at a time."""

import re
from typing import NamedTuple

import jax

from jaxdqn.errors import RunError

_STATUS = re.compile(r"[A-Z_]{7,}: ")
_GRAPH = re.compile(r"(cuda|gpu|hip)[ _]?(error_)?graph|cuGraph|command[ _]?buffer|stream[ _]?capture", re.IGNORECASE)
_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out[ _]of[ _]memory|ALLOC_FAILED", re.IGNORECASE)


class Fallback(NamedTuple):
    """A safer way to run after a failure, as plain data that hosts can exchange."""

    error: str  # XLA's message
    program: str | None = None  # the key of the program that ran out of memory. None turns CUDA graphs off instead
    width: int = 0  # the most runs of that program that a device may take

    def describe(self) -> str:
        if self.program is None:
            return "a CUDA graph failed, so training goes on without CUDA graphs"
        return f"memory ran out, so each device takes at most {self.width} of those runs at a time"


class Recoverable(RunError):
    """A device failed, and training can resume under `fallback`."""

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(fallback.error)
        self.fallback = fallback


def is_from_xla(error: BaseException) -> bool:
    """Whether XLA raised `error`. JAX's fast dispatch path raises a ValueError that starts with XLA's status code."""
    return isinstance(error, jax.errors.JaxRuntimeError) or bool(
        type(error) is ValueError and _STATUS.match(str(error))
    )


def is_out_of_memory(error: str) -> bool:
    return bool(_MEMORY.search(error))


def fallback_for(error: str, program: str, width: int, has_graphs: bool) -> Fallback | None:
    """Returns the fallback, if any, for `error` in a wave with `width` runs of `program` on each device.

    CUDA graphs are turned off first, even if a graph ran out of memory, since XLA allocates graphs outside its pool.
    """
    if has_graphs and _GRAPH.search(error):
        return Fallback(error)
    if width > 1 and is_out_of_memory(error):
        return Fallback(error, program, -(-width // 2))
    return None

"""Which names a function reads and which it writes to, from its bytecode."""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "popleft", "clear"}


class Uses(NamedTuple):
    globals: set[str]
    attributes: set[str]
    imports: set[str]
    changed: set[str]  # globals, enclosed variables and attributes of classes or modules


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _changed(instructions: list[dis.Instruction]) -> Iterator[str]:
    """The instructions of a chain such as `Game.log.append` all start at one place in the source."""
    chains: dict[Any, list[str]] = {}
    for instruction in instructions:
        operation, name, at = instruction.opname, instruction.argval, instruction.positions
        chain = chains.setdefault(at and (at.lineno, at.col_offset), [])
        is_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
        if operation == "STORE_GLOBAL" or (operation == "STORE_ATTR" and chain[:1] not in ([], ["self"])):
            yield name
        elif chain and (operation == "STORE_SUBSCR" or (is_attribute and name in _MUTATORS)):
            yield chain[-1]
        elif is_attribute or operation.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            chain.append(name)


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> Uses:
    uses = Uses(set(), set(), set(), set())
    for inner in _nested(code):
        instructions = list(dis.get_instructions(inner))
        uses.globals.update(x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        uses.attributes.update(x.argval for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        uses.imports.update(x.argval for x in instructions if x.opname == "IMPORT_NAME" and x.argval)
        uses.changed.update(name for name in _changed(instructions) if name not in inner.co_varnames)
        uses.changed.update(
            x.argval for x in instructions if x.opname == "STORE_DEREF" and x.argval in code.co_freevars
        )
    return uses

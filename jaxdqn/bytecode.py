"""Which names a function reads and which it writes to, from its bytecode."""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_WRITERS = {"append", "appendleft", "extend", "insert", "add", "update", "clear"}
_TAKERS = {"setdefault", "pop", "popleft", "remove"}


class Uses(NamedTuple):
    globals: set[str]
    attributes: set[str]
    imports: set[str]
    changed: set[str]  # globals, enclosed variables and attributes. It errs towards too many.
    read: set[str]  # names that are loaded, other than in order to be changed or compared
    compared: set[str]
    counted: set[str]  # globals and attributes of classes that it adds to, or takes from


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _note_chains(instructions: list[dis.Instruction], uses: Uses) -> None:
    """The instructions of a chain such as `Game.log.append` all start at one place in the source."""
    chains: dict[Any, list[str]] = {}
    for instruction in instructions:
        operation, name, at = instruction.opname, instruction.argval, instruction.positions
        chain = chains.setdefault(at and (at.lineno, at.col_offset), [])
        is_attribute = operation in ("LOAD_ATTR", "LOAD_METHOD")
        is_rebound = operation in ("STORE_GLOBAL", "STORE_DEREF") or (
            operation == "STORE_ATTR" and chain[:1] != ["self"]
        )
        if is_rebound:
            uses.changed.add(name)
            if chain[-1:] == [name] and chain[0] in (*uses.globals, name):  # `+=` loads it too
                uses.counted.add(chain.pop())
        elif chain and operation == "COMPARE_OP":
            uses.compared.add(chain.pop())
        elif chain and (operation == "STORE_SUBSCR" or (is_attribute and name in _WRITERS)):
            uses.changed.add(chain.pop())
        elif chain and is_attribute and name in _TAKERS:
            uses.changed.add(chain[-1])
        elif is_attribute or operation.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")):
            chain.append(name)
    uses.read.update(name for chain in chains.values() for name in chain)


def merged(many: Sequence[Uses]) -> Uses:
    return Uses(*({name for uses in many for name in getattr(uses, field)} for field in Uses._fields))


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> Uses:
    uses = merged([])
    for inner in _nested(code):
        instructions = list(dis.get_instructions(inner))
        uses.globals.update(x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        uses.attributes.update(x.argval for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD"))
        uses.imports.update(x.argval for x in instructions if x.opname == "IMPORT_NAME" and x.argval)
        _note_chains(instructions, uses)
    return uses

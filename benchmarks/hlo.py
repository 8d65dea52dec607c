"""Counts from what XLA compiled for a GPU: its scheduled HLO, and its tree of launches. None of them is a timing."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

COUNTED = ("launches", "graphs", "waits", "bytes", "sorts", "grouped_convolutions")

_FREE = ("parameter", "tuple", "get-tuple-element", "bitcast", "constant", "add-dependency", "after-all", "opt-barrier")
_READS_A_PART = ("dynamic-slice", "gather", "slice")
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # to the operand that is written
_WORKSPACE = re.compile(r", [su]8\[\d+\]\S*\)$")  # a library's scratch space, which it need not touch
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")


class Instruction(NamedTuple):
    name: str
    opcode: str
    size: int  # of its result, in bytes
    operands: list[str]
    shapes: str
    text: str


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(",")))) for bits, sizes in arrays)


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = self.computations["ENTRY" if header[1] else header[2]] = {}
            elif found := _INSTRUCTION.match(line):
                _, name, shapes, opcode, rest = found.groups()
                operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
                shapes = _WORKSPACE.sub("", shapes) if opcode == "custom-call" or "kind=kCustom" in rest else shapes
                current[name] = Instruction(name, opcode, _bytes(shapes), operands, shapes, rest)

    def called(self, instruction: Instruction, role: str) -> list[str]:
        found = re.search(rf"\b{role}=(\{{[^}}]*\}}|%[\w.-]+)", instruction.text)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []

    def moved(self, instruction: Instruction, within: dict[str, Instruction]) -> int:
        """Bytes read and written, with no cache. A slice, a gather or an update in place counts for its part."""
        if instruction.opcode not in ("fusion", "fusion-start"):
            return instruction.size + sum(within[name].size for name in instruction.operands)
        inner = self.computations[self.called(instruction, "calls")[0]]

        def users(name: str) -> Iterator[tuple[Instruction, bool]]:
            for user in (x for x in inner.values() if name in x.operands):
                yield from users(user.name) if user.opcode == "bitcast" else [(user, user.operands[0] == name)]

        def is_result(name: str) -> bool:
            return all(user.opcode == "tuple" for user, _ in users(name))

        # An asynchronous fusion's own result repeats its operands, so the result is read off its root.
        total = instruction.size if instruction.opcode == "fusion" else list(inner.values())[-1].size
        for parameter in (x for x in inner.values() if x.opcode == "parameter"):
            read = 0
            for user, is_first in users(parameter.name):
                if is_first and user.opcode in _WRITES_A_PART and is_result(user.name):
                    total += inner[user.operands[_WRITES_A_PART[user.opcode]]].size - user.size
                else:
                    read += user.size if is_first and user.opcode in _READS_A_PART else parameter.size
            total += min(read, parameter.size)
        return total

    def sorts(self, instruction: Instruction) -> bool:
        fused = [x for name in self.called(instruction, "calls") for x in self.computations[name].values()]
        return any(x.opcode == "sort" for x in (instruction, *fused))

    def controls(self, computation: str) -> list[Instruction]:
        return [x for x in self.computations[computation].values() if x.opcode in ("while", "conditional")]

    def work(self, computation: str) -> Iterator[tuple[Instruction, int]]:
        """What it launches itself, each with the bytes that it moves."""
        within = self.computations[computation]
        for x in within.values():
            if x.opcode not in (*_FREE, "while", "conditional") and not x.opcode.endswith("-done"):
                yield x, self.moved(x, within)


@dataclasses.dataclass
class Thunk:
    kind: str
    children: list["Thunk"]
    branch: int = 0  # which of its parent's it is in

    def flat(self, in_graph: bool = False) -> Iterator[tuple["Thunk", bool]]:
        """Its children in order, with graphs opened up, and whether each is in one."""
        for child in self.children:
            yield child, in_graph
            if child.kind == "kCommandBuffer":
                yield from ((inner, True) for inner, _ in child.flat(True))


def parse_thunks(text: str) -> Thunk:
    """A loop's condition is branch 0, and its body branch 1."""
    root = Thunk("root", [])
    path, branches = [(-1, root)], Counter[int]()
    for line in text.splitlines():
        indent = len(line) - len(line.lstrip())
        if label := re.match(r"\s+(?:body|branch_(\d+)|(true)_branch):", line):
            branches[indent - 2] = int(label[1] or 1)
        elif thunk := re.match(r"\s*\d+: (k\w+)", line):
            while path[-1][0] >= indent:
                path.pop()
            parent_indent, parent = path[-1]
            parent.children.append(Thunk(thunk[1], [], branches[parent_indent]))
            path.append((indent, parent.children[-1]))
            branches[indent] = 0
    return root


class Kernel(NamedTuple):
    description: str
    times: float  # that one trip launches it
    size: int  # the bytes that it moves


class Loop(NamedTuple):
    trips: int | None  # None if the host must ask
    counts: Counter  # of one trip, by the names in COUNTED
    kernels: list[Kernel]
    inner_trips: int = 1  # of the longest fixed loop directly inside


def _branch(thunk: Thunk, index: int) -> Thunk:
    return Thunk("branch", [child for child in thunk.children if child.branch == index])


def _described(x: Instruction) -> str:
    origin = re.search(r'op_name="([^"]*)"', x.text)
    return f"{x.name[:36]:36} {origin[1][-50:] if origin else '':50} {re.sub(r'{.*?}', '', x.shapes)[:60]}"


def _count(module: Module, computation: str, thunks: Thunk, is_masked: bool, in_graph: bool = False) -> Loop:
    """One pass through `computation`. An open-ended loop counts as one trip, and a branch as its lightest way.

    If it `is_masked`, its outermost branch only skips the spare trips of a block, and counts as taken.
    """
    own, flat = list(module.work(computation)), list(thunks.flat(in_graph))
    counts = Counter(launches=len(own), bytes=sum(size for _, size in own))
    counts["graphs"] = sum(thunk.kind == "kCommandBuffer" for thunk, _ in flat)
    counts["sorts"] = sum(module.sorts(x) for x, _ in own)
    counts["grouped_convolutions"] = sum("_group_count=" in x.text for x, _ in own)
    kernels, inner_trips = [Kernel(_described(x), 1, size) for x, size in own], 1
    controls = [(thunk, inside) for thunk, inside in flat if thunk.kind in ("kWhile", "kConditional")]
    for instruction, (thunk, inside) in zip(module.controls(computation), controls, strict=True):
        if instruction.opcode == "while":
            inner = _loop(module, instruction, thunk, is_masked)
            counts["waits"] += 2 * (inner.trips is None)  # to enter, and to leave
        else:
            roles = ("branch_computations", "true_computation", "false_computation")  # in the order of the thunks
            names = [name for role in roles for name in module.called(instruction, role)]
            ways = [_count(module, name, _branch(thunk, i), False, inside) for i, name in enumerate(names)]
            inner = (max if is_masked else min)(ways, key=lambda way: way.counts["bytes"])
            counts.update(waits=not inside, launches=inside)
        trips = inner.trips or 1
        counts.update({name: value * trips for name, value in inner.counts.items()})
        kernels += [kernel._replace(times=kernel.times * trips) for kernel in inner.kernels]
        inner_trips = max(inner_trips, trips)
    return Loop(1, counts, kernels, inner_trips)


def _loop(module: Module, instruction: Instruction, thunk: Thunk, is_masked: bool) -> Loop:
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.text)
    body = _count(module, module.called(instruction, "body")[0], _branch(thunk, 1), is_masked)
    return body._replace(trips=int(known[1]) if known else None)


def outer_loops(hlo: str, thunks: str, is_masked: bool = False) -> list[Loop]:
    """A program's outermost loops, in order. One whose length is not known waits on the host once a trip."""
    module = Module(hlo)
    controls = [thunk for thunk, _ in parse_thunks(thunks).flat() if thunk.kind in ("kWhile", "kConditional")]
    pairs = zip(module.controls("ENTRY"), controls, strict=True)
    loops = [_loop(module, x, thunk, is_masked) for x, thunk in pairs if x.opcode == "while"]
    for loop in loops:
        loop.counts["waits"] += loop.trips is None
    return loops

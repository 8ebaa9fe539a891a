"""What an optimised program does besides its arithmetic: its large copies and its collectives."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
# These make no array of their own.
_FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call"}
_FREE |= {"opt-barrier", "dynamic-update-slice", "scatter"}
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)


class Instruction(NamedTuple):
    name: str
    operation: str
    sizes: list[int]  # the elements of each array that it gives
    arguments: str


def _computations(text: str) -> dict[str, list[Instruction]]:
    def sizes(shape: str) -> list[int]:
        each = re.findall(r"\[([\d,]*)\]", shape)
        return [math.prod(int(size) for size in dims.split(",") if size) for dims in each]

    bodies = re.findall(r"^(?:ENTRY )?%?(\S+) \(.*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    return {
        name: [Instruction(n, op, sizes(s), rest) for n, s, op, rest in _INSTRUCTION.findall(body)]
        for name, body in bodies
    }


def _kernels(text: str) -> Iterator[tuple[Instruction, set[str]]]:
    """Each instruction that is not inside a fusion, with the operations that it fuses."""
    computations = _computations(text)
    fused = set(re.findall(r" fusion\(.*calls=%?([\w.-]+)", text))
    for name in computations.keys() - fused:
        for each in computations[name]:
            called = re.findall(r"calls=%?([\w.-]+)", each.arguments)
            inside = computations[called[0]] if each.operation == "fusion" else [each]
            yield each, {instruction.operation for instruction in inside}


def copies(text: str, sizes: set[int]) -> list[str]:
    """The instructions that write a new array with one of these numbers of elements."""
    in_place = {"dynamic-update-slice", "scatter"}
    return [
        each.name
        for each, inside in _kernels(text)
        if sizes & set(each.sizes) and inside - _FREE and not inside & in_place
    ]


def collectives(text: str) -> Counter[tuple[str, int]]:
    """How often the code has each kind, by its number of elements."""
    return Counter(
        (kind, each.sizes[-1])
        for instructions in _computations(text).values()
        for each in instructions
        if (kind := each.operation.removesuffix("-start")) in _COLLECTIVES
    )

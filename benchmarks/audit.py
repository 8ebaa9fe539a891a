"""What an optimised program does besides its arithmetic, read from its text."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter")
# These neither read an array nor make one of their own.
_FREE = {"parameter", "get-tuple-element", "tuple", "bitcast", "while", "conditional", "call"}
_FREE |= {"opt-barrier", "constant"}
_IN_PLACE = {"dynamic-update-slice", "scatter"}
_PARTIAL_READS = {"gather", "dynamic-slice", "slice"}
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)
_BODY = re.compile(r"^(?:ENTRY )?%?(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)


class Array(NamedTuple):
    bits: int  # of an element
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.bits // 8


class Instruction(NamedTuple):
    name: str
    operation: str
    arrays: list[Array]  # its results
    arguments: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments.partition(")")[0])


Computation = dict[str, Instruction]


class Kernel(NamedTuple):
    """An instruction that is not inside a fusion, and that does some work."""

    instruction: Instruction
    reads: list[Array]  # as much of each operand as it reads
    writes: list[Array]  # the new arrays, without any that it updates in place


@cache
def _computations(text: str) -> dict[str, Computation]:
    def arrays(shapes: str) -> list[Array]:
        matches = re.findall(r"[a-z](\d*)(?:e\dm\d\w*)?\[([\d,]*)\]", shapes)
        return [
            Array(int(bits or 8), tuple(map(int, re.findall(r"\d+", dims))))
            for bits, dims in matches
        ]

    def instructions(body: str) -> Computation:
        return {
            name: Instruction(name, operation, arrays(shapes), arguments)
            for name, shapes, operation, arguments in _INSTRUCTION.findall(body)
        }

    bodies = _BODY.findall(text)
    return {name: instructions(body) for name, body in bodies}


def _instructions(text: str) -> Iterator[Instruction]:
    return (instruction for body in _computations(text).values() for instruction in body.values())


@cache
def _kernels(text: str) -> list[Kernel]:
    computations = _computations(text)
    kernels = []
    inner = set(re.findall(r"(?: fusion\(.*calls|to_apply)=%?([\w.-]+)", text))
    for name in computations.keys() - inner:
        body = computations[name]
        for instruction in body.values():
            if instruction.operation in _FREE:
                continue
            if instruction.operation == "fusion":
                inside = computations[re.findall(r"calls=%?([\w.-]+)", instruction.arguments)[0]]
                inputs = [part for part in inside.values() if part.operation == "parameter"]
            else:
                inside = {instruction.name: instruction}
                inputs = [body[operand] for operand in instruction.operands]
            operations = {part.operation for part in inside.values()}
            if operations - _FREE:
                reads = [array for source in inputs for array in _read_of(source, inside)]
                writes = [] if operations & _IN_PLACE else instruction.arrays
                kernels.append(Kernel(instruction, reads, writes))
    return kernels


def _read_of(source: Instruction, kernel: Computation) -> list[Array]:
    """What a kernel reads of `source`: all of it, unless it only slices or updates it in place."""
    users = [user for user in kernel.values() if source.name in user.operands]
    if not users:
        return source.arrays
    parts = []
    for user in users:
        is_first = user.operands[0] == source.name
        if is_first and user.operation in _PARTIAL_READS:
            parts += user.arrays
        elif user.operation == "bitcast" and (through := _read_of(user, kernel)) != user.arrays:
            parts += through
        elif not (is_first and user.operation in _IN_PLACE):
            return source.arrays
    return parts


def bytes_read(text: str) -> int:
    """The bytes that the program's kernels read, with each kernel counted once."""
    return sum(array.nbytes for kernel in _kernels(text) for array in kernel.reads)


def bytes_of_matrices(text: str, rows: int, columns: int) -> int:
    """The bytes read or written in arrays that end in these two sizes, in either order."""

    def is_one(array: Array) -> bool:
        sizes = [size for size in array.shape if size > 1]
        return sizes[-2:] in ([rows, columns], [columns, rows])

    moved = (array for kernel in _kernels(text) for array in kernel.reads + kernel.writes)
    return sum(array.nbytes for array in moved if is_one(array))


def copies(text: str, sizes: Collection[int]) -> list[str]:
    """The instructions that write a new array of one of these sizes, and are no matmul."""
    return [
        kernel.instruction.name
        for kernel in _kernels(text)
        if any(array.size in sizes for array in kernel.writes)
        and not re.search("__cublas|triton_nested_gemm|triton_gemm", kernel.instruction.arguments)
    ]


def written_matrices(text: str, shapes: Collection[tuple[int, ...]]) -> list[str]:
    """The instructions that write a matrix of one of these shapes, however its rows are split."""
    wanted = {(shape[0], math.prod(shape)) for shape in shapes}

    def is_one(array: Array) -> bool:
        # The queries that attention gathers have five axes, and may be as large as a matrix.
        return 0 < len(array.shape) < 5 and (array.shape[0], array.size) in wanted

    return [kernel.instruction.name for kernel in _kernels(text) if any(map(is_one, kernel.writes))]


def collectives(text: str) -> Counter[tuple[str, int]]:
    """How often the code has each kind of collective, by its number of elements."""
    counts: Counter[tuple[str, int]] = Counter()
    for instruction in _instructions(text):
        kind = instruction.operation.removesuffix("-start")
        if kind in _COLLECTIVES:
            counts[kind, instruction.arrays[-1].size] += 1
    return counts


def host_waits(text: str) -> int:
    """The number of branches and of loops of unknown length.

    A GPU sends the condition of each to the host, and waits for it.
    """
    control = (
        instruction
        for instruction in _instructions(text)
        if instruction.operation in ("while", "conditional")
    )
    return sum("known_trip_count" not in instruction.arguments for instruction in control)


def sorts(text: str) -> int:
    calls = re.findall(r'custom_call_target="[^"]*(?:sort|topk)', text, re.IGNORECASE)
    return len(calls) + sum(instruction.operation == "sort" for instruction in _instructions(text))


def fused_attention_calls(text: str) -> int:
    return text.count('custom_call_target="__cudnn$fmha')

"""The few sizes that arrays come in, so that few programs are compiled, and padding to them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def bucket(size: int) -> int:
    """`size` rounded up to a multiple of 8, or by at most an eighth if that is more."""
    next_power = 1 << size.bit_length()  # the least power of two above `size`
    return round_up(size, max(8, next_power // 16))


def geometric(size: int, first: int, ratio: int) -> int:
    """The least of `first`, `first * ratio` and so on that holds `size`."""
    while first < size:
        first *= ratio
    return first


def in_half_octaves(size: int) -> int:
    """The least of 1, 2, 3, 4, 6, 8, 12, 16 and so on that holds `size`."""
    return min(geometric(size, 1, 2), geometric(size, 3, 2))


def padded(
    rows: Sequence[Sequence[Any]], size: int, fill: Any, dtype: Any = np.int32
) -> np.ndarray:
    """The rows as one array [rows, size, ...], with `fill` after each row's entries."""
    array = np.full((len(rows), size, *np.shape(fill)), fill, dtype)
    for index, row in enumerate(rows):
        if len(row):
            array[index, : len(row)] = row
    return array


def in_groups(rows: Sequence[Any], size: int, fill: Any) -> list[np.ndarray]:
    """The rows, padded and cut into arrays [rows, size, ...] for calls of one program."""
    whole = padded(rows, round_up(max(map(len, rows)), size), fill)
    return [whole[:, start : start + size] for start in range(0, whole.shape[1], size)]


def in_slices(things: Iterable[T], size: int) -> Iterator[list[T]]:
    """As `itertools.batched`, which Python 3.11 lacks."""
    rest = iter(things)
    while part := list(islice(rest, size)):
        yield part

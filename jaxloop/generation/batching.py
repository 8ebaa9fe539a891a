"""Lists of token ids -> padded arrays of a few shapes, so that few programs compile."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxloop.config import Config
from jaxloop.errors import InputError, quote, require_integer, require_list
from jaxloop.model.inputs import check_vocabulary

T = TypeVar("T")


def as_token_lists(
    rows: Iterable[Any], name: str, config: Config, *, may_be_empty: bool = False
) -> list[np.ndarray]:
    """Checked arrays of ids, one for each of the user's rows."""
    lists = []
    for index, row in enumerate(require_list(name, rows)):
        try:
            ids = np.asarray(row)
        except ValueError:  # ragged
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"{name}[{index}] must be a list of token ids, not {quote(row)}.")
        if not ids.size and not may_be_empty:
            raise InputError(f"{name}[{index}] is empty; it needs at least one token.")
        check_vocabulary(ids, config)
        lists.append(ids.astype(np.int32))
    return lists


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def bucket(length: int) -> int:
    """`length` rounded up to a multiple of 16, or by at most an eighth if that is more."""
    return round_up(length, max(16, 1 << length.bit_length() >> 4))


def pad_left(rows: Sequence[np.ndarray], multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask, with rows of pure padding up to a `multiple`."""
    shape = round_up(len(rows), multiple), bucket(max(map(len, rows)))
    ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for index, row in enumerate(rows):
        ids[index, -len(row) :] = row
        mask[index, -len(row) :] = True
    return ids, mask


def in_batches(
    run: Callable[[list[int]], Iterable[T]], lengths: Sequence[int], batch_size: int
) -> list[T]:
    """Call `run` on the indices of rows of like length; return its results in the rows' order."""
    batch_size = require_integer("batch_size", batch_size)
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    results: dict[int, T] = {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        results.update(zip(batch, run(batch), strict=True))
    return [results[index] for index in range(len(order))]

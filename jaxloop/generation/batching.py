"""Lists of token ids -> checked arrays, and ragged lists -> padded ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxloop.errors import InputError, quote, require_list
from jaxloop.model.config import Config
from jaxloop.model.inputs import check_vocabulary
from jaxloop.runtime.limits import round_up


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


def padded(
    rows: Sequence[Sequence[Any]], size: int, fill: Any, dtype: Any = np.int32
) -> np.ndarray:
    """[rows, size, ...], with `fill` after each row's entries."""
    array = np.full((len(rows), size, *np.shape(fill)), fill, dtype)
    for index, row in enumerate(rows):
        if len(row):
            array[index, : len(row)] = row
    return array


def in_groups(rows: Sequence[Any], size: int, fill: Any) -> list[np.ndarray]:
    """`padded`, and cut into arrays [rows, size, ...] for calls of one program."""
    whole = padded(rows, round_up(max(map(len, rows)), size), fill)
    return [whole[:, start : start + size] for start in range(0, whole.shape[1], size)]

"""Lists of token ids -> checked, padded batches."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxloop.buckets import bucket_tokens
from jaxloop.config import Config
from jaxloop.errors import InputError, quote, require_list
from jaxloop.model.inputs import check_vocabulary

T = TypeVar("T")

_WORTH_SHARING = 256  # tokens saved, to repay a pass and a program for the prefix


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


def pad_left(rows: Sequence[np.ndarray], batch: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the mask, with rows of pure padding up to `batch`."""
    shape = batch, bucket_tokens(max(map(len, rows)))
    ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for index, row in enumerate(rows):
        ids[index, -len(row) :] = row
        mask[index, -len(row) :] = True
    return ids, mask


def shared_prefix(rows: Sequence[np.ndarray]) -> int:
    """How many first tokens to read once for all rows. Each row keeps at least its last."""
    shared = min(map(len, rows)) - 1
    for row in rows[1:]:
        differences = np.flatnonzero(row[:shared] != rows[0][:shared])
        shared = int(differences.min(initial=shared))
    return shared if shared >= 8 and shared * (len(rows) - 1) >= _WORTH_SHARING else 0


def in_batches(
    run: Callable[[list[int]], Iterable[T]], lengths: Sequence[int], batch_size: int
) -> list[T]:
    """Call `run` on the indices of rows of like length; return its results in the rows' order."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    results: dict[int, T] = {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        results.update(zip(batch, run(batch), strict=True))
    return [results[index] for index in range(len(order))]

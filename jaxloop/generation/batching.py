"""Lists of token ids -> checked, padded batches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxloop.errors import InputError, quote, require_list
from jaxloop.model.config import Config
from jaxloop.model.inputs import check_vocabulary
from jaxloop.runtime.buckets import bucket_tokens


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
    shape = batch, bucket_tokens(max(1, *map(len, rows)))
    ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for index, row in enumerate(rows):
        ids[index, shape[1] - len(row) :] = row
        mask[index, shape[1] - len(row) :] = True
    return ids, mask


def shared_prefix(rows: Sequence[np.ndarray], worth: int) -> int:
    """The length of the rows' common prefix, or 0 if sharing it would save under `worth` tokens.

    It leaves each row at least one token, whose logits give the row's first new token.
    """
    shared = min(map(len, rows)) - 1
    for row in rows[1:]:
        differences = np.flatnonzero(row[:shared] != rows[0][:shared])
        shared = int(differences.min(initial=shared))
    return shared if shared >= 8 and shared * (len(rows) - 1) >= worth else 0


def by_length(lengths: Sequence[int], batch_size: int) -> list[list[int]]:
    """The indices of rows of like length, with the longest first."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

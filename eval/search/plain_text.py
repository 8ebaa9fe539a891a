"""A file of plain text as passages of tokens, to train on or to hold a model to."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eval.experiment import Experiment
from eval.methods import BASELINE
from eval.models import AnyModel, ModelSource
from eval.search.scores import Id
from eval.search.trial import Trial, require_share
from eval.tasks import Item, Task
from eval.tasks.generated import Dice
from eval.tasks.prompter import Pair
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, require_integer
from jaxloop.utils.files import local_path

logger = logging.getLogger(__name__)

File = str | os.PathLike[str]

PASSAGE_TOKENS = 128  # those that are predicted, after a first
MAX_BYTES = 50_000_000
MOST_HELD_OUT = 500  # texts
_PIECE = 2**16  # the characters that are tokenised at once, which take about 150 bytes each
_LAST_SPACE = re.compile(r"(?s).*\w(?= \w)")  # no token spans such a space


class Passages(Sequence[Pair]):
    """Rows of token ids, each of which is given as its first token and the rest."""

    def __init__(self, rows: Sequence[np.ndarray]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = self.rows[index].tolist()
        return [first], rest

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(b"[")  # of the pairs as a list is printed, without holding that
        for index, pair in enumerate(self):
            digest.update(f"{', ' if index else ''}{pair}".encode())
        digest.update(b"]")
        return digest.hexdigest()[:16]


class _ByIndex(Mapping[Id, Pair]):
    def __init__(self, pairs: Passages) -> None:
        self._pairs = pairs

    def __len__(self) -> int:
        return len(self._pairs)

    def __iter__(self) -> Iterator[Id]:
        return iter(range(len(self)))

    def __getitem__(self, index: Id) -> Any:
        return self._pairs[index]


def passages(file: File, source: ModelSource, tokens: int = PASSAGE_TOKENS) -> Passages:
    """The file's distinct passages. A last one that is shorter than the others is dropped."""
    path = local_path(file)
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is not a file of at most {MAX_BYTES // 10**6} MB.")
    tokenizer = source.tokenizer
    size = min(tokens, source.config.context_length - 1)
    # Each passage opens with the BOS token, if a raw prompt does.
    prompt_start = Chat(tokenizer, raw=True).encode("a")[:1]
    opening = np.array([id for id in prompt_start if id == tokenizer.bos_token_id], np.int32)
    try:
        ids = np.concatenate([np.zeros(0, np.int32), *_tokenised(path, tokenizer)])
    except UnicodeError:
        raise InputError(f"{path} is not text in UTF-8. Save it as that.") from None
    stride = size + 1 - len(opening)  # the file's tokens in one passage
    starts = range(0, len(ids) - stride + 1, stride)
    distinct = dict.fromkeys(opening.tobytes() + ids[at : at + stride].tobytes() for at in starts)
    if len(distinct) < 2:
        raise InputError(f"{path} has {len(ids):,} tokens, and needs two passages of {size + 1}.")
    return Passages([np.frombuffer(row, np.int32) for row in distinct])


def _tokenised(path: Path, tokenizer: Any) -> Iterator[np.ndarray]:
    """The ids of each piece of a file. A piece ends between two words, if it has any."""
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    before = rest = ""
    with path.open(encoding="utf-8-sig") as file:
        while text := rest + (more := file.read(_PIECE)):
            match = _LAST_SPACE.match(text) if len(more) == _PIECE else None
            piece, rest = (match[0], text[match.end() :]) if match else (text, "")
            # A letter before it keeps a tokenizer from marking the piece as the start of a text.
            yield np.array(encode(before + piece)[len(encode(before)) :], np.int32)
            before = "a" if rest else ""


def unrepeated(rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The passages that repeat no long stretch of an earlier one, wherever the two were cut.

    A stretch of 3/8 of a passage is always found, and one of under a quarter never counts.
    """
    kept = []
    seen: set[int] = set()
    for row in rows:
        rest = tuple(row[1:].tolist())
        size = min(max(2, len(rest) // 4), PASSAGE_TOKENS)
        stretches = [hash(rest[at : at + size]) for at in range(len(rest) - size + 1)]
        if seen.isdisjoint(stretches):
            kept.append(row)
            seen.update(stretches[:: size // 2])
    return kept


class _Ungraded(Task):
    """A task that stands for the text in a run's settings. No passage is asked as a question."""

    def __init__(self, file: str) -> None:
        self._file = file

    @property
    def name(self) -> str:
        return "text"

    @property
    def settings(self) -> dict[str, Any]:
        return {"data": self._file}

    def items(self, length: None) -> Iterator[Item]:
        yield Item("text", None, "text", "text")


def ungraded(file: File, source: ModelSource) -> Experiment:
    """An experiment that asks nothing, for a trial that compares the held-out loss on a file."""
    task = _Ungraded(str(local_path(file).absolute()))
    return Experiment.prepare(task, source, methods=[BASELINE], raw=True).only([])


def text_trial(
    file: File,
    model: AnyModel,
    *,
    heldout: float = 0.5,
    seed: int = 0,
    test_data: File | None = None,
    context: int = PASSAGE_TOKENS,
) -> Trial:
    """A trial for `tune` that trains on plain text, and compares the held-out loss.

    Args:
        file: Text in UTF-8.
        model: A hub id, a folder or a `jaxloop.Model`.
        heldout: The share of its passages to hold out, up to 500 of them.
        seed: The seed of the split, and of the order of the passages that are trained on.
        test_data: Text whose first 500 passages are held out, in place of a share.
        context: The tokens that are predicted in a passage.
    """
    require_share(heldout)
    source = ModelSource.of(model)
    seed = require_integer("seed", seed, least=0)
    context = require_integer(
        "context", context, 2, max(PASSAGE_TOKENS, source.config.context_length)
    )
    tests = [] if test_data is None else unrepeated(passages(test_data, source, context).rows)
    cut_up = passages(file, source, context).rows
    rows = unrepeated([*tests, *cut_up])
    if repeats := len(tests) + len(cut_up) - len(rows):
        logger.warning(
            "%d of %d passages repeat other text, and are left out.", repeats, len(cut_up)
        )
    if len(rows) <= max(1, len(tests)):
        raise InputError(
            f"{file} only repeats its first passage or the test file's, so none can be held out."
        )
    ids: list[Id] = Dice(f"split/{seed}").shuffled(range(len(tests), len(rows)))
    cut = 0 if tests else min(max(1, round(heldout * len(ids))), len(ids) - 1, MOST_HELD_OUT)
    kept: list[list[Id]] = [[id] for id in range(len(tests))[:MOST_HELD_OUT] or ids[:cut]]
    return Trial(ungraded(file, source), _ByIndex(Passages(rows)), ids[cut:], kept, seed, {})

"""A file of conversations, or of prompts and completions, as a trial for `tune`."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from eval.files.fields import as_text, find, has, required, unpacked
from eval.files.questions import Question
from eval.files.rows import Fields, FileRow, Header, read_rows
from eval.models import AnyModel, ModelSource
from eval.search.evidence import Id
from eval.search.plain_text import MOST_HELD_OUT, ungraded
from eval.search.trial import Trial, require_share, split
from eval.tasks import identity, normalised
from eval.tasks.asking import Pair
from jaxloop.checkpoint.conversation import ASSISTANT, SYSTEM, USER, Message, turn
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, require_integer
from jaxloop.training.examples import checked_dialogue, cut_to, reply_pairs
from jaxloop.utils.files import local_path

logger = logging.getLogger(__name__)

File = str | os.PathLike[str]
MESSAGES, COMPLETION = "messages", "completion"


class Dialogue(NamedTuple):
    turns: list[Message]
    trains_all: bool  # of its replies, and not only the last

    @property
    def as_row(self) -> dict[str, Any]:
        """As a question and its answer."""
        return {"prompt": self.turns[:-1], "answer": self.turns[-1]["content"]}


def _form(fields: Fields) -> str | None:
    if has(fields, "prompt") and has(fields, COMPLETION):
        return COMPLETION
    roles = find(unpacked(find(fields, MESSAGES)), "role")
    return MESSAGES if isinstance(roles, list) and roles[-1:] == [ASSISTANT] else None


def _rows(file: File) -> Iterator[FileRow]:
    def is_header(fields: Fields) -> bool:
        return has(fields, MESSAGES) or _form(fields) is not None

    wanted = "the column 'messages', or 'prompt' and 'completion'"
    return read_rows(local_path(file), Header([is_header], wanted))


def form_of(file: File) -> str | None:
    """MESSAGES or COMPLETION, by the file's first row. None for any other file."""
    with suppress(InputError, StopIteration):  # the usual reader then says what is wrong
        return _form(next(_rows(file)).fields)
    return None


def read_dialogues(file: File) -> Iterator[Dialogue]:
    def turns(row: FileRow, column: str, role: str) -> list[Any]:
        cell = required(row, column)
        listed = unpacked(cell) if row.in_table else cell
        if not isinstance(listed, list) or not any(has(message, "role") for message in listed):
            return [turn(role, as_text(row, column, cell))]
        return [{key: find(message, key) for key in ("role", "content")} for message in listed]

    for row in _rows(file):
        if has(row.fields, COMPLETION):
            given = turns(row, "prompt", USER) + turns(row, COMPLETION, ASSISTANT)
        else:
            given = turns(row, MESSAGES, USER)
        subject = f"{row.place}: the conversation"
        yield Dialogue(checked_dialogue(subject, given), not has(row.fields, COMPLETION))


def dialogue_trial(
    file: File,
    model: AnyModel,
    *,
    heldout: float = 0.5,
    seed: int = 0,
    test_data: File | None = None,
    context: int | None = None,
    samples: int | None = None,
    raw: bool = False,
    system: str | None = None,
    stop: Sequence[str] = (),
) -> Trial:
    """A trial for `tune` that trains on the assistant's turns, and compares the held-out loss.

    Args:
        file: Rows with `messages` that end in the assistant's turn, or `prompt` and `completion`.
        model: A hub id, a folder or a `jaxloop.Model`.
        heldout: The share to hold out, up to 500. Rows that open alike stay on one side.
        seed: The seed of the split, and of the order of the rows that are trained on.
        test_data: A file to hold out, in place of a share.
        context: The most tokens of a conversation; by default the model's. The rest is cut.
        samples: Take only so many rows of each file.
        raw: Apply no chat template.
        system: The system prompt of the rows that have none.
        stop: In plain text, the first of these ends a reply, in place of the end-of-text token.
    """
    require_share(heldout)
    source, seed = ModelSource.of(model), require_integer("seed", seed, least=0)
    limit = require_integer(
        "context", context or source.config.context_length, 2, source.config.context_length
    )
    chat = Chat(source.tokenizer, raw=raw)
    end = _end_of_reply(chat, source, stop)
    pairs: dict[Id, list[Pair]] = {}
    identities: dict[Id, str] = {}
    by_opening: defaultdict[str, list[Id]] = defaultdict(list)
    cut = 0
    for prefix, its_file in (("", file), ("test-", test_data)):
        dialogues = () if its_file is None else islice(read_dialogues(its_file), samples)
        for index, (turns, trains_all) in enumerate(dialogues):
            opening = [turn(SYSTEM, system)] if system and turns[0]["role"] != SYSTEM else []
            whole = reply_pairs(chat, [*opening, *turns], end)[0 if trains_all else -1 :]
            fitting = [cut_to(pair, limit) for pair in whole if len(pair[0]) <= limit]
            cut += fitting != whole
            if fitting:
                id = f"{prefix}{index}"
                *earlier, question, _ = turns
                pairs[id] = fitting
                asked = Question(earlier, {}, question["content"], {}).whole_text
                identities[id] = identity(asked, (), "")
                by_opening[normalised(chat.decode(fitting[0][0]))].append(id)
    if cut:
        logger.warning("%d rows have more than %d tokens, and are cut there.", cut, limit)
    tests = {id for id in pairs if str(id).startswith("test-")}
    if not pairs or (test_data is not None and not tests):
        raise InputError(f"No row has a prompt of at most {limit:,} tokens.")
    share = min(heldout, MOST_HELD_OUT / len(by_opening))
    search, kept = split(list(by_opening.values()), share, seed, tests)

    texts = {id: pairs[id][-1] for id in search}
    groups: list[list[Id]] = []
    for group in kept:  # every held-out reply is scored
        replies = {f"{id}/{n}": pair for id in group for n, pair in enumerate(pairs[id])}
        texts.update(replies.items())
        groups.append(list(replies))
    earlier_replies = {id: pairs[id][:-1] for id in search if len(pairs[id]) > 1}
    experiment = ungraded(file, source)
    return Trial(experiment, texts, search, groups, seed, {}, {}, earlier_replies, identities)


def with_earlier_replies(trial: Trial, file: File, stop: Sequence[str]) -> Trial:
    """A trial of conversations' last replies, in which the earlier ones are trained too."""
    experiment = trial.experiment
    end = _end_of_reply(experiment.chat, experiment.source, stop)
    earlier = {
        item.id: reply_pairs(experiment.chat, experiment.task.earlier_turns(item), end)
        for item in trial.items(trial.search)
    }
    options = trial.options | {"data": str(local_path(file))}
    return replace(trial, earlier=earlier, options=options)


def _end_of_reply(chat: Chat, source: ModelSource, stops: Sequence[str]) -> list[int]:
    if chat.templated:
        return chat.end_of_turn(source.config.stop_ids)
    return chat.encode_after("a", stops[0]) if stops else chat.end_of_text(source.config.stop_ids)

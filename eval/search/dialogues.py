"""A file of conversations, or of prompts and completions, as a trial for `tune`."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from eval.files.fields import as_text, as_turn, find, has, required, unpacked
from eval.files.questions import Question
from eval.files.rows import Fields, FileRow, Header, read_rows
from eval.models import AnyModel, ModelSource
from eval.search.plain_text import MOST_HELD_OUT, ungraded
from eval.search.scores import Id
from eval.search.trial import Trial, require_share, split
from eval.tasks import identity
from eval.tasks.prompter import Pair
from eval.tasks.templates import PLACEHOLDER
from jaxloop.checkpoint.conversation import ASSISTANT, SYSTEM, USER, Message, turn
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, require_integer
from jaxloop.training.examples import checked_dialogue, cut_to, replies_in, reply_pairs
from jaxloop.utils.files import local_path

logger = logging.getLogger(__name__)

File = str | os.PathLike[str]
MESSAGES, COMPLETION = "messages", "completion"
_TURNS_COLUMNS = MESSAGES, "conversations", "conversation"
_TEST = "test-"  # opens the id of each row of a test file


class Dialogue(NamedTuple):
    turns: list[Message]
    trains_all: bool  # of its replies, and not only the last

    @property
    def as_row(self) -> dict[str, Any]:
        """As a question and its answer."""
        return {"prompt": self.turns[:-1], "answer": self.turns[-1]["content"]}


class _Reply(NamedTuple):
    pair: Pair
    asked: str  # a hash of what it answers, whatever the system prompt
    identity: str  # by which a later run knows that question


def _replies(chat: Chat, turns: Sequence[Message], end: Sequence[int]) -> list[_Reply]:
    replies = []
    for pair, index in zip(reply_pairs(chat, turns, end), replies_in(turns), strict=True):
        *earlier, question = turns[:index]
        whole = Question(earlier, {}, question["content"], {}).whole_text
        replies.append(_Reply(pair, _asked(turns[:index]), identity(whole, (), "")))
    return replies


def _asked(turns: Sequence[Message]) -> str:
    texts = (message["content"] for message in turns if message["role"] != SYSTEM)
    return identity("\n".join(texts), (), "")


def _turns_column(fields: Fields) -> str:
    return next((name for name in _TURNS_COLUMNS if has(fields, name)), MESSAGES)


def _form(fields: Fields) -> str | None:
    if has(fields, "prompt") and has(fields, COMPLETION):
        return COMPLETION
    turns = unpacked(find(fields, _turns_column(fields)))
    roles = [as_turn(last)["role"] for last in turns[-1:]] if isinstance(turns, list) else []
    return MESSAGES if roles == [ASSISTANT] else None


def _rows(file: File) -> Iterator[FileRow]:
    def is_header(fields: Fields) -> bool:
        return has(fields, _turns_column(fields)) or _form(fields) is not None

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
        if not isinstance(listed, list) or not all(isinstance(one, tuple) for one in listed):
            return [turn(role, as_text(row, column, cell))]
        return list(map(as_turn, listed))

    for row in _rows(file):
        if has(row.fields, COMPLETION):
            given = turns(row, "prompt", USER) + turns(row, COMPLETION, ASSISTANT)
        else:
            given = turns(row, _turns_column(row.fields), USER)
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
        heldout: The share to hold out, up to 500. No reply to a held-out prompt is trained on.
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
    rows: dict[Id, list[_Reply]] = {}
    by_question: defaultdict[str, list[Id]] = defaultdict(list)
    too_long = 0
    for prefix, its_file in (("", file), (_TEST, test_data)):
        dialogues = () if its_file is None else islice(read_dialogues(its_file), samples)
        for index, (turns, trains_all) in enumerate(dialogues):
            opening = [turn(SYSTEM, system)] if system and turns[0]["role"] != SYSTEM else []
            whole = _replies(chat, [*opening, *turns], end)[0 if trains_all else -1 :]
            cut = (reply._replace(pair=cut_to(reply.pair, limit)) for reply in whole)
            fitting = [reply for reply in cut if len(reply.pair[0]) <= limit]
            too_long += fitting != whole
            if fitting:
                rows[f"{prefix}{index}"] = fitting
                by_question[fitting[-1].asked].append(f"{prefix}{index}")
    if too_long:
        logger.warning("%d rows pass %d tokens, and what follows is left out.", too_long, limit)
    tests = {id for id in rows if str(id).startswith(_TEST)}
    if not rows or (test_data is not None and not tests):
        raise InputError(f"No row has a prompt of at most {limit:,} tokens.")
    share = min(heldout, MOST_HELD_OUT / len(rows))
    search, kept = split(list(by_question.values()), share, seed, tests)

    held_out = {reply.asked for group in kept for id in group for reply in rows[id]}
    trained = _without(held_out, {id: rows[id] for id in search})
    if not trained:
        raise InputError("Every reply answers a held-out prompt, so none is left to train on.")
    texts = {id: replies[-1].pair for id, replies in trained.items()}
    groups: list[list[Id]] = []
    for group in kept:  # every held-out reply is scored
        pairs = {f"{id}/{n}": reply.pair for id in group for n, reply in enumerate(rows[id])}
        texts.update(pairs.items())
        groups.append(list(pairs))
    earlier = {id: [reply.pair for reply in own[:-1]] for id, own in trained.items() if own[1:]}
    trial = Trial(ungraded(file, source), texts, list(trained), groups, seed, {})
    return replace(trial, earlier=earlier, identities=_identities(trained))


def with_earlier_replies(trial: Trial, stop: Sequence[str]) -> Trial:
    """A trial of conversations' last replies, in which the earlier ones are trained too."""
    experiment, task = trial.experiment, trial.experiment.task
    end = _end_of_reply(experiment.chat, experiment.source, stop)
    held_out = {
        _asked([*task.earlier_turns(item), turn(USER, task.message(PLACEHOLDER, item, {}))])
        for item in experiment.items(None)
    }
    items = trial.items(trial.search)
    replies = {item.id: _replies(experiment.chat, task.earlier_turns(item), end) for item in items}
    trained = _without(held_out, replies)
    earlier = {id: [reply.pair for reply in own] for id, own in trained.items()}
    return replace(trial, earlier=earlier, identities=_identities(trained))


def _without(held_out: set[str], rows: dict[Id, list[_Reply]]) -> dict[Id, list[_Reply]]:
    """The rows without their replies to `held_out` prompts, if they have others."""
    kept = {id: [reply for reply in own if reply.asked not in held_out] for id, own in rows.items()}
    if lost := sum(map(len, rows.values())) - sum(map(len, kept.values())):
        logger.warning("%d replies answer held-out prompts, and are not trained on.", lost)
    return {id: replies for id, replies in kept.items() if replies}


def _identities(rows: dict[Id, list[_Reply]]) -> dict[Id, list[str]]:
    return {id: [reply.identity for reply in replies] for id, replies in rows.items()}


def _end_of_reply(chat: Chat, source: ModelSource, stops: Sequence[str]) -> list[int]:
    if chat.templated:
        return chat.end_of_turn(source.config.stop_ids)
    return chat.encode_after("a", stops[0]) if stops else chat.end_of_text(source.config.stop_ids)

"""A request's prompts, as tokens."""

from itertools import accumulate
from typing import NamedTuple

from jaxloop.checkpoint.tokenizer import THOUGHTS, Chat
from jaxloop.generation.text import ReplyText
from jaxloop.server.bodies import ChatBody


class EncodedPrompt(NamedTuple):
    ids: list[int]
    token_limit: int = 0
    is_continued: bool = True  # whether the reply carries its text on, with any space between
    echo: str | None = None  # its text, if the reply is to begin with it
    offsets: list[int] | None = None  # of its tokens in that text
    may_think: bool = False  # whether a thought that opens the reply is told from the answer
    thought_end: str | None = None  # the marker, if the prompt leaves a thought open


def chat_prompt(chat: Chat, body: ChatBody) -> EncodedPrompt:
    turns, start = body.conversation
    text = chat.prompt(turns, thinking=body.thinks)
    opened = next(filter(text.rstrip().endswith, THOUGHTS), None)
    if not start:
        end = opened and THOUGHTS[opened]
        return EncodedPrompt(chat.encode(text), is_continued=False, may_think=True, thought_end=end)

    # The start is of the answer, unless it opens a thought of its own.
    own = next(filter(start.lstrip().startswith, THOUGHTS), None)
    if opened and own:
        start = start.lstrip().removeprefix(own).lstrip()
    elif opened:
        start = f"\n{THOUGHTS[opened]}\n\n{start}"
    elif not start[0].isspace():
        start = chat.gap_after(text) + start
    end = THOUGHTS[own] if own and THOUGHTS[own] not in start else None
    whole = chat.joined(text, chat.as_text(start) if chat.templated else start)
    return EncodedPrompt(chat.encode(whole), thought_end=end)


def plain_prompt(chat: Chat, given: str | list[int], *, echo: bool) -> EncodedPrompt:
    """`given` is a text, or token ids that have been checked."""
    ids = chat.encode(given) if isinstance(given, str) else given
    if not echo:
        return EncodedPrompt(ids)
    if isinstance(given, str):
        return EncodedPrompt(ids, echo=given, offsets=chat.offsets(given))
    text = ReplyText(chat)
    pieces = [text.add([id]) for id in ids]
    offsets = [*accumulate(map(len, pieces[:-1]), initial=0)]
    return EncodedPrompt(ids, echo="".join(pieces) + text.finish(), offsets=offsets)

"""Text in and text out, for `generate` and `score`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxloop.checkpoint.conversation import Message, checked_conversation, is_conversation
from jaxloop.checkpoint.origin import tokenizer_of
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, quote, require_list
from jaxloop.model.decoder import Model

Prompt = str | Sequence[Message]  # a text, or a conversation

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # how a decoder shows its first bytes


def is_one(given: Any) -> bool:
    """Whether it is one text or one conversation, and not a list of prompts."""
    return isinstance(given, str) or is_conversation(given)


def as_rows(name: str, given: str | Iterable[Any]) -> list[Any]:
    return [given] if is_one(given) else require_list(name, given)


def chat_for(model: Model, prompts: list[Any], tokenizer: Any, *, chat: bool) -> Chat | None:
    """What turns these prompts into tokens, or None if they are token ids already."""
    if not any(map(is_one, prompts)):
        if chat and prompts:
            raise InputError(
                "chat=True takes each prompt as the text of a user's turn, and these are token ids."
            )
        return None
    conversations = {index: row for index, row in enumerate(prompts) if is_conversation(row)}
    for index, turns in conversations.items():
        checked_conversation(f"prompts[{index}]", turns)
    require_texts("prompts", ["" if is_conversation(row) else row for row in prompts])
    if 0 < len(conversations) < len(prompts) and not chat:
        raise InputError("Among conversations, a text is a user's turn. Say so with chat=True.")
    tokenizer = tokenizer_of(model, tokenizer)
    chat = chat or bool(conversations)
    if chat and not tokenizer.chat_template:
        asker = "A conversation" if conversations else "chat=True"
        raise InputError(f"{asker} needs a chat template, and this tokenizer has none.")
    return Chat(tokenizer, raw=not chat, context=model.config.context_length)


def require_texts(name: str, rows: list[Any]) -> None:
    for index, row in enumerate(rows):
        if not isinstance(row, str):
            raise InputError(
                f"{name}[{index}] is {quote(row)}, among texts. Give only texts, or only token ids."
            )


def encode_pair(chat: Chat, prompt: Prompt, continuation: str) -> tuple[list[int], list[int]]:
    """The token ids of a prompt and of its continuation.

    Spaces at the end of a plain prompt move to the continuation, because a word's token starts
    with its space.
    """
    start = chat.prompt(prompt)
    if chat.templated:
        continuation = chat.gap_after(start) + continuation if continuation else ""
    elif continuation and (trimmed := start.rstrip(" ")):
        start, continuation = trimmed, start[len(trimmed) :] + continuation
    return chat.encode(start), chat.encode_after(start, continuation)


class ReplyText:
    """A reply's text as its tokens come. Text is held back while it is part of a character."""

    def __init__(self, chat: Chat, after: Sequence[int] = ()) -> None:
        """`after` has the last ids of a text that the reply continues, with its own first space."""
        self._chat = chat
        self._unsettled: list[int] = []  # the tokens after the last whole character
        # The tokens before those. A decoder needs them, as it drops the space that opens a text.
        self._before = [] if chat.decode(list(after)).endswith(_PART_OF_A_CHARACTER) else [*after]
        self._given = 0  # how many characters of the unsettled tokens' text have been returned

    def add(self, tokens: list[int]) -> str:
        """Add tokens to the reply, and return the text that can be shown."""
        return "".join(map(self._read, tokens))

    def finish(self) -> str:
        """Return any text that was held back."""
        return self._give(self._unsettled_text())

    def _read(self, token: int) -> str:
        self._unsettled.append(token)
        text = self._unsettled_text()
        piece = self._give(text.rstrip(_PART_OF_A_CHARACTER))
        if text and not text.endswith(_PART_OF_A_CHARACTER):
            self._before, self._unsettled, self._given = self._unsettled, [], 0
        return piece

    def _unsettled_text(self) -> str:
        known = len(self._chat.decode(self._before))
        return self._chat.decode(self._before + self._unsettled)[known:]

    def _give(self, text: str) -> str:
        piece, self._given = text[self._given :], max(len(text), self._given)
        return piece


def in_pieces(chat: Chat, new_ids: Iterable[list[int]]) -> Iterator[str]:
    text = ReplyText(chat)
    yield from filter(None, map(text.add, new_ids))
    if rest := text.finish():
        yield rest

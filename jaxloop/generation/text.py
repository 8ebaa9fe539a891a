"""Text in and text out, for `generate` and `score`."""

from collections.abc import Iterable
from typing import Any

from jaxloop.checkpoint.origin import tokenizer_of
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, quote, require_list
from jaxloop.model.decoder import Model


def as_rows(name: str, given: str | Iterable[Any]) -> list[Any]:
    return [given] if isinstance(given, str) else require_list(name, given)


def chat_for(model: Model, prompts: list[Any], tokenizer: Any, *, chat: bool) -> Chat | None:
    """What turns these prompts into tokens, or None if they are token ids already."""
    if not any(isinstance(prompt, str) for prompt in prompts):
        if chat and prompts:
            raise InputError(
                "chat=True takes each prompt as the text of a user's turn, and these "
                "are token ids or messages."
            )
        return None
    require_texts("prompts", prompts)
    tokenizer = tokenizer_of(model, tokenizer)
    if chat and not tokenizer.chat_template:
        raise InputError("chat=True needs a chat template, and this tokenizer has none.")
    return Chat(tokenizer, raw=not chat, context=model.config.context_length)


def require_texts(name: str, rows: list[Any]) -> None:
    for index, row in enumerate(rows):
        if not isinstance(row, str):
            raise InputError(
                f"{name}[{index}] is {quote(row)}, among texts. Give only texts, or only token ids."
            )


def encode_pair(chat: Chat, prompt: str, continuation: str) -> tuple[list[int], list[int]]:
    """Spaces at the end of plain text move to the continuation, as a token starts with its own."""
    start = chat.prompt(prompt)
    if chat.templated:
        continuation = chat.gap_after(start) + continuation if continuation else ""
    elif continuation and (trimmed := start.rstrip(" ")):
        start, continuation = trimmed, start[len(trimmed) :] + continuation
    return chat.encode(start), chat.encode_after(start, continuation)

"""A user's texts and conversations, as the token ids of prompts and of what is trained."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxloop.checkpoint.conversation import ASSISTANT, USER, Message, checked_conversation, turn
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError
from jaxloop.generation.text import encode_pair

Pair = tuple[list[int], list[int]]


def checked_dialogue(subject: str, turns: Sequence[Any]) -> list[Message]:
    """The turns of a conversation that ends with the assistant's."""
    *checked, _ = checked_conversation(subject, [*turns, turn(USER, "")])
    if not checked or checked[-1]["role"] != ASSISTANT:
        raise InputError(f"{subject} must end with the assistant's turn, which is what is trained.")
    if not any(map(_is_reply, checked, checked[1:])):
        raise InputError(f"{subject} has no turn of the assistant that follows one of the user.")
    return checked


def is_conversation(example: Any) -> bool:
    return isinstance(example, list | tuple) and bool(example) and isinstance(example[0], Mapping)


def reply_pairs(chat: Chat, turns: Sequence[Message], end: Sequence[int]) -> list[Pair]:
    """Each reply of a conversation with its `end`, after the very prompt that would ask for it."""
    pairs = []
    for index in range(1, len(turns)):
        if _is_reply(turns[index - 1], turns[index]):
            reply = turns[index]["content"]
            if chat.templated:  # a control token that it spells stays text
                prompt = chat.prompt(turns[:index])
                reply = chat.as_text(chat.gap_after(prompt) + reply)
                prompt_ids, reply_ids = chat.encode(prompt), chat.encode_after(prompt, reply)
            else:
                prompt_ids, reply_ids = encode_pair(chat, turns[:index], reply)
            pairs.append((prompt_ids, [*reply_ids, *end]))
    return pairs


def cut_to(pair: Pair, context: int) -> Pair:
    """The pair, with as much of its completion as feeds the model `context` tokens."""
    prompt, completion = pair
    return prompt, completion[: context + 1 - len(prompt)]


def _is_reply(before: Message, message: Message) -> bool:
    return before["role"] == USER and message["role"] == ASSISTANT

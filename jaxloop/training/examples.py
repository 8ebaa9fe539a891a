"""A user's texts and conversations, as the token ids of prompts and of what is trained."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from jaxloop.checkpoint.conversation import (
    ASSISTANT,
    SYSTEM,
    USER,
    Message,
    checked_conversation,
    turn,
)
from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError
from jaxloop.generation.text import encode_pair

Pair = tuple[list[int], list[int]]


def checked_dialogue(subject: str, turns: Sequence[Any]) -> list[Message]:
    """The turns of a conversation that ends with the assistant's."""
    *checked, _ = checked_conversation(subject, [*turns, turn(USER, "")])
    if not checked or checked[-1]["role"] != ASSISTANT:
        raise InputError(f"{subject} must end with the assistant's turn, which is what is trained.")
    for before, message in pairwise([turn(SYSTEM, ""), *checked]):
        if message["role"] == ASSISTANT and not message["content"].strip():
            raise InputError(f"{subject} has an empty turn of the assistant.")
        if before["role"] == message["role"] == ASSISTANT:
            raise InputError(f"{subject} has two turns of the assistant in a row. Join them.")
    if len(checked) < 2 or checked[-2]["role"] != USER:
        raise InputError(f"{subject} must have the user's turn before its last.")
    return checked


def reply_pairs(chat: Chat, turns: Sequence[Message], end: Sequence[int]) -> list[Pair]:
    """Each reply of a conversation with its `end`, after the very prompt that would ask for it."""
    pairs = []
    for index in replies_in(turns):
        reply = turns[index]["content"]
        if chat.templated:  # a control token that it spells stays text
            prompt = chat.prompt(turns[:index])
            reply = chat.as_text(chat.gap_after(prompt) + reply)
            prompt_ids, reply_ids = chat.encode(prompt), chat.encode_after(prompt, reply)
        else:
            prompt_ids, reply_ids = encode_pair(chat, turns[:index], reply)
        pairs.append((prompt_ids, [*reply_ids, *end]))
    return pairs


def replies_in(turns: Sequence[Message]) -> list[int]:
    """The indices of the assistant's turns that follow the user's."""
    roles = pairwise(message["role"] for message in turns)
    return [index for index, pair in enumerate(roles, 1) if pair == (USER, ASSISTANT)]


def cut_to(pair: Pair, context: int) -> Pair:
    """The pair, with as much of its completion as feeds the model `context` tokens."""
    prompt, completion = pair
    return prompt, completion[: context + 1 - len(prompt)]

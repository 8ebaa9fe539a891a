"""A conversation, and its text in a tokenizer's chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from jaxloop.errors import InputError, quote

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Message = Mapping[str, str]  # a turn's `role` and `content`
SYSTEM, USER, ASSISTANT = _ROLES = "system", "user", "assistant"

# A chat template gets this date in place of today's, or every prompt would change overnight.
DATE = datetime(2024, 7, 26)  # Llama 3.1's
_DATE_CODES = [f"%{code}" for code in (*"aAbBcdeDFHIjmMpSTxXyYzZ", "-d", "-m")]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def checked_conversation(subject: str, turns: Sequence[Any]) -> list[Message]:
    """The turns of a conversation that awaits a reply."""
    for message in turns:
        is_turn = isinstance(message, Mapping) and isinstance(message.get("content"), str)
        if not is_turn or message.get("role") not in _ROLES:
            raise InputError(
                f"{subject} must be a list of turns, each with a role (system, user or assistant) "
                "and a text as its content."
            )
    if turns[-1]["role"] != USER:
        last = quote(turns[-1]["role"])
        raise InputError(f"{subject} must end with the user's turn, not with one of {last}.")
    return [turn(message["role"], message["content"]) for message in turns]


def rendered(tokenizer: PreTrainedTokenizerFast, turns: Sequence[Message], **options: Any) -> str:
    """The conversation's text in the tokenizer's chat template.

    A system prompt opens the first user turn, if the template refuses that role or drops it.
    """

    def render(turns: Sequence[Message]) -> str:
        template = _with_fixed_date(tokenizer.get_chat_template())
        text = tokenizer.apply_chat_template(
            list(turns), tokenize=False, chat_template=template, **options
        )
        return str(text)

    if turns and turns[0]["role"] == SYSTEM:
        with suppress(TemplateError):
            text = render(turns)
            if turns[0]["content"].strip() in text:
                return text
        turns = without_system_role(turns)
    try:
        return render(turns)
    except TemplateError as error:
        name = tokenizer.name_or_path
        raise InputError(f"The chat template failed, in {name}: {error}") from error


def without_system_role(turns: Sequence[Message]) -> list[Message]:
    """The turns, with any opening system prompt moved to the start of the first user turn."""
    system, *others = turns
    if system["role"] != SYSTEM:
        return list(turns)
    if not others or others[0]["role"] != USER:
        return [turn(USER, system["content"]), *others]
    opening = f"{system['content'].rstrip()}\n\n{others[0]['content']}"
    return [turn(USER, opening), *others[1:]]


def _with_fixed_date(template: str) -> str:
    """The template, after a macro that overrides transformers' `strftime_now` to give `DATE`."""
    if "strftime_now" not in template:
        return template
    filters = "".join(f"|replace({code!r}, {DATE.strftime(code)!r})" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + template

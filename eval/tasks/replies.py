"""The parts of a reply: its thinking, its markers, and a next question that it invents."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxloop.checkpoint.tokenizer import END_OF_THOUGHT, THOUGHT

_THOUGHTS = re.compile(rf"{THOUGHT}.*?(?:{END_OF_THOUGHT}|\Z)", re.S)
# At the very start of a reply, such a label restates the question that was asked.
_NEXT_QUESTION = re.compile(
    r"\n[ \t#*\[]*(?:Question|QUESTION|Q|Problem|User|Human) ?\d*\**[:\]]"
    r"|(?<=[\d.!)] )Q(?:uestion)?:"
)
_MARKER = re.compile(
    r"""\\boxed\s*\{(?P<boxed>(?:[^{}]|\{[^{}]*\})*)\}
    | (?: (?<!\#)\#{4}(?!\#|\s*\d+[.)][ ]+\S)  # but not the heading "#### 1. Add"
        | \banswer(?:[ ]to[ ]th\w+[ ]\w+)?[ ]is\b
        | \banswer\**[ ]?:
      ) (?:[\s:*$]|\\[(\[])*""",
    re.I | re.X,
)


class Marked(NamedTuple):
    """What a marker points to: the inside of a box, or else the rest of the line."""

    text: str
    end: int  # its place in the reply
    boxed: bool


def opened_by(prompt: str) -> str:
    """`<think>` if the prompt ends in an open thought, whose tag the reply then lacks."""
    return THOUGHT if prompt.rstrip().endswith(THOUGHT) else ""


def without_thinking(reply: str) -> str:
    said = _THOUGHTS.sub("", reply).rpartition(END_OF_THOUGHT)[2]
    return reply if said == reply else said.lstrip()


def before_next_question(reply: str, has_answer: Callable[[str], bool]) -> str:
    """Until there is an answer, a label in Markdown is a chat model's heading, and no question."""
    for label in _NEXT_QUESTION.finditer(reply):
        before = reply[: label.start()]
        if {"*", "#"}.isdisjoint(label[0]) or has_answer(before):
            return before
    return reply


def from_marker(line: str) -> str:
    return line[found.start() :] if (found := _MARKER.search(line)) else ""


def stop_position(prompt: str, reply: str, stops: Iterable[str]) -> int | None:
    """Where the first stop string stands. One within an opening thought does not count."""
    thinks = opened_by(prompt) or reply.lstrip().startswith(THOUGHT)
    said = reply.partition(END_OF_THOUGHT)[2].lstrip() if thinks else reply
    found = (reply.find(stop, len(reply) - len(said)) for stop in stops)
    return min((at for at in found if at >= 0), default=None)


def without_overrun(
    ids: list[int], has_stopped: Callable[[list[int]], bool]
) -> tuple[list[int], int]:
    """A reply's ids up to the one that stops it, and how many come before that one."""
    if not has_stopped(ids):
        return ids, len(ids)
    needed = bisect_left(range(len(ids)), True, key=lambda size: has_stopped(ids[:size]))
    return ids[:needed], needed - 1


def marked(reply: str) -> Iterator[Marked]:
    """What each marker points to, from the last marker to the first."""
    for marker in reversed(list(_MARKER.finditer(reply))):
        if marker["boxed"] is None:
            line = reply[marker.end() :].partition("\n")[0]
            yield Marked(line, marker.end() + len(line), boxed=False)
        else:
            yield Marked(marker["boxed"], marker.end(), boxed=True)

"""The ways of answering that an experiment compares."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from jaxloop.errors import InputError, quote, require_list
from jaxloop.schedule import Schedule, Stack, distinct_schedules

BASELINE, COT, COUNTER, VOTE = "baseline", "cot", "cot-counter", "cot-vote"
CONSTANT = "constant"  # a row of the summary, and never a method that runs
DEFAULT_METHODS = (BASELINE, "loop", COT)
METHODS = (*DEFAULT_METHODS, COUNTER, VOTE, "cot-loop", "cot-loop-vote")
# A looped method -> what stands before the schedule in its name.
_LOOPED = {"loop": "", "cot-loop": f"{COT}+", "cot-loop-vote": f"{VOTE}+"}

COT_TOKENS = 4096


class Style(StrEnum):
    """What a prompt asks for. Each value names the setting that holds such a prompt."""

    ANSWER = "prompt"
    REASON = "cot_prompt"
    COUNTER = "counter_prompt"


class Voting(NamedTuple):
    """How a vote samples its chains."""

    chains: int = 5
    temperature: float = 0.7
    seed: int = 0


class Method(NamedTuple):
    name: str  # as in the records; for a loop, its canonical schedule
    schedule: Schedule

    @property
    def reasoning(self) -> bool:
        return is_reasoning(self.name)

    @property
    def style(self) -> Style:
        return style_of(self.name)


class Cell(NamedTuple):
    """One method on the items of one length."""

    method: Method
    length: int | None
    items: int
    prompt_tokens: int  # of the longest prompt
    token_limit: int  # the most tokens of a reply; 0 if nothing is generated
    sequences: int  # of one item: the chains of a vote, or the choices that are scored
    scored: int = 0  # the tokens of the longest choice, if choices are scored

    @property
    def key(self) -> tuple[str, int | None]:
        return self.method.name, self.length


def is_reasoning(name: str) -> bool:
    """Whether the method of this name, as in the records, asks for a chain of thought."""
    return name.startswith(COT)


def is_vote(name: str) -> bool:
    return name.startswith(VOTE)


def is_variant(name: str) -> bool:
    """Whether the method of this name gives the baseline's prompt to a loop or a control."""
    return name not in (BASELINE, CONSTANT) and not is_reasoning(name)


def schedule_of(name: str) -> str:
    """The canonical text of the schedule that the method of this name runs."""
    if is_variant(name):
        return name
    return name.partition("+")[2] or "none"


def style_of(name: str) -> Style:
    if name == COUNTER:
        return Style.COUNTER
    return Style.REASON if is_reasoning(name) else Style.ANSWER


def resolve_methods(
    kinds: Sequence[str], loops: Sequence[str | Schedule], stack: Stack
) -> list[Method]:
    """The methods of these kinds, in the order of METHODS. A looped kind gives one per loop."""
    kinds = require_list("methods", kinds)
    loops = require_list("loops", loops)
    for kind in kinds or [""]:  # an empty list is refused too
        if kind not in METHODS:
            raise InputError(f"Unknown method {quote(kind)}. Choose from {', '.join(METHODS)}.")
    if loops and not set(_LOOPED) & set(kinds):
        raise InputError(f"The loop {quote(str(loops[0]))} would not run: add loop to the methods.")
    methods = []
    for kind in METHODS:
        if kind not in kinds:
            continue
        if kind in _LOOPED:
            schedules = distinct_schedules(loops or [stack.default_loop], stack)
            methods += [Method(f"{_LOOPED[kind]}{schedule}", schedule) for schedule in schedules]
        else:
            methods.append(Method(kind, Schedule.parse(None, stack)))
    return methods


def with_controls(methods: Sequence[Method]) -> list[Method]:
    """These methods, and after the last loop any controls that their contrasts need."""
    variants = [method for method in methods if is_variant(method.name)]
    controls = {
        str(control): Method(str(control), control)
        for method in variants
        for control in method.schedule.contrast_controls
    }
    added = [control for control in controls.values() if control not in variants]
    place = methods.index(variants[-1]) + 1 if variants else 0
    return [*methods[:place], *added, *methods[place:]]


def described(methods: Iterable[Method]) -> dict[str, Any]:
    """The methods as a run's settings store them, with what a search has learned or seen."""
    schedules = {method.name: method.schedule for method in methods}
    scales, fitted_on = {}, {}
    for name, schedule in schedules.items():
        if schedule.learned:
            scales[str(schedule)] = list(map(list, schedule.learned))
        if schedule.fitted_on:
            fitted_on[name] = sorted(schedule.fitted_on.items)
    settings: dict[str, Any] = {"methods": list(schedules), "scales": scales}
    if fitted_on:
        settings["fitted_on"] = fitted_on
    return settings

"""The ways of answering that an experiment compares."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxloop.defaults import DEFAULT_LOOP
from jaxloop.errors import InputError, quote, require_list
from jaxloop.schedule import Schedule, distinct_schedules

METHODS = ("baseline", "loop", "cot")
COT_TOKENS = 4096


class Method(NamedTuple):
    name: str  # as in the records; for a loop, its canonical schedule
    schedule: Schedule

    @property
    def reasoning(self) -> bool:
        return is_reasoning(self.name)


def is_reasoning(name: str) -> bool:
    """Whether the method of this name, as in the records, asks for a chain of thought."""
    return name.startswith("cot")


def resolve_methods(kinds: Sequence[str], loops: Sequence[str], num_layers: int) -> list[Method]:
    """In the order of METHODS, with `loop` standing for each of `loops`."""
    kinds, loops = require_list("methods", kinds), require_list("loops", loops)
    for kind in kinds or [""]:
        if kind not in METHODS:
            raise InputError(f"Unknown method {quote(kind)}. Choose from {', '.join(METHODS)}.")
    if loops and "loop" not in kinds:
        raise InputError(f"The loop {quote(loops[0])} would not run: add loop to the methods.")
    plain = Schedule.parse(None, num_layers)
    methods = []
    if "baseline" in kinds:
        methods.append(Method("baseline", plain))
    if "loop" in kinds:
        schedules = distinct_schedules(loops or [DEFAULT_LOOP], num_layers)
        methods += [Method(str(schedule), schedule) for schedule in schedules]
    if "cot" in kinds:
        methods.append(Method("cot", plain))
    return methods

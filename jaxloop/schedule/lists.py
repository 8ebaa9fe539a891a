"""The schedules of a run: as a user lists them, and as a run folder names them."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from jaxloop.errors import InputError, require_list
from jaxloop.schedule.schedule import Schedule
from jaxloop.schedule.stack import HasStack, Stack
from jaxloop.schedule.update_rule import UpdateRule

logger = logging.getLogger(__name__)

MAX_PASS_COUNTS = 256


def distinct_schedules(texts: Iterable[str | Schedule | None], model: HasStack) -> list[Schedule]:
    """The parsed schedules in the order given, with two spellings of one counted once."""
    distinct: dict[str, Schedule] = {}
    for text in texts:
        schedule = _as_it_is_now(Schedule.parse(text, model))
        earlier = distinct.get(str(schedule))
        if earlier and earlier.fitted_on:
            schedule = replace(schedule, fitted_on=earlier.fitted_on.joined(schedule.fitted_on))
        distinct[str(schedule)] = schedule
    return list(distinct.values())


def at_passes(
    loops: Iterable[str | Schedule], passes: Iterable[int] | None, model: HasStack
) -> list[Schedule]:
    """Each loop, or else the default one, at each of these numbers of passes or as it is."""
    parsed = [Schedule.parse(loop, model) for loop in list(loops) or [model.stack.default_loop]]
    if passes is None:
        return parsed
    counts = require_list("passes", passes)
    if not 0 < len(counts) <= MAX_PASS_COUNTS:
        raise InputError(f"Give from 1 to {MAX_PASS_COUNTS} numbers of passes, as in 1,2,4.")
    return [schedule.with_passes(count) for schedule in parsed for count in counts]


def recorded_schedule(text: str, stack: Stack) -> Schedule:
    """The schedule that a run folder's text names, for a report. Code keeps only its name."""
    text, _, hook = text.partition("@hook=")
    text, _, rule = text.partition("@update=")
    schedule = Schedule.parse(text, stack)
    if rule:
        schedule = schedule.with_rule(UpdateRule(rule))
    return replace(schedule, hook=UpdateRule(hook)) if hook else schedule


def _as_it_is_now(schedule: Schedule) -> Schedule:
    """The schedule, with its rule and hook named for the values that their variables have now.

    A rule reads its variables when it runs, so results must be stored under their hash then.
    """

    def as_now(rule: UpdateRule | None, method: str) -> UpdateRule | None:
        if rule is None or rule.fn is None:
            return rule
        now = UpdateRule.named(rule.fn, rule.init)
        if now != rule:
            logger.warning(
                "A value that the rule %s uses has changed since %s, so it runs as %s. To fix a "
                "loop's variable in a rule, use functools.partial.",
                rule.name,
                method,
                now.name,
            )
        return now

    rule, hook = as_now(schedule.rule, "with_update"), as_now(schedule.hook, "with_hook")
    return replace(schedule, rule=rule, hook=hook) if schedule.has_code else schedule

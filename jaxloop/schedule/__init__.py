"""Schedules: text -> spans -> steps. Plain Python, with no JAX."""

from jaxloop.schedule.file import FittedOn
from jaxloop.schedule.learned import KINDS, LORA, MAP, RANK, SCALES, LearnedWeights
from jaxloop.schedule.lists import at_passes, distinct_schedules, recorded_schedule
from jaxloop.schedule.schedule import Schedule
from jaxloop.schedule.stack import Stack
from jaxloop.schedule.steps import fork_step
from jaxloop.schedule.update_rule import InitFn, UpdateFn, UpdateRule

__all__ = [
    "KINDS",
    "LORA",
    "MAP",
    "RANK",
    "SCALES",
    "FittedOn",
    "InitFn",
    "LearnedWeights",
    "Schedule",
    "Stack",
    "UpdateFn",
    "UpdateRule",
    "at_passes",
    "distinct_schedules",
    "fork_step",
    "recorded_schedule",
]

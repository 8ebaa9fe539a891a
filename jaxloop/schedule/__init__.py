"""Schedules: text -> spans -> steps. Plain Python, with no JAX."""

from jaxloop.schedule.schedule import Schedule, distinct_schedules, recorded_schedule

__all__ = ["Schedule", "distinct_schedules", "recorded_schedule"]

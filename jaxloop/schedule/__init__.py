"""Schedules: text -> spans -> steps. Plain Python, with no JAX."""

from jaxloop.schedule.schedule import Schedule, distinct_schedules

__all__ = ["Schedule", "distinct_schedules"]

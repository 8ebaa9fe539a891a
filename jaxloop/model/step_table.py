"""A schedule's steps as arrays, so that schedules of one length share a compiled program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import Step, count_slots
from jaxloop.schedule.update_rule import UpdateRule

_STATIC = {"static": True}
_DEFAULTS = {name: value for name, value in Step._field_defaults.items() if name != "slot"}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepTable:
    """A row for each step, and a column for each field of `Step`.

    A column that holds only its default is left out, so an option costs nothing unless it is used.
    """

    columns: dict[str, Any]
    slots: int = field(metadata=_STATIC)  # the KV cache's slots that decoding reads
    total_slots: int = field(metadata=_STATIC)  # and those of @on=prompt's later passes
    rule: UpdateRule | None = field(default=None, metadata=_STATIC)
    # If the program is to have code for every step: the same rows, as constants.
    unrolled: tuple[Step, ...] | None = field(default=None, metadata=_STATIC)

    @classmethod
    def of(cls, schedule: Schedule) -> StepTable:
        return cls.same_shape([schedule], schedule.rule)[0]

    @classmethod
    def for_decoding(cls, schedule: Schedule, *, unroll: bool = False) -> StepTable:
        steps = schedule.reply_steps
        (columns,) = _columns([steps])
        rule = schedule.rule if "ends_pass" in columns else None
        return cls(columns, schedule.slots, schedule.slots, rule, steps if unroll else None)

    @classmethod
    def same_shape(cls, schedules: Sequence[Schedule], rule: UpdateRule | None) -> list[StepTable]:
        """Tables padded to one shape, for one program. Callers skip the padding with `bounds`."""
        slots = max(schedule.slots for schedule in schedules)
        total_slots = max(count_slots(schedule.steps) for schedule in schedules)
        tables = _columns([schedule.steps for schedule in schedules])
        return [cls(columns, slots, total_slots, rule) for columns in tables]

    @property
    def size(self) -> int:
        return len(self.columns["layer"])

    def uses(self, *columns: str) -> bool:
        return any(name in self.columns for name in columns)

    def for_prefix(self) -> StepTable:
        """A shared prefix keeps every slot, since the rest of a prompt attends to it throughout."""
        return replace(self, slots=self.total_slots)

    def with_scales(self, scales: Any) -> StepTable:
        """`scales` is [steps, 2], and may be traced."""
        return replace(self, columns=self.columns | {"scales": scales})


def _columns(schedules: Sequence[Sequence[Step]]) -> list[dict[str, np.ndarray]]:
    longest = max(map(len, schedules))
    used = [
        name
        for name in Step._fields
        if any(getattr(step, name) != _DEFAULTS.get(name) for steps in schedules for step in steps)
    ]

    def column(steps: Sequence[Step], name: str) -> np.ndarray:
        padded = (*steps, *[Step(0)] * (longest - len(steps)))
        values = np.array([getattr(step, name) for step in padded])
        return values.astype({"i": np.int32, "f": np.float32, "b": bool}[values.dtype.kind])

    return [{name: column(steps, name) for name in used} for steps in schedules]

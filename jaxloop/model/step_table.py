"""A schedule's steps as arrays, so that schedules share a compiled program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.schedule import Schedule, Stack
from jaxloop.schedule.steps import Step
from jaxloop.schedule.update_rule import UpdateRule

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepTable:
    """A row for each step, and a column for each field of `Step`.

    A column that holds only its default is left out, so an option costs nothing unless it is used.
    """

    columns: dict[str, Any]
    stack: Stack = field(metadata=_STATIC)  # of the model that its schedule was parsed for
    rule: UpdateRule | None = field(default=None, metadata=_STATIC)
    hook: UpdateRule | None = field(default=None, metadata=_STATIC)
    contrast: Any = None  # the weight of any @contrast
    by_margin: bool = field(default=False, metadata=_STATIC)
    # The fields that are the same in all rows, and that a program is to be compiled for.
    constants: tuple[tuple[str, Any], ...] = field(default=(), metadata=_STATIC)
    # By kind, the arrays of those `LearnedWeights` that these steps may use.
    weights: dict[str, Any] = field(default_factory=dict)
    kinds: tuple[str, ...] = field(default=(), metadata=_STATIC)  # of all the schedule's weights

    @classmethod
    def of(cls, schedule: Schedule) -> StepTable:
        (columns,) = _columns([schedule.steps], always=["layer"])
        return cls._like(schedule, columns)

    @classmethod
    def alike(cls, paths: Sequence[Sequence[Step]], like: Schedule) -> list[StepTable]:
        """A table for each path, all with the same columns, and with all else from `like`."""
        return [cls._like(like, columns) for columns in _columns(paths, ["layer", "scales"])]

    @classmethod
    def _like(cls, schedule: Schedule, columns: dict[str, Any]) -> StepTable:
        rule = schedule.rule if "ends_pass" in columns else None
        table = cls(columns, schedule.stack, rule, schedule.hook)
        if "learned" in columns:
            by_kind = {weights.kind: dict(weights.arrays) for weights in schedule.weights}
            table = replace(table, weights=by_kind, kinds=tuple(by_kind))
        if unit := schedule.contrasted:
            weight, weigh = unit.span.options.contrast, unit.span.options.weigh
            table = replace(table, contrast=np.float32(weight), by_margin=weigh == "margin")
        return table

    @property
    def size(self) -> int:
        return len(self.columns["layer"])

    def step(self, index: int) -> Step:
        row = {name: column[index] for name, column in self.columns.items()}
        return Step(**row | dict(self.constants))

    def uses(self, *columns: str) -> bool:
        return any(name in self.columns for name in columns)

    def rows(self, start: int, stop: int, weights: dict[str, Any]) -> StepTable:
        """The table of the steps from `start` to before `stop`, with `weights` as its weights."""
        columns = {name: column[start:stop] for name, column in self.columns.items()}
        return replace(self, columns=columns, weights=weights)

    def path(self, steps: int) -> StepTable:
        """The table of the path's `steps`, with no branch and no contrast."""
        return replace(self.rows(0, steps, self.weights), contrast=None, by_margin=False)

    def with_scales(self, scales: Any) -> StepTable:
        """This table with other `scales` [steps of the path, 2], which may be traced."""
        if in_branch := self.size - len(scales):  # the branch repeats the path's last steps
            scales = jnp.concatenate([scales, scales[-in_branch:]])
        return replace(self, columns=self.columns | {"scales": scales})


def _columns(
    schedules: Sequence[Sequence[Step]], always: Sequence[str]
) -> list[dict[str, np.ndarray]]:
    """Each schedule's columns: those in `always`, and any that a step uses."""
    all_steps = {step for steps in schedules for step in steps}
    defaults = Step._field_defaults
    used = [
        name
        for name in Step._fields
        if name != "slot"  # which only the host needs
        and (name in always or any(getattr(step, name) != defaults[name] for step in all_steps))
    ]

    def column(steps: Sequence[Step], name: str) -> np.ndarray:
        values = np.array([getattr(step, name) for step in steps])
        with np.errstate(over="ignore"):  # a scale past float32 overflows the model, which says so
            return values.astype({"i": np.int32, "f": np.float32, "b": bool}[values.dtype.kind])

    return [{name: column(steps, name) for name in used} for steps in schedules]

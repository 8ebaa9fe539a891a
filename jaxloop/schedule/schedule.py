"""A schedule: the steps that a model runs, from text or from a schedule file. Plain Python."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxloop.errors import InputError, quote, require_integer
from jaxloop.schedule import notation
from jaxloop.schedule.notation import MAX_STEPS, Form, Step
from jaxloop.utils.files import local_path, read_versioned, write_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of a schedule file


@dataclass(frozen=True, repr=False)
class Schedule:
    """The order in which a model of `num_layers` layers runs them. Make one with `parse`.

    It is hashable, and its `str` is its canonical text.
    """

    num_layers: int
    _form: Form
    learned: tuple[tuple[float, float], ...] = ()  # each step's two scales, in place of `@scale`
    confirmed: bool | None = field(default=None, compare=False)  # by the search that found it

    @classmethod
    def parse(cls, text: str | os.PathLike[str] | Schedule | None, num_layers: int) -> Schedule:
        """Read the notation or a `.json` file, or check a Schedule. None is the plain model."""
        num_layers = require_integer("num_layers", num_layers, most=MAX_STEPS)
        if text is None:
            return cls(num_layers, Form())
        try:
            if isinstance(text, Schedule):
                schedule = text
            elif isinstance(text, os.PathLike) or str(text).lower().endswith(".json"):
                schedule = _read(local_path(text))
            else:
                schedule = cls(num_layers, notation.parse(text, num_layers))
            if schedule.num_layers != num_layers:
                raise InputError(f"it is for {schedule.num_layers} layers, not {num_layers}")
            return schedule
        except InputError as problem:
            raise InputError(f"Bad schedule {quote(text)}: {str(problem).rstrip('.')}.") from None

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        steps = tuple(self._form.steps(self.num_layers))
        learned = zip(steps, self.learned, strict=False)
        return tuple(step._replace(scales=scales) for step, scales in learned) or steps

    @cached_property
    def path(self) -> tuple[int, ...]:
        """The layer that each step runs."""
        return tuple(step.layer for step in self.steps)

    @property
    def scaled(self) -> bool:
        return any(step.scales != (1, 1) for step in self.steps)

    @property
    def blended(self) -> bool:
        """Whether it has `@step` or `@anchor`, which no copying of layers can express."""
        return any(step.opens or step.keeps for step in self.steps)

    def with_scales(self, scales: Iterable[Iterable[Any]]) -> Schedule:
        """With a scale for attention and one for the MLP at each step."""
        try:
            pairs = tuple((float(attention), float(mlp)) for attention, mlp in scales)
        except (TypeError, ValueError, OverflowError):
            pairs = ()
        if len(pairs) != len(self.path) or not all(map(math.isfinite, sum(pairs, ()))):
            raise InputError(f"The scales must be {len(self.path)} pairs of finite numbers.")
        return replace(self, learned=pairs, confirmed=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a schedule file, which `parse` reads."""
        content = {"format_version": FORMAT_VERSION, "num_layers": self.num_layers}
        found = {} if self.confirmed is None else {"confirmed": self.confirmed}
        write_json(
            local_path(path),
            content | {"schedule": str(self._form), "scales": self.learned or None} | found,
        )

    def __str__(self) -> str:
        digest = hashlib.sha256(json.dumps(self.learned).encode()).hexdigest()
        return str(self._form) + (f"@learned={digest[:8]}" if self.learned else "")

    def __repr__(self) -> str:
        return f"Schedule.parse({str(self)!r}, num_layers={self.num_layers})"


def distinct_schedules(texts: Iterable[str | Schedule | None], num_layers: int) -> list[Schedule]:
    """In the order given, with two spellings of one schedule counted once."""
    return list(dict.fromkeys(Schedule.parse(text, num_layers) for text in texts))


def _read(path: Path) -> Schedule:
    content = read_versioned(path, FORMAT_VERSION)
    if "schedule" not in content:
        raise InputError("it is not a schedule file; a sweep or a tuning writes schedule.json")
    layers = require_integer("num_layers", content.get("num_layers"), most=MAX_STEPS)
    schedule = Schedule(layers, notation.parse(content["schedule"], layers))
    if content.get("scales") is not None:
        schedule = schedule.with_scales(content["scales"])
    if not isinstance(confirmed := content.get("confirmed"), bool | None):
        raise InputError(f"confirmed must be true or false, not {quote(confirmed)}")
    if confirmed is False:
        logger.warning(
            "The schedule in %s was not confirmed: it is not shown to give more right answers.",
            path,
        )
    return replace(schedule, confirmed=confirmed)

"""How a report shows and groups the methods, and which of them are loops."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eval.methods import CONSTANT, Method, is_variant, schedule_of
from jaxloop.schedule import Schedule

LOOP, CONTROL = "loop", "control"
_HASH = re.compile(r"(?:(?<=@learned)=|-)[0-9a-f]{8}(?=@|$)")  # of weights, a rule or a hook


@dataclass(frozen=True)
class Naming:
    """How a report labels and groups a run's methods.

    It is stored in run.json, and changes no record.
    """

    files: Mapping[str, str] = field(default_factory=dict)  # a schedule -> its folder and name
    # A loop at any passes -> its schedules. Under @step=1/r, their texts alone do not join them.
    families: Mapping[str, Sequence[str]] = field(default_factory=dict)
    asked: Sequence[str] = ()  # the methods that the latest command named
    plain_passes: int = 1  # more, if the model loops by design
    schedules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # role and passes

    @classmethod
    def of(cls, methods: Sequence[Method], loops: Iterable[Schedule] = ()) -> Naming:
        """The naming of these methods. `loops` are as given, before equal ones were merged."""
        files = {}
        schedules: dict[str, dict[str, Any]] = {}
        families: dict[str, set[str]] = {}
        for schedule in (*(method.schedule for method in methods), *loops):
            name = str(schedule)
            schedules[name] = {"role": _role(schedule), "passes": schedule.passes}
            if controls := schedule.contrast_controls:
                schedules[name]["controls"] = list(map(str, controls))
            if schedule.file:
                files[name] = schedule.file
            is_control = schedule.contrasted and not schedule.repeated_layers
            if schedule.family != name and not is_control:  # it has a span, and passes to vary
                families.setdefault(schedule.family, set()).add(name)
                if schedule.contrasted and not schedule.learned:  # one pass drops the option
                    families[schedule.family].add(str(schedule.with_passes(1)))
        own_loop = methods[0].schedule.stack.own_loop if methods else None
        return cls(
            files=files,
            families={family: sorted(members) for family, members in families.items()},
            asked=[method.name for method in methods],
            plain_passes=own_loop.passes if own_loop else 1,
            schedules=schedules,
        )

    @classmethod
    def read(cls, run: Mapping[str, Any]) -> Naming:
        return cls(**run.get("naming", {}))

    def after(self, earlier: Naming) -> Naming:
        """This naming, merged into the one that an earlier command stored."""
        families = dict(earlier.families)
        for family, schedules in self.families.items():
            families[family] = sorted({*families.get(family, ()), *schedules})
        return replace(
            self,
            files={**earlier.files, **self.files},
            families=families,
            asked=self.asked or earlier.asked,
            plain_passes=max(self.plain_passes, earlier.plain_passes),
            schedules={**earlier.schedules, **self.schedules},
        )

    def role(self, method: str) -> str | None:
        """LOOP or CONTROL. The baseline, a chain of thought and the constant guess are neither."""
        return self._facts(method)["role"] if is_variant(method) else None

    def controls(self, method: str) -> list[str]:
        """The methods that this one must beat, beside the baseline, for looping to be credited."""
        return list(self._facts(method).get("controls", [])) if is_variant(method) else []

    def passes(self, method: str) -> int | None:
        """A method's number of passes. One with no span has the model's published number."""
        return None if method == CONSTANT else self._facts(schedule_of(method))["passes"]

    def label(self, method: str) -> str:
        """A method's name in a report, where a schedule from a file goes by that file's name.

        If several schedules come from one file, each gets its passes or its text beside the name.
        """
        schedule = schedule_of(method)
        file = self.files.get(schedule)
        if not method.endswith(schedule):
            return method
        if file is None:
            return method.removesuffix(schedule) + self._without_hashes(schedule)
        if len(sharing := self._schedules_from(file)) > 1:
            is_one_loop = set.intersection(*(set(self._families(other)) for other in sharing))
            file += (
                f" x{self.passes(method)}"
                if is_one_loop
                else f" ({self._without_hashes(schedule)})"
            )
        return method.removesuffix(schedule) + file

    def lines(self, methods: Iterable[str]) -> dict[str, list[str]]:
        """Group the looped methods that differ only in their passes, with the fewest first."""
        lines: dict[str, list[str]] = {}
        for method in sorted(filter(self.passes, methods), key=lambda name: self.passes(name) or 0):
            schedule = schedule_of(method)
            for family in self._families(schedule):
                lines.setdefault(method.removesuffix(schedule) + family, []).append(method)
        return {self._line_label(name, members): members for name, members in lines.items()}

    def _without_hashes(self, schedule: str) -> str:
        """A schedule's text. Of several that only their hashes tell apart, each has a number."""
        text = _HASH.sub("", schedule)
        alike = [other for other in self.schedules if _HASH.sub("", other) == text]
        if schedule not in alike:  # the others are not known
            return schedule
        return f"{text} ({alike.index(schedule) + 1})" if len(alike) > 1 else text

    def _facts(self, schedule: str) -> Mapping[str, Any]:
        return self.schedules.get(schedule, {"role": None, "passes": None})

    def _families(self, schedule: str) -> list[str]:
        stored = [family for family, members in self.families.items() if schedule in members]
        families = stored or self._facts(schedule).get("families", [])
        return [family for family in families if family != schedule]

    def _line_label(self, name: str, methods: Sequence[str]) -> str:
        """A line that has all of one file's schedules, and no others, goes by that file's name."""
        schedules = [schedule_of(method) for method in methods]
        file = self.files.get(schedules[0])
        if file is None or set(schedules) != set(self._schedules_from(file)):
            alike = {_HASH.sub("", family) for family in self.families}
            return _HASH.sub("", name) if len(alike) == len(self.families) > 0 else name
        return methods[0].removesuffix(schedules[0]) + file

    def _schedules_from(self, file: str) -> list[str]:
        return [schedule for schedule, its_file in self.files.items() if its_file == file]


def _role(schedule: Schedule) -> str:
    """A loop repeats layers or, in a model that loops by design, changes how often."""
    is_plain = schedule.path == Schedule.parse(None, schedule).path
    return (
        LOOP if (schedule.repeated_layers or schedule.stack.own_loop) and not is_plain else CONTROL
    )

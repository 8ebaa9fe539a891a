"""A schedule file. It is written in the earliest version of the format that can hold it."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxloop.errors import InputError, quote, require_integer
from jaxloop.schedule.learned import LORA, MAP, LearnedWeights
from jaxloop.schedule.notation import MAX_STEPS
from jaxloop.utils.files import read_versioned, write_json

# Version 2 added `fitted_on`, 3 `weights`, 4 a new kind of hash in `fitted_on`, and 5 a list of
# `weights`, of more kinds.
FORMAT_VERSION = 5


class FittedOn(NamedTuple):
    """What a search fitted a schedule to, or chose it on."""

    model: str
    items: frozenset[str]  # a hash of each

    def joined(self, other: "FittedOn | None") -> "FittedOn":
        return self._replace(items=self.items | other.items) if other else self


class ScheduleFile(NamedTuple):
    """The content of a schedule file, with a field for each key."""

    num_layers: int
    schedule: Any  # the notation
    scales: Any
    confirmed: bool | None
    fitted_on: FittedOn | None
    weights: tuple[LearnedWeights, ...]

    def write(self, path: Path) -> None:
        content: dict[str, Any] = {"format_version": 1, "num_layers": self.num_layers}
        content |= {"schedule": self.schedule, "scales": self.scales}
        if self.confirmed is not None:
            content["confirmed"] = self.confirmed
        base_model = self.fitted_on.model if self.fitted_on else None
        names = [weights.write(path, base_model) for weights in self.weights]
        is_one_name = [weights.kind for weights in self.weights] in ([LORA], [MAP])
        if is_one_name:
            content |= {"format_version": 3, "weights": names[0]}
        if self.fitted_on:
            fitted_on = {"model": self.fitted_on.model, "items": sorted(self.fitted_on.items)}
            content |= {"format_version": 4, "fitted_on": fitted_on}
        if names and not is_one_name:
            content |= {"format_version": 5, "weights": names}
        write_json(path, content)

    @classmethod
    def read(cls, path: Path) -> "ScheduleFile":
        content = read_versioned(path, FORMAT_VERSION)
        keys = ("format_version", *cls._fields)
        if not {"schedule", "num_layers"} & content.keys():
            raise InputError(
                "it is not a schedule file; search, sweep and tune write schedule.json"
            )
        for key in content:
            if key not in keys:
                raise InputError(f"its key {quote(key)} is unknown; the keys are {', '.join(keys)}")
        if "schedule" not in content:
            raise InputError("it lacks the key 'schedule'")
        confirmed = content.get("confirmed")
        if not isinstance(confirmed, bool | None):
            raise InputError(f"confirmed must be true or false, not {quote(confirmed)}")
        names = content.get("weights", [])
        names = names if isinstance(names, list) else [names]
        return cls(
            require_integer("num_layers", content.get("num_layers"), most=MAX_STEPS),
            content["schedule"],
            content.get("scales"),
            confirmed,
            _fitted_on(content.get("fitted_on")),
            tuple(LearnedWeights.read(path, name) for name in names),
        )


def _fitted_on(stored: Any) -> FittedOn | None:
    match stored:
        case None:
            return None
        case {"model": str(model), "items": list(items)}:
            if all(isinstance(item, str) for item in items):
                return FittedOn(model, frozenset(items))
    raise InputError(f"fitted_on must have a model and a list of items, not {quote(stored)}")

"""The names by which a request asks for a schedule."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from jaxloop.errors import quote
from jaxloop.schedule import Schedule
from jaxloop.server.refusals import Refusal


class Names:
    """A schedule goes by its canonical text and, if it is from a file, as a verdict shows it.

    The checkpoint's name means the plain model only if nothing else is served. Otherwise a client
    that sends it by habit would take the plain model's replies for the loop's.
    """

    def __init__(self, schedules: Sequence[Schedule], checkpoint: str = "") -> None:
        files = Counter(schedule.file for schedule in schedules)
        labels = [
            schedule.file if files[schedule.file] == 1 else f"{schedule.file} x{schedule.passes}"
            for schedule in schedules
        ]
        self.listed = [
            str(label) if schedule.file and labels.count(label) == 1 else str(schedule)
            for schedule, label in zip(schedules, labels, strict=True)
        ]
        self._indices = {name: index for index, name in enumerate(self.listed)}
        self._indices |= {str(schedule): index for index, schedule in enumerate(schedules)}
        self._checkpoint = {checkpoint, PurePath(checkpoint).name} - {""}
        if len(schedules) == 1 and schedules[0].is_plain:
            self._indices |= dict.fromkeys(self._checkpoint, 0)

    def index(self, name: str) -> int:
        if name in self._indices:
            return self._indices[name]
        problem = "does not say which schedule" if name in self._checkpoint else "is not served"
        message = f"The model {quote(name)} {problem}. The models are: {', '.join(self.listed)}."
        raise Refusal(404, message, "model", "model_not_found")

"""What held-out items show of a loop, its control and the plain model."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from eval.analysis.results import Analysis
from eval.analysis.verdicts import Finding
from eval.methods import BASELINE

A = TypeVar("A", bound=Analysis)


@dataclass(frozen=True)
class Conclusion:
    """The conclusion of a search, a sweep or a tuning.

    A gain is 1 if it is shown, -1 if a loss is shown, and else 0.
    """

    over_plain: int  # the loop's gain
    over_control: int | None = None  # None if there is no control
    control_over_plain: int = 0
    # A search's control is a rival: either may be confirmed, and the better is the one to use.
    is_rival: bool = False
    doubt: str = ""  # why a loop that is ahead is still not confirmed

    @property
    def required(self) -> dict[str, int]:
        """The loop's gain over each model that it must beat."""
        gains = {"the plain model": self.over_plain}
        if self.over_control is None or self.is_rival:
            return gains
        return {"its control": self.over_control} | gains

    @property
    def is_ahead(self) -> bool:
        return min(self.required.values()) > 0

    @property
    def is_confirmed(self) -> bool:
        return self.is_ahead and not self.doubt

    @property
    def use(self) -> Literal["loop", "control", "neither"]:
        """A loop must earn its extra steps by beating a control that is itself confirmed."""
        if self.is_confirmed and (self.over_control == 1 or self.control_over_plain < 1):
            return "loop"
        return "control" if self.control_over_plain == 1 else "neither"

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"confirmed": self.is_confirmed}
        if self.over_control is not None:
            found["control_confirmed"] = self.control_over_plain == 1
        if self.is_rival:
            found |= {"beyond_control": self.over_control == 1, "use": self.use}
        return found


def conclude(
    analysis: A, loop: str, control: str | None = None, *, is_rival: bool = False
) -> tuple[A, Conclusion]:
    """The analysis with the tests of accuracy that were fixed in advance, and what they show.

    Any of a rival's three tests may confirm something, so they are corrected together. Otherwise
    the loop must pass all of its tests, and none is corrected.
    """
    pairs = [(loop, BASELINE)]
    if control:
        pairs.append((loop, control))
    if control and is_rival:
        pairs.append((control, BASELINE))
    for pair in pairs:
        analysis = analysis.with_planned(*pair, family=len(pairs) if is_rival else 1)

    def gain(method: str, reference: str) -> int:
        verdict = analysis.tested(method, reference)
        # A tuning trains the end of a reply too, so it fairly beats a plain model that runs on.
        is_fair = control and not is_rival and reference == BASELINE
        return verdict.accuracy.gain if is_fair or verdict.outcome != Finding.NOT_MEASURED else 0

    if not control:
        return analysis, Conclusion(gain(loop, BASELINE))
    gains = gain(loop, BASELINE), gain(loop, control), gain(control, BASELINE)
    return analysis, Conclusion(*gains, is_rival=is_rival)

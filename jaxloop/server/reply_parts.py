"""Cuts a reply's text, as it comes, into its thought and its answer up to a stop string."""

from collections.abc import Sequence

from jaxloop.checkpoint.tokenizer import THOUGHTS


class ReplyParts:
    """Text is held back while it may be the start of a stop, or of a thought's marker.

    Args:
        stops: The strings that end the answer. None of them ends a thought.
        may_think: Whether the reply may open with a thought.
        thought_end: The marker that ends a thought which is open already.
    """

    def __init__(
        self, stops: Sequence[str], *, may_think: bool = False, thought_end: str | None = None
    ) -> None:
        self.has_stopped = False
        self._stops, self._thought_end = stops, thought_end
        self._may_think = may_think and thought_end is None
        self._follows_thought = False  # until the first of the answer that is not a space
        self._held = ""

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """What can now be shown of the thought, and of the answer."""
        self._held += text
        if self._may_think:
            start = self._held.lstrip()
            if opener := next(filter(start.startswith, THOUGHTS), None):
                self._held, self._thought_end = start.removeprefix(opener), THOUGHTS[opener]
            elif not is_last and any(opener.startswith(start) for opener in THOUGHTS):
                return "", ""
            self._may_think = False
        thought = ""
        if self._thought_end is not None:
            thought, has_ended = self._up_to([self._thought_end], is_last)
            if not has_ended:
                return thought, ""
            self._thought_end, self._follows_thought = None, True
        if self._follows_thought:
            self._held = self._held.lstrip()
            self._follows_thought = not self._held
        answer, self.has_stopped = self._up_to(self._stops, is_last)
        return thought, answer

    def _up_to(self, markers: Sequence[str], is_last: bool) -> tuple[str, bool]:
        """Take the held text that is surely before any marker, and say whether one was found."""
        held = self._held
        if found := [(held.index(marker), marker) for marker in markers if marker in held]:
            text, _, self._held = held.partition(min(found)[1])
            return text, True
        starts = () if is_last else range(len(held))
        begun = (at for at in starts if any(marker.startswith(held[at:]) for marker in markers))
        cut = next(begun, len(held))
        self._held = held[cut:]
        return held[:cut], False

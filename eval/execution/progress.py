"""How far an experiment has come, by its tokens, and how long the rest may take."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from time import monotonic

from eval.methods import Cell, Style
from jaxloop import Stopwatch
from jaxloop.utils.units import duration

logger = logging.getLogger(__name__)

_SECONDS_A_LINE = 60


class RunProgress:
    """Reports an experiment's progress, with an estimate of the time that is left.

    The estimate assumes that a token costs as much for each step of its schedule as the tokens so
    far have, with one rate for prefill and one for decoding. It also assumes that replies are as
    long as the earlier ones of their style. Until one has ended they are given their token limit,
    so the estimate is then an upper bound.

    Args:
        items: The number of items that each cell lacks.
        show: Shows a share of the work and a text in a terminal. Without it, a line is logged
            every minute.
        label: Gives the name by which a reader knows a method.
    """

    def __init__(
        self,
        items: Mapping[Cell, int],
        show: Callable[[float, str], None] | None,
        label: Callable[[str], str] = str,
    ) -> None:
        self._sequences = {cell: count * cell.sequences for cell, count in items.items()}
        self._show = show
        self._label = label
        self._logged = monotonic()  # when the last line was logged
        self._read = Counter[Cell]()  # prompts that have been read
        self._ended = Counter[Cell]()  # sequences that have ended
        self._tokens = Counter[Cell]()  # new tokens
        self._seconds = {"prefill": 0.0, "decode": 0.0}

    def watch(self, cell: Cell) -> Stopwatch:
        """A stopwatch for this cell's work, which reports each of the engine's steps here."""
        # Earlier cells are finished. Their items may have had fewer choices than was planned for.
        for earlier, ended in self._ended.items():
            self._sequences[earlier] = self._read[earlier] = ended
        stopwatch = Stopwatch()
        counted = defaultdict[str, float](float)  # its seconds that are already in `_seconds`

        def on_step(prompts: int, new_tokens: int, ended: int) -> None:
            for work, seconds in stopwatch.by_work.items():
                self._seconds[work] += seconds - counted[work]
                counted[work] = seconds
            self._read[cell] = min(self._read[cell] + prompts, self._sequences[cell])
            self._tokens[cell] += new_tokens
            self._ended[cell] += ended
            self._report(cell)

        stopwatch.on_step = on_step
        return stopwatch

    def seconds_left(self) -> float | None:
        """The estimated time left, or None until each kind of work that remains has been timed."""
        done, left = Counter[str](), Counter[str]()
        for cell, sequences in self._sequences.items():
            schedule = cell.method.schedule
            prompt_steps = (cell.prompt_tokens + cell.scored) * len(schedule.steps)
            done["prefill"] += self._read[cell] * prompt_steps
            left["prefill"] += (sequences - self._read[cell]) * prompt_steps
            token_steps = len(schedule.reply_steps) if cell.token_limit > 1 else 0
            done["decode"] += self._tokens[cell] * token_steps
            left["decode"] += self._tokens_left(cell) * token_steps
        rates = {
            work: seconds / done[work]
            for work, seconds in self._seconds.items()
            if seconds and done[work]
        }
        if any(amount and work not in rates for work, amount in left.items()):
            return None
        return sum(rate * left[work] for work, rate in rates.items())

    def _tokens_left(self, cell: Cell) -> int:
        sequences = self._sequences[cell]
        unfinished = sequences - self._ended[cell]
        most = min(unfinished * cell.token_limit, sequences * cell.token_limit - self._tokens[cell])
        mean = self._mean_length(cell.method.style)
        return most if mean is None else min(most, round(unfinished * mean))

    def _mean_length(self, style: Style) -> float | None:
        """The mean number of tokens in a reply of this style, or None until one has ended.

        The tokens of unfinished replies count too, because the short replies end first.
        """
        cells = [cell for cell in self._sequences if cell.method.style == style]
        ended = sum(self._ended[cell] for cell in cells)
        return sum(self._tokens[cell] for cell in cells) / ended if ended else None

    def _is_upper_bound(self) -> bool:
        """Whether the estimate gives some unfinished replies their whole token limit."""
        for cell, sequences in self._sequences.items():
            is_decoding = cell.token_limit > 1 and self._ended[cell] < sequences
            if is_decoding and self._mean_length(cell.method.style) is None:
                return True
        return False

    def _report(self, cell: Cell) -> None:
        if self._show is None and monotonic() < self._logged + _SECONDS_A_LINE:
            return
        text = f"{self._label(cell.method.name)}: {self._ended[cell]:,}"
        text += " choices scored" if cell.scored else f" of {self._sequences[cell]:,} replies"
        if self._tokens[cell]:
            text += f", {self._tokens[cell]:,} new tokens"
        left = self.seconds_left()
        if left is not None:
            qualifier = "at most" if self._is_upper_bound() else "about"
            text += f"; {qualifier} {duration(left)} left in all"
        if self._show is None:
            logger.info("%s", text)
            self._logged = monotonic()
        else:
            spent = sum(self._seconds.values())
            self._show(spent / (spent + left) if left else 0, text)

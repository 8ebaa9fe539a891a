"""What a run folder's stored scores show on the held-out items. No model is needed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, Self

from eval.analysis import stats
from eval.analysis.results import Results
from eval.store.entries import TEMPERED, Scores
from eval.store.settings import Settings

Id = str | int
PLAIN = "none"


class ScoreTable:
    """Each schedule's score of each item, which is minus infinity where it overflowed."""

    def __init__(self, entries: Iterable[Scores]) -> None:
        self.scores: defaultdict[str, dict[Id, float]] = defaultdict(dict)
        self.temperature: float | None = None
        self.add(entries)

    def add(self, entries: Iterable[Scores]) -> None:
        for entry in entries:
            scores = (-math.inf if score is None else score for score in entry.scores)
            self.scores[entry.name].update(zip(entry.ids, scores, strict=True))
            self.temperature = entry.temperature or self.temperature

    def lacking(self, name: str, ids: Iterable[Id]) -> tuple[Id, ...]:
        return tuple(id for id in ids if id not in self.scores.get(name, ()))

    def mean(self, name: str, ids: Iterable[Id]) -> float:
        return fmean(self.scores[name][id] for id in ids)


class Gain(NamedTuple):
    mean: float  # over the items
    test: stats.Paired  # over the distinct prompts

    def as_json(self) -> dict[str, Any]:
        return {"gain": self.mean, "interval": self.test.difference[1:], "p": self.test.p}


class Tried(NamedTuple):
    schedule: str
    items: int  # of the search items, on which it was scored
    gain: float


@dataclass(frozen=True)
class SplitScores:
    """A run's scores, on its search items and on those held out."""

    settings: Settings
    table: ScoreTable

    @classmethod
    def read(cls, results: Results) -> Self:
        return cls(results.settings, ScoreTable(results.folder.read(Scores)))

    @property
    def heldout(self) -> list[Id]:
        return [id for group in self.settings["heldout_ids"] for id in group]

    def covers(self, names: Sequence[str]) -> bool:
        """Whether these, the plain model and its tempered form have scored every held-out item."""
        needed = (*names, PLAIN, TEMPERED)
        return not any(self.table.lacking(name, self.heldout) for name in needed)

    def gain(self, name: str, over: str = PLAIN) -> Gain:
        """The held-out gain. Each distinct prompt is one observation, weighted by its items."""
        groups = self.settings["heldout_ids"]
        mean_size = fmean(map(len, groups))
        gains = [
            (self.table.mean(name, ids) - self.table.mean(over, ids)) * len(ids) / mean_size
            for ids in groups
        ]
        total = sum(gains)
        if not math.isfinite(total):
            return Gain(total, stats.Paired(len(gains), stats.Estimate(total), 1.0))
        return Gain(fmean(gains), stats.paired(gains))

    def on_search_items(self, names: Iterable[str]) -> list[Tried]:
        """Each schedule's gain on the search items, ranked by the items it saw and then by gain."""
        plain = self.table.scores[PLAIN]
        tried = []
        ids = [id for id in self.settings["search_ids"] if id in plain]
        for name in names:
            ours = self.table.scores.get(name, {})
            if gains := [ours[id] - plain[id] for id in ids if id in ours]:
                tried.append(Tried(name, len(gains), fmean(gains)))
        return sorted(tried, key=lambda result: (-result.items, -result.gain))

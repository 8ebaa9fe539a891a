"""Scores texts and prompts, chunk by chunk: under one schedule, or many that fork from one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxloop.engine.chunks import Prefill
from jaxloop.engine.device import Device
from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.logprobs import Logprobs, Read, reads_of
from jaxloop.engine.requests import MAX_TOP_LOGPROBS, Likelihood, Output, Text, TokenScore
from jaxloop.engine.scheduler import Scheduler
from jaxloop.model.recurrence import Carry
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import fork_step


class Passes(NamedTuple):
    """The passes after the first that @halt used on one sequence."""

    total: int  # over all its tokens so far
    of_last: int  # on the last of those tokens


class ChunkScorer:
    """Keeps each request's scores until its last chunk. `last` is a chunk's final state."""

    def __init__(self, device: Device, limits: EngineLimits, temperatures: Sequence[float]) -> None:
        self._device, self._limits = device, limits
        self._temperatures = np.asarray(temperatures, np.float32)
        # By a request's id, the scores from each of its chunks: [temperatures, tokens, 1 + top].
        self._scores: defaultdict[int, list[Logprobs]] = defaultdict(list)
        # By replica and page, the extra passes of all tokens up to the page's end. A sequence that
        # starts from a cached page counts on from there.
        self._passes_through: dict[tuple[int, int], int] = {}

    def extra_passes(self, work: Prefill, last: Carry) -> dict[int, Passes]:
        """The extra passes of each sequence in the chunk, by its id."""
        if last.extra_passes is None:
            return defaultdict(lambda: Passes(0, 0))
        in_chunk = self._device.fetch(last.extra_passes)
        page_size = self._limits.page
        passes = {}
        for piece in work.pieces:
            page_before, *full_pages = piece.pages
            before = self._passes_through[piece.replica, page_before] if piece.start else 0
            by_token = in_chunk[piece.replica, piece.indices]
            at_page_ends = before + np.cumsum(by_token)[page_size - 1 :: page_size]
            for page, total in zip(full_pages, at_page_ends.tolist(), strict=False):
                self._passes_through[piece.replica, page] = total
            passes[piece.sequence.id] = Passes(
                total=before + int(by_token.sum()),
                of_last=int(by_token[-1:].sum()),  # a piece may have no tokens
            )
        return passes

    def score(self, work: Prefill, last: Carry, passes: dict[int, Passes]) -> list[Output]:
        """Score the chunk's targets, and return an output for each text that it completes."""
        reads: list[list[Read]] = [[] for _ in range(self._limits.replicas)]
        places = {}  # by a request's id, its replica and its range of that one's reads
        top = 1  # which tells whether a target is the greedy choice
        for sequence, replica, start, indices, _ in work.pieces:
            if text := sequence.text_to_score:
                first = len(reads[replica])
                reads[replica] += reads_of(text, sequence.id, start, indices)
                places[sequence.id] = replica, slice(first, len(reads[replica]))
                top = top if isinstance(sequence.request, Text) else MAX_TOP_LOGPROBS
        if any(reads):
            scores = self._device.score(reads, last, self._temperatures, top)
            for id, place in places.items():
                self._scores[id].append(scores.at(slice(None), *place))

        ended = [piece.sequence for piece in work.pieces if piece.is_last]
        texts = [sequence.id for sequence in ended if isinstance(sequence.request, Text)]
        return [Output(id, [], self._take_likelihood(id, passes[id].total)) for id in texts]

    def take_prompt_scores(self, id: int) -> list[TokenScore]:
        return [score for part in self._scores.pop(id, []) for score in part.at(0).listed()]

    def forget(self, id: int) -> None:
        self._scores.pop(id, None)

    def _take_likelihood(self, id: int, extra_passes: int) -> Likelihood:
        totals, greedy = np.zeros(len(self._temperatures)), True
        for ids, values in self._scores.pop(id, []):
            totals += values[..., 0].sum(axis=1, dtype=np.float64)
            greedy &= np.array_equal(ids[0, :, 0], ids[0, :, 1])
        return Likelihood(totals.astype(np.float32), greedy, extra_passes)


def score_forked(
    device: Device,
    limits: EngineLimits,
    texts: Sequence[Text],
    schedules: Sequence[Schedule],
    temperatures: Sequence[float],
) -> Iterator[tuple[Schedule, list[Output]]]:
    """The outputs of each chunk under each schedule. An output's id is its text's index.

    The chunks are planned once, and run again for each schedule from the step where it parts from
    the plain model. A step reads only pages that the same step has written for an earlier chunk.
    """
    scheduler = Scheduler(limits)
    scorer = ChunkScorer(device, limits, temperatures)
    for text in texts:
        scheduler.add(text)
    chunks: list[Prefill] = []
    while scheduler.has_work:
        work = scheduler.plan()
        assert isinstance(work, Prefill)
        chunks.append(work)
    chunks = [work._replace(capacities=chunks[-1].capacities) for work in chunks]

    plain = Schedule.parse(None, schedules[0]).steps
    alike = defaultdict(list)  # the schedules that can share a program, the earliest fork first
    for schedule in sorted(schedules, key=lambda schedule: fork_step(plain, schedule.steps)):
        options = schedule.contrasted and schedule.contrasted.span.options
        contrast = options and (options.contrast, options.weigh)
        alike[schedule.rule, schedule.hook, schedule.weights, contrast].append(schedule)
    for group in alike.values():
        trunk, *routes = device.routes([plain, *(schedule.steps for schedule in group)], group[0])
        states: list[Carry | None] = [None] * len(chunks)  # the plain model's, at step `reached`
        reached = 0
        for schedule, route in zip(group, routes, strict=True):
            fork = fork_step(plain, schedule.steps)
            if reached < fork:
                for index, work in enumerate(chunks):
                    with device.running("prefill"):
                        states[index] = device.prefill(
                            work, trunk.part(reached, fork), states[index]
                        )
            reached = fork
            for work, state in zip(chunks, states, strict=True):
                with device.running("prefill"):
                    last = device.prefill(work, route.part(fork), state)
                    outputs = scorer.score(work, last, scorer.extra_passes(work, last))
                yield schedule, outputs

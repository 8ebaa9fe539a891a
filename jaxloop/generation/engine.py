"""The scheduler's `Device` in JAX: it turns lists into arrays of few shapes, and runs programs."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxloop.generation import decoding
from jaxloop.generation.batching import in_groups, padded
from jaxloop.generation.pages import PageRead
from jaxloop.generation.prefill import GrowingCache, Prefiller
from jaxloop.generation.prefix_tree import NOWHERE, Chunk
from jaxloop.generation.sampling import Sampler
from jaxloop.generation.scheduler import DecodeBatch, Draw
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.decoder import Model
from jaxloop.model.paged_attention import PageReads, PageTable
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.hosts import to_host
from jaxloop.runtime.limits import PAGE, PAGE_READERS, Limits, geometric
from jaxloop.schedule import Schedule


class Engine:
    """Answers the requests of one call, whose key data for sampling are `seeds`."""

    def __init__(
        self,
        model: Model,
        schedule: Schedule,
        limits: Limits,
        stop_ids: Iterable[int],
        sampler: Sampler,
        seeds: np.ndarray,
        stopwatch: Stopwatch,
    ) -> None:
        self._mesh, self._limits, self._seeds, self._run = model.mesh, limits, seeds, stopwatch.run
        (self._table,) = StepTable.padded([schedule.steps], schedule.rule)
        self._bounds = 0, len(schedule.steps)
        steps = schedule.reply_steps
        (table,) = StepTable.padded([steps], schedule.rule)
        table = replace(table, unrolled=steps if limits.unrolled else None)
        stops = np.array([*stop_ids], np.int32)
        self._params = decoding.DecodeParams(table, np.int32(len(steps)), stops, sampler)
        self._prefiller = Prefiller(model, limits.prefill_slots, stopwatch)
        self._pages = GrowingCache(model, limits.slots, stopwatch, unrolled=limits.unrolled)
        self._shared_reads = 0  # the room for them, which only grows

    def prefill(self, chunk: Chunk, draws: list[list[Draw]]) -> tuple[np.ndarray, np.ndarray]:
        last = self._prefiller.run(chunk, self._table, self._bounds)
        tokens = [np.empty((len(draws), 0), np.int32)]
        for group in in_groups(draws, self._limits.reads, Draw(0, 0, 0)):
            at, requests, numbers = np.moveaxis(group, -1, 0)
            inputs = last.hidden, at, self._seeds[requests], numbers, self._params.sampler
            tokens.append(to_host(self._run(decoding.choose, self._prefiller.weights, *inputs)))
        return np.hstack(tokens), self._prefiller.extra_passes(chunk, last)

    def insert(self, copies: list[np.ndarray], pages: int) -> None:
        for group in in_groups([each.T for each in copies], self._limits.chunk, (0, NOWHERE)):
            caches = self._prefiller.cache.arrays, self._pages.with_capacity(pages * PAGE)
            self._pages.arrays = self._run(decoding.insert, *caches, group, mesh=self._mesh)

    def decode(
        self, batches: list[DecodeBatch], rows: int, pages: int, steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        live = [each.rows for each in batches]
        fields = padded([[row[:4] for row in own] for own in live], rows, (-1, 0, 0, 0))
        requests, numbers, tokens, position_ids = np.moveaxis(fields, -1, 0)
        writes = np.full((len(live), rows, self._limits.steps), NOWHERE, np.int32)
        writes[..., :steps] = padded(
            [[r.writes for r in own] for own in live], rows, [NOWHERE] * steps
        )
        table = PageTable(self._private(batches, pages), self._shared(batches), writes)
        batch = decoding.Rows(
            tokens, position_ids, numbers, self._seeds[requests], requests < 0, table
        )
        inputs = self._params, batch, self._pages.with_capacity(pages * PAGE), np.int32(steps)
        self._pages.arrays, *results = self._run(decoding.decode, self._prefiller.weights, *inputs)
        chosen, extra_passes = to_host(results)
        return chosen, extra_passes

    def _private(self, batches: list[DecodeBatch], pages: int) -> PageReads:
        if self._limits.skips:
            return _as_arrays([each.private for each in batches], geometric(pages, 16, 2), 1)
        in_place = [[_UNUSED] * pages for _ in batches]
        for own, batch in zip(in_place, batches, strict=True):
            for read in batch.private:
                own[read.page] = read
        return _as_arrays(in_place, pages, 1)._replace(pages=None)

    def _shared(self, batches: list[DecodeBatch]) -> PageReads | None:
        """Where attention skips, room for them costs nothing, and saves compiling for more."""
        reads = [each.shared for each in batches]
        if (needed := max(map(len, reads))) > self._shared_reads:
            self._shared_reads = geometric(needed, 1024 if self._limits.skips else 8, 2)
        return _as_arrays(reads, self._shared_reads, PAGE_READERS) if self._shared_reads else None


_UNUSED = PageRead(0, 0, 0, ())


def _as_arrays(reads: list[list[PageRead]], size: int, readers: int) -> PageReads:
    entries = [[(*r[:3], *r.rows, *[-1] * (readers - len(r.rows))) for r in own] for own in reads]
    table = padded(entries, size, (0, 0, 0, *[-1] * readers))
    return PageReads(table[..., 0], table[..., 1], table[..., 2], table[..., 3:])

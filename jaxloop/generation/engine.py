"""The scheduler's `Device` in JAX: it turns lists into arrays of few shapes, and runs programs."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jaxloop.generation import decoding
from jaxloop.generation.batching import in_groups, padded
from jaxloop.generation.pages import PageRead
from jaxloop.generation.prefill import GrowingCache, Prefiller
from jaxloop.generation.prefix_tree import Chunk
from jaxloop.generation.sampling import Sampler
from jaxloop.generation.scheduler import DecodeBatch, Draw, PageUse
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.model.decoder import Model
from jaxloop.model.paged_attention import PageReads, PageTable
from jaxloop.model.step_table import StepTable
from jaxloop.runtime.hosts import to_host
from jaxloop.runtime.limits import NOWHERE, PAGE, PAGE_READERS, Limits, geometric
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
        self._slots = [pool.slots for pool in limits.pools]
        places = {s: (p, at) for p, own in enumerate(self._slots) for at, s in enumerate(own)}
        steps = tuple(
            step._replace(pool=places[step.slot][0], slot=places[step.slot][1])
            for step in schedule.reply_steps
        )
        (table,) = StepTable.padded([steps], schedule.rule)
        table = replace(table, unrolled=steps if limits.unrolled else None)
        stops = np.array([*stop_ids], np.int32)
        self._params = decoding.DecodeParams(table, np.int32(len(steps)), stops, sampler)
        self._prefiller = Prefiller(model, limits.prefill_slots, stopwatch)
        self._caches = [
            GrowingCache(model, len(own), stopwatch, unrolled=limits.unrolled)
            for own in self._slots
        ]
        self._shared_reads = 0  # the room for them, which only grows

    def prefill(self, chunk: Chunk, draws: list[list[Draw]]) -> tuple[np.ndarray, np.ndarray]:
        last = self._prefiller.run(chunk, self._table, self._bounds)
        tokens = [np.empty((len(draws), 0), np.int32)]
        for group in in_groups(draws, self._limits.reads, Draw(0, 0, 0)):
            at, requests, numbers = np.moveaxis(group, -1, 0)
            inputs = last.hidden, at, self._seeds[requests], numbers, self._params.sampler
            tokens.append(to_host(self._run(decoding.choose, self._prefiller.weights, *inputs)))
        return np.hstack(tokens), self._prefiller.extra_passes(chunk, last)

    def insert(self, pool: int, copies: list[np.ndarray], pages: int) -> None:
        cache, slots = self._caches[pool], np.array(self._slots[pool], np.int32)
        for group in in_groups([each.T for each in copies], self._limits.chunk, (0, NOWHERE)):
            both = self._prefiller.cache.arrays, cache.with_capacity(pages * PAGE)
            cache.arrays = self._run(decoding.insert, *both, slots, group, mesh=self._mesh)

    def decode(
        self, batches: list[DecodeBatch], rows: int, pages: list[int], steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        fields = padded([each.rows for each in batches], rows, (-1, 0, 0, 0))
        requests, numbers, tokens, position_ids = np.moveaxis(fields, -1, 0)
        tables, caches = [], []
        for pool, size in enumerate(pages):
            uses = [each.pools[pool] for each in batches]
            writes = np.full((len(uses), rows, self._limits.steps), NOWHERE, np.int32)
            writes[..., :steps] = padded([each.writes for each in uses], rows, [NOWHERE] * steps)
            tables.append(PageTable(self._private(uses, size), self._shared(uses), writes))
            caches.append(self._caches[pool].with_capacity(size * PAGE))
        seeds = self._seeds[requests]
        batch = decoding.Rows(tokens, position_ids, numbers, seeds, requests < 0, tables)
        inputs = self._prefiller.weights, self._params, batch, caches, np.int32(steps)
        caches, *results = self._run(decoding.decode, *inputs)
        for cache, arrays in zip(self._caches, caches, strict=True):
            cache.arrays = arrays
        chosen, extra_passes = to_host(results)
        return chosen, extra_passes

    def _private(self, uses: list[PageUse], pages: int) -> PageReads:
        if self._limits.skips:
            return _as_arrays([each.private for each in uses], geometric(pages, 16, 2), 1)
        in_place = [[_UNUSED] * pages for _ in uses]
        for own, use in zip(in_place, uses, strict=True):
            for read in use.private:
                own[read.page] = read
        return _as_arrays(in_place, pages, 1)._replace(pages=None)

    def _shared(self, uses: list[PageUse]) -> PageReads | None:
        """Where attention skips, room for them costs nothing, and saves compiling for more."""
        reads = [each.shared for each in uses]
        if (needed := max(map(len, reads))) > self._shared_reads:
            self._shared_reads = geometric(needed, 1024 if self._limits.skips else 8, 2)
        return _as_arrays(reads, self._shared_reads, PAGE_READERS) if self._shared_reads else None


_UNUSED = PageRead(0, 0, 0, ())


def _as_arrays(reads: list[list[PageRead]], size: int, readers: int) -> PageReads:
    entries = [[(*r[:3], *r.rows, *[-1] * (readers - len(r.rows))) for r in own] for own in reads]
    table = padded(entries, size, (0, 0, 0, *[-1] * readers))
    return PageReads(table[..., 0], table[..., 1], table[..., 2], table[..., 3:])

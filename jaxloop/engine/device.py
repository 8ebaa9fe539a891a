"""Runs the scheduler's work: it turns lists into arrays of few shapes, and calls programs."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import starmap
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxloop.devices import backend
from jaxloop.devices.memory import release_freed_memory
from jaxloop.devices.sharding import on_mesh, replicated
from jaxloop.engine import decoding, logprobs, prefill, sequences
from jaxloop.engine.block_tables import block_tables
from jaxloop.engine.chunks import Piece, Prefill
from jaxloop.engine.decoding import Cursor, Decoded
from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.logprobs import NO_READ, Logprobs, Read
from jaxloop.engine.requests import OVERFLOW, TokenScore
from jaxloop.engine.sampling import SamplingBatch
from jaxloop.engine.scheduler import Decode
from jaxloop.engine.stages import Route, StagePlanner, Weights
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.model.decoder import Model
from jaxloop.model.delta_rule import Segments
from jaxloop.model.kv_cache import KVCache, cache_shape
from jaxloop.model.paged_attention import BlockTable
from jaxloop.model.recurrence import Carry
from jaxloop.model.segments import SEGMENT_TOKENS
from jaxloop.model.state_pool import StatePool
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import Step
from jaxloop.utils.sizes import geometric, in_groups, padded


class NewTokens(NamedTuple):
    """The tokens that a program chose for one row."""

    ids: list[int]
    extra_passes: list[int]  # that @halt used for each token; empty after a prefill
    scores: list[TokenScore]  # empty unless the request wants them


class _Batch(NamedTuple):
    """What stays the same while a batch decodes. Each array is int32 [replicas, rows, ...]."""

    stop_ids: Any
    sampling: SamplingBatch
    tables: list[BlockTable]  # for each pool
    state_entries: Any  # if the schedule has recurrent steps


def _new_tokens(
    sequence: sequences.Sequence, ids: list[int], passes: list[int], scores: Any, *index: Any
) -> NewTokens:
    """One row's tokens. If its request wants scores, they are at `index` in the batch's."""
    return NewTokens(ids, passes, scores.at(*index).listed() if sequence.asked.scores_reply else [])


@cache
def _jitted(
    function: Callable[..., Any], static: tuple[str, ...], options: tuple[tuple[str, Any], ...]
) -> Any:
    """A stage's program, which updates its caches in place, with these options of XLA's."""
    return jax.jit(
        function,
        static_argnames=static,
        donate_argnames=("latest_kv", "caches"),
        compiler_options=dict(options),
    )


@jax.jit(static_argnames="mesh")
def place(arrays: Any, *, mesh: Mesh | None) -> Any:
    """The host's arrays on all devices. Unlike `jax.device_put`, it needs no word between hosts."""
    return replicated(arrays, mesh)


def signature(function: Any, arguments: Sequence[Any], static: dict[str, Any]) -> Any:
    """What tells one compiled program from another."""
    parts = [x.structure if type(x) is Weights else x for x in arguments]
    leaves, structure = jax.tree.flatten(parts)
    return function, structure, *(getattr(x, "shape", x) for x in leaves), *static.values()


class Device:
    """Holds the weights and the slots of the caches, which are allocated when first needed.

    It walks a route on the host, and dispatches each stage without waiting for the one before,
    except on a mesh of CPU devices.
    """

    def __init__(self, model: Model, limits: EngineLimits, stopwatch: Stopwatch) -> None:
        self._weights = Weights.around_layers(model)
        self._config, self._mesh = model.config, model.mesh
        is_sharded = model.mesh is not None and model.mesh.size > 1
        self._is_cpu_mesh = is_sharded and jax.local_devices()[0].platform == "cpu"
        self._limits, self._stopwatch = limits, stopwatch
        self._dtype = backend.cache_dtype(model.dtype)
        self._kernel = prefill.attention_kernel(model)
        is_plain = all(spec.window is None and spec.softcap is None for spec in self._weights.specs)
        kernel = backend.decoding_kernel(model.dtype, model.config.head_dim, is_plain=is_plain)
        self._has_decoding_kernel = kernel is not None
        self._in_c = Placement.of(model).multiplies_in_c
        options = backend.compiler_options(model.quantize)
        self._prefill = _jitted(prefill.prefill, ("page", "kernel"), options)
        self._decode = _jitted(decoding.decode, (), options)
        self._pool_of = {
            slot: index for index, pool in enumerate(limits.pools) for slot in pool.slots
        }
        self._planner = StagePlanner(model, self._pool_of)
        self._pages: dict[int, KVCache] = {}  # by slot
        self._states: dict[int, StatePool] = {}
        self._compiled: set[Any] = set()  # each program, by its arguments' shapes
        self._latest: Any = None  # the result of the last program that was dispatched

    def routes(self, paths: Sequence[Sequence[Step]], like: Schedule, size: int = 1) -> list[Route]:
        """`StagePlanner.routes`. A prefill takes stages of one step."""
        with on_mesh(self._mesh), backend.c_matmul(self._in_c):
            return self._planner.routes(paths, like, size, self._placed)

    @contextmanager
    def running(self, work: str) -> Iterator[None]:
        """Run one step of an engine on the mesh, and time it until the devices have finished."""
        with on_mesh(self._mesh), backend.c_matmul(self._in_c), self._stopwatch.timing(work):
            yield
            self._wait()

    def fetch(self, arrays: Any) -> Any:
        return self._stopwatch.fetch(arrays)

    def prefill(self, work: Prefill, route: Route, carry: Carry | None = None) -> Carry:
        """Run a chunk along a route, from `carry` or else from its embeddings."""
        self._resize(work.capacities)
        mesh, head_dim = self._mesh, self._config.head_dim
        inputs = prefill.ChunkInputs(work.chunk, work.context, self._segments(work))
        pages = list(work.read_pages), list(work.written_pages), work.sources
        inputs, (reads, writes, sources) = self._placed(inputs), self._placed(pages)
        first: Carry = self._run(prefill.start, self._weights, inputs.chunk.ids, route.options)
        carry = (carry or first)._replace(latest_kv=first.latest_kv)
        run_step = partial(self._run, self._prefill, page=self._limits.page, kernel=self._kernel)
        for stage in route.stages:
            slot = stage.steps[0].slot
            arguments = self._weights, stage.layers, stage.table, inputs, *_apart(carry)
            if stage.steps[0].is_recurrent:
                carry, self._states[slot] = run_step(*arguments, None, self._states[slot])
                continue
            cache, pool = self._pages[slot], self._pool_of[slot]
            cached = self._run(prefill.read_pages, cache, reads[pool], head_dim=head_dim, mesh=mesh)
            carry, new = run_step(*arguments, cached, None)
            self._pages[slot] = self._run(
                prefill.write_pages, cache, new, writes[pool], sources, mesh=mesh
            )
        return carry._replace(latest_kv=None)

    def _segments(self, work: Prefill) -> Segments | None:
        """The chunk's segments as a padded table, or None if no step is recurrent.

        Where padding is skipped, the table has more room than a chunk is likely to need.
        """
        if not work.segments:
            return None
        chunk, skips = self._limits.chunk, self._limits.hardware.skips_padding
        least = 2 * chunk if skips else -(-3 * chunk // (2 * SEGMENT_TOKENS))
        return Segments.of(work.segments, geometric(max(map(len, work.segments)), least, 2))

    def first_tokens(self, pieces: Sequence[Piece], last: Carry) -> list[NewTokens]:
        """The token that follows each of these pieces of the chunk."""
        by_replica: list[list[Piece]] = [[] for _ in range(self._limits.replicas)]
        for piece in pieces:
            by_replica[piece.replica].append(piece)
        size = self._limits.reads  # the pieces of each replica that one call takes
        tokens: dict[int, NewTokens] = {}
        for first in range(0, max(map(len, by_replica)), size):
            groups = [of_replica[first : first + size] for of_replica in by_replica]
            indices = padded([[piece.indices[-1] for piece in group] for group in groups], size, 0)
            sampling = self._sampling(
                [[(piece.sequence, 0) for piece in group] for group in groups], size
            )
            chosen, scores = self.fetch(
                self._run(decoding.choose, self._weights, last.final, indices, sampling)
            )
            for replica, group in enumerate(groups):
                for index, piece in enumerate(group):
                    place = replica, slice(index, index + 1)
                    ids = chosen[place].tolist()
                    tokens[piece.sequence.id] = _new_tokens(piece.sequence, ids, [], scores, *place)
        return [tokens[piece.sequence.id] for piece in pieces]

    def score(
        self, reads: list[list[Read]], last: Carry, temperatures: np.ndarray, top: int
    ) -> Logprobs:
        """`logprobs.score` of each replica's reads, of which there may be any number but 0."""
        score = partial(self._run, logprobs.score, self._weights, last.final, top=top)
        groups = in_groups(reads, self._limits.scored_reads, NO_READ)
        parts = [self.fetch(score(group, temperatures)) for group in groups]
        return Logprobs(*(np.concatenate(arrays, axis=2) for arrays in zip(*parts, strict=True)))

    def decode(self, work: Decode, route: Route) -> list[list[NewTokens]]:
        """The new tokens of each replica's rows: `work.steps` of them, or fewer if all stop.

        A row with a draft has the token that was chosen after its last, and after each guess.
        """
        self._resize(work.capacities)
        cursor, batch = self._placed(self._batch(work))
        ahead = self._limits.hardware.tokens_ahead
        unseen: deque[Decoded] = deque()
        seen: list[Decoded] = []
        while len(seen) < work.steps and (not seen or seen[-1].cursor.tokens_left.any()):
            while len(unseen) <= ahead and len(seen) + len(unseen) < work.steps:
                unseen.append(self._dispatch_token(route, batch, cursor))
                cursor = unseen[-1].cursor
            seen.append(self.fetch(unseen.popleft()))

        by_token = [(token.cursor.tokens, token.extra_passes, token.scores) for token in seen]
        tokens, passes, scores = jax.tree.map(lambda *arrays: np.stack(arrays, axis=2), *by_token)
        passes = np.zeros_like(tokens) if passes is None else passes
        new: list[list[NewTokens]] = [[] for _ in work.rows]
        for replica, rows in enumerate(work.rows):
            first = 0
            for row in rows:
                count = len(work.fed(row))
                # Its tokens are those of its rows in one step, or else of its one row in each step.
                place = (
                    (replica, slice(first, first + count), 0) if work.drafts else (replica, first)
                )
                ids, extra = tokens[place].tolist(), passes[place].tolist()
                new[replica].append(_new_tokens(row, ids, extra, scores, *place))
                first += count
        return new

    def _dispatch_token(self, route: Route, batch: _Batch, cursor: Cursor) -> Decoded:
        """Dispatch the programs that give each row its next token. It waits for none of them."""
        carry = self._run(prefill.start, self._weights, cursor.tokens, route.options)
        for stage in route.stages:
            slots = [step.slot for step in stage.steps]
            by_slot: dict[int, Any] = self._states
            places = batch.state_entries
            if not stage.steps[0].is_recurrent:
                by_slot, places = self._pages, batch.tables[self._pool_of[slots[0]]]
            arguments = self._weights, stage.layers, stage.table, cursor, places, *_apart(carry)
            carry, caches = self._run(self._decode, *arguments, [by_slot[slot] for slot in slots])
            by_slot.update(zip(slots, caches, strict=True))
        last = carry.final, carry.extra_passes
        decoded: Decoded = self._run(
            decoding.advance, self._weights, *last, cursor, batch.sampling, batch.stop_ids
        )
        return decoded

    def _batch(self, work: Decode) -> tuple[Cursor, _Batch]:
        """The rows that are to decode, as padded arrays."""

        # Each row of the program: its sequence, and how many guesses come before its token.
        fed = [[(row, n) for row in rows for n in range(len(work.fed(row)))] for rows in work.rows]

        def column(value: Any, fill: Any = 0) -> np.ndarray:
            return padded([list(starmap(value, rows)) for rows in fed], work.size, fill)

        most_stops = max(len(row.asked.stop_ids) for rows in work.rows for row in rows)
        stops = geometric(most_stops, 4, 4)

        def padded_stop_ids(row: sequences.Sequence, _: int) -> list[int]:
            stop_ids = list(row.asked.stop_ids)
            return stop_ids + [OVERFLOW] * (stops - len(stop_ids))

        cursor = Cursor(
            tokens=column(lambda row, n: work.fed(row)[n]),
            position_ids=column(lambda row, n: row.position + n),
            tokens_left=column(lambda row, n: row.tokens_left - n),
            step=np.int32(0),
        )
        return cursor, _Batch(
            stop_ids=column(padded_stop_ids, [0] * stops),
            sampling=self._sampling(fed, work.size),
            tables=block_tables(work, self._limits, has_kernel=self._has_decoding_kernel),
            state_entries=column(lambda row, _: row.state[0], -1) if self._states else None,
        )

    def _sampling(
        self, rows: list[list[tuple[sequences.Sequence, int]]], size: int
    ) -> SamplingBatch:
        requests = [[(row.asked, len(row.reply) + n) for row, n in replica] for replica in rows]
        return SamplingBatch.of(requests, size, self._config.vocab_size)

    def _resize(self, capacities: list[int]) -> None:
        """Allocate any slot that does not exist yet, and grow any that has too few pages."""
        limits, mesh, hybrid = self._limits, self._mesh, self._config.hybrid
        if limits.has_wide_cache and not self._pages:
            release_freed_memory()
        for slot in range(len(self._states), limits.state_slots):
            sizes = limits.replicas, limits.states.pages
            self._states[slot] = self._run(
                prefill.allocate_states, shape=hybrid, sizes=sizes, mesh=mesh
            )
        for slot, pool in self._pool_of.items():
            pages = capacities[pool]
            if slot not in self._pages:
                shape = cache_shape(self._config, limits.replicas, pages, limits.page)
                self._pages[slot] = self._run(
                    prefill.allocate, shape=shape, dtype=self._dtype, mesh=mesh
                )
            elif self._pages[slot].pages < pages:
                self._pages[slot] = self._run(
                    prefill.grow, self._pages[slot], pages=pages, mesh=mesh
                )
                self._wait()  # so that only one slot is held twice

    def _placed(self, arrays: Any) -> Any:
        """Arrays that many calls take, sent to the devices once."""
        return self._run(place, arrays, mesh=self._mesh)

    def _run(self, function: Any, *arguments: Any, **static: Any) -> Any:
        """Call a jitted function. For new shapes it is compiled first, so as to be timed apart."""
        program = signature(function, arguments, static)
        if program not in self._compiled:
            self._wait()  # or what still runs would be timed as compilation
            self._stopwatch.compile(function, *arguments, **static)
            self._compiled.add(program)
        self._latest = self._stopwatch.run(function, *arguments, **static)
        if self._is_cpu_mesh:
            self._wait()  # or queued programs hold the threads that a collective waits for
        return self._latest

    def _wait(self) -> None:
        jax.block_until_ready(self._latest)


def _apart(carry: Carry) -> tuple[Carry, Any]:
    """The carry without its `latest_kv`, and that. A stage's program donates only the second."""
    return carry._replace(latest_kv=None), carry.latest_kv

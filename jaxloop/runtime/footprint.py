"""The memory plan: what a job needs, from the config alone, and the limits that follow."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.errors import InputError, require_integer
from jaxloop.model.kv_cache import CACHE_AXES, cache_shape
from jaxloop.runtime import backend, hosts
from jaxloop.runtime.limits import LOOKAHEAD, PAGE, Limits, Sliding, bucket_rows, pages_for
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import data_size
from jaxloop.runtime.workload import Workload
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import count_slots

FORKED_CHUNKS = 16  # those whose states a sweep keeps, for its schedules to fork from
_SHARE = 0.8  # a job takes at most this much of the memory that one sequence leaves
_TRAINED_CHUNKS = 4  # the most in a pass with a gradient, whose attention is quadratic


class Need(NamedTuple):
    """Bytes beside the weights. Their sum is a job's peak."""

    cache: int  # the pages of the replies, at their most
    working: int  # the prefill's cache, temporaries, and the old pages while they are copied


@dataclass(frozen=True)
class Footprint:
    """The memory of a job on a model so placed. Rows and bytes are those of one device.

    The temporaries follow what XLA's compilers do, which `benchmarks.memory` compares them with.
    """

    placement: Placement

    def limits(
        self, workload: Workload, batch_size: int | None = None, *, loaded: bool = True
    ) -> Limits:
        """Within the free memory, less the weights unless the model is `loaded`.

        Refuses a workload of which not even one sequence fits.
        """
        batch_size = None if batch_size is None else require_integer("batch_size", batch_size)
        free = self._free_bytes() - (0 if loaded else self.placement.weight_bytes())
        if (limits := self.within(workload, batch_size, free)) is None:
            raise self._too_large(workload, free)
        return limits

    def within(self, workload: Workload, batch_size: int | None, free: int) -> Limits | None:
        """The limits for `free` bytes on each device, or None if one sequence does not fit."""
        if (least := self._least_bytes(workload)) > free:
            return None
        room, limits = least + _SHARE * (free - least), self.unlimited(workload, batch_size)

        def peak(**sizes: Any) -> int:
            return sum(self.need(workload, replace(limits, **sizes)))

        # The chunk and the rows each take at most half of what is spare, and the pages the rest.
        sizes, one = backend.chunk_sizes(), workload.pages
        half = (least + room) / 2
        fitting = [
            n for n in sizes if n <= limits.chunk and peak(chunk=n, rows=1, pages=one) <= half
        ]
        limits = replace(limits, chunk=max(fitting, default=sizes[0]))
        if workload.budget:
            rows = _largest(limits.rows, lambda n: peak(rows=n, pages=one), (half + room) / 2)
            rows = max(1, rows)
            pages = max(one, _largest(limits.pages, lambda n: peak(rows=rows, pages=n), room))
            # With pages for every budget, nothing is preempted, and the prefill needs less room.
            most = workload.most_pages
            whole = _largest(limits.rows, lambda n: peak(rows=n, pages=most(n)), room)
            rows, pages = (whole, most(whole)) if whole > rows else (rows, pages)
            limits = replace(limits, rows=rows, pages=pages)
        if limits.pages < workload.most_pages(limits.rows):  # a preempted reply is prefilled
            limits = replace(limits, longest=workload.prompt + workload.budget)
        return limits

    def default_batch(self, workload: Workload, free: int) -> int:
        """The requests of a large job that start at once, over all devices. 0 if none fits."""
        many = data_size(self.placement.mesh) * backend.most_rows()
        if (limits := self.within(workload._replace(sequences=many), None, free)) is None:
            return 0
        claim = min(workload.pages, pages_for(workload.prompt + LOOKAHEAD))
        held = [
            min(claim, pages_for(pool.window + LOOKAHEAD) + 1) if pool.window else claim
            for pool in limits.pools
        ]
        room = (pool.pages // each for pool, each in zip(limits.pools, held, strict=True) if each)
        return limits.replicas * min([limits.rows, *room])

    def unlimited(self, workload: Workload, batch_size: int | None) -> Limits:
        """The limits if there is memory for every reply to spend its budget."""
        placement, replicas = self.placement, data_size(self.placement.mesh)
        layers, sequences = placement.config.num_layers, -(-workload.sequences // replicas)
        most = backend.most_rows() if batch_size is None else -(-batch_size // replicas)
        rows = min(bucket_rows(sequences), most)

        tokens = (workload.tokens or workload.sequences * workload.prompt) / replicas
        if rows < sequences and workload.budget:  # a quarter of the rows should fill a chunk
            tokens *= max(1, rows / 2) / sequences
        elif rows < sequences and batch_size is not None:
            tokens = min(tokens, rows * workload.prompt)
        sizes = backend.chunk_sizes()
        chunk = next((size for size in sizes if tokens <= 2 * size), sizes[-1])
        slots = backend.cache_slots(workload.prefill_slots, layers)
        limits = Limits(replicas, chunk, workload.prompt, slots, skips=backend.skips())
        if not workload.budget:
            return limits

        unrolled = placement.layout == "separate" and backend.unrolls(
            workload.reply_steps, layers, workload.budget, bool(placement.quantize)
        )
        slots, sliding = len(workload.slot_layers), self._sliding(workload)
        slots = slots if unrolled or sliding else backend.cache_slots(slots, layers)
        if (
            workload.prompt
            <= (placement.config.long_after or 0)
            < workload.prompt + workload.budget
        ):
            limits = replace(limits, longest=workload.prompt + workload.budget)
        pages = workload.most_pages(rows)
        limits = replace(limits, rows=rows, slots=slots, unrolled=unrolled, sliding=sliding)
        return replace(limits, pages=limits.coarse(pages) if limits.skips and pages else pages)

    def need(self, workload: Workload, limits: Limits) -> Need:
        """The peak over a job that comes to use all its pages."""
        longest, chunk = max(workload.prompt, limits.longest), limits.chunk
        if limits.pages < workload.most_pages(limits.rows) and limits.rows > 1:
            longest = workload.prompt + workload.budget
        room = replace(limits, longest=longest).path_capacity
        *shorter_paths, path = sorted({room(longest >> n) for n in range(longest.bit_length())})
        a_token = self._cache_bytes(limits.prefill_slots, 1)
        prefilled = a_token * (chunk + path)
        shorter = a_token * (chunk + shorter_paths[-1]) if shorter_paths else 0  # as it grows
        kept = workload.forked * max(FORKED_CHUNKS * chunk, longest) * self._stream_bytes
        pools = [self._cache_bytes(len(each.slots), each.pages * PAGE) for each in limits.pools]
        stages = [shorter, self._prefill_bytes(chunk, chunk + path), self._head_bytes(limits.reads)]
        if limits.pages:
            at_first = limits.rows * pages_for(workload.prompt + LOOKAHEAD)
            stages += [max(pools) // 2 if 2 * at_first <= limits.pages else 0]
            stages += [self._decoding_bytes(limits)]
        pages = min(limits.pages, workload.most_pages(limits.rows))
        used = replace(limits, pages=pages, slots=len(workload.slot_layers)).pools
        cache = sum(self._cache_bytes(len(each.slots), each.pages * PAGE) for each in used)
        return Need(cache, prefilled + kept + sum(pools) + max(stages) - cache)

    def training_tokens(self, schedule: Schedule, longest: int) -> int:
        """The most tokens that a replica takes in one pass with a gradient."""
        reused = any(step.reuses_kv for step in schedule.steps) * count_slots(schedule.steps)
        dtype = self.placement.dtype
        widened = np.dtype(backend.cache_dtype(dtype, differentiable=True)).itemsize

        experts = (p for p in self.placement.parameters if ".experts." in p.name)
        copied = sum(
            self.placement.held(p.tensor_shape, p.axes) * p.dtype.itemsize for p in experts
        )

        def need(tokens: int) -> int:
            inputs = len(schedule.steps) * tokens * self.placement.config.hidden_size * 4
            cache = self._cache_bytes(reused, tokens) * widened // dtype.itemsize
            return 3 * (self._prefill_bytes(tokens, tokens) + inputs + cache) + copied

        if need(longest) > (free := self._free_bytes()):
            raise InputError(
                f"The gradient of one sequence of {longest:,} tokens needs "
                f"{need(longest) / 1e9:.2f} GB a device, and {free / 1e9:.2f} GB is free. "
                "Shorter prompts, fewer steps or a larger model axis need less."
                + backend.memory_remedy()
            )
        most = longest + _TRAINED_CHUNKS * backend.chunk_sizes()[-1]
        return max(longest, _largest(most, need, _SHARE * free))

    def _sliding(self, workload: Workload) -> Sliding | None:
        """The slots for which a window needs fewer pages than the longest sequence does."""

        def row_pages(window: int) -> int:  # a window, and each shared segment, may part-fill one
            return pages_for(window + LOOKAHEAD) + 1 + workload.segments_a_prompt

        windows = enumerate(map(self.placement.window, workload.slot_layers))
        short = {slot: each for slot, each in windows if each and row_pages(each) < workload.pages}
        if not short:
            return None
        pages = row_pages(window := max(short.values()))
        # A reply that spends its budget needs the first share. A short one needs as many pages in
        # both pools, so the second keeps this pool from becoming very small beside the other.
        share = max(pages / workload.pages, 1 - len(short) / len(workload.slot_layers))
        return Sliding(tuple(short), window, pages, share)

    @property
    def _stream_bytes(self) -> int:
        """Of one token's residual stream, with the copies of it that a pass holds."""
        return 4 * 4 * self.placement.config.hidden_size

    @property
    def _heads(self) -> int:
        config = self.placement.config
        held = self.placement.held((config.num_kv_heads,), ("heads",))
        return held * config.num_heads // config.num_kv_heads

    def _least_bytes(self, workload: Workload) -> int:
        one = self.unlimited(workload._replace(sequences=1), 1)
        least = replace(one, chunk=backend.chunk_sizes()[0], pages=workload.pages)
        return sum(self.need(workload, least))

    def _cache_bytes(self, slots: int, tokens: int) -> int:
        a_token = self.placement.held(cache_shape(self.placement.config, 1, 1, 1), CACHE_AXES)
        return 2 * slots * tokens * a_token * self.placement.dtype.itemsize

    def _layer_bytes(self, tokens: int, attention: int) -> int:
        """The temporaries of a layer, of which attention's are given."""
        placement = self.placement
        wide = placement.held((placement.config.intermediate_size,), ("mlp",))
        mlp = tokens * 2 * backend.working_bytes(placement.dtype) * wide
        mlp = self._experts_bytes(tokens, wide) if placement.config.num_experts else mlp
        return max(mlp, attention) + tokens * self._stream_bytes

    def _experts_bytes(self, tokens: int, wide: int) -> int:
        """Every tile's output, and the weights and temporaries of the tiles that run at once."""
        config, size = self.placement.config, backend.working_bytes(self.placement.dtype)
        an_expert = 3 * wide * config.hidden_size
        stored = an_expert * (1 if self.placement.quantize else self.placement.dtype.itemsize)
        counts = config.experts_per_token or 1, config.num_experts or 1
        tiles = backend.expert_tiles(tokens, *counts, stored)
        running = tiles.at_once * size * (an_expert + 2 * tiles.size * wide)
        return running + 4 * tiles.number * tiles.size * config.hidden_size

    def _prefill_bytes(self, tokens: int, keys: int) -> int:
        q_size, k_size = backend.attention_blocks(tokens, keys)
        return self._layer_bytes(tokens, 6 * self._heads * q_size * k_size) + self._copied_layer()

    def _decoding_bytes(self, limits: Limits) -> int:
        pages = backend.pages_at_once(limits.rows) if limits.skips else limits.pools[0].pages
        attention = 8 * self._heads * pages * PAGE
        attention += 0 if limits.unrolled else self._cache_bytes(1, pages * PAGE)
        layer = self._layer_bytes(limits.rows, attention) + self._copied_layer()
        return layer + self._head_bytes(limits.rows)

    def _head_bytes(self, rows: int) -> int:
        placement, config = self.placement, self.placement.config
        size, widened = placement.dtype.itemsize, backend.working_bytes(placement.dtype)
        logits = 4 * rows * placement.held((config.vocab_size,), ("vocab",))
        table = placement.held((config.vocab_size, config.hidden_size), ("vocab", None))
        if placement.quantize and backend.on_cpu():
            # XLA widens the whole table; for one bfloat16 row, twice and to float32.
            return logits + table * (8 if rows == 1 and size == 2 else size)
        return logits + (widened * table if widened > size else 0)

    def _copied_layer(self) -> int:
        """XLA copies a slice of stacked weights, and may widen them. A TPU reads in place."""
        placement = self.placement
        size = (
            placement.dtype.itemsize if backend.on_cpu() else backend.working_bytes(placement.dtype)
        )
        widens = (placement.quantize and backend.on_cpu()) or size > placement.dtype.itemsize
        if backend.platform() == "tpu" or not (placement.layout == "stacked" or widens):
            return 0
        copied = [p for p in placement.parameters if p.stacked]
        if placement.layout == "separate":
            copied = [p for p in copied if ".experts." not in p.name]
        held = (placement.held(p.tensor_shape, p.axes) for p in copied)
        return size * sum(held)

    def _too_large(self, workload: Workload, free: int) -> InputError:
        def longest(field: str, **rest: Any) -> int:
            def need(size: Any) -> int:
                return self._least_bytes(workload._replace(**{field: size}, **rest))

            return _largest(getattr(workload, field), need, free)

        short = min(workload.budget, ANSWER_TOKENS)
        if budget := longest("budget"):
            remedy = f"A budget of {budget:,} tokens would fit"
        elif prompt := longest("prompt", budget=short):
            remedy = f"A prompt of {prompt:,} tokens would fit"
            remedy += f", with a budget of {short}" if short < workload.budget else ""
        else:
            remedy = "Free some memory, or use bfloat16"
        reply = f" and {workload.budget:,} new ones" if workload.budget else ""
        return InputError(
            f"One sequence of {workload.prompt:,} tokens{reply}, over {workload.steps:,} steps, "
            f"needs {self._least_bytes(workload) / 1e9:.2f} GB a device, and the weights leave "
            f"{max(free, 0) / 1e9:.2f} GB free. {remedy}. "
            f"Fewer steps or a larger model axis need less.{backend.memory_remedy()}"
        )

    def _free_bytes(self) -> int:
        """The least free memory on any of the mesh's hosts, so that all choose the same limits."""
        mesh = self.placement.mesh
        devices = mesh.local_devices if isinstance(mesh, Mesh) else jax.local_devices()[:1]
        free = min(backend.free_memory(device, len(devices)) for device in devices)
        return min(hosts.gather(free)) if hosts.spans(mesh) else free


def _largest(most: int, need: Callable[[int], int], free: float) -> int:
    """The largest size up to `most` whose need fits, or 0."""
    return bisect_right(range(1, most + 1), free, key=need)

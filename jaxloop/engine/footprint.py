"""The memory plan: what a job needs, from the config alone, and the limits that follow."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.devices import backend, hosts
from jaxloop.devices.memory import free_memory, memory_remedy
from jaxloop.devices.sharding import data_size
from jaxloop.engine.byte_counts import ByteCounts
from jaxloop.engine.limits import LOOKAHEAD, MOST_DRAFTED, EngineLimits, Pool, bucket_rows
from jaxloop.engine.workload import Workload
from jaxloop.errors import InputError, require_integer
from jaxloop.placement import Placement
from jaxloop.utils.sizes import geometric

FORKED_CHUNKS = 16  # the chunks whose states a sweep keeps, for its schedules to fork from
SHARE = 0.8  # a job takes at most this much of the memory that one sequence leaves
_WIDE_CACHE = 2**17  # bytes a token, at which zeroing a few thousand takes as long as compiling


class Need(NamedTuple):
    """The bytes that a job needs beside the weights. The two add up to its peak."""

    cache: int  # the pages of the replies, at their most
    working: int  # spare pages, temporaries, and the old pages while they are copied


class Footprint:
    """The memory of a job on a model so placed. Rows and bytes are those of one device."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.bytes = placement, ByteCounts(placement)

    def limits(
        self,
        workload: Workload,
        batch_size: int | None = None,
        *,
        loaded: bool = True,
    ) -> EngineLimits:
        """The limits for a workload, within the free memory.

        Unless the model is `loaded`, room is left for its weights. It raises `InputError` if not
        even one sequence fits.
        """
        batch_size = None if batch_size is None else require_integer("batch_size", batch_size)
        free = self.free_bytes() - (0 if loaded else self.placement.weight_bytes())
        limits = self.within(workload, batch_size, free)
        if limits is None:
            raise self._too_large(workload, free)
        if batch_size is None or not workload.token_limit:
            return limits
        return replace(limits, batch=-(-batch_size // limits.replicas))

    def within(self, workload: Workload, batch_size: int | None, free: int) -> EngineLimits | None:
        """The limits for `free` bytes on each device, or None if one sequence does not fit."""
        least = self._least_bytes(workload)
        if least > free:
            return None
        room = least + SHARE * (free - least)
        most = self.unlimited(workload, batch_size)
        sequence_pages = most.pages_for(workload.longest)

        def peak(chunk: int, rows: int, pages: int) -> int:
            return sum(self.need(workload, self._sized(workload, chunk, rows, pages)))

        # The chunk and the rows each take at most half of what is spare, and the pages the rest.
        chunk_room = (least + room) / 2
        rows_room = (chunk_room + room) / 2
        sizes = self._chunk_sizes(workload)
        allowed = (size for size in sizes if size <= most.chunk)
        fitting = (size for size in allowed if peak(size, 1, sequence_pages) <= chunk_room)
        chunk = max(fitting, default=sizes[0])
        rows = largest_fitting(most.rows, lambda n: peak(chunk, n, sequence_pages), rows_room) or 1
        pages = self._most_pages(workload, most)
        if peak(chunk, rows, pages) > room:
            pages = largest_fitting(pages, lambda n: peak(chunk, rows, n), room)
            pages = max(sequence_pages, _rounded_down(pages))
        return self._sized(workload, chunk, rows, pages)

    def default_batch(self, workload: Workload, free: int) -> int:
        """The requests of a large job that start at once, over all devices. 0 if none fits."""
        many = data_size(self.placement.mesh) * backend.hardware().most_rows
        limits = self.within(workload._replace(sequences=many), None, free)
        if limits is None:
            return 0
        if not workload.decodes:
            return many
        soon = min(workload.longest, workload.prompt + LOOKAHEAD)
        pools = (pool for pool in limits.pools if not pool.prompt_only)
        room = (pool.pages // limits.pages_for(min(soon, pool.window or soon)) for pool in pools)
        return limits.replicas * min([limits.rows, *room])

    def unlimited(self, workload: Workload, batch_size: int | None) -> EngineLimits:
        """The limits if there is memory for every reply to reach its token limit."""
        replicas = data_size(self.placement.mesh)
        sequences = -(-workload.sequences // replicas)
        most = backend.hardware().most_rows if batch_size is None else -(-batch_size // replicas)
        rows = min(bucket_rows(sequences), most)

        tokens = (workload.tokens or workload.sequences * workload.prompt) / replicas
        if rows < sequences and workload.token_limit:  # a quarter of the rows should fill a chunk
            tokens *= max(1, rows / 2) / sequences
        elif rows < sequences and batch_size is not None:
            tokens = min(tokens, rows * workload.prompt)
        if workload.is_open:
            tokens = workload.prompt
        sizes = self._chunk_sizes(workload)
        chunk = next((size for size in sizes if tokens <= 2 * size), sizes[-1])
        pages = self._most_pages(workload, self._sized(workload, chunk, rows, 0))
        return self._sized(workload, chunk, rows, pages)

    def need(self, workload: Workload, limits: EngineLimits) -> Need:
        """The peak over a job that comes to use all its pages."""
        chunk, page = limits.chunk, limits.page
        most_pages = limits.pools[0].pages
        pools = [self.bytes.cache(len(pool.slots), pool.pages * page) for pool in limits.pools]

        # Under @cache=first, each layer's latest keys and values go from step to step.
        reused = self.placement.config.num_layers if workload.reuses_kv else 0

        # The temporaries of each kind of program. Only one runs at a time.
        keys = chunk + page * limits.context_pages(limits.pages_for(workload.prompt))
        prefill = self.bytes.prefill(chunk, keys) + self.bytes.cache(2, keys)
        reads = limits.scored_reads if workload.is_open else limits.reads
        stages = [
            prefill + self.bytes.cache(reused, chunk),
            self.bytes.head(reads * workload.readouts),
        ]
        if limits.pool_size(limits.first_pages, 0, most_pages) < most_pages:
            stages.append(self.bytes.cache(1, most_pages * page))  # a slot is copied as it grows
        if workload.decodes:
            stages.append(self.bytes.decoding(limits) + self.bytes.cache(reused, limits.most_rows))
            stages.append(self.bytes.head(limits.most_rows * workload.readouts))

        sequence_states = limits.state_slots * self.bytes.state
        peak = sum(pools) + (limits.states.pages + 1) * sequence_states + max(stages)
        if workload.forked:  # the plain model's states are kept
            peak += max(FORKED_CHUNKS * chunk, workload.prompt) * self.bytes.stream

        # The part of the peak that the replies themselves hold.
        cache = limits.rows * sequence_states
        reply_pages = limits.rows * limits.pages_for(workload.longest)
        for pool in limits.pools:
            if not pool.prompt_only:
                slots = min(len(pool.slots), len(workload.slot_layers))
                cache += self.bytes.cache(slots, min(pool.pages, reply_pages) * page)
        return Need(cache, working=peak - cache)

    def _chunk_sizes(self, workload: Workload) -> list[int]:
        """The sizes to choose from. A prompt that attends both ways must fit one chunk."""
        least = workload.prompt if self.placement.config.is_prefix_lm else 0
        sizes = backend.hardware().chunk_sizes
        return [size for size in sizes if size >= least] or [geometric(least, sizes[-1], 2)]

    def _most_pages(self, workload: Workload, limits: EngineLimits) -> int:
        """The number of pages with which no request waits or is preempted."""
        sequence_pages = limits.pages_for(workload.longest)
        if workload.decodes:
            pages = limits.rows * sequence_pages
        else:
            pages = sequence_pages + limits.written_pages
        if limits.hardware.skips_padding:
            return limits.coarse(pages)
        return geometric(pages, 1, 2) if limits.is_brief else pages

    def _sized(self, workload: Workload, chunk: int, rows: int, pages: int) -> EngineLimits:
        """The limits with these sizes. `pages` are those of the pool that keeps every token."""
        placement, hardware = self.placement, backend.hardware()
        rows = rows if workload.decodes else 0
        limits = EngineLimits(
            replicas=data_size(placement.mesh),
            page=hardware.page_size,
            chunk=chunk,
            longest=workload.longest,
            pools=(),
            rows=rows,
            state_slots=workload.state_slots,
            steps=hardware.decoding_steps,
            hardware=hardware,
            has_wide_cache=self.bytes.cache(placement.config.num_layers, 1) > _WIDE_CACHE,
            is_prefix_lm=placement.config.is_prefix_lm,
            is_brief=workload.is_short and not hardware.compiles_quickly,
        )
        own_tokens = workload.tokens // workload.sequences if workload.tokens else workload.prompt
        row_pages = limits.pages_for(own_tokens + min(workload.token_limit, LOOKAHEAD)) + 1
        first_pages = rows * row_pages
        if not workload.is_open:  # the longest prompt is sure to come
            first_pages = limits.pages_for(workload.prompt) + max(first_pages, limits.written_pages)
        if limits.has_wide_cache and workload.tokens:  # a small job never fills that many
            reply_pages = limits.pages_for(min(workload.token_limit, LOOKAHEAD)) + 1
            all_pages = limits.pages_for(workload.tokens) + workload.sequences * reply_pages
            first_pages = min(first_pages, all_pages)
        pools = _pools_for(workload, limits, pages, placement)
        return self._drafting(workload, replace(limits, pools=pools, first_pages=first_pages))

    def _drafting(self, workload: Workload, limits: EngineLimits) -> EngineLimits:
        """The limits with those of drafts. A recurrent state cannot take a wrong guess back.

        By default there are none for short replies, which could not repay a compilation, or with
        experts, of which more rows would read more.
        """
        draft = workload.draft
        if draft is None:
            gains_little = workload.is_short or self.placement.config.num_experts
            draft = 0 if gains_little else limits.hardware.most_drafted
        if not draft or not workload.decodes or workload.state_slots:
            return limits
        layer_bytes, weights = self.bytes.layer_weights
        return replace(
            limits,
            draft=min(draft, MOST_DRAFTED),
            free_rows=limits.hardware.free_rows_for(layer_bytes / weights),
            layer_in_tokens=max(1, layer_bytes // self.bytes.cache(1, 1)),
            isolates_requests=workload.is_open,
        )

    def _least_bytes(self, workload: Workload) -> int:
        """The peak with the smallest chunk, one row, and the pages of one sequence."""
        pages = -(-workload.longest // backend.hardware().page_size)
        least = self._sized(workload, self._chunk_sizes(workload)[0], 1, pages)
        return sum(self.need(workload, least))

    def _too_large(self, workload: Workload, free: int) -> InputError:
        """The error for a sequence that does not fit. It names sizes that would."""

        def longest(field: str, **rest: Any) -> int:
            def need(size: Any) -> int:
                return self._least_bytes(workload._replace(**{field: size}, **rest))

            return largest_fitting(getattr(workload, field), need, free)

        short = min(workload.token_limit, ANSWER_TOKENS)
        if workload.is_open:
            return InputError(
                f"A prompt and reply of {workload.longest + 1:,} tokens do not fit, over "
                f"{workload.steps:,} steps. The {max(free, 0) / 1e9:.2f} GB a device that is "
                f"free for them holds {longest('prompt'):,}.{memory_remedy()}"
            )
        if token_limit := longest("token_limit"):
            remedy = f"A limit of {token_limit:,} tokens would fit"
        elif prompt := longest("prompt", token_limit=short):
            remedy = f"A prompt of {prompt:,} tokens would fit"
            remedy += f", with a token limit of {short}" if short < workload.token_limit else ""
        else:
            remedy = "Free some memory, or use bfloat16"
        reply = f" and {workload.token_limit:,} new ones" if workload.token_limit else ""
        return InputError(
            f"One sequence of {workload.prompt:,} tokens{reply}, over {workload.steps:,} steps, "
            f"needs {self._least_bytes(workload) / 1e9:.2f} GB a device, and the weights leave "
            f"{max(free, 0) / 1e9:.2f} GB free. {remedy}. "
            f"Fewer steps or a larger model axis need less.{memory_remedy()}"
        )

    def free_bytes(self) -> int:
        """The least free memory on any of the mesh's hosts, so that all choose the same limits."""
        mesh = self.placement.mesh
        devices = mesh.local_devices if isinstance(mesh, Mesh) else jax.local_devices()[:1]
        free = min(free_memory(device, len(devices)) for device in devices)
        return min(hosts.gather(free)) if hosts.spans_hosts(mesh) else free


def _rounded_down(pages: int) -> int:
    """At most a sixteenth fewer, so that a small change in the free memory compiles nothing."""
    unit = 1 << max(0, pages.bit_length() - 5)
    return pages - pages % unit


def largest_fitting(most: int, need: Callable[[int], int], free: float) -> int:
    """The largest size up to `most` whose need fits, or 0."""
    return bisect_right(range(1, most + 1), free, key=need)


def _pools_for(
    workload: Workload, limits: EngineLimits, pages: int, placement: Placement
) -> tuple[Pool, ...]:
    """Up to three pools: for the slots that keep every token, for windows, and for prompts only.

    The first has `pages` pages. A job that does not decode has no other.
    """
    if not workload.decodes:
        return (Pool(tuple(range(workload.slots)), pages),)

    sequence_pages = limits.pages_for(workload.longest)
    reply_slots = max(1, len(workload.slot_layers))
    windows = {}  # by slot, those that a sequence may grow well past
    for slot, layer in enumerate(workload.slot_layers):
        size = placement.window(layer)
        if size and size + LOOKAHEAD < workload.longest:
            windows[slot] = size

    whole = tuple(slot for slot in range(reply_slots) if slot not in windows)
    pools = [Pool(whole, pages)] if whole else []

    if windows:
        window = max(windows.values())
        row_pages = limits.pages_for(window + limits.steps) + 1
        prefill_pages = limits.pages_for(window + limits.chunk) + 1
        # This pool gets a share of `pages`. A reply that reaches its limit needs the first term. A
        # short one needs as many pages in both pools, so the second term keeps this pool from
        # becoming very small beside the other.
        share = max(row_pages / sequence_pages, 1 - len(windows) / reply_slots)
        for_rows = max(row_pages, min(math.ceil(share * pages), limits.rows * row_pages))
        pools.append(Pool(tuple(windows), min(pages, for_rows + prefill_pages), window))

    if prompt_slots := tuple(range(reply_slots, workload.slots)):
        pools.append(Pool(prompt_slots, sequence_pages + limits.written_pages, prompt_only=True))
    return tuple(pools)

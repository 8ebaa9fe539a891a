"""The memory plan: what a job needs, from the config alone, and the limits that follow."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.devices import backend, hosts
from jaxloop.devices.memory import free_memory, memory_remedy
from jaxloop.devices.sharding import data_size, model_size
from jaxloop.engine.limits import LOOKAHEAD, MOST_DRAFTED, Limits, bucket_rows
from jaxloop.engine.pools import pools_for
from jaxloop.engine.workload import Workload
from jaxloop.errors import InputError, require_integer
from jaxloop.model.kv_cache import CACHE_AXES, cache_shape
from jaxloop.placement import Placement
from jaxloop.schedule import Schedule
from jaxloop.schedule.learned import LAYERS
from jaxloop.utils.sizes import geometric

FORKED_CHUNKS = 16  # the chunks whose states a sweep keeps, for its schedules to fork from
LOSS_ROWS = 256  # the tokens whose logits a pass with a gradient holds at once
_TRAINED_COPIES = 6  # of a trained weight: itself, its best, two gradients and two moments
_SHARE = 0.8  # a job takes at most this much of the memory that one sequence leaves
_WIDE_CACHE = 2**17  # bytes a token, at which zeroing a few thousand takes as long as compiling
_TRAINED_CHUNKS = 4  # the most chunks' worth of tokens in a pass with a gradient


class Need(NamedTuple):
    """The bytes that a job needs beside the weights. The two add up to its peak."""

    cache: int  # the pages of the replies, at their most
    working: int  # spare pages, temporaries, and the old pages while they are copied


@dataclass(frozen=True)
class Footprint:
    """The memory of a job on a model so placed. Rows and bytes are those of one device.

    The temporaries follow what XLA's compilers do, which `benchmarks.memory` compares them with.
    """

    placement: Placement

    def limits(
        self,
        workload: Workload,
        batch_size: int | None = None,
        *,
        loaded: bool = True,
    ) -> Limits:
        """The limits for a workload, within the free memory.

        Unless the model is `loaded`, room is left for its weights. It raises `InputError` if not
        even one sequence fits.
        """
        batch_size = None if batch_size is None else require_integer("batch_size", batch_size)
        free = self.free_bytes() - (0 if loaded else self.placement.weight_bytes())
        limits = self.within(workload, batch_size, free)
        if limits is None:
            raise self._too_large(workload, free)
        if batch_size is None or not workload.budget:
            return limits
        return replace(limits, batch=-(-batch_size // limits.replicas))

    def within(self, workload: Workload, batch_size: int | None, free: int) -> Limits | None:
        """The limits for `free` bytes on each device, or None if one sequence does not fit."""
        least = self._least_bytes(workload)
        if least > free:
            return None
        room = least + _SHARE * (free - least)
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
        rows = max(1, _largest(most.rows, lambda n: peak(chunk, n, sequence_pages), rows_room))
        pages = self._most_pages(workload, most)
        if peak(chunk, rows, pages) > room:
            pages = _largest(pages, lambda n: peak(chunk, rows, n), room)
            pages = max(sequence_pages, _rounded_down(pages))
        return self._sized(workload, chunk, rows, pages)

    def default_batch(self, workload: Workload, free: int) -> int:
        """The requests of a large job that start at once, over all devices. 0 if none fits."""
        many = data_size(self.placement.mesh) * backend.most_rows()
        limits = self.within(workload._replace(sequences=many), None, free)
        if limits is None:
            return 0
        if not workload.decodes:
            return many
        soon = min(workload.longest, workload.prompt + LOOKAHEAD)
        pools = (pool for pool in limits.pools if not pool.prompt_only)
        room = (pool.pages // limits.pages_for(min(soon, pool.window or soon)) for pool in pools)
        return limits.replicas * min([limits.rows, *room])

    def unlimited(self, workload: Workload, batch_size: int | None) -> Limits:
        """The limits if there is memory for every reply to spend its budget."""
        replicas = data_size(self.placement.mesh)
        sequences = -(-workload.sequences // replicas)
        most = backend.most_rows() if batch_size is None else -(-batch_size // replicas)
        rows = min(bucket_rows(sequences), most)

        tokens = (workload.tokens or workload.sequences * workload.prompt) / replicas
        if rows < sequences and workload.budget:  # a quarter of the rows should fill a chunk
            tokens *= max(1, rows / 2) / sequences
        elif rows < sequences and batch_size is not None:
            tokens = min(tokens, rows * workload.prompt)
        if workload.is_open:
            tokens = workload.prompt
        sizes = self._chunk_sizes(workload)
        chunk = next((size for size in sizes if tokens <= 2 * size), sizes[-1])
        pages = self._most_pages(workload, self._sized(workload, chunk, rows, 0))
        return self._sized(workload, chunk, rows, pages)

    def need(self, workload: Workload, limits: Limits) -> Need:
        """The peak over a job that comes to use all its pages."""
        chunk, page = limits.chunk, limits.page
        most_pages = limits.pools[0].pages
        pools = [self._cache_bytes(len(pool.slots), pool.pages * page) for pool in limits.pools]

        # The temporaries of each kind of program. Only one runs at a time.
        keys = chunk + page * limits.context_pages(limits.pages_for(workload.prompt))
        prefill = self._prefill_bytes(chunk, keys) + self._cache_bytes(2, keys)
        reads = limits.scored_reads if workload.is_open else limits.reads
        stages = [
            prefill + self._reused_bytes(workload, chunk),
            self._head_bytes(reads * workload.readouts),
        ]
        if limits.pool_size(limits.first_pages, 0, most_pages) < most_pages:
            stages.append(self._cache_bytes(1, most_pages * page))  # a slot is copied as it grows
        if workload.decodes:
            stages.append(
                self._decoding_bytes(limits) + self._reused_bytes(workload, limits.most_rows)
            )
            stages.append(self._head_bytes(limits.most_rows * workload.readouts))

        sequence_states = limits.state_slots * self._state_bytes
        peak = sum(pools) + (limits.states.pages + 1) * sequence_states + max(stages)
        if workload.forked:  # the plain model's states are kept
            peak += max(FORKED_CHUNKS * chunk, workload.prompt) * self._stream_bytes

        # The part of the peak that the replies themselves hold.
        cache = limits.rows * sequence_states
        reply_pages = limits.rows * limits.pages_for(workload.longest)
        for pool in limits.pools:
            if not pool.prompt_only:
                slots = min(len(pool.slots), len(workload.slot_layers))
                cache += self._cache_bytes(slots, min(pool.pages, reply_pages) * page)
        return Need(cache, working=peak - cache)

    @property
    def _state_bytes(self) -> int:
        """The bytes of one recurrent step's state, for one sequence."""
        if (hybrid := self.placement.config.hybrid) is None:
            return 0
        heads = self.placement.held((hybrid.key_heads,), ("heads",))
        return 4 * hybrid.state_size * heads // hybrid.key_heads

    def _reused_bytes(self, workload: Workload, tokens: int) -> int:
        """The bytes of each layer's latest keys and values of these tokens, under @cache=first."""
        if not workload.reuses_kv:
            return 0
        return self._cache_bytes(self.placement.config.num_layers, tokens)

    def _chunk_sizes(self, workload: Workload) -> list[int]:
        """The sizes to choose from. A prompt that attends both ways must fit one chunk."""
        least = workload.prompt if self.placement.config.is_prefix_lm else 0
        sizes = backend.chunk_sizes()
        return [size for size in sizes if size >= least] or [geometric(least, sizes[-1], 2)]

    def _most_pages(self, workload: Workload, limits: Limits) -> int:
        """The number of pages with which no request waits or is preempted."""
        sequence_pages = limits.pages_for(workload.longest)
        if workload.decodes:
            pages = limits.rows * sequence_pages
        else:
            pages = sequence_pages + limits.written_pages
        if limits.can_skip_masked_blocks:
            return limits.coarse(pages)
        return geometric(pages, 1, 2) if limits.is_brief else pages

    def _sized(self, workload: Workload, chunk: int, rows: int, pages: int) -> Limits:
        """The limits with these sizes. `pages` are those of the pool that keeps every token."""
        placement = self.placement
        rows = rows if workload.decodes else 0
        limits = Limits(
            replicas=data_size(placement.mesh),
            page=backend.page_size(),
            chunk=chunk,
            longest=workload.longest,
            pools=(),
            rows=rows,
            state_slots=workload.state_slots,
            steps=backend.decoding_steps(),
            can_skip_masked_blocks=backend.can_skip_masked_blocks(),
            has_wide_cache=self._cache_bytes(placement.config.num_layers, 1) > _WIDE_CACHE,
            is_prefix_lm=placement.config.is_prefix_lm,
            is_brief=workload.is_short and not backend.on_cpu(),
        )
        own_tokens = workload.tokens // workload.sequences if workload.tokens else workload.prompt
        row_pages = limits.pages_for(own_tokens + min(workload.budget, LOOKAHEAD)) + 1
        first_pages = rows * row_pages
        if not workload.is_open:  # the longest prompt is sure to come
            first_pages = limits.pages_for(workload.prompt) + max(first_pages, limits.written_pages)
        if limits.has_wide_cache and workload.tokens:  # a small job never fills that many
            reply_pages = limits.pages_for(min(workload.budget, LOOKAHEAD)) + 1
            all_pages = limits.pages_for(workload.tokens) + workload.sequences * reply_pages
            first_pages = min(first_pages, all_pages)
        pools = pools_for(workload, limits, pages, placement)
        return self._drafting(workload, replace(limits, pools=pools, first_pages=first_pages))

    def _drafting(self, workload: Workload, limits: Limits) -> Limits:
        """The limits with those of drafts. A recurrent state cannot take a wrong guess back.

        By default there are none for short replies, which could not repay a compilation, or with
        experts, of which more rows would read more.
        """
        draft = workload.draft
        if draft is None:
            gains_little = workload.is_short or self.placement.config.num_experts
            draft = 0 if gains_little else backend.most_drafted()
        if not draft or not workload.decodes or workload.state_slots:
            return limits
        layer_bytes, weights = self._layer_sizes
        return replace(
            limits,
            draft=min(draft, MOST_DRAFTED),
            free_rows=backend.free_rows(layer_bytes / weights),
            layer_in_tokens=max(1, layer_bytes // self._cache_bytes(1, 1)),
            isolates_requests=workload.is_open,
        )

    @cached_property
    def _layer_sizes(self) -> tuple[int, int]:
        """The bytes of one layer on a device, and the number of its matrices' weights there."""
        placement = self.placement
        of_layers = [parameter for parameter in placement.parameters if parameter.stacked]
        matrices = [parameter for parameter in of_layers if parameter.name.endswith(".weight")]
        weights = (placement.held(matrix.tensor_shape, matrix.axes) for matrix in matrices)
        return sum(map(placement.held_bytes, of_layers)), sum(weights)

    def training_bytes(
        self, schedule: Schedule, tokens: int, *, keeps_products: bool = False
    ) -> int:
        """The bytes of one pass with a gradient, over so many tokens.

        Any weights that are trained come with their gradient, Adam's state and their best so far.
        """
        placement, config = self.placement, self.placement.config
        reused = schedule.num_layers if any(step.reuses_kv for step in schedule.steps) else 0
        widened = np.dtype(backend.cache_dtype(placement.dtype, differentiable=True)).itemsize
        cache = self._cache_bytes(reused, tokens) * widened // placement.dtype.itemsize
        inputs = len(schedule.steps) * tokens * config.hidden_size * 4
        experts = sum(
            placement.held_bytes(parameter)
            for parameter in placement.parameters
            if ".experts." in parameter.name
        )
        shards = {LAYERS: model_size(placement.mesh)}
        learned = sum(
            _TRAINED_COPIES * 4 * weights.parameters // shards.get(weights.kind, 1)
            for weights in schedule.weights
        )
        # One step's states: a segment starts at every few tokens of a tree, and keeps two.
        states = 2 * self._state_bytes * -(-tokens // 8)
        forward = self._prefill_bytes(tokens, tokens) + inputs + cache
        products = len(schedule.steps) * tokens * self._product_bytes if keeps_products else 0
        return 3 * (forward + self._head_bytes(LOSS_ROWS)) + experts + learned + states + products

    def training_tokens(self, schedule: Schedule, longest: int, free: int) -> int:
        """The most tokens that a replica takes in one pass with a gradient, in `free` bytes."""
        need = partial(self.training_bytes, schedule)
        if need(longest) > free:
            raise InputError(
                f"The gradient of one sequence of {longest:,} tokens needs "
                f"{need(longest) / 1e9:.2f} GB a device, and {free / 1e9:.2f} GB is free. "
                "Shorter prompts, fewer steps or a larger model axis need less." + memory_remedy()
            )
        most = longest + _TRAINED_CHUNKS * backend.chunk_sizes()[-1]
        return max(longest, _largest(most, need, _SHARE * free))

    def can_keep_products(self, schedule: Schedule, tokens: int, free: int) -> bool:
        """Whether a gradient over so many tokens has the memory to compute no matmul twice."""
        return self.training_bytes(schedule, tokens, keeps_products=True) <= _SHARE * free

    @cached_property
    def _product_bytes(self) -> int:
        """About the bytes of the results of one layer's matrices, for one token."""
        placement = self.placement
        matrices = (array for array in placement.parameters if array.stacked and array.is_matrix)
        outputs = (placement.held(array.tensor_shape[:1], array.axes[:1]) for array in matrices)
        return backend.working_bytes(placement.dtype) * sum(outputs)

    @property
    def _stream_bytes(self) -> int:
        """The bytes of one token's residual stream, with the copies of it that a pass holds."""
        return 4 * 4 * self.placement.config.hidden_size

    @property
    def _heads(self) -> int:
        """The number of query heads on one device."""
        config = self.placement.config
        held = self.placement.held((config.num_kv_heads,), ("heads",))
        return held * config.num_heads // config.num_kv_heads

    def _least_bytes(self, workload: Workload) -> int:
        """The peak with the smallest chunk, one row, and the pages of one sequence."""
        pages = -(-workload.longest // backend.page_size())
        least = self._sized(workload, self._chunk_sizes(workload)[0], 1, pages)
        return sum(self.need(workload, least))

    def _cache_bytes(self, slots: int, tokens: int) -> int:
        a_token = self.placement.held(cache_shape(self.placement.config, 1, 1, 1), CACHE_AXES)
        return 2 * slots * tokens * a_token * self.placement.dtype.itemsize

    def _layer_bytes(self, tokens: int, attention: int) -> int:
        """The bytes of a layer's temporaries, given those of its attention."""
        placement = self.placement
        wide = placement.held((placement.config.intermediate_size,), ("mlp",))
        if placement.config.num_experts:
            mlp = self._experts_bytes(tokens, wide)
        else:
            mlp = tokens * 2 * backend.working_bytes(placement.dtype) * wide
        if shared := placement.config.shared_expert_size:
            mlp += tokens * 2 * 4 * placement.held((shared,), ("mlp",))
        if hybrid := placement.config.hybrid:  # its float32 inputs, with two copies of them
            heads = placement.held((hybrid.key_heads,), ("heads",))
            attention = max(attention, 3 * 4 * tokens * heads * hybrid.channels)
        return max(mlp, attention) + tokens * self._stream_bytes

    def _experts_bytes(self, tokens: int, wide: int) -> int:
        """The outputs of `expert_forms`, and the weights and temporaries of tiles as they run."""
        config = self.placement.config
        size = backend.working_bytes(self.placement.dtype)
        an_expert = 3 * wide * config.hidden_size
        stored = an_expert * (1 if self.placement.quantize else self.placement.dtype.itemsize)
        chosen, experts = config.experts_per_token or 1, config.num_experts or 1
        tiles = backend.expert_tiles(tokens, chosen, experts, stored)
        running = tiles.at_once * size * (an_expert + 2 * tiles.size * wide)
        by_tiles = running + 4 * tiles.number * tiles.size * config.hidden_size
        if backend.can_skip_masked_blocks():
            return by_tiles
        capacity = backend.expert_capacity(tokens, tokens * chosen // experts)
        in_place = experts * capacity * (4 * config.hidden_size + size * wide)
        return in_place if capacity == tokens else max(in_place, by_tiles)

    def _prefill_bytes(self, tokens: int, keys: int) -> int:
        q_size, k_size = backend.attention_blocks(tokens, keys)
        return self._layer_bytes(tokens, 6 * self._heads * q_size * k_size) + self._copied_layer()

    def _decoding_bytes(self, limits: Limits) -> int:
        pages = (
            backend.pages_at_once(limits.rows)
            if limits.can_skip_masked_blocks
            else limits.pools[0].pages
        )
        attention = 8 * self._heads * pages * limits.page * (1 + limits.draft)
        if limits.can_skip_masked_blocks:
            attention += self._cache_bytes(1, pages * limits.page)
        attention = max(
            attention, 2 * self._state_bytes * (1 if limits.can_skip_masked_blocks else limits.rows)
        )
        return self._layer_bytes(limits.most_rows, attention) + self._copied_layer()

    def _head_bytes(self, rows: int) -> int:
        placement, config = self.placement, self.placement.config
        size, widened = placement.dtype.itemsize, backend.working_bytes(placement.dtype)
        logits = 4 * rows * placement.held((config.vocab_size,), ("vocab",))
        table = placement.held((config.vocab_size, config.hidden_size), ("vocab", None))
        if placement.multiplies_in_c:
            return logits
        if placement.quantize and not config.quantization and backend.on_cpu():
            # XLA widens the whole table; for one bfloat16 row, twice and to float32.
            return logits + table * (8 if rows == 1 and size == 2 else size)
        return logits + (widened * table if widened > size else 0)

    def _copied_layer(self) -> int:
        """The bytes of a copy of one layer's weights, or 0 if they are read in place.

        A GPU copies a slice of stacked weights, and XLA may widen any. A TPU reads in place.
        """
        placement = self.placement
        size = (
            placement.dtype.itemsize if backend.on_cpu() else backend.working_bytes(placement.dtype)
        )
        widens = (placement.quantize and backend.on_cpu()) or size > placement.dtype.itemsize
        if backend.platform() == "tpu" or placement.multiplies_in_c:
            return 0
        if not widens and (placement.layout == "separate" or backend.on_cpu()):
            return 0
        copied = [parameter for parameter in placement.parameters if parameter.stacked]
        if placement.layout == "separate":
            copied = [parameter for parameter in copied if ".experts." not in parameter.name]
        held = (placement.held(parameter.tensor_shape, parameter.axes) for parameter in copied)
        return size * sum(held)

    def _too_large(self, workload: Workload, free: int) -> InputError:
        """The error for a sequence that does not fit. It names a budget or a prompt that would."""

        def longest(field: str, **rest: Any) -> int:
            def need(size: Any) -> int:
                return self._least_bytes(workload._replace(**{field: size}, **rest))

            return _largest(getattr(workload, field), need, free)

        short = min(workload.budget, ANSWER_TOKENS)
        if workload.is_open:
            return InputError(
                f"A prompt and reply of {workload.longest + 1:,} tokens do not fit, over "
                f"{workload.steps:,} steps. The {max(free, 0) / 1e9:.2f} GB a device that is "
                f"free for them holds {longest('prompt'):,}.{memory_remedy()}"
            )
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


def _largest(most: int, need: Callable[[int], int], free: float) -> int:
    """The largest size up to `most` whose need fits, or 0."""
    return bisect_right(range(1, most + 1), free, key=need)

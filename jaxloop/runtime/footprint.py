"""The memory plan: what a job needs, from the config alone, and the batch size that follows."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxloop.defaults import ANSWER_TOKENS
from jaxloop.errors import InputError, require_integer
from jaxloop.model.kv_cache import CACHE_AXES, cache_shape
from jaxloop.runtime import backend, hosts
from jaxloop.runtime.buckets import (
    bucket_tokens,
    cache_capacities,
    prefill_rows,
    round_up,
    rows_a_device,
)
from jaxloop.runtime.placement import Placement
from jaxloop.runtime.sharding import data_size
from jaxloop.schedule import Schedule

_SHARE = 0.6  # a default batch takes at most this much of the memory left after one row
_SCORING_CACHES = 3  # at once: the plain model's, from which schedules fork, and two in `advance`


class Workload(NamedTuple):
    """The sizes of one sequence: a reply to generate, or else a continuation to score."""

    steps: int
    prompt: int
    budget: int = 0
    scored: int = 0  # the last tokens of `prompt` that are scored
    trained: bool = False  # with a gradient, for which each step's input is kept
    slots: int | None = None  # of the KV cache; by default one a step to generate, and 0 to score

    @classmethod
    def of(cls, schedule: Schedule, prompt: int, budget: int) -> "Workload":
        return cls(len(schedule.path), prompt, budget, slots=schedule.slots)

    @classmethod
    def to_score(
        cls, schedules: Sequence[Schedule], tokens: int, scored: int, *, trained: bool = False
    ) -> "Workload":
        """Under any of these schedules. Only `@cache=first` keeps keys and values to score."""
        reuses_kv = any(step.reuses_kv for each in schedules for step in each.steps)
        slots = max(each.slots for each in schedules) if reuses_kv else None
        return cls(max(len(each.path) for each in schedules), tokens, 0, scored, trained, slots)


class Need(NamedTuple):
    """Bytes beside the weights. Their sum is a batch's peak."""

    cache: int  # at its largest
    working: int  # temporaries, and the old cache while a larger one is filled


@dataclass(frozen=True)
class Footprint:
    """The memory of a job on a model so placed. Rows and bytes are those of one device.

    The temporaries follow what XLA's compilers do, which `benchmarks.memory` compares them with.
    """

    placement: Placement

    def need(self, workload: Workload, rows: int) -> Need:
        """The peak over a batch's prefill and decoding, if every reply spends its budget."""
        steps, prompt, budget, scored, trained, slots = workload
        width, on_tpu = bucket_tokens(prompt), backend.platform() == "tpu"
        if scored:
            a_pass = self._pass_bytes(rows, width, width, 3 * bucket_tokens(scored))
            inputs = steps * rows * width * self.placement.config.hidden_size * 4
            cache = self._scoring_cache_bytes(slots or 0, rows, width)
            return Need(cache, 3 * (a_pass + inputs) if trained else a_pass)
        slots = slots or steps
        group = prefill_rows(rows, width)
        caches = [self._cache_bytes(slots, round_up(rows, group), width)]
        capacities = cache_capacities(width, budget)
        caches += [self._cache_bytes(slots, rows, capacity) for capacity in capacities]
        stages = [caches[0] + self._pass_bytes(group, width, width)]
        if capacities:
            last = caches[-1] * (2 if on_tpu else 1)  # a TPU copies it, to reorder its axes
            joining = caches[0] // 2 if rows > group and backend.on_cpu() else 0
            stages += [caches[0] + joining + caches[1], caches[-2] + last]
            stages += [last + self._pass_bytes(rows, 1, capacities[-1])]
        return Need(caches[-1], max(stages) - caches[-1])

    def batch_size(
        self, workload: Workload, items: int, given: int | None = None, *, loaded: bool = True
    ) -> int:
        """The user's size, or the one that cuts `items` into the fewest equal batches that fit.

        Unless the model is `loaded`, room is left for its weights. Refuses a workload of which not
        even one sequence fits.
        """
        given = None if given is None else require_integer("batch_size", given)
        free = self._free_bytes() - (0 if loaded else self.placement.weight_bytes())
        if self._peak_bytes(workload, 1) > free:
            raise self._too_large(workload, free)
        if given is not None:
            return given
        data, most = data_size(self.placement.mesh), self.default_batch(workload, free)
        size = math.ceil(items / math.ceil(items / most))
        return data * rows_a_device(size, most, data)

    def default_batch(self, workload: Workload, free: int) -> int:
        """The most sequences, over all devices, with `free` bytes on each. 0 if none fits."""
        one = self._peak_bytes(workload, 1)
        room = one + _SHARE * (free - one)
        rows = _largest(backend.most_rows(), lambda n: self._peak_bytes(workload, n), room)
        return data_size(self.placement.mesh) * rows

    def _scoring_cache_bytes(self, slots: int, rows: int, capacity: int) -> int:
        dtype = self.placement.dtype
        stored = np.dtype(backend.cache_dtype(dtype, differentiable=True))
        widened = self._cache_bytes(slots, rows, capacity) * stored.itemsize // dtype.itemsize
        return _SCORING_CACHES * widened

    def _peak_bytes(self, workload: Workload, rows: int) -> int:
        return sum(self.need(workload, rows))

    def _cache_bytes(self, slots: int, rows: int, capacity: int) -> int:
        shape = cache_shape(self.placement.config, slots, 1, capacity)
        return 2 * rows * self.placement.held(shape, CACHE_AXES) * self.placement.dtype.itemsize

    def _pass_bytes(self, rows: int, time: int, keys: int, logits: int = 1) -> int:
        """The temporaries of a pass over `time` tokens a row, with so many arrays of logits."""
        config, held = self.placement.config, self.placement.held
        product = backend.working_bytes(self.placement.dtype)
        mlp = 2 * product * held((config.intermediate_size,), ("mlp",))
        heads = held((config.num_kv_heads,), ("heads",)) * config.num_heads // config.num_kv_heads
        scores = 6 * heads * backend.keys_at_once(time, keys)
        a_token = max(mlp, scores) + 4 * 4 * config.hidden_size
        a_row = time * a_token + 4 * logits * held((config.vocab_size,), ("vocab",))
        return rows * a_row + self._copied_weights(rows, time)

    def _copied_weights(self, rows: int, time: int) -> int:
        placement, config = self.placement, self.placement.config
        held, size = placement.held, placement.dtype.itemsize
        stacked, quantized = placement.layout == "stacked", placement.quantize is not None
        if backend.platform() == "tpu":
            # It reads slices in place, but may transpose a stack whose rows do not fill its tiles.
            wide = held((config.intermediate_size,), ("mlp",))
            stack = config.num_layers * config.hidden_size * wide * (1 if quantized else size)
            return stack if stacked and time == 1 and wide % 128 else 0
        layer = size * sum(held(p.tensor_shape, p.axes) for p in placement.parameters if p.stacked)
        if not backend.on_cpu():
            return layer if stacked else 0
        table = held((config.vocab_size, config.hidden_size), ("vocab", None))
        if quantized:  # XLA widens the whole table; for one bfloat16 row, twice and to float32
            return layer + table * (8 if rows == 1 and size == 2 else size)
        widened = backend.working_bytes(placement.dtype)
        return stacked * layer + (widened * table if widened > size else 0)

    def _too_large(self, workload: Workload, free: int) -> InputError:
        def longest(field: str, **rest: Any) -> int:
            def need(size: Any) -> int:
                return self._peak_bytes(workload._replace(**{field: size}, **rest), 1)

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
            f"needs {self._peak_bytes(workload, 1) / 1e9:.2f} GB a device, and the weights leave "
            f"{max(free, 0) / 1e9:.2f} GB free. {remedy}. "
            "Fewer steps or a larger model axis need less."
        )

    def _free_bytes(self) -> int:
        """The least free memory on any of the mesh's hosts, so that all choose the same batches."""
        mesh = self.placement.mesh
        devices = mesh.local_devices if isinstance(mesh, Mesh) else jax.local_devices()[:1]
        free = min(backend.free_memory(device, len(devices)) for device in devices)
        return min(hosts.gather(free)) if hosts.spans(mesh) else free


def _largest(most: int, need: Callable[[int], int], free: float) -> int:
    """The largest size up to `most` whose need fits, or 0."""
    return bisect_right(range(1, most + 1), free, key=need)

"""The bytes of a cache and of each kind of program, from the config alone."""

from dataclasses import dataclass
from functools import cached_property

from jaxloop.devices import backend
from jaxloop.engine.limits import EngineLimits
from jaxloop.model.expert_forms import expert_capacity, expert_tiles
from jaxloop.model.kv_cache import CACHE_AXES, cache_shape
from jaxloop.model.paged_attention import pages_at_once
from jaxloop.placement import Placement


@dataclass(frozen=True)
class ByteCounts:
    """The bytes on one device, for a model so placed.

    The temporaries follow what XLA's compilers do, which `benchmarks.memory` compares them with.
    """

    placement: Placement

    @property
    def state(self) -> int:
        """The bytes of one recurrent step's state, for one sequence."""
        if (hybrid := self.placement.config.hybrid) is None:
            return 0
        heads = self.placement.held((hybrid.key_heads,), ("heads",))
        return 4 * hybrid.state_size * heads // hybrid.key_heads

    @property
    def stream(self) -> int:
        """The bytes of one token's residual stream, with the copies of it that a pass holds."""
        return 4 * 4 * self.placement.config.hidden_size

    @property
    def _heads(self) -> int:
        """The number of query heads on one device."""
        config = self.placement.config
        held = self.placement.held((config.num_kv_heads,), ("heads",))
        return held * config.num_heads // config.num_kv_heads

    def cache(self, slots: int, tokens: int) -> int:
        """The bytes of the keys and values of so many tokens, in each of so many slots."""
        a_token = self.placement.held(cache_shape(self.placement.config, 1, 1, 1), CACHE_AXES)
        return 2 * slots * tokens * a_token * self.placement.dtype.itemsize

    @cached_property
    def layer_weights(self) -> tuple[int, int]:
        """The bytes of one layer on a device, and the number of its matrices' weights there."""
        placement = self.placement
        of_layers = [parameter for parameter in placement.parameters if parameter.stacked]
        matrices = [parameter for parameter in of_layers if parameter.name.endswith(".weight")]
        weights = (placement.held(matrix.tensor_shape, matrix.axes) for matrix in matrices)
        return sum(map(placement.held_bytes, of_layers)), sum(weights)

    @cached_property
    def products(self) -> int:
        """About the bytes of the results of one layer's matrices, for one token."""
        placement = self.placement
        matrices = (array for array in placement.parameters if array.stacked and array.is_matrix)
        outputs = (placement.held(array.tensor_shape[:1], array.axes[:1]) for array in matrices)
        return backend.working_bytes(placement.dtype) * sum(outputs)

    def prefill(self, tokens: int, keys: int) -> int:
        q_size, k_size = backend.hardware().attention_blocks(tokens, keys)
        return self._layer(tokens, 6 * self._heads * q_size * k_size) + self._copied_layer()

    def decoding(self, limits: EngineLimits) -> int:
        hardware = limits.hardware
        pages = pages_at_once(limits.rows) if hardware.skips_padding else limits.pools[0].pages
        attention = 8 * self._heads * pages * limits.page * (1 + limits.draft)
        if hardware.skips_padding:  # it copies those pages
            attention += self.cache(1, pages * limits.page)
        states_at_once = 1 if hardware.has_free_branches else limits.rows
        attention = max(attention, 2 * self.state * states_at_once)
        return self._layer(limits.most_rows, attention) + self._copied_layer()

    def head(self, rows: int) -> int:
        placement, config = self.placement, self.placement.config
        size, widened = placement.dtype.itemsize, backend.working_bytes(placement.dtype)
        logits = 4 * rows * placement.held((config.vocab_size,), ("vocab",))
        table = placement.held((config.vocab_size, config.hidden_size), ("vocab", None))
        if placement.multiplies_in_c:
            return logits
        if placement.quantize and not config.quantization and backend.hardware().widens_quantized:
            # XLA widens the whole table; for one bfloat16 row, twice and to float32.
            return logits + table * (8 if rows == 1 and size == 2 else size)
        return logits + (widened * table if widened > size else 0)

    def _layer(self, tokens: int, attention: int) -> int:
        """The bytes of a layer's temporaries, given those of its attention."""
        placement = self.placement
        wide = placement.held((placement.config.intermediate_size,), ("mlp",))
        if placement.config.num_experts:
            mlp = self._experts(tokens, wide)
        else:
            mlp = tokens * 2 * backend.working_bytes(placement.dtype) * wide
        if shared := placement.config.shared_expert_size:
            mlp += tokens * 2 * 4 * placement.held((shared,), ("mlp",))
        if hybrid := placement.config.hybrid:  # its float32 inputs, with two copies of them
            heads = placement.held((hybrid.key_heads,), ("heads",))
            attention = max(attention, 3 * 4 * tokens * heads * hybrid.channels)
        return max(mlp, attention) + tokens * self.stream

    def _experts(self, tokens: int, wide: int) -> int:
        """The outputs of `expert_forms`, and the weights and temporaries of tiles as they run."""
        config = self.placement.config
        size = backend.working_bytes(self.placement.dtype)
        an_expert = 3 * wide * config.hidden_size
        stored = an_expert * (1 if self.placement.quantize else self.placement.dtype.itemsize)
        chosen, experts = config.experts_per_token or 1, config.num_experts or 1
        tiles = expert_tiles(tokens, chosen, experts, stored)
        running = tiles.at_once * size * (an_expert + 2 * tiles.size * wide)
        by_tiles = running + 4 * tiles.number * tiles.size * config.hidden_size
        if not backend.hardware().batches_experts:
            return by_tiles
        capacity = expert_capacity(tokens, tokens * chosen // experts)
        in_place = experts * capacity * (4 * config.hidden_size + size * wide)
        return in_place if capacity == tokens else max(in_place, by_tiles)

    def _copied_layer(self) -> int:
        """The bytes of a copy of one layer's weights, or 0 if they are read in place.

        A GPU copies a slice of stacked weights, and XLA may widen any. A TPU reads in place.
        """
        placement, hardware = self.placement, backend.hardware()
        size = 4 if hardware.is_before_ampere else placement.dtype.itemsize
        unpacks = placement.quantize and hardware.widens_quantized
        widens = unpacks or size > placement.dtype.itemsize
        slices = hardware.copies_slices and placement.layout == "stacked"
        if placement.multiplies_in_c or not (widens or slices):
            return 0
        copied = [parameter for parameter in placement.parameters if parameter.stacked]
        if placement.layout == "separate":
            copied = [parameter for parameter in copied if ".experts." not in parameter.name]
        held = (placement.held(parameter.tensor_shape, parameter.axes) for parameter in copied)
        return size * sum(held)

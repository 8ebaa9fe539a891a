"""The FLOPs and the KV cache that a schedule spends on one sequence."""

import math
from collections.abc import Sequence

from jaxloop.model.decoder import Model
from jaxloop.model.kv_cache import cache_shape
from jaxloop.model.layouts import abstract_layers
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import Step


class Cost:
    """It counts matmuls, with no padding and no shared prefix. The model may be an abstract one."""

    def __init__(self, model: Model) -> None:
        self._config, self._itemsize = model.config, model.dtype.itemsize
        blocks = abstract_layers(model.layers, model.config.num_layers)
        self._flops = [block.flops_per_token() for block in blocks]
        self._kv_flops = [block.kv_flops_per_token() for block in blocks]
        self.head_flops = 2 * model.config.vocab_size * model.config.hidden_size  # for one token

    def flops(self, schedule: Schedule, prompt_tokens: int, new_tokens: int) -> int:
        """Of one reply, with the head only where it is read. `@halt` saves none."""
        reply = range(prompt_tokens, prompt_tokens + new_tokens - 1)  # the last is never fed back
        prefill = self.layer_flops(schedule.steps, range(prompt_tokens))
        decoding = self.layer_flops(schedule.reply_steps, reply)
        return prefill + decoding + new_tokens * self.head_flops

    def layer_flops(self, steps: Sequence[Step], positions: range) -> int:
        """For the tokens at these positions to run these steps, with causal attention."""
        keys_seen = len(positions) * (positions.start + positions.stop + 1) // 2
        attention = 4 * keys_seen * self._config.num_heads * self._config.head_dim
        return len(positions) * self.weight_flops(steps) + len(steps) * attention

    def weight_flops(self, steps: Sequence[Step]) -> int:
        """For one token to run these steps, attention aside."""
        return sum(self._flops[s.layer] - s.reuses_kv * self._kv_flops[s.layer] for s in steps)

    def cache_bytes(self, schedule: Schedule, prompt_tokens: int, new_tokens: int) -> int:
        """The keys and values of one reply at its end, over all devices."""
        shape = cache_shape(self._config, schedule.slots, 1, prompt_tokens + new_tokens - 1)
        return 2 * math.prod(shape) * self._itemsize

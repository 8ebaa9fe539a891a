"""The least time that work could take, from a device's bandwidth and matmul rate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxloop.devices.published import Rates
from jaxloop.model.cost import Cost
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import Step

_QUANTIZED_BYTES = {"int8": 1, "fp8": 1, "int4": 0.5}  # of a weight


@dataclass(frozen=True)
class Bound:
    """The least seconds for work on `data` times `model` devices with these rates.

    It counts matmuls and the bytes of weights and live cache, and nothing else.
    """

    cost: Cost
    rates: Rates
    quantize: str | None = None
    data: int = 1
    model: int = 1

    def of_pass(self, steps: Sequence[Step], rows: int, positions: range) -> float:
        """One pass, in which each of `rows` reads the tokens at these positions."""
        flops = self.cost.layer_flops(steps, positions) + self.cost.head_flops
        cache = self.cost.bytes_seen(steps, positions[-1:])
        return self._seconds(steps, rows * flops, rows * cache, passes=1)

    def of_replies(
        self,
        schedule: Schedule,
        prompts: Mapping[range, int],
        budget: int,
        at_once: float = math.inf,
        room: float = math.inf,
    ) -> float:
        """Replies that each take `budget` tokens, one in each pass.

        Args:
            prompts: The positions of a prompt's tokens, less any that an earlier prompt shares, and
                how many prompts have those.
            at_once: The most replies in a pass.
            room: The most bytes of cache on each device, which also limits a pass.
        """
        cost, steps, fed = self.cost, schedule.reply_steps, budget - 1  # the last is never fed back
        prefill = decoding = cache = 0
        for own, count in prompts.items():
            prefill += count * cost.layer_flops(schedule.steps, own)
            decoding += count * cost.layer_flops(steps, range(own.stop, own.stop + fed))
            cache += count * cost.bytes_seen(steps, range(len(own), len(own) + fed))
        replies = sum(prompts.values())
        seconds = self._seconds(schedule.steps, prefill + replies * cost.head_flops, 0, passes=1)
        passes = max(fed, replies * fed / at_once, cache / (room * self.data * self.model))
        return seconds + self._seconds(
            steps, decoding + replies * fed * cost.head_flops, cache, passes
        )

    def _seconds(self, steps: Sequence[Step], flops: int, cache: int, passes: float) -> float:
        """Passes that each read the weights, and together take these FLOPs and bytes of cache."""
        weights = (self.cost.weight_flops(steps) + self.cost.head_flops) // 2  # two FLOPs for each
        size = _QUANTIZED_BYTES[self.quantize] if self.quantize else self.cost.itemsize
        reading = (passes * weights * size + cache / self.data) / self.rates.bytes_a_second
        return max(flops / self.data / self.rates.flops, reading) / self.model

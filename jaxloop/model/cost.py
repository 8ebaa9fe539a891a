"""The FLOPs and the KV cache that a schedule spends, and the least time that they could take."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxloop.devices.published import Rates
from jaxloop.model.decoder import Model
from jaxloop.model.layouts import abstract_layers, attention_specs
from jaxloop.schedule import Schedule
from jaxloop.schedule.learned import LAYERS
from jaxloop.schedule.steps import Step

_QUANTIZED_BYTES = {"int8": 1, "fp8": 1, "int4": 0.5}  # of a weight


class Cost:
    """Counts the FLOPs and cache bytes of schedules on one model, which may be an abstract one.

    Only matmuls count as FLOPs, and a sequence has no padding and no shared prefix.
    """

    def __init__(self, model: Model) -> None:
        self._config, self.itemsize = model.config, model.dtype.itemsize
        blocks = abstract_layers(model.layers, model.config.num_layers)
        self._flops = [block.flops_per_token() for block in blocks]
        self._kv_flops = [block.kv_flops_per_token() for block in blocks]
        specs = attention_specs(model.layers, model.config.num_layers)
        self._windows = [spec.window or model.config.context_length for spec in specs]
        self._pass_flops = 0 if model.own_loop is None else model.own_loop.flops_per_pass
        self.head_flops = 2 * model.config.vocab_size * model.config.hidden_size  # for one token

    def flops(self, schedule: Schedule, prompt_tokens: int, new_tokens: int) -> int:
        """The FLOPs of one reply, with the head only where it is read. `@halt` saves none."""
        reply = range(prompt_tokens, prompt_tokens + new_tokens - 1)  # the last is never fed back
        prefill = self.layer_flops(schedule.steps, range(prompt_tokens))
        decoding = self.layer_flops(schedule.reply_steps, reply)
        learned = prompt_tokens * _added_flops(schedule, schedule.steps)
        learned += len(reply) * _added_flops(schedule, schedule.reply_steps)
        heads = new_tokens * (2 if schedule.contrasted else 1)
        return prefill + decoding + learned + heads * self.head_flops

    def training_flops(self, schedule: Schedule, first: int) -> int:
        """The FLOPs of the layers' matmuls for one token, with a gradient from step `first` on.

        Nothing that is computed again, to save memory, is counted.
        """
        steps, backward = schedule.steps, schedule.steps[first:]
        whole = [step for step in backward if step.row(LAYERS)]  # whose weights need a gradient
        added = _added_flops(schedule, steps) + 2 * _added_flops(schedule, backward)
        return sum(map(self.weight_flops, (steps, backward, whole))) + added

    def layer_flops(self, steps: Sequence[Step], positions: range) -> int:
        """The FLOPs of these steps for the tokens at these positions, with causal attention."""
        a_key = 4 * self._config.num_heads * self._config.head_dim
        return len(positions) * self.weight_flops(steps) + a_key * self._seen(steps, positions)

    def bytes_seen(self, steps: Sequence[Step], positions: range) -> int:
        """The keys and values that these steps read, to decode the tokens at these positions."""
        a_key = 2 * self._config.num_kv_heads * self._config.head_dim * self.itemsize
        return a_key * self._seen(steps, positions)

    def _seen(self, steps: Sequence[Step], positions: range) -> int:
        windows = Counter(self._windows[step.layer] for step in steps if not step.is_recurrent)
        return sum(count * _keys_seen(positions, window) for window, count in windows.items())

    def weight_flops(self, steps: Sequence[Step]) -> int:
        """The FLOPs of these steps for one token, without attention over the keys."""
        saved = sum(self._kv_flops[step.layer] for step in steps if step.reuses_kv)
        passes = sum(step.starts_pass > 0 for step in steps)
        return sum(self._flops[step.layer] for step in steps) - saved + passes * self._pass_flops

    def cache_bytes(self, schedule: Schedule, prompt_tokens: int, new_tokens: int) -> int:
        """The keys, values and recurrent states of one reply at its end, over all devices."""
        config, steps = self._config, schedule.reply_steps
        caching = (step for step in steps if not (step.reuses_kv or step.is_recurrent))
        windows = (self._windows[step.layer] for step in caching)
        tokens = sum(min(window, prompt_tokens + new_tokens - 1) for window in windows)
        state_bytes = 4 * config.hybrid.state_size if config.hybrid else 0
        states = state_bytes * sum(step.is_recurrent for step in steps)
        return 2 * tokens * config.num_kv_heads * config.head_dim * self.itemsize + states


def _added_flops(schedule: Schedule, steps: Sequence[Step]) -> int:
    """What the schedule's learned weights add to these steps, for one token."""
    return sum(
        weights.flops_per_step * sum(step.row(weights.kind) > 0 for step in steps)
        for weights in schedule.weights
        if weights.kind != LAYERS
    )


def _keys_seen(positions: range, window: int) -> int:
    """The keys that the queries at these positions see, in total."""
    inside = range(positions.start, min(positions.stop, window))  # these see back to the start
    seen_inside = len(inside) * (inside.start + inside.stop + 1) // 2
    return seen_inside + (len(positions) - len(inside)) * window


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
        token_limit: int,
        at_once: float = math.inf,
        room: float = math.inf,
    ) -> float:
        """Replies that each take `token_limit` tokens, one in each pass.

        Args:
            prompts: The positions of a prompt's tokens, less any that an earlier prompt shares, and
                how many prompts have those.
            at_once: The most replies in a pass.
            room: The most bytes of cache on each device, which also limits a pass.
        """
        cost, steps = self.cost, schedule.reply_steps
        fed = token_limit - 1  # the last is never fed back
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

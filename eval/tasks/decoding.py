"""How replies are generated: their token limit, their sampler and where they end."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxloop import Model
from jaxloop.engine.requests import Completion, Sampler
from jaxloop.generation import generate_each


class Reply(NamedTuple):
    text: str
    kept: Completion  # the tokens before the one that stopped it
    cut_off: bool


@dataclass(frozen=True)
class Decoding:
    token_limit: int
    sampler: Sampler
    stop_ids: Sequence[int]
    has_stopped: Callable[[list[int]], bool] | None  # whether tokens contain a stop string
    text: Callable[[list[int]], str]  # decodes tokens, up to any stop string

    def replies(
        self, model: Model, prompts: Sequence[list[int]], **options: Any
    ) -> Iterator[dict[int, Reply]]:
        """Yield replies as they end, by their prompts' indices. `options` go to `generate_each`."""
        for ended in generate_each(
            model,
            prompts,
            max_new_tokens=self.token_limit,
            sampler=self.sampler,
            stop_ids=self.stop_ids,
            until=self.has_stopped,
            **options,
        ):
            yield {index: self._reply(completion) for index, completion in ended.items()}

    def _reply(self, generated: Completion) -> Reply:
        """A completion as a reply, without the few tokens decoded past a stop string."""
        has_stopped = self.has_stopped
        ids = generated.ids
        kept = len(ids)
        if has_stopped and has_stopped(ids):
            # The fewest tokens that contain the stop string.
            needed = bisect_left(range(kept), True, key=lambda size: has_stopped(ids[:size]))
            ids = ids[:needed]
            kept = needed - 1
        return Reply(self.text(ids), generated.cut(kept), cut_off=kept == self.token_limit)

"""The scheduler's state: each request in progress, and the replica whose pages it holds."""

from dataclasses import dataclass, field

import numpy as np

from jaxloop.generation.pages import PagePool
from jaxloop.generation.prefix_tree import Packer, Segment
from jaxloop.runtime.limits import LOOKAHEAD

CLAIMED = LOOKAHEAD + 1  # the tokens yet to be fed in that a request claims pages for


@dataclass(eq=False)
class Request:
    index: int
    prompt: np.ndarray
    segments: tuple[Segment, ...]  # the shared ones, and then its own, as far as it may grow
    reply: list[int] = field(default_factory=list)
    extra_passes: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)

    def needs(self, pool: PagePool, new_tokens: int) -> dict[Segment, int]:
        """The pages to feed in so many more tokens, starting with its last."""
        return pool.needs(self.segments, self.length - 1, self.length - 1 + new_tokens)


@dataclass
class Replica:
    packer: Packer
    pools: list[PagePool]
    unread: dict[int, Request] = field(default_factory=dict)  # admitted, and not yet prefilled
    decoding: list[Request] = field(default_factory=list)  # the oldest first

    @property
    def size(self) -> int:
        return len(self.unread) + len(self.decoding)

    def claims(self, pool: PagePool) -> dict[Segment, int]:
        """The pages that each segment will soon need."""
        requests = (*self.unread.values(), *self.decoding)
        return {s: n for each in requests for s, n in each.needs(pool, CLAIMED).items()}

    def hold(self, request: Request, new_tokens: int) -> None:
        for pool in self.pools:
            pool.hold(request.index, request.needs(pool, new_tokens))

    def release(self, request: Request) -> None:
        for pool in self.pools:
            pool.release(request.index)

    def has_pages_for(self, steps: int) -> bool:
        return all(
            pool.used + sum(pool.lacking(each.needs(pool, steps)) for each in self.decoding)
            <= pool.limit
            for pool in self.pools
        )

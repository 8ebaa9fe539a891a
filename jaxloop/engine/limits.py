"""What an engine may use, and the sizes that its arrays come in. It has no JAX in it.

A *replica* is one index of the mesh's data axis, with a KV cache of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

from jaxloop.devices.hardware import GPU, Hardware
from jaxloop.utils.sizes import geometric, in_half_octaves, round_up

LOOKAHEAD = 128  # the new tokens that there must be room for, before another request is admitted
MOST_DRAFTED = 15  # so that a step needs no more than one new page a row
SNAPSHOTS = 6  # the recurrent states that there is room for, beside those of the rows


def bucket_rows(rows: int) -> int:
    """Round up to 1, 2, 4, 6, 8, 12, 16, 20 and so on.

    The sizes are close together, because a row of padding costs as much as a real one.
    """
    return rows if rows < 2 else round_up(rows, 2 if rows < 8 else 4)


class Pool(NamedTuple):
    """The pages of those slots of the KV cache that need the same tokens."""

    slots: tuple[int, ...]
    pages: int  # the most that it may grow to
    window: int | None = None  # if a sequence needs only so many of its last tokens
    prompt_only: bool = False  # if only a prefill needs them, under @on=prompt


@dataclass(frozen=True)
class EngineLimits:
    """The sizes that an engine works within, for one replica. `Footprint.limits` chooses them."""

    replicas: int
    page: int  # the tokens in a page of the KV cache
    chunk: int  # the tokens that one prefill reads
    longest: int  # the most tokens in a sequence
    pools: tuple[Pool, ...]  # any that is for prompts only comes last
    rows: int = 0  # the most requests that decode at once
    batch: int | None = None  # the user's limit, which holds for replies of one token too
    first_pages: int = 0  # the pages that a pool should hold before it has to grow
    steps: int = 1  # the most decoding steps between two visits to the host
    hardware: Hardware = GPU
    # Whether all replies are too short to repay an accelerator's compiling for closer sizes.
    is_brief: bool = False
    # Whether a token's keys and values are so large that spare pages cost more than compiling.
    has_wide_cache: bool = False
    is_prefix_lm: bool = False  # whether a prompt attends both ways, and so needs one chunk
    draft: int = 0  # the most tokens that a step may guess for one reply
    free_rows: int = 1  # the rows that a decoding step computes in the time that it reads weights
    layer_in_tokens: int = 1  # the cached tokens whose keys and values are as large as a layer
    isolates_requests: bool = False  # whether each request drafts from its own text alone
    state_slots: int = 0  # the steps that keep a recurrent state
    smaller_chunks: tuple[int, ...] = ()  # the sizes that a chunk is cut to, if it has few tokens
    batch_sizes: tuple[int, ...] = ()  # if any are given, the only rows that decoding is padded to
    slots: tuple[tuple[int, ...], ...] = ()  # for several schedules, where each one's slots lie

    @property
    def states(self) -> Pool:
        """The pool of recurrent states, whose "pages" each hold all the states of one sequence."""
        return Pool(tuple(range(self.state_slots)), self.rows + SNAPSHOTS)

    @property
    def most_rows(self) -> int:
        """The most rows of a decoding program, with guesses."""
        return max(self.rows, 2 * self.free_rows) if self.draft else self.rows

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)

    @property
    def scored_reads(self) -> int:
        """How many positions of a chunk the head reads at once, when it scores texts."""
        return min(self.chunk, self.hardware.scored_positions)

    @property
    def reads(self) -> int:
        """How many positions the head reads at once in this engine's usual work.

        An engine that decodes needs few, because a reply needs only its prompt's last token.
        """
        most = self.scored_reads
        return min(most // 4, geometric(self.rows, 4, 4)) if self.rows else most

    @property
    def written_pages(self) -> int:
        """The most pages that one chunk writes.

        It is more than the tokens fill, because sequences that share them each need a last page.
        """
        return max(8, 2 * self.pages_for(self.chunk))

    def context_pages(self, needed: int) -> int:
        """The padded number of cached pages, for a chunk that attends to `needed` of them."""
        tokens, ratio = (2 * self.chunk, 4) if self.hardware.skips_padding else (self.chunk // 4, 2)
        first = self.pages_for(tokens)
        return min(geometric(needed, first, ratio), round_up(self.pages_for(self.longest), first))

    def coarse(self, pages: int) -> int:
        """Round a pool's pages up to a power of two, with at least 256 tokens for each row.

        Jobs with short and with long prompts can then share their programs. A wide cache has
        closer sizes.
        """
        if self.has_wide_cache:
            return in_half_octaves(max(pages, self.pages_for(256)))
        return geometric(max(pages, self.rows * self.pages_for(256)), self.pages_for(1024), 2)

    def pool_size(self, needed: int, current: int, most: int) -> int:
        """The new size in pages of a pool that has `current`, and must hold `needed`.

        The sizes are few, and below `most` they depend on neither the job nor the schedule.
        """
        if needed <= current:
            return current
        if self.hardware.skips_padding:  # so spare pages cost no time
            return min(self.coarse(needed), most)
        if self.is_brief:
            return min(geometric(needed, 8, 2), most)
        size = in_half_octaves(max(needed, 2 * current, 8))
        return size if 4 * size <= 3 * most else most  # or it would soon grow again, by little

    def batch_rows(self, live: int) -> int:
        """The number of rows, with padding, of the smallest decoding program for `live` rows.

        A CPU halves the limit as often as `live` allows. On an accelerator the memory may keep
        most rows empty throughout, so there the sizes are closer: 1, 2, 3, 4, 6, 8, 12 and so on.
        """
        if self.batch_sizes:
            return min(size for size in self.batch_sizes if size >= live)
        if not self.hardware.compiles_quickly:
            return min(self.rows, in_half_octaves(live))
        rows = self.rows
        while rows > 1 and live <= (fewer := bucket_rows(rows // 2)):
            rows = fewer
        return rows

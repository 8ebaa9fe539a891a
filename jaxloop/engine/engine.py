"""`Engine`: add, step and abort. The package's docstring says what one step does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from jaxloop.engine.chunks import Prefill
from jaxloop.engine.device import Device
from jaxloop.engine.drafts import accepted
from jaxloop.engine.limits import EngineLimits
from jaxloop.engine.requests import Output, ReplyRequest, Text
from jaxloop.engine.scheduler import Decode, Scheduler
from jaxloop.engine.scorer import ChunkScorer
from jaxloop.engine.stages import Route
from jaxloop.engine.stopwatch import Stopwatch
from jaxloop.errors import InputError
from jaxloop.model.decoder import Model
from jaxloop.schedule import Schedule
from jaxloop.schedule.steps import Step


class Engine:
    """Serves requests under one schedule, for as long as the model's weights stay the same.

    Requests may be added and aborted between any two steps. Requests that begin alike share their
    pages, and share more if they are added one after another. On several hosts, every process
    must make the same calls.

    Args:
        model: The weights.
        schedule: The order of the layers. Several, with `online_limits`, share the KV cache.
        limits: From `Footprint.limits`.
        stopwatch: It accumulates the seconds spent compiling and running.
        temperatures: The temperatures at which a `Text` is scored.
    """

    def __init__(
        self,
        model: Model,
        schedule: Schedule | Sequence[Schedule],
        limits: EngineLimits,
        stopwatch: Stopwatch | None = None,
        temperatures: Sequence[float] = (1.0,),
    ) -> None:
        self._limits = limits
        self._stopwatch = stopwatch or Stopwatch()
        self._device = Device(model, limits, self._stopwatch)
        self._scheduler = Scheduler(limits, model.config.long_after)
        self._scorer = ChunkScorer(self._device, limits, temperatures)
        self.schedules = [schedule] if isinstance(schedule, Schedule) else schedule
        self._prefill_routes = [
            self._route(index, own.steps, 1) for index, own in enumerate(self.schedules)
        ]

    @cached_property
    def _reply_routes(self) -> list[Route]:
        """Decoding leaves out the steps of @on=prompt."""
        size, numbered = self._limits.hardware.stage_size, enumerate(self.schedules)
        return [self._route(index, own.reply_steps, size) for index, own in numbered]

    def _route(self, schedule: int, steps: Sequence[Step], size: int) -> Route:
        if self._limits.slots:
            slots = self._limits.slots[schedule]
            steps = [s if s.is_recurrent else s._replace(slot=slots[s.slot]) for s in steps]
        return self._device.routes([steps], self.schedules[schedule], size)[0]

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    @property
    def pages_in_use(self) -> int:
        """The number of pages, and of entries for recurrent states, that requests hold."""
        count = 0
        for replica in self._scheduler.replicas:
            count += sum(len(pool.holders) for pool in replica.pools)
            if replica.states is not None:
                count += len(replica.states.holders)
        return count

    def add(self, request: ReplyRequest | Text) -> int:
        """Queue a request, and return its id. Ids count from 0."""
        if isinstance(request, Text):
            length = len(request.tokens)
            decodes = False
        else:
            length = len(request.prompt) + request.token_limit - 1  # the last token is never fed in
            decodes = request.token_limit > 1  # the first token comes from the prefill
        if length > self._limits.longest or (decodes and not self._limits.rows):
            raise InputError(
                f"A sequence of {length:,} tokens is more than this engine was planned for, which "
                f"is {self._limits.longest:,}."
            )
        return self._scheduler.add(request)

    def abort(self, id: int) -> None:
        """Drop a request and free its pages. It gives no further output."""
        self._scheduler.abort(id)
        self._scorer.forget(id)

    def pause(self, client: int) -> None:
        """Free the rows of a client's requests, which go on from where they were after `resume`."""
        self._scheduler.pause(client)

    def resume(self, client: int) -> None:
        self._scheduler.resume(client)

    def step(self) -> list[Output]:
        """Read one chunk of prompts, or decode a few tokens for each row, if there is work."""
        if not self.has_work:
            return []
        work = self._scheduler.plan()
        if isinstance(work, Prefill):
            with self._device.running("prefill"):
                outputs = self._prefill(work)
            prompts_read = len(outputs)
        else:
            with self._device.running("decode"):
                outputs = self._decode(work)
            prompts_read = 0
        new_tokens = sum(len(output.tokens) for output in outputs)
        ended = sum(output.result is not None for output in outputs)
        self._stopwatch.on_step(prompts_read, new_tokens, ended)
        return outputs

    def run(self) -> Iterator[list[Output]]:
        """Step until all requests have ended."""
        while self.has_work:
            yield self.step()

    def _prefill(self, work: Prefill) -> list[Output]:
        """Read a chunk. A text that ends in it gets its score, and a prompt its first token."""
        carry = self._device.prefill(work, self._prefill_routes[work.pieces[0].sequence.schedule])
        passes = self._scorer.extra_passes(work, carry)
        outputs = self._scorer.score(work, carry, passes)

        prompt_ends = [
            piece
            for piece in work.pieces
            if piece.is_last and isinstance(piece.sequence.request, ReplyRequest)
        ]
        first_tokens = self._device.first_tokens(prompt_ends, carry)
        for piece, new in zip(prompt_ends, first_tokens, strict=True):
            sequence = piece.sequence
            # A sequence that has a reply was preempted, and only its last token is not yet counted.
            used = passes[sequence.id].of_last if sequence.reply else passes[sequence.id].total
            output = self._scheduler.extend(piece.replica, sequence, new.ids, [used])
            prompt_scores = self._scorer.take_prompt_scores(output.id)
            outputs.append(output._replace(scores=new.scores, prompt_scores=prompt_scores))
        return outputs

    def _decode(self, work: Decode) -> list[Output]:
        """Choose a few tokens for every row, and add them to the replies."""
        decoded = self._device.decode(work, self._reply_routes[work.schedule])
        outputs = []
        for replica, rows in enumerate(work.rows):
            for row, new in zip(rows, decoded[replica], strict=True):
                length = len(row.reply)
                kept = (
                    accepted(row, work.drafts[row.id], new.ids) if row.id in work.drafts else None
                )
                output = self._scheduler.extend(
                    replica, row, new.ids[:kept], new.extra_passes[:kept]
                )
                outputs.append(output._replace(scores=new.scores[:kept]))
                self._stopwatch.decoded_tokens += len(row.reply) - length
                self._stopwatch.decoding_steps += 1 if work.drafts else len(row.reply) - length
        return outputs

"""One client's request, from its jobs to its response."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from itertools import count, takewhile

import numpy as np

from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.engine.requests import Output, ReplyRequest
from jaxloop.engine.sampling import prompt_keys
from jaxloop.server.bodies import Body, Refusal
from jaxloop.server.choices import ChoiceStream, Delta, joined
from jaxloop.server.prompts import EncodedPrompt
from jaxloop.server.responses import Json, Response, usage
from jaxloop.server.worker import Job, Worker

MAX_UNREAD = 20_000  # the `size` of a stream's unsent deltas, at which its choices are paused
MAX_HELD = 1_000_000  # that of all other clients, past which the one with most is dropped

_clients = count()


class Exchange:
    """Making one submits its jobs. The worker makes its deltas, and the event loop sends them.

    `others` has every open exchange of the server, which this one joins until it is closed.
    """

    def __init__(
        self,
        worker: Worker,
        schedule: int,
        body: Body,
        prompts: Sequence[EncodedPrompt],
        chat: Chat,
        response: Response,
        others: set["Exchange"],
    ) -> None:
        self._worker, self._body, self._response, self._others = worker, body, response, others
        self._client, self._loop = next(_clients), asyncio.get_running_loop()
        self._events: asyncio.Queue[Delta | Refusal] = asyncio.Queue()
        self._kept: list[list[Delta]] = []  # for a whole response, each choice's
        self.held, self._is_paused = 0, False
        self._prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        self._completion_tokens = 0

        arrays = [np.array(prompt.ids, np.int32) for prompt in prompts]
        rows = [array for array in arrays for _ in range(body.n)]
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        stop_ids = chat.stop_ids(worker.config.stop_ids, body.stops)
        if body.ignore_eos:
            stop_ids = [id for id in stop_ids if chat.token(id) in body.stops]
        has_scores = body.num_logprobs is not None
        self._jobs = []
        for index, key in enumerate(prompt_keys(rows, seed).tolist()):
            prompt = prompts[index // body.n]
            request = ReplyRequest(
                prompt=rows[index],
                token_limit=max(1, prompt.token_limit),
                stop_ids=stop_ids,
                sampler=body.sampler,
                key=key,
                scores_reply=has_scores,
                scores_prompt=has_scores and prompt.echo is not None,
                schedule=schedule,
                client=self._client,
            )
            choice = ChoiceStream(index, prompt, chat, body.stops, body.num_logprobs or 0)
            self._jobs.append(Job(request, partial(self._deliver, choice)))
        worker.submit(self._jobs)
        others.add(self)

    def close(self, refusal: Refusal) -> None:
        """Free its rows and deltas. If the client is still waiting, it is told why."""
        if self in self._others:
            self._others.remove(self)
            self._worker.release(self._jobs)
            self._worker.resume(self._client)
            self._kept = []
            while not self._events.empty():
                self._events.get_nowait()
            self._events.put_nowait(refusal)

    async def whole(self) -> Iterator[str]:
        """The JSON of the whole response, once every choice has ended."""
        self._kept = [[] for _ in self._jobs]
        async for delta in self._deltas():
            self._kept[delta.index].append(delta)
        # If it is closed meanwhile, the response breaks off and is no valid JSON.
        choices = (joined(kept[index]) for index in range(len(self._jobs)) if (kept := self._kept))
        return takewhile(lambda _: self._kept, self._response.whole(choices, self._usage))

    async def events(self) -> AsyncIterator[str]:
        """Server-sent events. The status has been sent by now, so an error is an event too."""
        options = self._body.stream_options
        try:
            async for delta in self._deltas():
                if delta.thought or delta.text or delta.scores or delta.finish_reason:
                    chunk = self._response.chunk([delta])
                    if options.include_usage:
                        chunk["usage"] = self._usage if options.continuous_usage_stats else None
                    yield _event(chunk)
                self.held -= delta.size
                if self._is_paused and not self.held:
                    self._is_paused = False
                    self._worker.resume(self._client)
            if options.include_usage:
                yield _event(self._response.chunk([]) | {"usage": self._usage})
        except Refusal as refusal:
            yield _event(refusal.body)
        yield "data: [DONE]\n\n"

    @property
    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        return usage(self._prompt_tokens, self._completion_tokens)

    async def _deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self._jobs)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, Refusal):
                raise event
            unfinished -= event.finish_reason is not None
            self._completion_tokens += event.tokens
            yield event

    def _deliver(self, choice: ChoiceStream, output: Output | Refusal) -> None:
        """On the worker's thread, so that a stop string ends a row even if nobody is reading."""
        try:
            event = output if isinstance(output, Refusal) else choice.add(output)
        except Refusal as refusal:
            event = refusal
        if isinstance(event, Refusal) or event.finish_reason is not None:
            self._worker.cancel(self._jobs[choice.index])
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._receive, event)

    def _receive(self, event: Delta | Refusal) -> None:
        if self not in self._others:
            return
        self._events.put_nowait(event)
        self.held += event.size if isinstance(event, Delta) else 0
        if self._body.stream and self.held > MAX_UNREAD and not self._is_paused:
            self._is_paused = True
            self._worker.pause(self._client)
        if self.held > MAX_UNREAD:
            *others, largest = sorted(self._others, key=lambda exchange: exchange.held)
            if sum(exchange.held for exchange in others) > MAX_HELD:
                message = "The server holds too many unsent replies. Stream, or ask for less."
                largest.close(Refusal(429, message, code="rate_limit_exceeded"))


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"

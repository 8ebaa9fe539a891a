"""The routes, the names of the models, and the checks that every request passes first."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.errors import InputError, quote
from jaxloop.model.inputs import as_token_lists
from jaxloop.schedule import Schedule
from jaxloop.server.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody, Refusal
from jaxloop.server.connections import MAX_CONNECTIONS, Bodies, Connection
from jaxloop.server.exchange import Exchange
from jaxloop.server.listening import Access
from jaxloop.server.prompts import EncodedPrompt, chat_prompt, plain_prompt
from jaxloop.server.responses import ChatResponse, CompletionResponse, Json, Response
from jaxloop.server.worker import Worker

MAX_SCORES = 1_000_000  # the log-probabilities in one response
_HEALTH = "/health"


class Names:
    """A schedule goes by its canonical text and, if it is from a file, as a verdict shows it.

    The checkpoint's name means the plain model only if nothing else is served. Otherwise a client
    that sends it by habit would take the plain model's replies for the loop's.
    """

    def __init__(self, schedules: Sequence[Schedule], checkpoint: str = "") -> None:
        files = Counter(schedule.file for schedule in schedules)
        labels = [
            schedule.file if files[schedule.file] == 1 else f"{schedule.file} x{schedule.passes}"
            for schedule in schedules
        ]
        self.listed = [
            str(label) if schedule.file and labels.count(label) == 1 else str(schedule)
            for schedule, label in zip(schedules, labels, strict=True)
        ]
        self._indices = {name: index for index, name in enumerate(self.listed)}
        self._indices |= {str(schedule): index for index, schedule in enumerate(schedules)}
        self._checkpoint = {checkpoint, PurePath(checkpoint).name} - {""}
        if len(schedules) == 1 and schedules[0].is_plain:
            self._indices |= dict.fromkeys(self._checkpoint, 0)

    def index(self, name: str) -> int:
        if name in self._indices:
            return self._indices[name]
        problem = "does not say which schedule" if name in self._checkpoint else "is not served"
        message = f"The model {quote(name)} {problem}. The models are: {', '.join(self.listed)}."
        raise Refusal(404, message, "model", "model_not_found")


class Server(uvicorn.Server):
    def __init__(self, worker: Worker, tokenizer: Any, access: Access, names: Names) -> None:
        async def guard(request: Request) -> None:
            _check_caller(request, access)

        self.routes = routes = _Routes(worker, tokenizer, names)
        app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
        app.get(_HEALTH)(routes.health)
        app.get("/v1/models")(routes.models)
        app.get("/v1/models/{name:path}")(routes.model)
        app.post("/v1/chat/completions")(routes.chat_completions)
        app.post("/v1/completions")(routes.completions)
        for kind in (Refusal, InputError, HTTPException, ClientDisconnect):
            app.add_exception_handler(kind, _refuse)
        config = uvicorn.Config(
            app,
            http=Connection,
            log_level="warning",
            access_log=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    async def shutdown(self, sockets: Any = None) -> None:
        for exchange in list(self.routes.exchanges):
            exchange.close(Refusal(503, "The server is shutting down."))
        await super().shutdown(sockets)


class _Routes:
    def __init__(self, worker: Worker, tokenizer: Any, names: Names) -> None:
        self.exchanges: set[Exchange] = set()
        self._worker, self._names, self._started = worker, names, int(time.time())
        self._chat = Chat(tokenizer, context=worker.context)
        self._plain = Chat(tokenizer, raw=True, context=worker.context)
        self._bodies = Bodies()
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def health(self) -> PlainTextResponse:
        return PlainTextResponse()

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(name) for name in self._names.listed]}

    async def model(self, name: str) -> Json:
        self._names.index(name)
        return {"id": name, "object": "model", "created": self._started, "owned_by": "jaxloop"}

    async def chat_completions(self, request: Request) -> Any:
        async with self._bodies.read(request) as content:
            body = await run_in_threadpool(ChatBody.read, content)
            self._names.index(body.model)
            prompt = await run_in_threadpool(chat_prompt, self._chat, body)
            content.clear()
        response = ChatResponse(body.model, self._chat, body.num_logprobs is not None)
        return await self._answer(request, body, [self._with_token_limit(prompt, body)], response)

    async def completions(self, request: Request) -> Any:
        async with self._bodies.read(request) as content:
            body = await run_in_threadpool(CompletionBody.read, content)
            prompts = await run_in_threadpool(self._plain_prompts, body)
            content.clear()
        response = CompletionResponse(body.model, self._plain, body.num_logprobs is not None)
        return await self._answer(request, body, prompts, response)

    def _plain_prompts(self, body: CompletionBody) -> list[EncodedPrompt]:
        steps = self._worker.schedules[self._names.index(body.model)].steps
        if len(body.prompts) * body.n > MAX_CHOICES:
            raise Refusal(400, f"The prompts times n are over the limit of {MAX_CHOICES}.", "n")
        if body.echo and body.num_logprobs is not None and any(step.on_prompt for step in steps):
            message = (
                "Under @on=prompt, a score depends on where the reply begins, which an echoed text "
                "does not say. Score with jaxloop lm-eval or jaxloop.score."
            )
            raise Refusal(400, message, "echo")
        prompts = []
        for given in body.prompts:
            if not isinstance(given, str):  # before they are decoded
                self._with_token_limit(EncodedPrompt(given), body)
            prompt = plain_prompt(self._plain, given, echo=body.echo)
            prompts.append(self._with_token_limit(prompt, body))
        return prompts

    def _with_token_limit(self, prompt: EncodedPrompt, body: Body) -> EncodedPrompt:
        """The checked prompt with its token limit: by default, all that the limits leave."""
        context, length, least = self._worker.context, len(prompt.ids), body.token_limit or 1
        if length + least > context:
            message = (
                f"The context holds {context:,} tokens, and this asks for {length:,} in the "
                f"prompt and {least:,} in the reply."
            )
            raise Refusal(400, message, code="context_length_exceeded")
        as_token_lists([prompt.ids], "prompt", self._worker.config)
        most = context - length
        if body.num_logprobs is not None:
            most = min(most, MAX_SCORES // (body.n * (1 + body.num_logprobs)))
        return prompt._replace(token_limit=most if body.token_limit is None else body.token_limit)

    async def _answer(
        self, request: Request, body: Body, prompts: list[EncodedPrompt], response: Response
    ) -> Any:
        _check_scores(body, prompts)
        schedule, chat = self._names.index(body.model), self._chat
        exchange = Exchange(self._worker, schedule, body, prompts, chat, response, self.exchanges)

        async def watch() -> None:
            await request.receive()  # which returns at a disconnection, or after the response
            exchange.close(Refusal(400, "The client has disconnected."))

        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            return StreamingResponse(exchange.events(), media_type="text/event-stream")
        return StreamingResponse(await exchange.whole(), media_type="application/json")


def _check_caller(request: Request, access: Access) -> None:
    headers = request.headers
    if not access.allows_host(headers.get("host", "")):
        raise Refusal(403, "That Host is not this server's. Start it with --allow-host NAME.")
    if "origin" in headers:  # which a browser sends for a web page
        raise Refusal(403, "Web pages may not use this server.")
    if request.scope["path"] != _HEALTH and not access.allows_key(headers.get("authorization", "")):
        raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")


def _check_scores(body: Body, prompts: list[EncodedPrompt]) -> None:
    if body.num_logprobs is None:
        return
    tokens = sum(prompt.token_limit for prompt in prompts)
    tokens += sum(len(prompt.ids) for prompt in prompts if prompt.echo is not None)
    if body.n * tokens * (1 + body.num_logprobs) > MAX_SCORES:
        message = f"That may be over the limit of {MAX_SCORES:,} log-probabilities in a response."
        raise Refusal(400, f"{message} Send fewer prompts, or lower the token limit.", "logprobs")


async def _refuse(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}. The routes are under /v1.")
    refusal = error if isinstance(error, Refusal) else Refusal(400, str(error))
    return JSONResponse(refusal.body, refusal.status)

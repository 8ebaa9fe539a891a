"""What a connection may hold, in time and in bytes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from fastapi import Request
from uvicorn.protocols.http.h11_impl import H11Protocol

from jaxloop.server.bodies import Refusal

MAX_CONNECTIONS = 1024
MAX_BODY_BYTES = 16 * 2**20
PATIENCE = 30.0  # the seconds that a client has to send a request, or to read some of a response
_LAST_WORDS = 0.5  # the seconds that a client has to read that the server is shutting down
_SMALL_BODY_BYTES = 2**18
_LARGE_BODIES = 4  # that are read at once


class Connection(H11Protocol):
    """It is dropped if two checks in a row find it waiting for the client in the same place."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._drains = 0
        self._check(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._drains += 1

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(_LAST_WORDS, self.transport.abort)

    def _check(self, before: Any) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_answering = self.cycle is not None and not self.cycle.response_complete
        place = None if is_answering and not unsent else (self.cycle, unsent, self._drains)
        if place is not None and place == before:
            self.transport.abort()
        else:
            self._next_check = self.loop.call_later(PATIENCE, self._check, place)


class Bodies:
    """Reads requests' bodies. The large ones take turns, and the others never wait for them."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_LARGE_BODIES)

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        """A large body keeps its turn within the block, since parsing it takes memory too."""
        too_large = Refusal(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise too_large
        content, has_turn = bytearray(), False
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(PATIENCE):
                    async for part in request.stream():
                        content += part
                        if len(content) > MAX_BODY_BYTES:
                            raise too_large
                        if len(content) > _SMALL_BODY_BYTES and not has_turn:
                            await stack.enter_async_context(self._turns)
                            has_turn = True
            except TimeoutError:
                content.clear()
                message = f"The body was not read within {PATIENCE:.0f} s. Try again."
                raise Refusal(408, message) from None
            yield content

"""One reply at a time under one schedule, streamed, on an engine that keeps its cache."""

from collections.abc import Generator

import numpy as np

from jaxloop.checkpoint.tokenizer import Chat
from jaxloop.engine.engine import Engine
from jaxloop.engine.requests import Completion, ReplyRequest, Sampler
from jaxloop.engine.sampling import prompt_keys
from jaxloop.generation.overflow import refuse_if_plain
from jaxloop.generation.text import ReplyText
from jaxloop.model.decoder import Model


class Replier:
    """Streams one reply at a time. A prompt that begins as an earlier one did reuses its pages.

    Attributes:
        remark: Why the last reply ended, if the model did not end it.
    """

    def __init__(self, model: Model, engine: Engine, index: int, chat: Chat) -> None:
        """`index` is that of its schedule, among the engine's."""
        self.schedule = engine.schedules[index]
        self.remark = ""
        self._model, self._chat = model, chat
        self._engine, self._index = engine, index

    def reply(
        self, ids: list[int], token_limit: int, sampler: Sampler, seed: int
    ) -> Generator[str, None, None]:
        """Yield a piece of text, which may be empty, for each step of the engine.

        Closing the generator aborts the reply.
        """
        prompt = np.array(ids, np.int32)
        stop_ids = self._chat.stop_ids(self._model.config.stop_ids)
        (key,) = prompt_keys([prompt], seed).tolist()
        request = ReplyRequest(
            prompt, token_limit, stop_ids, None, sampler, key, schedule=self._index
        )
        id = self._engine.add(request)
        text = ReplyText(self._chat)
        self.remark = "interrupted"  # unless the reply gets to its end
        try:
            for outputs in self._engine.run():
                yield text.add([token for output in outputs for token in output.tokens])
        finally:
            self._engine.abort(id)
        yield text.finish()

        completion = outputs[-1].result
        assert isinstance(completion, Completion)
        is_cut_off = len(completion.ids) == token_limit
        self.remark = f"cut off at {token_limit} tokens" if is_cut_off else ""
        if completion.overflowed:
            refuse_if_plain(self._model, self.schedule, ids + completion.ids, "this prompt")
            self.remark = f"overflowed after {len(completion.ids)} tokens"

"""The bodies of OpenAI's requests and errors. A field that is not declared here is refused."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator
from pydantic_core import from_json

from jaxloop.checkpoint.conversation import ASSISTANT, SYSTEM, Message, checked_conversation, turn
from jaxloop.engine.requests import MAX_TOP_LOGPROBS, Sampler
from jaxloop.errors import quote

MAX_CHOICES = 256  # of one request: its prompts times `n`
_COMPLETION_TOKENS = 16  # OpenAI's default

# Fields that cannot change a reply.
_PASSED_OVER = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "include_obfuscation"),
    *("name", "request_id"),  # the first is of a message
}
# Fields that are not supported -> the values with which they ask for nothing.
_NEUTRAL: dict[str, Sequence[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "best_of": [1],
    "suffix": [""],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tools": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "reasoning_effort": ["none"],
    # Of vLLM, SGLang and llama.cpp.
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("min_p", "top_a", "min_tokens", "priority"), (0,)),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("stop_token_ids", "bad_words"), ([],)),
    "top_k": [-1, 0],
}
# Fields that are not supported -> the way round.
_INSTEAD = {
    "reasoning_effort": "chat_template_kwargs.enable_thinking turns thinking on.",
    "min_tokens": "With ignore_eos, a reply runs to its max_tokens.",
    "min_p": "top_p and top_k are supported.",
    "best_of": "Ask for n choices with logprobs, and keep the likeliest.",
    "stop_token_ids": "Give the tokens' texts in stop.",
    "prompt_logprobs": "A completion has them with echo and logprobs.",
    "echo": "A completion can echo its prompt.",
}

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # or a long list would make millions of errors
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_TYPES[503] = _TYPES[500]


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or name in _PASSED_OVER or value in _NEUTRAL.get(name, []):
                continue
            if name not in cls.model_fields:
                message = f"The field {quote(name)} is not supported with this value."
                message = f"{message} {_INSTEAD.get(name, '')}".strip()
                raise Refusal(400, message, name, "unsupported_parameter")
            kept[name] = value
        return kept


class _StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: every chunk has the usage so far


class Body(_Fields):
    """What the two kinds of request share. The defaults are OpenAI's."""

    model: str
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=1)] | None = None  # not OpenAI's, but most servers have it
    seed: int | None = None
    ignore_eos: bool = False  # vLLM's
    stop: Stop | Annotated[Items[Stop], Field(max_length=64)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def read(cls, content: bytearray) -> Self:
        try:
            return cls.model_validate(from_json(content))
        except ValidationError as error:
            problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
            param = str(problem["loc"][0]) if problem["loc"] else None
            raise Refusal(400, f"Bad {param or 'body'}: {problem['msg']}.", param) from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}.") from None

    @property
    def sampler(self) -> Sampler:
        if self.top_p == 0:
            return Sampler()
        return Sampler.of(self.temperature, self.top_k, self.top_p)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def token_limit(self) -> int | None:
        """None for all that the context leaves."""
        raise NotImplementedError

    @property
    def num_logprobs(self) -> int | None:
        """How many of the likeliest tokens go with each log-probability; None for no scores."""
        raise NotImplementedError


class CompletionBody(Body):
    prompt: str | Items[str] | Items[StrictInt] | Items[Items[StrictInt]]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None  # some clients send both
    echo: bool = False
    logprobs: TopLogprobs | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def token_limit(self) -> int:
        given = (n for n in (self.max_tokens, self.max_completion_tokens) if n is not None)
        return min(given, default=_COMPLETION_TOKENS)

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class _Message(_Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[_TextPart]
    reasoning_content: str = ""  # an earlier turn's thought, which chat templates leave out
    type: Literal["text"] = "text"  # lm-evaluation-harness adds this


class _Thinking(_Fields):
    enable_thinking: bool | None = None


class ChatBody(Body, _Thinking):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None  # its older name
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: _Thinking = _Thinking()
    # vLLM's. They may only say what the last message's role already does.
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def thinks(self) -> bool:
        asked = self.chat_template_kwargs.enable_thinking
        return bool(self.enable_thinking if asked is None else asked)

    @property
    def conversation(self) -> tuple[list[Message], str]:
        """The turns up to the user's last, and the start of the reply, which may be empty."""
        turns: list[Message] = []
        for message in self.messages:
            content, role = message.content, SYSTEM if message.role == "developer" else message.role
            text = content if isinstance(content, str) else "".join(part.text for part in content)
            if role == SYSTEM and turns and turns[-1]["role"] == SYSTEM:  # templates take only one
                text = f"{turns.pop()['content']}\n\n{text}"
            turns.append(turn(role, text))
        continues = len(turns) > 1 and turns[-1]["role"] == ASSISTANT
        if (
            self.continue_final_message is (not continues)
            or self.add_generation_prompt is continues
        ):
            problem = (
                "A last message is continued if it is the assistant's, and otherwise answered."
            )
            raise Refusal(400, problem, "continue_final_message")
        if continues and self.messages[-1].reasoning_content:
            raise Refusal(400, "To continue a thought, put it in the content.", "reasoning_content")
        start = turns.pop()["content"] if continues else ""
        return checked_conversation("messages", turns), start

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_completion_tokens, self.max_tokens)), default=None)

    @property
    def num_logprobs(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

"""One frozen description of the architecture, for every model family."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

from jaxloop.errors import InputError, quote, require_integer, require_list
from jaxloop.notation import MAX_STEPS


def as_stop_ids(ids: Iterable[int]) -> tuple[int, ...]:
    listed = require_list("stop_ids", ids)
    return tuple(require_integer("A stop id", each, least=0, most=2**31 - 1) for each in listed)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a decoder. `jaxloop.load` reads it from the checkpoint's own files."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int = 32_768
    rope_theta: float = 1e6
    norm_eps: float = 1e-6
    qkv_bias: bool = True
    output_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                require_integer(name, value, most=MAX_STEPS if name == "num_layers" else None)
            if field.type is float and not (
                isinstance(value, int | float) and 0 < value < math.inf
            ):
                raise InputError(f"{name} must be a positive number, not {quote(value)}.")
            if field.type is bool and not isinstance(value, bool):
                raise InputError(f"{name} must be true or false, not {quote(value)}.")
        object.__setattr__(self, "stop_ids", as_stop_ids(self.stop_ids))
        if self.num_heads % self.num_kv_heads:
            raise InputError(
                f"{self.num_heads} heads cannot share {self.num_kv_heads} key/value heads evenly."
            )
        if self.head_dim % 2:
            raise InputError(f"RoPE needs an even head_dim, not {self.head_dim}.")

    def check_context(self, prompt_tokens: int, new_tokens: int = 0) -> None:
        if prompt_tokens + new_tokens > self.context_length:
            more = f" with room for {new_tokens:,} more" if new_tokens else ""
            raise InputError(
                f"A prompt of {prompt_tokens:,} tokens{more} would pass the model's context "
                f"limit of {self.context_length} tokens. Shorten the prompt or the reply."
            )

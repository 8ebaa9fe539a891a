"""One frozen description of the architecture, for every model family."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from jaxloop.errors import InputError, require_fields, require_integer, require_list
from jaxloop.model.rope import RopeScaling
from jaxloop.schedule.notation import MAX_STEPS


def as_stop_ids(ids: Iterable[int]) -> tuple[int, ...]:
    listed = require_list("stop_ids", ids)
    return tuple(require_integer("A stop id", each, least=0, most=2**31 - 1) for each in listed)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a decoder. `jaxloop.load` reads it from the checkpoint's own files.

    Attributes:
        vocab_size: The rows of the embedding.
        hidden_size: The width of the residual stream.
        intermediate_size: The width of the MLP.
        num_layers: The depth.
        num_heads: The query heads.
        num_kv_heads: The key/value heads, which groups of query heads share.
        head_dim: The width of a head.
        context_length: The most tokens in a prompt and its reply.
        rope_theta: The base of RoPE's frequencies.
        rope_scaling: Linear, Llama 3's or YaRN, if any.
        norm_eps: Of every RMS norm.
        qk_norm: Whether each head's queries and keys have an RMS norm, before RoPE.
        qkv_bias: Whether those three projections have biases; likewise `output_bias`, `mlp_bias`.
        tied_head: Whether the head uses the embedding's matrix.
        sliding_window: The tokens that a sliding layer sees, the query's own included.
        sliding_layers: The layers that have that window.
        stop_ids: The tokens that end a reply.

    Example:
        >>> sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
        >>> jaxloop.Config(**sizes, num_layers=4, num_heads=4, num_kv_heads=2).context_length
        32768
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int = 32_768
    rope_theta: float = 1e6
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-6
    qk_norm: bool = False
    qkv_bias: bool = True
    output_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False
    sliding_window: int | None = None
    sliding_layers: tuple[int, ...] = ()
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require_fields(self)
        last = require_integer("num_layers", self.num_layers, most=MAX_STEPS) - 1
        sliding = (require_integer("A sliding layer", at, 0, last) for at in self.sliding_layers)
        object.__setattr__(self, "sliding_layers", tuple(sliding))
        if self.sliding_layers:
            require_integer("sliding_window", self.sliding_window, most=2**31 - 1)
        object.__setattr__(self, "stop_ids", as_stop_ids(self.stop_ids))
        if self.num_heads % self.num_kv_heads:
            raise InputError(
                f"{self.num_heads} heads cannot share {self.num_kv_heads} key/value heads evenly."
            )
        if self.head_dim % 2:
            raise InputError(f"RoPE needs an even head_dim, not {self.head_dim}.")

    def as_json(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return content

    def check_context(self, prompt_tokens: int, new_tokens: int = 0) -> None:
        if prompt_tokens + new_tokens > self.context_length:
            more = f" with room for {new_tokens:,} more" if new_tokens else ""
            raise InputError(
                f"A prompt of {prompt_tokens:,} tokens{more} would pass the model's context "
                f"limit of {self.context_length} tokens. Shorten the prompt or the reply."
            )

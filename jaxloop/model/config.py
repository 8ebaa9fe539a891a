"""One frozen description of the architecture, for every model family."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any

from jaxloop.errors import InputError, quote, require_fields, require_integer, require_list
from jaxloop.model.rope import RopeScaling
from jaxloop.model.variants import HrmConfig, Hybrid, VariantConfig
from jaxloop.schedule.notation import MAX_STEPS
from jaxloop.schedule.stack import OwnLoop, Stack

_CHOICES = {"activation": ("silu", "gelu_pytorch_tanh"), "norms": ("before", "after", "both")}
INT4_GROUP = 64  # the inputs that share a scale under `--quantize int4`


@dataclass(frozen=True)
class Quantization:
    """One format for all the matrices of the layers.

    Attributes:
        kind: `int8`, `int4` or `fp8`.
        group: The inputs of a row that share a scale, or None for all of them.
        method: The checkpoint's `quant_method`, or None if jaxloop rounds the weights itself.
        reordered: Whether the groups are of scattered inputs, as under GPTQ's `desc_act`.
        block_rows: The rows that share a scale in the checkpoint's files, or None for all of them.
    """

    kind: str
    group: int | None = None
    method: str | None = None
    reordered: bool = False
    block_rows: int | None = 1

    @classmethod
    def named(cls, kind: str) -> "Quantization":
        """The format that `quantize=kind` asks for."""
        return cls(kind, INT4_GROUP if kind == "int4" else None)


def as_stop_ids(ids: Iterable[int]) -> tuple[int, ...]:
    listed = require_list("stop_ids", ids)
    return tuple(require_integer("A stop id", token, least=0, most=2**31 - 1) for token in listed)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a decoder. `jaxloop.load` reads it from the checkpoint's own files.

    Attributes:
        vocab_size: The rows of the embedding.
        hidden_size: The width of the residual stream.
        intermediate_size: The width of the MLP, or of each expert.
        num_layers: The depth.
        num_heads: The query heads.
        num_kv_heads: The key/value heads, which groups of query heads share.
        head_dim: The width of a head.
        context_length: The most tokens in a prompt and its reply.
        rope_theta: The base of RoPE's frequencies.
        rope_scaling: Linear, Llama 3's, YaRN or LongRoPE, if any.
        norm_eps: The epsilon of every RMS norm.
        qk_norm: Whether each head's queries and keys have an RMS norm, before RoPE.
        qkv_bias: Whether q, k and v have biases; likewise `output_bias`, `mlp_bias`.
        tied_head: Whether the head uses the embedding's matrix.
        sliding_window: The tokens that a sliding layer sees, the query's own included.
        sliding_layers: The layers that have that window.
        stop_ids: The tokens that end a reply.
        activation: The function on the MLP's gate: `silu` or `gelu_pytorch_tanh`.
        norms: Whether a norm stands `before` each branch, `after` it, or on `both` sides.
        norms_add_one: Whether a norm multiplies by one plus its weight.
        qk_norm_across_heads: Whether `qk_norm` is over all the heads at once.
        embedding_scale: What multiplies the embeddings.
        attention_scale: What multiplies attention's scores; by default `head_dim ** -0.5`.
        attention_softcap: The c of c * tanh(x / c) on those scores; likewise `logit_softcap`.
        rotary_dim: The channels of a head that RoPE turns; by default all.
        sliding_rope_theta: If given, the sliding layers have this base, and no scaling.
        no_rope_layers: The layers that have no position embedding.
        num_experts: If given, each MLP is a mixture of so many experts.
        experts_per_token: How many of them a token uses.
        normalize_routing: Whether the weights of a token's experts add up to 1.
        residual_scale: What multiplies the output of every branch.
        logit_divisor: What divides the logits.
        quantization: How an AWQ, GPTQ or FP8 checkpoint stores its layers' matrices.
        shared_expert_size: If given, a mixture has a gated MLP of this width for every token.
        own_loop: For a model that loops by design, those layers and their published passes.
        variant: The settings of layers, or of a loop, that are unlike Llama's.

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
    activation: str = "silu"
    norms: str = "before"
    norms_add_one: bool = False
    qk_norm_across_heads: bool = False
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    rotary_dim: int | None = None
    sliding_rope_theta: float | None = None
    no_rope_layers: tuple[int, ...] = ()
    num_experts: int | None = None
    experts_per_token: int | None = None
    normalize_routing: bool = True
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    quantization: Quantization | None = None
    shared_expert_size: int | None = None
    own_loop: OwnLoop | None = None
    variant: VariantConfig | None = None

    def __post_init__(self) -> None:
        require_fields(self)
        last = require_integer("num_layers", self.num_layers, most=MAX_STEPS) - 1
        for name in ("sliding_layers", "no_rope_layers"):
            given = getattr(self, name)
            layers = (require_integer(f"One of {name}", layer, 0, last) for layer in given)
            object.__setattr__(self, name, tuple(layers))
        for name, known in _CHOICES.items():
            if (value := getattr(self, name)) not in known:
                raise InputError(f"the {name} {quote(value)} is not supported, only {known}.")
        if self.sliding_layers:
            require_integer("sliding_window", self.sliding_window, most=2**31 - 1)
        if self.hybrid and not 0 < len(self.hybrid.linear_layers) < self.num_layers:
            raise InputError("a hybrid needs layers of both linear and full attention.")
        if self.num_experts:
            require_integer("experts_per_token", self.experts_per_token, most=self.num_experts)
            if self.mlp_bias:
                raise InputError("experts with biases are not supported.")
        object.__setattr__(self, "stop_ids", as_stop_ids(self.stop_ids))
        if self.num_heads % self.num_kv_heads:
            raise InputError(
                f"{self.num_heads} heads cannot share {self.num_kv_heads} key/value heads evenly."
            )
        rotary_dim = self.rotary_dim or self.head_dim
        if rotary_dim % 2 or rotary_dim > self.head_dim:
            raise InputError(f"RoPE needs an even head_dim, or part of one, not {rotary_dim}.")
        scaling = self.rope_scaling
        if scaling and scaling.kind == "longrope":
            pairs = rotary_dim // 2
            wrong_counts = {len(scaling.per_pair), len(scaling.long_per_pair)} - {pairs}
            if wrong_counts:
                raise InputError(f"LongRoPE needs {pairs} factors, not {wrong_counts.pop()}.")

    @property
    def hybrid(self) -> Hybrid | None:
        return self.variant if isinstance(self.variant, Hybrid) else None

    @property
    def head_groups(self) -> int:
        """The most parts into which every layer's attention can be split."""
        return math.gcd(self.num_kv_heads, self.hybrid.key_heads if self.hybrid else 0)

    @property
    def stack(self) -> Stack:
        linear_layers = self.hybrid.linear_layers if self.hybrid else ()
        low_cycles = self.variant.low_cycles if isinstance(self.variant, HrmConfig) else 1
        return Stack(self.num_layers, self.own_loop, linear_layers, low_cycles)

    @property
    def is_prefix_lm(self) -> bool:
        """Whether a prompt's tokens attend both ways."""
        return isinstance(self.variant, HrmConfig) and self.variant.is_prefix_lm

    @property
    def long_after(self) -> int | None:
        """The length past which all of a sequence takes LongRoPE's long factors."""
        scaling = self.rope_scaling
        return scaling.original_context if scaling and scaling.kind == "longrope" else None

    @property
    def branch_ends(self) -> tuple[str, str]:
        """The last module of each branch, into whose tensors an export folds its scale."""
        if self.norms == "before":
            return "o_proj", "down_proj"
        return "post_attention_layernorm", "post_feedforward_layernorm"

    def as_json(self) -> dict[str, Any]:
        """The config as run folders store it. Fields after `stop_ids` are left out if default."""
        content: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        for field in fields(self)[list(content).index("stop_ids") + 1 :]:
            if getattr(self, field.name) == field.default:
                del content[field.name]
        if self.rope_scaling and not self.rope_scaling.per_pair:
            del content["rope_scaling"]["per_pair"], content["rope_scaling"]["long_per_pair"]
        if self.rope_scaling and self.rope_scaling.query_growth is None:
            del content["rope_scaling"]["query_growth"]
        return content

    def check_routing(self, reuses_routing: bool) -> None:
        if reuses_routing and self.num_experts is None:
            raise InputError("@route=first is for a mixture of experts, and this model has none.")

    def check_context(self, prompt_tokens: int, new_tokens: int = 0) -> None:
        if prompt_tokens + new_tokens > self.context_length:
            more = f" with room for {new_tokens:,} more" if new_tokens else ""
            raise InputError(
                f"A prompt of {prompt_tokens:,} tokens{more} would pass the model's context "
                f"limit of {self.context_length} tokens. Shorten the prompt or the reply."
            )

"""Qwen3.5, dense and with experts, and Qwen3-Next. Most of their layers have linear attention."""

from collections.abc import Mapping
from typing import ClassVar

from jaxloop.checkpoint.families.llama import FULL, Family, Json, WithVision
from jaxloop.checkpoint.families.qwen import (
    Qwen3Moe,
    mixture_fields,
    mixture_keys,
    with_expert_width,
)
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model.config import Config
from jaxloop.model.variants import Hybrid
from jaxloop.schedule.notation import MAX_STEPS

_LINEAR = "linear_attention"
# A key of config.json -> the field of `Hybrid`.
_SHAPE = {
    "linear_num_key_heads": "key_heads",
    "linear_num_value_heads": "value_heads",
    "linear_key_head_dim": "key_dim",
    "linear_value_head_dim": "value_dim",
    "linear_conv_kernel_dim": "conv_size",
}
_QKV = "in_proj_q", "in_proj_k", "in_proj_v"


class Qwen35(Family):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    layer_shorthands = ("full_attention_interval",)
    has_partial_rope = True
    may_be_quantised = False
    fused: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "q_proj": ("q_proj", "g_proj"),
        "in_proj_qkv": _QKV,
    }

    def fused_groups(self, config: Config, module: str) -> int:
        """Each head's queries are followed by its gate."""
        return config.num_heads if module == "q_proj" else 1

    def in_llamas_terms(self, raw: Json) -> Json:
        depth = require_integer("num_hidden_layers", raw.get("num_hidden_layers"), most=MAX_STEPS)
        layers = range(depth)
        interval = require_integer("full_attention_interval", raw["full_attention_interval"])
        implied = [FULL if (layer + 1) % interval == 0 else _LINEAR for layer in layers]
        types = raw.get("layer_types") or implied
        is_known = isinstance(types, list) and all(kind in (_LINEAR, FULL) for kind in types)
        if not is_known or len(types) != len(layers):
            raise InputError(f"the layer_types {quote(types)} do not fit {len(layers)} layers.")
        if raw.get("hidden_act", "silu") not in ("silu", "swish"):
            raise InputError("linear attention is supported only with the hidden_act silu.")
        linear = tuple(layer for layer in layers if types[layer] == _LINEAR)
        return raw | {"layer_types": None, "linear_layers": linear}

    def fields(self, raw: Json) -> Json:
        shape = Hybrid(raw["linear_layers"], **{field: raw[key] for key, field in _SHAPE.items()})
        return {"variant": shape, "qk_norm": True, "norms_add_one": True, "mlp_bias": False}

    def keys(self, config: Config) -> Json:
        shape = {key: getattr(config.hybrid, field, None) for key, field in _SHAPE.items()}
        return shape | {
            "partial_rotary_factor": (config.rotary_dim or config.head_dim) / config.head_dim
        }

    def layer_keys(self, config: Config) -> Json:
        linear = config.stack.recurrent_layers
        types = [_LINEAR if layer in linear else FULL for layer in range(config.num_layers)]
        return {"layer_types": types}


class Qwen3Next(Qwen35):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    defaults: ClassVar[Json] = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    }
    expert_names = Qwen3Moe.expert_names
    fused: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "q_proj": Qwen35.fused["q_proj"],
        "in_proj_qkvz": (*_QKV, "in_proj_z"),
        "in_proj_ba": ("in_proj_b", "in_proj_a"),
    }

    def fused_groups(self, config: Config, module: str) -> int:
        """Its linear layers' rows are grouped by key head."""
        if config.hybrid and module in ("in_proj_qkvz", "in_proj_ba"):
            return config.hybrid.key_heads
        return super().fused_groups(config, module)

    def in_llamas_terms(self, raw: Json) -> Json:
        return with_expert_width(super().in_llamas_terms(raw))

    def fields(self, raw: Json) -> Json:
        return super().fields(raw) | mixture_fields(raw)

    def keys(self, config: Config) -> Json:
        return super().keys(config) | mixture_keys(config)


class Qwen35Moe(Qwen3Next):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    defaults: ClassVar[Json] = Qwen3Next.defaults | {"num_experts": 256, "num_experts_per_tok": 8}
    fused = Qwen35.fused

    def fields(self, raw: Json) -> Json:
        return super().fields(raw) | {"normalize_routing": True}


class Qwen35WithVision(WithVision, Qwen35):
    model_type = "qwen3_5"
    architecture = "Qwen3_5ForConditionalGeneration"
    text_family = Qwen35


class Qwen35MoeWithVision(WithVision, Qwen35Moe):
    model_type = "qwen3_5_moe"
    architecture = "Qwen3_5MoeForConditionalGeneration"
    text_family = Qwen35Moe

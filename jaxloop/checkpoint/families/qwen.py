"""Qwen2, which Qwen2.5 is too, Qwen3, and their mixtures. Qwen2-MoE is Qwen1.5-MoE too."""

from typing import Any, ClassVar

from jaxloop.checkpoint.families.llama import NO_BIASES, ExpertNames, Family, Json
from jaxloop.checkpoint.families.mistral import expert_fields, expert_keys
from jaxloop.errors import InputError, require_integer
from jaxloop.model.config import Config


def with_expert_width(raw: Json) -> Json:
    """The config of one of Qwen's mixtures, in which `intermediate_size` is an expert's."""
    if raw.get("mlp_only_layers") or raw.get("decoder_sparse_step", 1) != 1:
        raise InputError(
            "dense layers among those with experts, as from mlp_only_layers or "
            "decoder_sparse_step, are not supported."
        )
    return raw | {"intermediate_size": raw["moe_intermediate_size"]}


class Qwen2(Family):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    has_layer_types = True

    def fields(self, raw: Json) -> Json:
        return NO_BIASES | {"qkv_bias": True}

    def keys(self, config: Config) -> Json:
        return {"use_sliding_window": bool(config.sliding_layers)}

    def window(self, raw: Json) -> Any:
        """Qwen2.5's configs name a window, and switch it off."""
        return raw["sliding_window"] if raw.get("use_sliding_window") else None

    def slides(self, raw: Json, layer: int) -> bool:
        return layer >= require_integer("max_window_layers", raw["max_window_layers"], least=0)

    def layer_keys(self, config: Config) -> Json:
        first = min(config.sliding_layers, default=config.num_layers)
        return super().layer_keys(config) | {"max_window_layers": first}


class Qwen3(Qwen2):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar[Json] = Qwen2.defaults | {"head_dim": 128}

    def fields(self, raw: Json) -> Json:
        return {"qk_norm": True, "mlp_bias": False}


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    defaults: ClassVar[Json] = Qwen2.defaults | {
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
    }
    has_layer_types = False
    expert_names = ExpertNames(
        "mlp.gate.weight",
        "mlp.experts.{}.gate_proj.weight",
        "mlp.experts.{}.up_proj.weight",
        "mlp.experts.{}.down_proj.weight",
    )

    def in_llamas_terms(self, raw: Json) -> Json:
        return with_expert_width(raw)

    def fields(self, raw: Json) -> Json:
        routing = {"normalize_routing": raw.get("norm_topk_prob", False)}
        return super().fields(raw) | expert_fields(raw) | routing

    def keys(self, config: Config) -> Json:
        mixture = {
            "moe_intermediate_size": config.intermediate_size,
            "norm_topk_prob": config.normalize_routing,
        }
        return super().keys(config) | expert_keys(config) | mixture

    def slides(self, raw: Json, layer: int) -> bool:
        return True


class Qwen2Moe(Qwen2):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
    defaults: ClassVar[Json] = Qwen2.defaults | {
        "num_key_value_heads": 16,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": False,
    }
    expert_names = Qwen3Moe.expert_names
    may_be_quantised = False

    def in_llamas_terms(self, raw: Json) -> Json:
        return with_expert_width(raw)

    def fields(self, raw: Json) -> Json:
        return super().fields(raw) | mixture_fields(raw) | {"qkv_bias": raw.get("qkv_bias", True)}

    def keys(self, config: Config) -> Json:
        return super().keys(config) | mixture_keys(config) | {"qkv_bias": config.qkv_bias}

    def slides(self, raw: Json, layer: int) -> bool:
        """Every other layer slides below `max_window_layers`, where Qwen2's slide from there on."""
        return layer % 2 == 0 and not super().slides(raw, layer)


def mixture_fields(raw: Json) -> Json:
    """Config's fields for a mixture that has a shared expert."""
    return {
        "num_experts": raw["num_experts"],
        "experts_per_token": raw["num_experts_per_tok"],
        "normalize_routing": raw["norm_topk_prob"],
        "shared_expert_size": raw["shared_expert_intermediate_size"],
    }


def mixture_keys(config: Config) -> Json:
    return {
        "num_experts": config.num_experts,
        "num_experts_per_tok": config.experts_per_token,
        "norm_topk_prob": config.normalize_routing,
        "shared_expert_intermediate_size": config.shared_expert_size,
        "moe_intermediate_size": config.intermediate_size,
    }

"""Mistral; Mixtral, which has experts; and Ministral 3, whose queries grow with their position."""

from dataclasses import replace
from typing import Any, ClassVar

from jaxloop.checkpoint.families.llama import NO_BIASES, ExpertNames, Family, Json, WithVision
from jaxloop.checkpoint.rope_config import rope_fields
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model.config import Config

_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Mistral(Family):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
        "eos_token_id": 2,
    }

    def fields(self, raw: Json) -> Json:
        return NO_BIASES

    def window(self, raw: Json) -> Any:
        return raw["sliding_window"]


class Mixtral(Mistral):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    defaults: ClassVar[Json] = Mistral.defaults | {
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    expert_names = ExpertNames(
        "block_sparse_moe.gate.weight",
        "block_sparse_moe.experts.{}.w1.weight",
        "block_sparse_moe.experts.{}.w3.weight",
        "block_sparse_moe.experts.{}.w2.weight",
    )

    def fields(self, raw: Json) -> Json:
        return NO_BIASES | expert_fields(raw)

    def keys(self, config: Config) -> Json:
        return expert_keys(config)


def expert_fields(raw: Json) -> Json:
    """Config's fields for a mixture. transformers has two names for the number of experts."""
    count = require_integer("num_experts", raw.get("num_experts", raw["num_local_experts"]))
    return {"num_experts": count, "experts_per_token": raw["num_experts_per_tok"]}


def expert_keys(config: Config) -> Json:
    return {
        "num_local_experts": config.num_experts,
        "num_experts_per_tok": config.experts_per_token,
    }


class Ministral3(Mistral):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    defaults: ClassVar[Json] = Mistral.defaults | {
        "max_position_embeddings": 262_144,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }

    def in_llamas_terms(self, raw: Json) -> Json:
        rope = raw.get("rope_scaling") or raw.get("rope_parameters") or _MINISTRAL_ROPE
        return raw | {"rope_scaling": rope}

    def fields(self, raw: Json) -> Json:
        scaling = rope_fields(raw, raw["head_dim"], may_be_partial=False)["rope_scaling"]
        growth = raw["rope_scaling"].get("llama_4_scaling_beta")
        if growth and (scaling is None or scaling.kind != "yarn"):
            raise InputError("llama_4_scaling_beta is supported only with YaRN.")
        if not growth:
            return super().fields(raw)
        return super().fields(raw) | {"rope_scaling": replace(scaling, query_growth=growth)}


class Ministral3WithVision(WithVision, Ministral3):
    model_type = "mistral3"
    architecture = "Mistral3ForConditionalGeneration"
    text_family = Ministral3

    def text_config(self, raw: Json) -> Json:
        """Unless it says otherwise, this architecture ties its head."""
        text = super().text_config({"tie_word_embeddings": True} | raw)
        if (kind := raw["text_config"].get("model_type")) != Ministral3.model_type:
            raise InputError(f"a mistral3 model whose text is {quote(kind)} is not supported.")
        return text

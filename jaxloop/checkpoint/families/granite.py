"""Granite MoE, which multiplies its embeddings, scores, branches and logits by constants."""

from typing import ClassVar

from jaxloop.checkpoint.families.llama import ExpertNames, Family, Json
from jaxloop.checkpoint.families.mistral import expert_fields, expert_keys
from jaxloop.model.config import Config

_CONSTANTS = {  # a field of Config -> its key
    "embedding_scale": "embedding_multiplier",
    "attention_scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}


class GraniteMoe(Family):
    model_type = "granitemoe"
    architecture = "GraniteMoeForCausalLM"
    defaults: ClassVar[Json] = Family.defaults | {"num_local_experts": 8, "num_experts_per_tok": 2}
    expert_names = ExpertNames(
        "block_sparse_moe.router.layer.weight",
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.input_linear.weight",
        "block_sparse_moe.output_linear.weight",
    )

    def fields(self, raw: Json) -> Json:
        constants = {field: raw.get(key, 1.0) for field, key in _CONSTANTS.items()}
        return expert_fields(raw) | constants | {"mlp_bias": False}

    def keys(self, config: Config) -> Json:
        constants = {key: getattr(config, field) for field, key in _CONSTANTS.items()}
        return expert_keys(config) | {key: value for key, value in constants.items() if value}

"""Phi-3, which Phi-4 is too: fused projections, and RoPE on a part of each head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from jaxloop.checkpoint.families.llama import NO_BIASES, Family, Json


class Phi3(Family):
    model_type = "phi3"
    architecture = "Phi3ForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 32_000,
    }
    has_partial_rope = True
    fused: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
    }

    def in_llamas_terms(self, raw: Json) -> Json:
        """Early releases have two other names for LongRoPE."""
        rope = raw.get("rope_scaling") or raw.get("rope_parameters")
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            return raw | {"rope_scaling": rope | {"rope_type": "longrope"}}
        return raw

    def fields(self, raw: Json) -> Json:
        return NO_BIASES

    def window(self, raw: Json) -> Any:
        return raw.get("sliding_window")

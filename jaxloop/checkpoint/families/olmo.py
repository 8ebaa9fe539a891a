"""OLMo 2, whose norms follow its branches, and OLMo 3, which adds sliding windows to that."""

from typing import Any, ClassVar

from jaxloop.checkpoint.families.llama import FULL, SLIDING, Family, Json, rope_by_layer_type
from jaxloop.checkpoint.rope_config import rope_keys
from jaxloop.model.config import Config

_THETA = 500_000.0


class Olmo2(Family):
    model_type = "olmo2"
    architecture = "Olmo2ForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 2_048,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 50_279,
    }

    def fields(self, raw: Json) -> Json:
        return {"norms": "after", "qk_norm": True, "qk_norm_across_heads": True, "mlp_bias": False}


class Olmo3(Olmo2):
    model_type = "olmo3"
    architecture = "Olmo3ForCausalLM"
    defaults: ClassVar[Json] = Olmo2.defaults | {"sliding_window": 4096, "rope_theta": _THETA}
    has_layer_types = True

    def in_llamas_terms(self, raw: Json) -> Json:
        """As in transformers, the top-level `rope_theta` is that of the full layers alone."""
        full, sliding = rope_by_layer_type(raw)
        return raw | {
            "rope_parameters": None,
            "rope_scaling": full,
            "sliding_rope_theta": sliding.get("rope_theta", _THETA),
        }

    def fields(self, raw: Json) -> Json:
        return super().fields(raw) | {"sliding_rope_theta": raw["sliding_rope_theta"]}

    def keys(self, config: Config) -> Json:
        return rope_keys_by_layer_type(config)

    def window(self, raw: Json) -> Any:
        return raw["sliding_window"]

    def slides(self, raw: Json, layer: int) -> bool:
        return layer % 4 != 3


def rope_keys_by_layer_type(config: Config) -> Json:
    """The inverse of `rope_by_layer_type`."""
    scaling = rope_keys(config)["rope_scaling"] or {"rope_type": "default"}
    sliding = {"rope_type": "default", "rope_theta": config.sliding_rope_theta}
    by_type = {FULL: scaling | {"rope_theta": config.rope_theta}, SLIDING: sliding}
    return {"rope_parameters": by_type, "rope_scaling": None}

"""Qwen2, which Qwen2.5 is too, and Qwen3."""

from typing import Any, ClassVar

from jaxloop.checkpoint.families.llama import NO_BIASES, Family, Json
from jaxloop.errors import require_integer
from jaxloop.model.config import Config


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

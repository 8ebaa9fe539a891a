"""OLMo 2, whose norms follow its branches."""

from typing import ClassVar

from jaxloop.checkpoint.families.llama import Family, Json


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

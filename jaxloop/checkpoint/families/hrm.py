"""HRM-Text, whose files number the layers of its low and high stacks apart."""

from typing import ClassVar

from jaxloop.checkpoint.families.llama import Family, Json
from jaxloop.errors import require_integer
from jaxloop.model import variants
from jaxloop.model.config import Config
from jaxloop.schedule.notation import MAX_STEPS


class HrmText(Family):
    model_type = "hrm_text"
    architecture = "HrmTextForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 2048,
        "head_dim": 128,
        "initializer_range": 0.02,
        "H_cycles": 2,
        "L_cycles": 3,
        "prefix_lm": True,
    }
    passes_key = "H_cycles"
    variant = variants.HrmConfig
    variant_keys: ClassVar = {"low_cycles": "L_cycles", "is_prefix_lm": "prefix_lm"}
    may_be_quantised = False
    fused: ClassVar = {
        "gqkv_proj": ("g_proj", "q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
    }
    renamed: ClassVar = {"model.z_L_init": "model.own_loop.z_L_init", ".attn.": ".self_attn."}

    @property
    def stacks(self) -> dict[str, int]:
        return dict.fromkeys(("model.L_module.layers", "model.H_module.layers"), _depth(self.raw))

    def our_name(self, name: str) -> str:
        """It also takes the names that transformers has in memory, with no matrix fused."""
        return super().our_name(name).replace("self_attn.gate_proj", "self_attn.g_proj")

    def in_llamas_terms(self, raw: Json) -> Json:
        return raw | {"num_hidden_layers": 2 * _depth(raw), "num_key_value_heads": None}

    def most_passes(self, raw: Json) -> int:
        stack: int = raw["num_hidden_layers"] // 2
        low_cycles = require_integer("L_cycles", raw["L_cycles"], most=MAX_STEPS // stack - 1)
        return MAX_STEPS // (stack * (low_cycles + 1))

    def fields(self, raw: Json) -> Json:
        return {"embedding_scale": raw.get("embedding_scale") or 1 / raw["initializer_range"]}

    def keys(self, config: Config) -> Json:
        return {"embedding_scale": config.embedding_scale}

    def passes_keys(self, config: Config, passes: int) -> Json:
        """Its `num_hidden_layers` counts steps, for each of which transformers has a cache."""
        return {
            self.passes_key: passes,
            "num_layers_per_stack": config.num_layers // 2,
            "num_hidden_layers": passes * len(config.stack.own_pass),
        }


def _depth(raw: Json) -> int:
    """The layers of one stack."""
    key = "num_layers_per_stack" if raw.get("num_layers_per_stack") else "num_hidden_layers"
    return require_integer(key, raw.get(key), most=MAX_STEPS // 2)

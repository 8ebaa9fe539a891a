"""Dory, whose middle layers loop. Its released files count attention and the MLP as two layers."""

import re
from typing import Any, ClassVar

from jaxloop.checkpoint.families.llama import Family, Json, rope_by_layer_type
from jaxloop.checkpoint.families.olmo import rope_keys_by_layer_type
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model import variants
from jaxloop.model.config import Config

_COUNTS = "num_hidden_layers", "n_input_layers", "n_recurrent_layers", "n_output_layers"
# Our modules -> which half of a layer has them in the released files, and their names there.
_HALVES = {
    "self_attn": (0, "mixer"),
    "lambda_1": (0, "attn_alpha"),
    "mlp": (1, "mixer"),
    "lambda_2": (1, "mlp_alpha"),
}
_MODULES = {place: ours for ours, place in _HALVES.items()}


class Dory(Family):
    model_type = "dory"
    architecture = "DoryForCausalLM"
    defaults: ClassVar[Json] = {
        "max_position_embeddings": 8192,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 1024,
        "initializer_range": 0.0177,
        "ngpt_alpha_init": 0.05,
        "n_input_layers": 8,
        "n_output_layers": 8,
        "n_recurrent_loops": 2,
        "rope_theta": 1e7,
    }
    has_layer_types = True
    passes_key = "n_recurrent_loops"
    variant = variants.DoryConfig
    variant_keys: ClassVar = {
        "initializer_range": "initializer_range",
        "initial_rate": "ngpt_alpha_init",
    }
    may_be_quantised = False
    renamed: ClassVar = {
        "backbone.": "model.",
        ".embeddings.": ".embed_tokens.",
        "lm_head.logit_scale": "model.own_loop.logit_scale",
    }

    def our_name(self, name: str) -> str:
        def whole_layer(match: re.Match[str]) -> str:
            layer, half = divmod(int(match[1]), 2)
            return f"layers.{layer}.{_MODULES.get((half, match[2]), match[2])}"

        name = super().our_name(name)
        name = re.sub(r"layers\.(\d+)\.(mixer|attn_alpha|mlp_alpha)\b", whole_layer, name)
        return name.replace("self_attn.g_proj", "self_attn.gate_proj")

    def stored_name(self, name: str) -> str:
        def half_layer(match: re.Match[str]) -> str:
            half, module = _HALVES[match[2]]
            return f"layers.{2 * int(match[1]) + half}.{module}"

        name = name.replace("self_attn.gate_proj", "self_attn.g_proj")
        name = re.sub(rf"layers\.(\d+)\.({'|'.join(_HALVES)})\b", half_layer, name)
        return super().stored_name(name)

    def in_llamas_terms(self, raw: Json) -> Json:
        if isinstance(types := raw.get("layer_types"), list) and "mlp" in types:
            # The released form, which counts each layer's attention and its MLP apart.
            given = [key for key in _COUNTS if raw.get(key) is not None]
            raw = raw | {key: require_integer(key, raw[key], least=0) // 2 for key in given}
            raw["layer_types"] = types[::2]
        full, sliding = rope_by_layer_type(raw)
        return raw | {
            "rope_parameters": None,
            "rope_scaling": full,
            "sliding_rope_theta": sliding.get("rope_theta", 1e4),
        }

    def fields(self, raw: Json) -> Json:
        if (mode := raw.get("recurrent_kv_cache_mode", "per_loop")) != "per_loop":
            raise InputError(
                f"recurrent_kv_cache_mode {quote(mode)} makes a reply depend on how its prompt was "
                "cut into chunks, which is not supported. Set it to per_loop, and see @cache=first."
            )
        return {"sliding_rope_theta": raw["sliding_rope_theta"]}

    def looped_layers(self, raw: Json) -> range:
        depth = raw["num_hidden_layers"]
        start = require_integer("n_input_layers", raw["n_input_layers"], 0, depth - 1)
        outputs = require_integer("n_output_layers", raw["n_output_layers"], 0, depth - start - 1)
        if raw.get("n_recurrent_layers") not in (None, depth - start - outputs):
            raise InputError("its input, recurrent and output layers do not add up to its depth.")
        return range(start, depth - outputs)

    def keys(self, config: Config) -> Json:
        loop = config.own_loop
        assert loop is not None
        return {
            "num_hidden_layers": 2 * config.num_layers,
            "n_input_layers": 2 * loop.start,
            "n_recurrent_layers": 2 * (loop.stop - loop.start),
            "n_output_layers": 2 * (config.num_layers - loop.stop),
            **rope_keys_by_layer_type(config),
        }

    def window(self, raw: Json) -> Any:
        return raw["sliding_window"]

    def slides(self, raw: Json, layer: int) -> bool:
        return layer % 4 != 3

    def layer_keys(self, config: Config) -> Json:
        types = super().layer_keys(config)["layer_types"]
        return {"layer_types": [half for kind in types for half in (kind, "mlp")]}

"""Nanbeige4.2, whose whole stack of Llama's layers loops."""

from typing import ClassVar

from jaxloop.checkpoint.families.llama import Family, Json
from jaxloop.errors import InputError, quote
from jaxloop.model import variants

# Its config's switches for other architectures, which no released model turns on.
_SWITCHES = (
    "qk_layernorm emb_neighbor_num emb_split_num ngram_vocab_size_ratio insert_ngram_layer_idx "
    "ngram_insert_all_layers loop_loss_weights enable_double_loop_split loop_middle_layers "
    "loop_share_kv enable_hyper_connection enable_mhc enable_depth_attention"
).split()


class Nanbeige(Family):
    model_type = "nanbeige"
    architecture = "NanbeigeForCausalLM"
    defaults: ClassVar[Json] = Family.defaults | {"num_loops": 1, "skip_loop_final_norm": False}
    passes_key = "num_loops"
    variant = variants.NanbeigeConfig
    variant_keys: ClassVar = {"skips_norm": "skip_loop_final_norm"}

    def in_llamas_terms(self, raw: Json) -> Json:
        for key in filter(raw.get, _SWITCHES):
            raise InputError(f"{key} {quote(raw[key])} is not supported.")
        return raw

"""Huginn, whose files number the layers of its prelude, core and coda apart."""

from typing import ClassVar

from jaxloop.checkpoint.families.llama import NO_BIASES, Family, Json
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model import variants
from jaxloop.model.config import Config
from jaxloop.schedule.notation import MAX_STEPS

_COUNTS = "n_layers_in_prelude", "n_layers_in_recurrent_block", "n_layers_in_coda"
_LLAMAS_KEYS = {
    "n_embd": "hidden_size",
    "n_heads": "num_attention_heads",
    "block_size": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_base": "rope_theta",
    "tie_embeddings": "tie_word_embeddings",
}
# The one value of each that its published code runs, or that has an exact result.
_FIXED = {
    "bias": False,
    "block_class_name": "SandwichBlock",
    "norm_class_name": "RMSNorm_llama",
    "mlp_class_name": "GatedMLP",
    "nonlin_name": "SiLU",
    "injection_type": "linear",
    "state_init": "like-init",
    "test_time_noise": 0,
}


class Huginn(Family):
    model_type = "huginn_raven"
    architecture = "RavenForCausalLM"
    defaults: ClassVar[Json] = {
        **dict(zip(_COUNTS, (2, 4, 2), strict=True)),
        **dict(zip(_LLAMAS_KEYS, (5280, 55, 4096, 1e-6, 50_000, True), strict=True)),
        "vocab_size": 65_536,
        "intermediate_size": 17_920,
        "mean_recurrence": 32,
        "qk_bias": True,
    }
    passes_key = "mean_recurrence"
    variant = variants.HuginnConfig
    variant_keys: ClassVar = {"qk_bias": "qk_bias"}
    may_be_quantised = False
    fused: ClassVar = {"Wqkv": ("q_proj", "k_proj", "v_proj"), "fc": ("gate_proj", "up_proj")}
    renamed: ClassVar = {
        "transformer.wte.": "model.embed_tokens.",
        "transformer.ln_f.": "model.norm.",
        "transformer.adapter.": "model.own_loop.adapter.",
        "freqs_cis": "model.rotary_emb.inv_freq",  # RoPE's table, which is computed instead
        ".attn.proj.": ".attn.o_proj.",
        ".attn.": ".self_attn.",
        ".mlp.proj.": ".mlp.down_proj.",
        ".norm_1.": ".input_layernorm.",
        ".norm_3.": ".post_attention_layernorm.",
    }

    @property
    def stacks(self) -> dict[str, int]:
        names = (f"transformer.{part}" for part in ("prelude", "core_block", "coda"))
        return {name: self.raw[key] for name, key in zip(names, _COUNTS, strict=True)}

    def in_llamas_terms(self, raw: Json) -> Json:
        for key, value in _FIXED.items():
            if raw.get(key, value) != value:
                raise InputError(f"{key} {quote(raw[key])} is not supported, only {quote(value)}.")
        heads = raw["n_heads"]
        if raw.get("num_key_value_heads", heads) != heads:
            raise InputError("num_key_value_heads must equal n_heads, as in Huginn's own layers.")
        depth = sum(require_integer(key, raw[key], most=MAX_STEPS) for key in _COUNTS)
        renamed = {ours: raw[theirs] for theirs, ours in _LLAMAS_KEYS.items()}
        return raw | renamed | {"num_hidden_layers": depth, "head_dim": None}

    def looped_layers(self, raw: Json) -> range:
        start, core, _ = (raw[key] for key in _COUNTS)
        return range(start, start + core)

    def fields(self, raw: Json) -> Json:
        return NO_BIASES | {"embedding_scale": raw["hidden_size"] ** 0.5}

    def keys(self, config: Config) -> Json:
        assert config.own_loop is not None
        start, stop, _ = config.own_loop
        sizes = config.hidden_size, config.num_heads, config.context_length
        settings = *sizes, config.norm_eps, config.rope_theta, config.tied_head
        return {
            **dict(zip(_COUNTS, (start, stop - start, config.num_layers - stop), strict=True)),
            **dict(zip(_LLAMAS_KEYS, settings, strict=True)),
            "n_layers": config.num_layers,
        }

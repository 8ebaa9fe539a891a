"""A checkpoint's config.json and generation_config.json -> a Config, as transformers reads them."""

from typing import Any

from jaxloop.checkpoint.source import CONFIG, GENERATION_CONFIG, Source
from jaxloop.config import Config
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.files import read_json

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# What transformers takes a key to be when a family's config leaves it out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 32,
    },
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": 2_048,
        "eos_token_id": 2,
    },
}


def read_config(source: Source) -> Config:
    raw = read_json(source.folder / CONFIG)
    generation = source.folder / GENERATION_CONFIG
    stop_ids = read_json(generation).get("eos_token_id") if generation.exists() else None
    try:
        return _config(raw if stop_ids is None else raw | {"eos_token_id": stop_ids})
    except InputError as problem:
        raise InputError(f"In the config of {source.name}: {problem}") from None


def _config(raw: dict[str, Any]) -> Config:
    _refuse_quantised(raw)
    family = raw.get("model_type")
    defaults = _FAMILIES.get(str(family))
    if defaults is None or raw.get("architectures") not in (None, defaults["architectures"]):
        raise InputError(
            f"the architecture {quote(raw.get('architectures'))} of model_type {quote(family)} "
            "is not supported. Use a Qwen2ForCausalLM (Qwen2, Qwen2.5) or LlamaForCausalLM model."
        )
    raw = defaults | raw
    for key in _SIZES:
        require_integer(key, raw.get(key))
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"hidden_act {quote(raw['hidden_act'])} is not supported, only 'silu'.")
    qwen = family == "qwen2"
    if qwen:
        _refuse_sliding_window(raw)

    heads, stop_ids = raw["num_attention_heads"], raw.get("eos_token_id")
    if not isinstance(stop_ids, list):
        stop_ids = [] if stop_ids is None else [stop_ids]
    return Config(
        vocab_size=raw["vocab_size"],
        hidden_size=raw["hidden_size"],
        intermediate_size=raw["intermediate_size"],
        num_layers=raw["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
        context_length=raw["max_position_embeddings"],
        rope_theta=_rope_theta(raw),
        norm_eps=raw.get("rms_norm_eps", 1e-6),
        qkv_bias=qwen or raw.get("attention_bias", False),  # no key tells of Qwen2's
        output_bias=not qwen and raw.get("attention_bias", False),
        mlp_bias=not qwen and raw.get("mlp_bias", False),
        tied_head=raw.get("tie_word_embeddings", False),
        stop_ids=tuple(stop_ids),
    )


def _rope_theta(raw: dict[str, Any]) -> Any:
    """From transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise InputError(f"the RoPE parameters {quote(rope)} are not supported.")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind != "default":
        raise InputError(
            f"the RoPE type {quote(kind)} is not supported. Use a checkpoint without RoPE scaling."
        )
    if (raw | rope).get("partial_rotary_factor") not in (None, 1):
        raise InputError("partial_rotary_factor is not supported.")
    return (raw | rope).get("rope_theta", 10_000.0)


def _refuse_sliding_window(raw: dict[str, Any]) -> None:
    """Qwen2.5's configs name a window, which does nothing unless some layer is set to use it."""
    if (layer_types := raw.get("layer_types")) is not None:
        slides = layer_types != ["full_attention"] * raw["num_hidden_layers"]
    elif raw.get("use_sliding_window") and raw.get("sliding_window", 4096) is not None:
        require_integer("max_window_layers", raw.get("max_window_layers", 28), least=0)
        slides = raw.get("max_window_layers", 28) < raw["num_hidden_layers"]
    else:
        slides = False
    if slides:
        raise InputError(
            "a sliding window (use_sliding_window, layer_types) is not supported. "
            "Every layer must use full_attention."
        )


def _refuse_quantised(raw: dict[str, Any]) -> None:
    settings = raw.get("quantization_config") or raw.get("quantization")
    if not settings:
        return
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method is None:  # MLX and early bitsandbytes do not name themselves
        method = "bitsandbytes" if "load_in_" in str(settings) else "MLX"
    raise InputError(
        f"the checkpoint is quantised with {method}. Use the model's unquantised release."
    )

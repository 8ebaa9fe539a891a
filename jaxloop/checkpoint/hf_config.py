"""config.json and generation_config.json <-> a Config, as transformers reads them.

`AutoConfig` is not used: where torch is installed it imports that, which takes seconds. A test
holds these defaults equal to its own.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from typing import Any, Literal, NamedTuple

from jaxloop.checkpoint.source import CONFIG, GENERATION_CONFIG, Source
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model.config import Config
from jaxloop.model.rope import RopeScaling
from jaxloop.schedule.notation import MAX_STEPS
from jaxloop.utils.files import read_json

logger = logging.getLogger(__name__)

BLOCK = "jaxloop_block"  # the key that names a saved model's subclass of Block

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Family(NamedTuple):
    """How a family's config differs from Llama's."""

    architecture: str
    defaults: dict[str, Any]  # what transformers takes a key to be when the config leaves it out
    fixed: dict[str, bool]  # fields of Config that no key tells of
    window: Literal["never", "every layer", "by layer"]


_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}
_NO_BIASES = {"qkv_bias": False, "output_bias": False, "mlp_bias": False}
_FAMILIES = {
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN, _NO_BIASES | {"qkv_bias": True}, "by layer"),
    "qwen3": _Family(
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        {"qk_norm": True, "mlp_bias": False},
        "by layer",
    ),
    "llama": _Family(
        "LlamaForCausalLM", {"max_position_embeddings": 2_048, "eos_token_id": 2}, {}, "never"
    ),
    "mistral": _Family(
        "MistralForCausalLM",
        {
            "max_position_embeddings": 131_072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
            "eos_token_id": 2,
        },
        _NO_BIASES,
        "every layer",
    ),
}


def read_config(source: Source, *, block_name: str | None = None) -> Config:
    """A model that was saved with a subclass of Block is refused, unless the caller names one."""
    raw = read_json(source.folder / CONFIG)
    if BLOCK in raw and block_name is None:
        raise InputError(
            f"{source.name} was saved with layers of the class {raw[BLOCK]}, and a folder holds no "
            "code. Give that class to jaxloop.load as block=, and the model to eval.evaluate."
        )
    if raw.get(BLOCK, block_name) != block_name:
        logger.warning("%s was saved with %s, not %s.", source.name, raw[BLOCK], block_name)
    generation = source.folder / GENERATION_CONFIG
    stop_ids = read_json(generation).get("eos_token_id") if generation.exists() else None
    try:
        return _config(raw if stop_ids is None else raw | {"eos_token_id": stop_ids})
    except InputError as problem:
        raise InputError(f"In the config of {source.name}: {problem}") from None


def deepened(
    source: Source, config: Config, path: Sequence[int], dtype: str | None
) -> dict[str, Any]:
    """The source's config.json, for the model whose layers are copied out along `path`."""
    raw = read_json(source.folder / CONFIG)
    raw.pop("auto_map", None)  # it names code, which is not copied
    raw |= {"num_hidden_layers": len(path), "tie_word_embeddings": config.tied_head}
    if _FAMILIES[raw["model_type"]].window == "by layer":
        types = [_SLIDING if layer in config.sliding_layers else _FULL for layer in path]
        raw |= {"layer_types": types, "max_window_layers": [*types, _SLIDING].index(_SLIDING)}
    else:
        raw.pop("layer_types", None)
    return raw | ({"dtype": dtype, "torch_dtype": dtype} if dtype else {})


def config_json(config: Config) -> dict[str, Any]:
    """The config.json that reads back as `config`, in the first family that can express it."""
    layers = range(config.num_layers)
    raw: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context_length,
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.output_bias,
        "mlp_bias": config.mlp_bias,
        "tie_word_embeddings": config.tied_head,
        "eos_token_id": list(config.stop_ids) or None,
        "rope_theta": config.rope_theta,  # in transformers 4's form, which 5 reads too
        "rope_scaling": config.rope_scaling and _rope_json(config.rope_scaling),
        "sliding_window": config.sliding_window,
    }
    types = [_SLIDING if layer in config.sliding_layers else _FULL for layer in layers]
    by_layer = {"use_sliding_window": bool(config.sliding_layers), "layer_types": types}
    for model_type, family in _FAMILIES.items():
        named = {"architectures": [family.architecture], "model_type": model_type}
        candidate = named | raw | (by_layer if family.window == "by layer" else {})
        with suppress(InputError):
            if _config(candidate) == config:
                return candidate
    raise InputError(
        "No Hugging Face family has this config's mix of biases, norms, windows and RoPE, so no "
        "config.json can describe it."
    )


def _rope_json(scaling: RopeScaling) -> dict[str, Any]:
    kind, factor, original, slow, fast, size, whole_pairs = astuple(scaling)
    own = {
        "llama3": {"low_freq_factor": slow, "high_freq_factor": fast},
        "yarn": {
            "beta_slow": slow,
            "beta_fast": fast,
            "attention_factor": size,
            "truncate": whole_pairs,
        },
    }.get(kind)
    rest = own | {"original_max_position_embeddings": original} if own else {}
    return {"rope_type": kind, "factor": factor} | rest


def _config(raw: dict[str, Any]) -> Config:
    _refuse_quantised(raw)
    family = _FAMILIES.get(str(raw.get("model_type")))
    if family is None or raw.get("architectures") not in (None, [family.architecture]):
        raise InputError(
            f"the architecture {quote(raw.get('architectures'))} of model_type "
            f"{quote(raw.get('model_type'))} is not supported. Use one of "
            f"{', '.join(each.architecture for each in _FAMILIES.values())}."
        )
    raw = family.defaults | raw
    for key in (*_SIZES, "max_position_embeddings"):
        require_integer(key, raw.get(key), most=MAX_STEPS if key == "num_hidden_layers" else None)
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"hidden_act {quote(raw['hidden_act'])} is not supported, only 'silu'.")

    heads, stop_ids = raw["num_attention_heads"], raw.get("eos_token_id")
    if not isinstance(stop_ids, list):
        stop_ids = [] if stop_ids is None else [stop_ids]
    biases = dict.fromkeys(("qkv_bias", "output_bias"), raw.get("attention_bias", False))
    switches: dict[str, Any] = biases | {"mlp_bias": raw.get("mlp_bias", False)} | family.fixed
    return Config(
        vocab_size=raw["vocab_size"],
        hidden_size=raw["hidden_size"],
        intermediate_size=raw["intermediate_size"],
        num_layers=raw["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=raw.get("head_dim") or raw["hidden_size"] // heads,
        norm_eps=raw.get("rms_norm_eps", 1e-6),
        tied_head=raw.get("tie_word_embeddings", False),
        stop_ids=tuple(stop_ids),
        **switches,
        **_rope(raw),
        **_window(raw, family),
    )


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    """From transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise InputError(f"the RoPE parameters {quote(rope)} are not supported.")
    if (raw | rope).get("partial_rotary_factor") not in (None, 1):
        raise InputError("partial_rotary_factor is not supported.")
    context = raw["max_position_embeddings"]
    original = (rope | raw).get("original_max_position_embeddings", context)
    match kind := rope.get("rope_type", rope.get("type", "default")):
        case "default":
            scaling = None
        case "linear":
            scaling = RopeScaling(kind, _number(rope, "factor"), context)
        case "llama3":
            factor, slow, fast = (
                _number(rope, f"{k}factor") for k in ("", "low_freq_", "high_freq_")
            )
            scaling = RopeScaling(kind, factor, original, slow, fast)
        case "yarn":
            scaling = _yarn(rope, context, require_integer("The original context", original))
            context = max(context, int(scaling.factor * original))  # Qwen's recipe leaves it as is
        case _:
            raise InputError(
                f"the RoPE type {quote(kind)} is not supported, only yarn, llama3 and linear."
            )
    theta = (raw | rope).get("rope_theta", 10_000.0)
    return {"rope_theta": theta, "rope_scaling": scaling, "context_length": context}


def _yarn(rope: dict[str, Any], context: int, original: int) -> RopeScaling:
    factor = _number(rope, "factor", context / original)
    weights = [1.0, 0.0]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        weights = [_number(rope, "mscale"), _number(rope, "mscale_all_dim")]
    over, under = (1 + weight * math.log(max(factor, 1)) / 10 for weight in weights)
    turns = _number(rope, "beta_slow", 1), _number(rope, "beta_fast", 32)
    size = _number(rope, "attention_factor", over / under)
    return RopeScaling("yarn", factor, original, *turns, size, bool(rope.get("truncate", True)))


def _number(rope: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if rope.get(key) is None else rope[key]
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"the RoPE parameters {quote(rope)} need a positive {key}.")
    return value


def _window(raw: dict[str, Any], family: _Family) -> dict[str, Any]:
    """Qwen2.5's configs name a window, which does nothing unless `use_sliding_window` is set."""
    by_layer, layers = family.window == "by layer", range(raw["num_hidden_layers"])
    is_on = raw.get("use_sliding_window") if by_layer else family.window == "every layer"
    window = raw["sliding_window"] if is_on else None
    first = len(layers) if window is None else raw.get("max_window_layers", 28) if by_layer else 0
    first = require_integer("max_window_layers", first, least=0)
    implied = [_SLIDING if layer >= first else _FULL for layer in layers]
    types = raw.get("layer_types") or implied
    if types != implied and not (
        by_layer
        and window is not None
        and isinstance(types, list)
        and types.count(_FULL) + types.count(_SLIDING) == len(types) == len(layers)
    ):
        raise InputError(
            f"the layer_types {quote(types)} do not fit {len(layers)} layers of "
            f"{family.architecture} with a sliding window of {quote(window)}."
            + ("" if by_layer else " In this family, layers of different types are not supported.")
        )
    sliding = tuple(layer for layer in layers if types[layer] == _SLIDING)
    return {"sliding_window": window if sliding else None, "sliding_layers": sliding}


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

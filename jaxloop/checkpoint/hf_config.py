"""config.json and generation_config.json <-> a Config, as transformers reads them.

`AutoConfig` is not used: where torch is installed it imports that, which takes seconds. A test
holds these defaults equal to its own.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxloop.checkpoint.families import FAMILIES
from jaxloop.checkpoint.families.llama import FULL, SLIDING, Family
from jaxloop.checkpoint.quantization_config import read_quantization
from jaxloop.checkpoint.rope_config import rope_fields, rope_keys
from jaxloop.checkpoint.source import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    SINGLE_FILE,
    Source,
    replicated_layers,
)
from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model.config import Config
from jaxloop.schedule.notation import MAX_STEPS
from jaxloop.schedule.stack import OwnLoop
from jaxloop.utils.files import read_json

logger = logging.getLogger(__name__)

BLOCK = "jaxloop_block"  # the key that names a saved model's subclass of Block
_OWN_TYPE = "jaxloop_"  # begins the model_type of such a model
_WEIGHTS_FILE = "transformers_weights"  # the key that sends transformers to a file of weights

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# Keys that transformers obeys in every family -> the values that jaxloop runs, and what others do.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "is_causal": ((True,), "makes it an encoder, which cannot reply"),
    "per_layer_config": ((None, {}), "gives layers settings of their own, which is not supported"),
    "configuration_files": ((None, []), f"names other configs. Save the right one as {CONFIG}"),
    _WEIGHTS_FILE: (
        (None, SINGLE_FILE, INDEX),
        f"names other weights. Rename that file to {SINGLE_FILE} or {INDEX}, and remove the key",
    ),
}
# An export has neither the source's code and files, nor its layers.
_NOT_EXPORTED = ("auto_map", _WEIGHTS_FILE, "layer_types", "mlp_layer_types")


def read_config(source: Source, *, block_name: str | None = None) -> Config:
    """The checkpoint's Config, which every reader of its weights asks for first.

    So this refuses a checkpoint whose model is in doubt: one with an adapter beside its weights,
    or one that was saved with a subclass of Block, unless the caller names a class.
    """
    source.require_adapter_choice()
    raw = _read_raw(source)
    if BLOCK in raw and block_name is None:
        raise InputError(
            f"{source.name} was saved with layers of the class {raw[BLOCK]}, and a folder holds no "
            "code. Give that class to jaxloop.load as block=, and the model to eval.evaluate."
        )
    if raw.get(BLOCK, block_name) != block_name:
        logger.warning("%s was saved with %s, not %s.", source.name, raw[BLOCK], block_name)
    generation = source.folder / GENERATION_CONFIG
    stop_ids = read_json(generation).get("eos_token_id") if generation.exists() else None
    if source.adapter and (raw.get("quantization_config") or raw.get("quantization")):
        raise InputError(
            f"{source.name} is quantised, and merging an adapter would round its weights again. "
            "Give its unquantised release as --model, and the adapter as --adapter."
        )
    try:
        return _config(raw if stop_ids is None else raw | {"eos_token_id": stop_ids})
    except InputError as problem:
        raise InputError(f"In the config of {source.name}: {problem}") from None


def read_unquantised_config(source: Source, action: str) -> Config:
    """`read_config` for a command that copies tensors, and so refuses a quantised checkpoint."""
    config = read_config(source)
    if config.quantization is not None:
        raise InputError(
            f"{source.name} is quantised with {config.quantization.method}, so it loads as it is, "
            f"and cannot be {action}. Use the model's unquantised release."
        )
    return config


def stores_bfloat16(source: Source) -> bool:
    """Whether its config says so, and it has no adapter to merge."""
    raw = _read_raw(source)
    raw |= _family(raw).text_config(raw)
    return source.adapter is None and (raw.get("dtype") or raw.get("torch_dtype")) == "bfloat16"


def family_of(source: Source) -> Family:
    return _family(_read_raw(source))


def deepened(
    source: Source, config: Config, path: Sequence[int], dtype: str | None = None
) -> dict[str, Any]:
    """The source's config.json, for the model whose layers are copied out along `path`."""
    return _along(_read_raw(source), config, path) | _dtype_keys(dtype)


def with_own_passes(
    source: Source, config: Config, passes: int, dtype: str | None
) -> dict[str, Any]:
    """The source's config.json, with another number of passes for the model's own loop."""
    raw = _read_raw(source) | {"tie_word_embeddings": config.tied_head}
    if source.commit and isinstance(code := raw.get("auto_map"), dict):
        # An export holds no code, so transformers is sent to the source's repository for it.
        raw["auto_map"] = {
            key: name if "--" in name else f"{source.name}--{name}" for key, name in code.items()
        }
    return raw | family_of(source).passes_keys(config, passes) | _dtype_keys(dtype)


def _dtype_keys(dtype: str | None) -> dict[str, str]:
    return {"dtype": dtype, "torch_dtype": dtype} if dtype else {}


def _along(raw: dict[str, Any], config: Config, path: Sequence[int]) -> dict[str, Any]:
    """The config.json of the language model alone, with its layers copied out along `path`."""
    raw = dict(_family(raw).text_config(raw))
    family = FAMILIES[raw["model_type"]]
    for key in (*_NOT_EXPORTED, *family.layer_shorthands):
        raw.pop(key, None)
    raw |= {"architectures": [family.architecture], "num_hidden_layers": len(path)}
    raw |= {"tie_word_embeddings": config.tied_head}

    def copies(layers: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(step for step, layer in enumerate(path) if layer in layers)

    hybrid = config.hybrid
    deep = replace(
        config,
        num_layers=len(path),
        sliding_layers=copies(config.sliding_layers),
        no_rope_layers=copies(config.no_rope_layers),
        variant=hybrid and replace(hybrid, linear_layers=copies(hybrid.linear_layers)),
    )
    return raw | family.layer_keys(deep)


def config_json(config: Config) -> dict[str, Any]:
    """The config.json that reads back as `config`, in the first family that can express it."""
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
        "hidden_act": config.activation,
        "attention_bias": config.output_bias,
        "mlp_bias": config.mlp_bias,
        "tie_word_embeddings": config.tied_head,
        "eos_token_id": list(config.stop_ids) or None,
        "sliding_window": config.sliding_window,
    }
    for family in FAMILIES.values():
        if bool(family.passes_key) != bool(config.own_loop):
            continue
        names = {"architectures": [family.architecture], "model_type": family.model_type}
        candidate: dict[str, Any] = names | raw
        candidate |= rope_keys(config) | family.keys(config) | family.layer_keys(config)
        for field, key in family.variant_keys.items():
            candidate[key] = getattr(config.variant, field, None)
        if config.own_loop:
            candidate |= family.passes_keys(config, config.own_loop.passes)
        with suppress(InputError):
            if _config(candidate) == config:
                return candidate
    raise InputError(
        "No Hugging Face family has this config's mix of biases, norms, windows and RoPE, so no "
        "config.json can describe it."
    )


def for_subclass(raw: dict[str, Any], block_name: str) -> dict[str, Any]:
    """A config.json that names a subclass of Block, and that only jaxloop accepts.

    Other programs would run ordinary layers. They stop at the unknown model_type and architecture.
    A model class of transformers checks neither, so it is sent to a file that cannot be weights,
    whose name its error quotes.
    """
    return raw | {
        BLOCK: block_name,
        "model_type": _OWN_TYPE + raw["model_type"],
        "architectures": [f"JaxloopWith{block_name.rpartition('.')[2]}Layers"],
        _WEIGHTS_FILE: f"Only jaxloop.load(folder, block={block_name}) reads this folder",
    }


def _read_raw(source: Source) -> dict[str, Any]:
    """config.json, without what `for_subclass` did, and with any layers that an adapter copies."""
    raw = read_json(source.folder / CONFIG)
    if BLOCK in raw:
        raw["model_type"] = str(raw.get("model_type")).removeprefix(_OWN_TYPE)
        raw["architectures"] = raw[_WEIGHTS_FILE] = None
    if (path := replicated_layers(source)) is None:
        return raw
    config = _config(raw)
    if config.own_loop or max(path) >= config.num_layers:
        raise InputError(f"The adapter's layer_replication does not fit {source.name}.")
    return _along(raw, config, path)


def _family(raw: dict[str, Any]) -> Family:
    """The family of this config.json, whose model_type and architecture must agree.

    A trainer may prefix the architecture, as FSDP does. A prefix is refused if the checkpoint has
    code of its own, since the model could then be anything.
    """
    family = FAMILIES.get(str(raw.get("model_type")))
    named = raw.get("architectures")
    if family is not None:
        if named in (None, [family.architecture]):
            return type(family)(raw)
        is_prefixed = isinstance(named, list) and len(named) == 1 and not raw.get("auto_map")
        if is_prefixed and str(named[0]).endswith(family.architecture):
            return type(family)(raw)
    raise InputError(
        f"the architecture {quote(named)} of model_type {quote(raw.get('model_type'))} is not "
        f"supported. Use one of {', '.join(known.architecture for known in FAMILIES.values())}."
    )


def _config(raw: dict[str, Any]) -> Config:
    quantization = read_quantization(raw)
    family = _family(raw)
    if quantization and not family.may_be_quantised:
        raise InputError(
            f"{family.model_type} quantised with {quantization.method} is not supported. Use the "
            "unquantised release, with --quantize if it is too large."
        )
    _refuse_unsupported(raw | family.text_config(raw))
    raw = family.in_llamas_terms(family.defaults | family.text_config(raw))
    for key in (*_SIZES, "max_position_embeddings"):
        require_integer(key, raw.get(key), most=MAX_STEPS if key == "num_hidden_layers" else None)

    heads = raw["num_attention_heads"]
    stop_ids = raw.get("eos_token_id")
    if not isinstance(stop_ids, list):
        stop_ids = [] if stop_ids is None else [stop_ids]
    biases: dict[str, Any] = {
        "qkv_bias": raw.get("attention_bias", False),
        "output_bias": raw.get("attention_bias", False),
        "mlp_bias": raw.get("mlp_bias", False),
    }
    head_dim = require_integer("head_dim", raw.get("head_dim") or raw["hidden_size"] // heads)
    activation = raw.get("hidden_act", "silu")
    rope = rope_fields(raw, head_dim, may_be_partial=family.has_partial_rope)
    rope["context_length"] = min([rope["context_length"], *_chunk_limits(raw)])
    return Config(
        vocab_size=raw["vocab_size"],
        hidden_size=raw["hidden_size"],
        intermediate_size=raw["intermediate_size"],
        num_layers=raw["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        activation="silu" if activation == "swish" else activation,
        norm_eps=raw.get("rms_norm_eps", 1e-6),
        tied_head=raw.get("tie_word_embeddings", False),
        stop_ids=tuple(stop_ids),
        quantization=quantization,
        **biases | rope | _loop_and_variant(raw, family) | family.fields(raw),
        **_window(raw, family),
    )


def _loop_and_variant(raw: dict[str, Any], family: Family) -> dict[str, Any]:
    """The fields of Config that follow from the family's `passes_key` and `variant`."""
    fields: dict[str, Any] = {}
    if key := family.passes_key:
        layers = family.looped_layers(raw)
        passes = require_integer(key, raw.get(key), most=family.most_passes(raw))
        fields["own_loop"] = OwnLoop(layers.start, layers.stop, passes)
    if family.variant:
        settings = {field: raw.get(key) for field, key in family.variant_keys.items()}
        fields["variant"] = family.variant(**settings)
    return fields


def _chunk_limits(raw: dict[str, Any]) -> Iterator[int]:
    """The lengths past which attention by chunks, which jaxloop lacks, differs from its own."""
    if (size := raw.get("attention_chunk_size")) is not None:
        yield require_integer("attention_chunk_size", size)
    if dual := raw.get("dual_chunk_attention_config"):
        if not isinstance(dual, dict):
            raise InputError(f"dual_chunk_attention_config {quote(dual)} needs a chunk_size.")
        size = require_integer("The dual chunk_size", dual.get("chunk_size"))
        local = require_integer("The dual local_size", dual.get("local_size", 0), 0, size - 1)
        yield size  # later queries share one position
        yield 2 * (size - local)  # a third chunk sees the first from a fixed position
        if original := dual.get("original_max_position_embeddings"):
            yield require_integer("The original context", original)  # then scores are scaled


def _window(raw: dict[str, Any], family: Family) -> dict[str, Any]:
    """The fields of Config that give the sliding window and its layers."""
    by_layer = family.has_layer_types
    layers = range(raw["num_hidden_layers"])
    window = family.window(raw)
    types = raw.get("layer_types") or _implied_types(raw, family)
    is_valid = (
        by_layer
        and window is not None
        and isinstance(types, list)
        and types.count(FULL) + types.count(SLIDING) == len(types) == len(layers)
    )
    if not is_valid and types != _implied_types(raw, family):
        raise InputError(
            f"the layer_types {quote(types)} do not fit {len(layers)} layers of "
            f"{family.architecture} with a sliding window of {quote(window)}."
            + ("" if by_layer else " In this family, layers of different types are not supported.")
        )
    sliding = tuple(layer for layer in layers if types[layer] == SLIDING)
    return {"sliding_window": window if sliding else None, "sliding_layers": sliding}


def _implied_types(raw: dict[str, Any], family: Family) -> list[str]:
    has_window = family.window(raw) is not None
    layers = range(raw["num_hidden_layers"])
    return [SLIDING if has_window and family.slides(raw, layer) else FULL for layer in layers]


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    for key, (supported, effect) in _UNSUPPORTED.items():
        if key in raw and raw[key] not in supported:
            raise InputError(f"{key} {quote(raw[key])} {effect}.")

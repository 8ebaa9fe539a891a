"""The `quantization_config` of an AWQ, GPTQ or FP8 checkpoint -> a Quantization."""

from typing import Any

from jaxloop.errors import InputError, quote, require_integer
from jaxloop.model.config import Quantization

_REMEDY = "Use a 4-bit AWQ or GPTQ release, an FP8 one, or the unquantised one."

# For each method: a key -> the values that are supported, where None stands for its absence.
_SUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "awq": {
        "bits": (4,),
        "version": (None, "gemm"),
        "format": (None, "gemm"),
        "checkpoint_format": (None, "gemm"),
        "zero_point": (None, True),
        "backend": (None, "auto", "autoawq"),
    },
    "gptq": {
        "bits": (4,),
        "format": (None, "gptq"),
        "checkpoint_format": (None, "gptq"),
        "is_marlin_format": (None, False),
    },
    "fp8": {
        "fmt": (None, "e4m3"),
        "activation_scheme": (None, "dynamic", "static"),
        "scale_fmt": (None, "float"),
    },
}
_IN_EVERY_METHOD: dict[str, tuple[Any, ...]] = {
    "lm_head": (None, False),
    "dynamic": (None, {}),
    "adapter": (None,),
    "rotation": (None,),
    "pack_dtype": (None, "int32"),
}


def read_quantization(raw: dict[str, Any]) -> Quantization | None:
    """The quantisation in a config.json, if any. Refuses an unsupported one, by its name."""
    if not (settings := raw.get("quantization_config") or raw.get("quantization")):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method is None:  # MLX and early bitsandbytes do not name themselves
        method = "bitsandbytes" if "load_in_" in str(settings) else "MLX"
    method = str(method)
    if method.lower() not in _SUPPORTED:
        raise InputError(f"the checkpoint is quantised with {method}. {_REMEDY}")
    method = method.lower()
    for key, supported in (_SUPPORTED[method] | _IN_EVERY_METHOD).items():
        value = settings.get(key)
        if (value.lower() if isinstance(value, str) else value) not in supported:
            raise InputError(
                f"{method.upper()} with {key} {quote(value)} is not supported. {_REMEDY}"
            )
    if method == "fp8":
        block = settings.get("weight_block_size")
        if block is None:  # one scale for each matrix
            return Quantization("fp8", None, method, block_rows=None)
        if not isinstance(block, list) or len(block) != 2:
            raise InputError(f"the weight_block_size {quote(block)} is not a pair of sizes.")
        rows, group = (require_integer("weight_block_size", size) for size in block)
        return Quantization("fp8", group, method, block_rows=rows)
    size = settings.get("group_size", 128)
    by_group = None if size == -1 else require_integer("group_size", size)
    return Quantization("int4", by_group, method, reordered=bool(settings.get("desc_act")))

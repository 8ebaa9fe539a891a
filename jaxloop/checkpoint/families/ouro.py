"""Ouro, whose whole stack loops. Its layers are Gemma's sandwich of norms, under other names."""

from typing import ClassVar

from jaxloop.checkpoint.families.llama import NO_BIASES, Json
from jaxloop.checkpoint.families.qwen import Qwen2
from jaxloop.errors import InputError, quote
from jaxloop.model import variants

# A module's name in the released files -> ours.
_OURS = {
    "input_layernorm_2": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "post_attention_layernorm_2": "post_feedforward_layernorm",
    "early_exit_gate": "own_loop.early_exit_gate",
}
_STORED = {ours.rpartition(".")[2]: theirs for theirs, ours in _OURS.items()}


class Ouro(Qwen2):
    model_type = "ouro"
    architecture = "OuroForCausalLM"
    defaults: ClassVar[Json] = Qwen2.defaults | {"total_ut_steps": 4}
    passes_key = "total_ut_steps"
    variant = variants.OuroConfig
    may_be_quantised = False

    def our_name(self, name: str) -> str:
        return ".".join(_OURS.get(part, part) for part in name.split("."))

    def stored_name(self, name: str) -> str:
        return ".".join(_STORED.get(part, part) for part in name.split(".") if part != "own_loop")

    def fields(self, raw: Json) -> Json:
        if (threshold := raw.get("early_exit_threshold")) not in (None, 1):
            raise InputError(
                f"early_exit_threshold {quote(threshold)} lets a gate choose each token's pass, "
                "which is not supported. Set it to 1, and see @halt."
            )
        if raw.get("early_exit_step") is not None:
            raise InputError("early_exit_step is not supported. Remove it, and use --loop own:xR.")
        return NO_BIASES | {"norms": "both"}

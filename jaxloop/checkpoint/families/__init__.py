"""The model families that load, by `model_type`. Each tells how it differs from Llama."""

from jaxloop.checkpoint.families.dory import Dory
from jaxloop.checkpoint.families.gemma import Gemma2, Gemma3, Gemma3WithVision
from jaxloop.checkpoint.families.granite import GraniteMoe
from jaxloop.checkpoint.families.hrm import HrmText
from jaxloop.checkpoint.families.huginn import Huginn
from jaxloop.checkpoint.families.llama import Family
from jaxloop.checkpoint.families.mistral import Ministral3, Ministral3WithVision, Mistral, Mixtral
from jaxloop.checkpoint.families.nanbeige import Nanbeige
from jaxloop.checkpoint.families.olmo import Olmo2, Olmo3
from jaxloop.checkpoint.families.ouro import Ouro
from jaxloop.checkpoint.families.phi import Phi3
from jaxloop.checkpoint.families.qwen import Qwen2, Qwen2Moe, Qwen3, Qwen3Moe
from jaxloop.checkpoint.families.qwen_hybrid import (
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Qwen35MoeWithVision,
    Qwen35WithVision,
)
from jaxloop.checkpoint.families.smollm import SmolLM3

# `jaxloop.save` writes a model in the first of these that can describe it.
_DENSE = Qwen2, Qwen3, Family, Mistral, Gemma2, Gemma3, Olmo2, Olmo3, Phi3, SmolLM3, Ministral3
_MIXTURES = Qwen3Moe, Mixtral, GraniteMoe, Qwen2Moe
_HYBRIDS = Qwen35, Qwen35Moe, Qwen3Next
_LOOPED = Ouro, Dory, Nanbeige, Huginn, HrmText
_WITH_VISION = Gemma3WithVision, Ministral3WithVision, Qwen35WithVision, Qwen35MoeWithVision
FAMILIES: dict[str, Family] = {
    family.model_type: family()
    for family in (*_DENSE, *_MIXTURES, *_HYBRIDS, *_LOOPED, *_WITH_VISION)
}

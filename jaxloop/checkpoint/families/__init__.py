"""The model families that load, by `model_type`. Each tells how it differs from Llama."""

from jaxloop.checkpoint.families.gemma import Gemma2, Gemma3, Gemma3WithVision
from jaxloop.checkpoint.families.granite import GraniteMoe
from jaxloop.checkpoint.families.llama import Family, Mistral
from jaxloop.checkpoint.families.mixtral import Mixtral
from jaxloop.checkpoint.families.olmo import Olmo2
from jaxloop.checkpoint.families.phi import Phi3
from jaxloop.checkpoint.families.qwen import Qwen2, Qwen3, Qwen3Moe
from jaxloop.checkpoint.families.smollm import SmolLM3

# `jaxloop.save` writes a model in the first of these that can describe it.
_DENSE = Qwen2, Qwen3, Family, Mistral, Gemma2, Gemma3, Gemma3WithVision, Olmo2, Phi3, SmolLM3
_MIXTURES = Qwen3Moe, Mixtral, GraniteMoe
FAMILIES: dict[str, Family] = {each.model_type: each() for each in (*_DENSE, *_MIXTURES)}

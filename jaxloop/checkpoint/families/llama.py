"""Llama, which the other families subclass."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from jaxloop.errors import InputError, quote
from jaxloop.model.config import Config
from jaxloop.model.variants import VariantConfig
from jaxloop.schedule.notation import MAX_STEPS

Json = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
NO_BIASES = {"qkv_bias": False, "output_bias": False, "mlp_bias": False}


def interval_of(layers: Collection[int], num_layers: int) -> int | None:
    """The n for which these are exactly every nth layer, counting from 1, if there is one."""
    interval = min(layers, default=num_layers) + 1
    return interval if set(layers) == set(range(interval - 1, num_layers, interval)) else None


class ExpertNames(NamedTuple):
    """What a layer's tensors are called. `{}` stands for an expert, if each has tensors of its own.

    Where the gate and up projections have one name, a tensor holds the rows of both.
    """

    router: str
    gate_proj: str
    up_proj: str
    down_proj: str


class Family:
    """How a family's config.json, called `raw`, and its tensors describe a model. Here, Llama's."""

    model_type = "llama"
    architecture = "LlamaForCausalLM"
    # What transformers takes a key to be when the config leaves it out.
    defaults: ClassVar[Json] = {"max_position_embeddings": 2_048, "eos_token_id": 2}
    has_layer_types = False  # whether the key `layer_types` may say which layers slide
    # Keys that describe the layers by a rule, which an export's layers may not follow.
    layer_shorthands: tuple[str, ...] = ()
    has_partial_rope = False
    passes_key = ""  # of a model that loops by design: the key that gives its passes
    variant: type[VariantConfig] | None = None  # of layers, or of a loop, that are unlike Llama's
    variant_keys: ClassVar[Mapping[str, str]] = {}  # each field of that -> its key
    renamed: ClassVar[Mapping[str, str]] = {}  # parts of its tensors' names -> ours, in this order
    may_be_quantised = True  # whether its AWQ, GPTQ and FP8 checkpoints load
    # A module of the checkpoint -> ours, whose rows it holds in this order.
    fused: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    expert_names: ExpertNames | None = None  # of a mixture of experts

    def __init__(self, raw: Json | None = None) -> None:
        self.raw = self.defaults | (raw or {})  # of the checkpoint whose tensors are being named

    def looped_layers(self, raw: Json) -> range:
        """The layers of its own loop, if it has a `passes_key`."""
        return range(raw["num_hidden_layers"])

    def most_passes(self, raw: Json) -> int:
        depth: int = raw["num_hidden_layers"]
        return MAX_STEPS // depth

    def passes_keys(self, config: Config, passes: int) -> Json:
        """The keys that give a model's own loop so many passes."""
        return {self.passes_key: passes}

    @property
    def fused_parts(self) -> list[str]:
        """The projections that it stores as parts of one matrix."""
        return [part for parts in self.fused.values() for part in parts]

    def fused_groups(self, config: Config, module: str) -> int:
        """Into how many groups a fused module's rows are cut, each with its share of every part."""
        return 1

    @property
    def stacks(self) -> dict[str, int]:
        """If its files have several lists of layers: their names and lengths, in order."""
        return {}

    @cached_property
    def _renamed(self) -> list[tuple[str, str]]:
        theirs = (f"{name}.{i}." for name, size in self.stacks.items() for i in range(size))
        layers = [(name, f"model.layers.{layer}.") for layer, name in enumerate(theirs)]
        return [*layers, *self.renamed.items()]

    def our_name(self, name: str) -> str:
        """A tensor's name as the model has it, from the name that the family gives it."""
        for theirs, ours in self._renamed:
            name = name.replace(theirs, ours)
        return name

    def stored_name(self, name: str) -> str:
        """The inverse of `our_name`."""
        for theirs, ours in reversed(self._renamed):
            name = name.replace(ours, theirs)
        return name

    def text_config(self, raw: Json) -> Json:
        """The config.json of the language model alone."""
        return raw

    def in_llamas_terms(self, raw: Json) -> Json:
        """The config.json, with Llama's keys for what this family spells otherwise."""
        return raw

    def fields(self, raw: Json) -> Json:
        """The fields of Config that Llama's keys, `passes_key` and `variant` do not give."""
        return {}

    def keys(self, config: Config) -> Json:
        """The inverse of `fields`, `window` and `looped_layers`, for `jaxloop.save` to write."""
        return {}

    def window(self, raw: Json) -> Any:
        """The size of the sliding window as the config gives it, or None if there is none."""
        return None

    def slides(self, raw: Json, layer: int) -> bool:
        """Whether this layer has the window, if the config has no `layer_types`."""
        return True

    def layer_keys(self, config: Config) -> Json:
        """The keys that vary by layer, which an export rewrites."""
        layers = range(config.num_layers)
        types = [SLIDING if layer in config.sliding_layers else FULL for layer in layers]
        return {"layer_types": types} if self.has_layer_types else {}


class WithVision(Family):
    """A multimodal checkpoint, of which only the language model is read."""

    text_family: ClassVar[type[Family]]

    def text_config(self, raw: Json) -> Json:
        if not isinstance(text := raw.get("text_config"), dict):
            raise InputError(f"a {self.model_type} model needs a text_config.")
        shared = ("eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype")
        inherited = {key: raw[key] for key in shared if raw.get(key) is not None}
        inner = self.text_family
        names: Json = {"model_type": inner.model_type, "architectures": [inner.architecture]}
        return text | inherited | names


def rope_by_layer_type(raw: Json) -> tuple[Json, Json]:
    """The RoPE parameters of the full layers, and those of the sliding layers.

    From transformers 5, `rope_parameters` may have both.
    """
    given = raw.get("rope_parameters") or {}
    scaling = raw.get("rope_scaling") or {}
    parts = [scaling, *given.values()] if isinstance(given, dict) else [given]
    if not all(isinstance(part or {}, dict) for part in parts):
        raise InputError(f"the RoPE parameters {quote(given or scaling)} are not supported.")
    full, sliding = (given.get(kind) or {} for kind in (FULL, SLIDING))
    is_scaled = sliding.get("rope_type", sliding.get("type", "default")) != "default"
    if set(given) - {FULL, SLIDING} or is_scaled:
        raise InputError(f"the RoPE parameters {quote(given)} are not supported.")
    return full | scaling, sliding

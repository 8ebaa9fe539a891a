"""The kinds of layer and of loop that `Config.variant` selects."""

from types import NoneType

from jaxloop.errors import InputError
from jaxloop.model import variants
from jaxloop.model.block import Block
from jaxloop.model.config import Config
from jaxloop.model.kinds.dory import DoryBlock, DoryLoop
from jaxloop.model.kinds.hrm import HrmBlock, HrmLoop
from jaxloop.model.kinds.huginn import HuginnBlock, HuginnLoop
from jaxloop.model.kinds.hybrid import GatedAttentionBlock, LinearAttentionBlock
from jaxloop.model.kinds.ouro import NanbeigeLoop, OuroLoop
from jaxloop.model.loop import ModelLoop
from jaxloop.model.subclasses import check_overrides

# The type of `Config.variant` -> the class of its layers, and that of its own loop.
_KINDS: dict[type, tuple[type[Block], type[ModelLoop] | None]] = {
    NoneType: (Block, None),
    variants.Hybrid: (GatedAttentionBlock, None),
    variants.OuroConfig: (Block, OuroLoop),
    variants.NanbeigeConfig: (Block, NanbeigeLoop),
    variants.DoryConfig: (DoryBlock, DoryLoop),
    variants.HuginnConfig: (HuginnBlock, HuginnLoop),
    variants.HrmConfig: (HrmBlock, HrmLoop),
}


def loop_class(config: Config) -> type[ModelLoop] | None:
    _, loop = _KINDS[type(config.variant)]
    return loop


def layer_classes(config: Config, block: type[Block] = Block) -> list[type[Block]]:
    """The class of each layer. `block` is any subclass that the user gave."""
    check_overrides(block)
    layers = range(config.num_layers)
    base, _ = _KINDS[type(config.variant)]
    if isinstance(config.variant, variants.Hybrid):
        if block is not Block:
            raise InputError("This model has two kinds of layer, so block= cannot replace them.")
        linear = config.variant.linear_layers
        return [LinearAttentionBlock if layer in linear else base for layer in layers]
    if block is not Block and not issubclass(block, base):
        raise InputError(f"For this model, block= must subclass {base.__module__}.{base.__name__}.")
    if base is DoryBlock and block.attention_branch is not Block.attention_branch:
        raise InputError(
            "Dory's attention needs the layer's input too, so override finish instead."
        )
    return [base if block is Block else block] * len(layers)

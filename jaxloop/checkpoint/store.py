"""What the two stored formats have in common: named tensors, checked against the model's."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxloop.checkpoint.families.llama import Family
from jaxloop.errors import InputError
from jaxloop.model.block import Block
from jaxloop.model.config import Config
from jaxloop.model.parameters import Parameter, parameters
from jaxloop.model.quantized import PACKED_DTYPES

Shapes = dict[str, jax.ShapeDtypeStruct]
Part = dict[str, str]  # tensors that are read together -> the parameters that they fill

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
logger = logging.getLogger(__name__)

# From torch.compile, DistributedDataParallel, FSDP and activation checkpointing, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# From TRL's model with a value head, and from multimodal models. Some releases of transformers
# repeat `language_model.` when they save Qwen3.5, and put it before the vision tower's names too.
_OUTER = re.compile(r"^(pretrained_model|language_model)\.|(?<=^model\.)(language_model\.)+")
_LANGUAGE_MODEL = re.compile(r"lm_head\.|model\.(?!(vision_tower|multi_modal_projector|visual)\.)")
_MODULE = re.compile(r"^((model\.(language_model\.)*)?[^.]*).*")


class Store(Protocol):
    """Tensors under their Hugging Face names."""

    tensors: Shapes

    def read(self, wanted: Shapes) -> Iterator[tuple[str, jax.Array]]:
        """These tensors, each in the dtype and sharding asked for."""

    def read_whole(self, name: str) -> np.ndarray:
        """A tensor on the host, as it is stored."""


class Derived(NamedTuple):
    """A tensor that is computed when it is read."""

    shape: jax.ShapeDtypeStruct
    compute: Callable[[], np.ndarray]


class DerivedStore:
    """Another store, with some tensors added, replaced or dropped."""

    def __init__(self, base: Store, derived: dict[str, Derived], dropped: Iterable[str] = ()):
        self._base, self._derived = base, derived
        dropped = set(dropped)
        self.tensors = {name: shape for name, shape in base.tensors.items() if name not in dropped}
        self.tensors |= {name: tensor.shape for name, tensor in derived.items()}

    def read(self, wanted: Shapes) -> Iterator[tuple[str, jax.Array]]:
        stored = {name: target for name, target in wanted.items() if name not in self._derived}
        if stored:
            yield from self._base.read(stored)
        for name, target in wanted.items():
            if name in self._derived:
                shard_of = self.read_whole(name).astype(target.dtype, copy=False).__getitem__
                yield name, jax.make_array_from_callback(target.shape, target.sharding, shard_of)

    def read_whole(self, name: str) -> np.ndarray:
        derived = self._derived.get(name)
        return derived.compute() if derived else self._base.read_whole(name)


def with_replicated_layers(store: Store, path: Sequence[int] | None) -> Store:
    """The store whose layer `i` is a copy of layer `path[i]`. With no path, the same store."""
    if path is None:
        return store
    by_layer: defaultdict[int, list[str]] = defaultdict(list)
    for name in store.tensors:
        if match := re.match(r"model\.layers\.(\d+)\.", name):
            by_layer[int(match[1])].append(name)
    copies = {}
    for step, layer in enumerate(path):
        for name in by_layer[layer]:
            new_name = name.replace(f".{layer}.", f".{step}.", 1)
            copies[new_name] = Derived(store.tensors[name], partial(store.read_whole, name))
    return DerivedStore(store, copies, {name for names in by_layer.values() for name in names})


def tensor_name(parameter: str, layer: int) -> str:
    """The name that Hugging Face's checkpoints give this parameter in this layer."""
    name = re.sub(r"^layers\.", f"layers.{layer}.", parameter)
    name = name.replace(".base_module.", ".")  # the matrix that an `nnx.LoRA` wraps
    return name if name == HEAD else f"model.{name}"


def stored_parameters(config: Config, block: type[Block] = Block) -> tuple[Parameter, ...]:
    """The model's parameters as its checkpoint has them, which may have quantised some."""
    return parameters(config, quantization=config.quantization, block=block)


class Contents:
    """Which of a store's tensors fills which parameter. Refuses a store that does not fit."""

    def __init__(
        self, store: Store, config: Config, source_name: str, block: type[Block] = Block
    ) -> None:
        embedding = EMBEDDING
        if config.tied_head and HEAD in store.tensors:
            # As transformers does: tie to whichever is there, and untie two that differ.
            if EMBEDDING not in store.tensors:
                embedding = HEAD
            elif not _equal(store, EMBEDDING, HEAD):
                config = replace(config, tied_head=False)
        self.config, self._block = config, block
        params = stored_parameters(config, block)
        table = "embed_tokens.weight"
        unstacked = [param.name for param in params if not param.stacked]
        small = {tensor_name(name, 0): name for name in unstacked if name not in (table, HEAD)}
        # The head is apart from the embedding, as either is larger than a layer.
        self.outer = [{embedding: table} | small]
        if not config.tied_head:
            self.outer.append({HEAD: HEAD})
        stacked = [param for param in params if param.stacked]
        known = set(store.tensors)
        known.update(tensor_name(param.name, 0) for param in stored_parameters(config))
        # What a subclass of Block adds, and the store lacks, keeps the value from its constructor.
        self.untrained = [
            param.name for param in stacked if tensor_name(param.name, 0) not in known
        ]
        stacked = [param for param in stacked if param.name not in self.untrained]
        self.layers = [
            {
                tensor_name(param.name, layer): param.name
                for param in stacked
                if layer in param.layers
            }
            for layer in range(config.num_layers)
        ]
        self.tensors = {name: part[name] for part in self.outer + self.layers for name in part}
        self._check(store.tensors, source_name)

    def _check(self, tensors: Shapes, source_name: str) -> None:
        by_name = {param.name: param for param in stored_parameters(self.config, self._block)}
        expected = {name: by_name[parameter] for name, parameter in self.tensors.items()}
        _check_dtypes(tensors, expected, source_name)
        unknown = [
            name
            for name in tensors
            if name not in expected and name != HEAD and not name.endswith("rotary_emb.inv_freq")
        ]
        if self._block is Block:
            described = "config.json"
            remedy = ""
        else:
            described = self._block.__name__
            remedy = " A module that wraps one of Block's own must hold it as base_module."
        missing = [name for name in expected if name not in tensors]
        for names, problem in ((missing, "is missing"), (unknown, "is unknown")):
            if names:
                more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                raise InputError(
                    f"In {source_name}, the tensor {names[0]}{more} {problem}. "
                    f"The weights do not match {described}.{remedy}"
                )
        for name, parameter in expected.items():
            shape = parameter.tensor_shape
            if tensors[name].shape != shape:
                raise InputError(
                    f"In {source_name}, the tensor {name} has shape {tensors[name].shape}, "
                    f"and {described} implies {shape}."
                )


def _check_dtypes(tensors: Shapes, expected: dict[str, Parameter], source_name: str) -> None:
    for name, stored in tensors.items():
        is_packed = stored.dtype in PACKED_DTYPES or stored.dtype == np.int32
        wanted = expected.get(name)
        if wanted and name.endswith(".weight") and wanted.dtype in PACKED_DTYPES and not is_packed:
            raise InputError(
                f"In {source_name}, the tensor {name} is not quantised. A mix of quantised and "
                "plain layers is not supported."
            )
        if is_packed and (wanted is None or wanted.dtype != stored.dtype):
            raise InputError(
                f"In {source_name}, the tensor {name} has dtype {stored.dtype}, so it looks "
                "quantised in a way that config.json does not describe, or that is not supported."
            )


def stored_bytes(store: Store, names: Iterable[str], dtype: np.dtype | None = None) -> int:
    """The bytes of these tensors, as they are stored or else in `dtype`."""
    tensors = (store.tensors[name] for name in names)
    return sum(
        tensor.size * (tensor.dtype if dtype is None else dtype).itemsize for tensor in tensors
    )


def _equal(store: Store, first: str, second: str) -> bool:
    return np.array_equal(store.read_whole(first), store.read_whole(second))


def plain_name(stored: str, family: Family) -> str | None:
    """A tensor's name in the language model, or None for one outside it, as in a training head."""
    unwrapped = ".".join(part for part in stored.split(".") if part not in _WRAPPERS)
    name = family.our_name(_OUTER.sub("", unwrapped))
    return name if _LANGUAGE_MODEL.match(name) else None


def warn_of_unused(source_name: str, stored: Collection[str]) -> None:
    if stored:
        modules = sorted({_MODULE.sub(r"\1", name) for name in stored})
        logger.warning(
            "In %s, the language model does not use the tensors of %s. They are passed over.",
            source_name,
            ", ".join(modules),
        )

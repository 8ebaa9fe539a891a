"""A model in memory -> a Hugging Face folder, or a fingerprint of all that it computes."""

import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxloop.checkpoint.destination import copy_files, filling, refuse_used, require_room_in
from jaxloop.checkpoint.hf_config import BLOCK, config_json
from jaxloop.checkpoint.origin import checked_tokenizer
from jaxloop.checkpoint.safetensors_store import write_shards
from jaxloop.checkpoint.source import CONFIG, DESCRIPTION, GENERATION_CONFIG, TOKENIZER
from jaxloop.checkpoint.store import tensor_name
from jaxloop.errors import InputError
from jaxloop.model.block import Block
from jaxloop.model.decoder import Model
from jaxloop.model.layouts import abstract_layers
from jaxloop.model.parameters import abstract_model, arrays_of
from jaxloop.runtime import hosts
from jaxloop.runtime.sharding import on_mesh
from jaxloop.utils.files import local_path, read_json, write_json

logger = logging.getLogger(__name__)


def save(model: Model, folder: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write a model as it is in memory, as a Hugging Face checkpoint.

    `load`, every command and transformers read the folder. The exception is a model whose layers
    are a subclass of `Block`: a folder holds no code, so only `load(folder, block=...)` reads it.

    Args:
        model: In either layout and on any mesh. int8 weights are stored as the float32 values that
            they stand for. On several hosts, every process makes this call, and the first writes.
        folder: New or empty. Nothing is overwritten.
        tokenizer: A transformers tokenizer; by default that of the model's checkpoint.

    Example:
        >>> model.norm.weight[...] *= 1.1
        >>> jaxloop.save(model, "sharper")
        >>> jaxloop.load("sharper").config == model.config
        True
    """
    if not isinstance(model, Model):
        raise InputError(
            f"save takes a jaxloop.Model and then a folder, not a {type(model).__name__}."
        )
    path, shards = local_path(folder), _tensors(model)
    config = config_json(model.config) | {"dtype": model.dtype.name}
    if model.origin is not None:
        original = read_json(model.origin.source.folder / CONFIG)
        config |= {
            key: original[key] for key in ("bos_token_id", "pad_token_id") if key in original
        }
    if (block := _block_class(model)) is not Block:
        config[BLOCK] = block.__qualname__
    if tokenizer is not None:
        checked_tokenizer(tokenizer)
    size = sum(x.size * (4 if x.dtype == jnp.int8 else x.itemsize) for x in jax.tree.leaves(model))
    hosts.from_first(lambda: refuse_used(path))
    hosts.from_first(lambda: require_room_in(path, size))
    if hosts.is_first():
        with filling(path):
            write_shards(path, shards, model.config.num_layers + 1)
            _save_description(model, path, tokenizer)
            write_json(path / CONFIG, config)  # last, because without it nothing reads the folder
    else:
        for _ in shards:  # the first process needs this one's part of each tensor
            pass
    hosts.gather(None)  # so that no process goes on before the folder is whole


def fingerprint(model: Model) -> str:
    """A hash of every weight and of the code that each layer runs, whatever the layout or mesh."""
    digest = hashlib.sha256()
    for tensors in _tensors(model):
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name}{tensor.shape}{tensor.dtype}".encode() + tensor.tobytes())
    programs: dict[Any, str] = {}
    for index, block in enumerate(abstract_layers(model.layers, model.config.num_layers)):
        if (kind := jax.tree.structure(block)) not in programs:
            programs[kind] = _program_text(block)
        digest.update(f"{programs[kind]}{block.attention_spec(index)}".encode())
    return digest.hexdigest()[:16]


def _program_text(block: Block) -> str:
    """Its traced code, which shows an edited override or a changed constant in one."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), block)
    x = jax.ShapeDtypeStruct((1, 2, block.config.hidden_size), jnp.float32)
    return jax.jit(lambda block, x, at: block(x, layer=at)).lower(shapes, x, 0).as_text()


def _tensors(model: Model) -> Iterator[dict[str, np.ndarray]]:
    """On the host and by their Hugging Face names: those outside the layers, then each layer's."""
    yield _on_host({k: v for k, v in arrays_of(model).items() if not k.startswith("layers.")}, 0)
    for index in range(model.config.num_layers):
        with on_mesh(model.mesh):
            arrays = arrays_of(model.layer(index))
        yield _on_host({f"layers.{name}": array for name, array in arrays.items()}, index)


def _on_host(arrays: dict[str, jax.Array], layer: int) -> dict[str, np.ndarray]:
    found = {name: hosts.to_host(jnp.asarray(array)) for name, array in arrays.items()}
    for name in [name for name, array in found.items() if array.dtype == np.int8]:
        if (scale := found.pop(name.removesuffix("weight") + "scale", None)) is not None:
            found[name] = found[name] * scale[:, None]
    return {
        tensor_name(name, layer): np.asarray(
            array, None if jnp.issubdtype(array.dtype, jnp.floating) else np.float32, order="C"
        )
        for name, array in found.items()
    }


def _block_class(model: Model) -> type[Block]:
    """The class of its layers. Refuses layers that the class's constructor would not rebuild."""
    blocks = abstract_layers(model.layers, model.config.num_layers)
    kind = type(blocks[0])
    rebuilt = abstract_model(model.config, model.dtype.name, model.quantize, kind)
    expected = _program_text(abstract_layers(rebuilt.layers, 1)[0])
    for index, block in {jax.tree.structure(b): (at, b) for at, b in enumerate(blocks)}.values():
        if _program_text(block) != expected:
            raise InputError(
                f"Layer {index} computes something other than a new {kind.__name__} with its "
                "weights, and a folder holds only weights. Make the change in the __init__ of a "
                "subclass of Block, and give that to load as block=."
            )
    return kind


def _save_description(model: Model, folder: Path, tokenizer: Any) -> None:
    """The tokenizer's files, and the checkpoint's generation config with the model's stop ids."""
    if model.origin is not None:
        names = [GENERATION_CONFIG] if tokenizer is not None else set(DESCRIPTION) - {CONFIG}
        if GENERATION_CONFIG in copy_files(model.origin.source, folder, names):
            stops = {"eos_token_id": list(model.config.stop_ids) or None}
            write_json(folder / GENERATION_CONFIG, read_json(folder / GENERATION_CONFIG) | stops)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if not (folder / TOKENIZER).exists():
        logger.warning("%s has no tokenizer, which the commands need. Give tokenizer=.", folder)

"""How a model's weights lie on devices, and the default for each choice that this involves."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxloop.devices import backend
from jaxloop.devices.accelerators import refuse_idle_accelerator
from jaxloop.devices.memory import (
    device_memory,
    host_memory,
    memory_remedy,
    warn_if_plan_unreliable,
)
from jaxloop.devices.sharding import (
    AnyMesh,
    Axes,
    abstract_mesh,
    device_mesh,
    mesh_text,
    model_size,
    sharding_for,
)
from jaxloop.errors import InputError
from jaxloop.model.block import Block
from jaxloop.model.config import Config, Quantization
from jaxloop.model.decoder import Model
from jaxloop.model.layouts import attention_specs
from jaxloop.model.parameters import Parameter, abstract_model, parameters
from jaxloop.utils.options import check_quantize

_WEIGHTS_SHARE = 0.75  # on the default mesh, the weights fill at most this much of a device


@dataclass(frozen=True)
class Placement:
    """The arguments of `load`, resolved. It knows every array's shape, and holds none."""

    config: Config
    dtype: np.dtype
    mesh: AnyMesh | None = None
    layout: str = "stacked"
    quantize: str | None = None
    block: type[Block] = Block
    own_windows: tuple[int | None, ...] = ()  # each layer's window, which may override `config`
    is_compact: bool = False  # whether a float32 model holds its matrices in bfloat16

    @classmethod
    def of(cls, model: Model) -> Placement:
        specs = attention_specs(model.layers, model.config.num_layers)
        windows = tuple(spec.window for spec in specs)
        is_compact = model.dtype == jnp.float32 and any(
            array.dtype == jnp.bfloat16 for array in jax.tree.leaves(model.embed_tokens)
        )
        placing = model.dtype, model.mesh, model.layout, model.quantize
        return cls(model.config, *placing, own_windows=windows, is_compact=is_compact)

    @classmethod
    def unplaced(
        cls, config: Config, dtype: DTypeLike | None, layout: str | None, quantize: str | None
    ) -> Placement:
        """A placement with no mesh yet, from the user's choices or else the back end's."""
        if config.hybrid and layout is None:
            layout = "separate"
        if config.hybrid and layout == "stacked":
            raise InputError(
                "This model's two kinds of layer cannot be stacked. Leave out --layout."
            )
        quantize = check_quantize(quantize)
        if stored := config.quantization:
            if quantize not in (None, stored.kind):
                raise InputError(
                    f"The checkpoint is already quantised with {stored.method}, and loads as it "
                    f"is. Leave out --quantize {quantize}, or use the unquantised release."
                )
            quantize = stored.kind
        has_experts = config.num_experts is not None
        layout = backend.choose_layout(layout, has_experts=has_experts, quantize=quantize)
        return cls(config, backend.compute_dtype(dtype), None, layout, quantize)

    @classmethod
    def attached(
        cls,
        config: Config,
        dtype: DTypeLike | None = None,
        mesh: str | Mesh | None = None,
        quantize: str | None = None,
        layout: str | None = None,
        block: type[Block] = Block,
        *,
        stores_bfloat16: bool = False,
    ) -> Placement:
        """The placement that `load` uses on the attached devices. Refused if weights cannot fit."""
        refuse_idle_accelerator()
        unplaced = replace(cls.unplaced(config, dtype, layout, quantize), block=block)
        memory = device_memory()
        if mesh is None:
            mesh = mesh_text(unplaced.fitted(jax.device_count(), memory).mesh)
        devices = device_mesh(mesh, config.head_groups)
        placed = replace(unplaced, mesh=devices).compacted(stores_bfloat16)
        warn_if_plan_unreliable(placed.dtype)
        if jax.local_devices()[0].platform == "cpu":
            memory = memory or host_memory() // len(devices.local_devices)
        if memory is not None and placed.weight_bytes() > memory:
            platform = backend.hardware().platform
            raise InputError(
                f"In {placed.precision} on {mesh_text(devices)}, the weights need "
                f"{placed.weight_bytes() / 1e9:.1f} GB a device, and each {platform} "
                f"device has {memory / 1e9:.1f} GB. `jaxloop plan` shows what they need with "
                f"another --mesh, --dtype or --quantize.{memory_remedy()}"
            )
        return placed

    def compacted(self, stores_bfloat16: bool) -> Placement:
        """Compact, if the checkpoint's matrices are bfloat16 and the C kernel can widen them.

        That is exact, and halves the memory that a decoding step reads. Experts would be copied.
        """
        is_plain = self.dtype == jnp.float32 and not (self.quantize or self.config.num_experts)
        return replace(self, is_compact=stores_bfloat16 and is_plain and self.multiplies_in_c)

    def on_abstract_mesh(self, data: int, model: int) -> Placement:
        return replace(self, mesh=abstract_mesh(data, model, self.config.head_groups))

    def fitted(self, devices: int, memory: int | None) -> Placement:
        """This placement on the least tensor parallel mesh that fits `memory` bytes a device.

        The rest of the devices are data parallel.
        """
        for model in (size for size in range(1, devices + 1) if devices % size == 0):
            placed = self.on_abstract_mesh(devices // model, model)
            if memory is None or placed.weight_bytes() <= _WEIGHTS_SHARE * memory:
                break
        return placed

    @property
    def precision(self) -> str:
        weights = "bfloat16" if self.is_compact else self.quantize
        return self.dtype.name + (f" with {weights} weights" if weights else "")

    @property
    def multiplies_in_c(self) -> bool:
        """Whether the engine may use the C matmul: on one device, and with no 4 bits to slice."""
        if self.quantize == "int4" and (self.layout == "stacked" or self.config.num_experts):
            return False
        return (self.mesh is None or self.mesh.size == 1) and backend.has_c_kernels()

    @property
    def quantization(self) -> Quantization | None:
        if self.quantize is None:
            return None
        return self.config.quantization or Quantization.named(self.quantize)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        shards = model_size(self.mesh)
        declared = parameters(self.config, self.dtype.name, self.quantization, self.block, shards)
        if not self.is_compact:
            return declared
        narrow = np.dtype(jnp.bfloat16)
        return tuple(p._replace(dtype=narrow) if p.is_matrix else p for p in declared)

    def window(self, layer: int) -> int | None:
        if self.own_windows:
            return self.own_windows[layer]
        return self.config.sliding_window if layer in self.config.sliding_layers else None

    def abstract_model(self) -> Model:
        shards = model_size(self.mesh)
        return abstract_model(self.config, self.dtype.name, self.quantization, self.block, shards)

    def target(self, parameter: Parameter, *, stacked: bool = False) -> jax.ShapeDtypeStruct:
        """The array of a parameter in one layer, or `stacked` over all."""
        shape = parameter.shape if stacked else parameter.tensor_shape
        sharding = None if self.mesh is None else sharding_for(self.mesh, shape, parameter.axes)
        return jax.ShapeDtypeStruct(shape, parameter.dtype, sharding=sharding)

    def weight_bytes(self) -> int:
        """The bytes of the weights that one device holds."""
        return sum(self.held_bytes(parameter, stacked=True) for parameter in self.parameters)

    def held_bytes(self, parameter: Parameter, *, stacked: bool = False) -> int:
        """The bytes of a parameter that one device holds, in one layer or `stacked` over all."""
        elements = self.held(parameter.shape if stacked else parameter.tensor_shape, parameter.axes)
        return elements * jax.dtypes.itemsize_bits(parameter.dtype) // 8

    def held(self, shape: tuple[int, ...], axes: Axes) -> int:
        """The elements of such an array that one device holds."""
        if self.mesh is not None:
            shape = sharding_for(self.mesh, shape, axes).shard_shape(shape)
        return math.prod(shape)

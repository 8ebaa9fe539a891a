"""The kinds of `Linear` whose matrices stay packed on the device, and how a model gets them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxloop.devices.backend import multiplies_in_c
from jaxloop.kernels import cpu
from jaxloop.model.config import Quantization
from jaxloop.model.layers import Linear, contract, matmul, take_rows

M = TypeVar("M", bound=nnx.Module)

PACKED_DTYPES = tuple(map(np.dtype, (jnp.int8, jnp.int4, jnp.float8_e4m3fn)))
_TABLES = ("embed_tokens", "lm_head")
_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


class QuantizedLinear(Linear):
    """A replacement for a `Linear`, which keeps its bias and sharding, and holds `arrays`."""

    weight: nnx.Param[jax.Array]
    scale: nnx.Param[jax.Array]

    def __init__(self, linear: Linear, arrays: dict[str, jax.Array]) -> None:
        outputs, inputs = linear.weight.axes
        self.bias, self.float32_output = linear.bias, linear.float32_output
        for name, array in arrays.items():
            one_axis = (None,) if name == "order" else (outputs,)
            axes = (outputs, inputs) if array.ndim == linear.weight.ndim else one_axis
            setattr(self, name, nnx.Param(array, axes=axes))

    def dequantized(self) -> np.ndarray:
        """The float32 matrix [..., out, in] that it stands for, on the host."""
        raise NotImplementedError


class Int8Linear(QuantizedLinear):
    """Integers from -127 to 127, and a scale for each row."""

    def rows(self, ids: jax.Array) -> jax.Array:
        return super().rows(ids) * take_rows(self.scale[...], ids)[..., None]

    def product(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Multiply by the integers, which convert exactly, and scale the far smaller product."""
        return super().product(x, dtype) * self.scale[...]

    def dequantized(self) -> np.ndarray:
        weight, scale = np.asarray(self.weight[...]), np.asarray(self.scale[...])
        return np.asarray(weight * scale[..., None])


class GroupedLinear(QuantizedLinear):
    """`(weight - zero) * scale`, with a zero and a scale for each group of a row's inputs.

    The weights are int4, or else FP8 with no zeros. If there is an `order`, column i of `weight`
    is for input `order[i]`.
    """

    zero: nnx.Param[jax.Array] | None = None
    order: nnx.Param[jax.Array] | None = None

    def product(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """The product, in the one form that XLA fuses into a GPU's matmul: convert, then scale.

        So the zeros are applied to the groups' sums, and the scales are converted beforehand.
        """
        x = x if self.order is None else x[..., self.order[...]]
        if multiplies_in_c(x, self.weight[...], group=x.shape[-1] // self.scale.shape[-1]):
            zeros = [] if self.zero is None else [self.zero[...]]
            return cpu.matmul(x, self.weight[...], self.scale[...].astype(jnp.float32), *zeros)
        scale = jax.lax.optimization_barrier(self.scale[...].astype(x.dtype))
        by_group = self.weight[...].astype(x.dtype).reshape(*scale.shape, -1) * scale[..., None]
        y = matmul(x, by_group.reshape(self.weight.shape), jnp.float32)
        if self.zero is None:
            return y
        sums = x.reshape(*x.shape[:-1], scale.shape[-1], -1).sum(axis=-1)
        return y - contract("...g,og->...o", sums, self.zero[...].astype(x.dtype) * scale)

    def dequantized(self) -> np.ndarray:
        scale = np.asarray(self.scale[...])[..., None]
        by_group = np.asarray(self.weight[...]).astype(np.float32).reshape(*scale.shape[:-1], -1)
        if self.zero is not None:
            by_group -= np.asarray(self.zero[...]).astype(np.float32)[..., None]
        matrix: np.ndarray = (by_group * scale).reshape(self.weight.shape)
        if self.order is None:
            return matrix
        return np.take_along_axis(matrix, np.argsort(self.order[...])[..., None, :], axis=-1)


def to_int8(weight: jax.Array) -> dict[str, jax.Array]:
    """The arrays of an `Int8Linear`, from a matrix [..., out, in]."""
    # In the stored dtype, or XLA would make a float32 copy of the matrix.
    peak = jnp.maximum(weight.max(axis=-1), -weight.min(axis=-1)).astype(jnp.float32)[..., None]
    rounded = jnp.round(weight.astype(jnp.float32) * 127 / jnp.where(peak == 0, 1, peak))
    return {"weight": rounded.astype(jnp.int8), "scale": peak[..., 0] / 127}


def to_int4(weight: jax.Array, group: int, stored_groups: int) -> dict[str, jax.Array]:
    """The arrays of a `GroupedLinear`: 16 even levels over each group's range, with 0 among them.

    A group's scale and zero are repeated so that a row has `stored_groups` of them.
    """
    by_group = weight.reshape(*weight.shape[:-1], -1, math.gcd(group, weight.shape[-1]))
    low = jnp.minimum(by_group.min(axis=-1, keepdims=True), 0).astype(jnp.float32)
    spread = jnp.maximum(by_group.max(axis=-1, keepdims=True), 0).astype(jnp.float32) - low
    density = 15 / jnp.where(spread == 0, 1, spread)
    zero = jnp.round(-low * density) - 8
    levels = jnp.clip(jnp.round(by_group.astype(jnp.float32) * density) + zero, -8, 7)
    copies = stored_groups // by_group.shape[-2]
    return {
        "weight": levels.reshape(weight.shape).astype(jnp.int4),
        "scale": spread[..., 0].repeat(copies, axis=-1) / 15,
        "zero": zero[..., 0].repeat(copies, axis=-1).astype(jnp.int4),
    }


def quantized(module: M, quantization: Quantization | None, shards: int = 1) -> M:
    """A copy with quantised matrices, for a mesh whose `model` axis has `shards` devices.

    jaxloop rounds every matrix, with the embedding and the head in int8. A checkpoint has
    quantised only the layers' projections, which here get zeros until they are loaded.
    """

    def replaced(name: str, linear: Linear) -> Linear:
        assert quantization is not None
        weight = linear.weight[...]
        is_stored = quantization.method is not None  # the checkpoint is already quantised
        if is_stored and name not in _PROJECTIONS:
            return linear
        if quantization.kind == "int8" or name in _TABLES:
            return Int8Linear(linear, to_int8(weight))
        # A group that the mesh would cut is stored as several, each with the same scale.
        inputs = weight.shape[-1]
        group = quantization.group or inputs
        on_a_device = inputs // math.gcd(inputs, shards) if linear.weight.axes[1] else inputs
        groups = inputs // math.gcd(group, on_a_device)
        if is_stored:
            return GroupedLinear(linear, _blank(quantization, weight.shape, groups))
        return GroupedLinear(linear, to_int4(weight, group, groups))

    return module if quantization is None else with_linears(module, replaced)


def with_linears(module: M, replaced: Callable[[str, Any], nnx.Module]) -> M:
    """A copy in which each `Linear` is replaced. One that a LoRA wraps has the LoRA's name."""

    def visit(path: tuple[Any, ...], node: Any) -> Any:
        if not isinstance(node, Linear):
            return node
        return replaced(str([name for name in path if name != "base_module"][-1]), node)

    copy: M = nnx.recursive_map(visit, module)
    return copy


def _blank(quantization: Quantization, shape: tuple[int, ...], groups: int) -> dict[str, jax.Array]:
    is_int4 = quantization.kind == "int4"
    by_group = (*shape[:-1], groups)
    arrays = {
        "weight": jnp.zeros(shape, jnp.int4 if is_int4 else jnp.float8_e4m3fn),
        "scale": jnp.zeros(by_group, jnp.float32),
    }
    if is_int4:
        arrays["zero"] = jnp.zeros(by_group, jnp.int4)
    if quantization.reordered:
        arrays["order"] = jnp.zeros((*shape[:-2], shape[-1]), jnp.int32)
    return arrays

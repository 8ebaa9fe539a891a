"""The modules that own parameters.

Each parameter is declared once, here, with its shape and logical axes. Loading, converting,
sharding and the memory plan all read those declarations (see `parameters`).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from jaxloop.devices.backend import hardware, multiplies_in_c
from jaxloop.devices.sharding import Axes
from jaxloop.kernels import cpu
from jaxloop.model.config import Config

PRODUCT = "product"  # names the result of a `Linear`, so that a pass with a gradient can keep it
_FEW_ROWS = 128


def contract(
    subscripts: str, a: jax.Array, b: jax.Array, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """An einsum with a result in `dtype`. Float32 inputs keep full precision on a GPU or TPU."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def matmul(x: jax.Array, weight: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` times a matrix [out, in], in `dtype` or wider."""
    if not hardware().repacks_matmul:
        return contract("...i,oi->...o", x, weight, dtype)
    if not 1 < x.size // x.shape[-1] <= _FEW_ROWS:
        return contract("...i,oi->...o", x, weight)  # a CPU is fastest with a float32 result
    # XLA's CPU matmul repacks its right operand, so the few rows go on the right. The
    # optimisation barrier keeps XLA from swapping the operands back.
    product = contract("oi,mi->om", weight, x.reshape(-1, x.shape[-1]))
    y: jax.Array = jax.lax.optimization_barrier(product).T.reshape(*x.shape[:-1], -1)
    return y


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """The rows of `table` at `ids`. An id out of range gives NaN, and not another id's row."""
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


class Linear(nnx.Module):
    """A matrix stored as [out, in], as checkpoints store it.

    It is called with its input alone, so that `nnx.LoRA` or any other module can take its place.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        axes: Axes,
        *,
        bias: bool = False,
        float32_output: bool = False,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        weight = jax.random.normal(rngs.params(), shape, dtype) * shape[1] ** -0.5
        self.weight = nnx.Param(weight, axes=axes)
        self.bias = nnx.Param(jnp.zeros(shape[0], dtype), axes=axes[:1]) if bias else None
        self.float32_output = float32_output

    def rows(self, ids: jax.Array) -> jax.Array:
        """The embedding lookup, in float32."""
        return take_rows(self.weight[...], ids).astype(jnp.float32)

    def product(self, x: jax.Array, dtype: DTypeLike) -> jax.Array:
        """`x` times the matrix, in `dtype` or wider."""
        weight = self.weight[...]
        if multiplies_in_c(x, weight, group=x.shape[-1]):
            return cpu.matmul(x, weight)
        return matmul(x, weight.astype(x.dtype), dtype)

    def __call__(self, x: jax.Array) -> jax.Array:
        """The product and the bias, in the dtype of `x` unless `float32_output` is set."""
        dtype = jnp.float32 if self.float32_output else x.dtype
        if self.bias is None:
            y = self.product(x, dtype)
        else:
            y = self.product(x, jnp.float32) + self.bias[...]
        named: jax.Array = checkpoint_name(y.astype(dtype), PRODUCT)
        return named


def matrix_elements(modules: Any) -> int:
    """The number of elements in these modules' matrices. A `Linear`'s scales do not count."""

    def weight_alone(node: Any) -> Any:
        return node.weight if isinstance(node, Linear) else node

    arrays = jax.tree.map(weight_alone, modules, is_leaf=lambda node: isinstance(node, Linear))
    return sum(array.size for array in jax.tree.leaves(arrays) if array.ndim >= 2)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, *, dtype: DTypeLike, add_one: bool = False) -> None:
        self.weight = nnx.Param(jnp.full(size, 0 if add_one else 1, dtype), axes=(None,))
        self.eps, self.add_one = eps, add_one

    @classmethod
    def of(cls, config: Config, dtype: DTypeLike, size: int | None = None) -> "RMSNorm":
        """A norm with this model's settings. By default it is as wide as the residual stream."""
        size = size or config.hidden_size
        return cls(size, config.norm_eps, dtype=dtype, add_one=config.norms_add_one)

    @property
    def dtype(self) -> DTypeLike:
        return self.weight.dtype  # type: ignore[no-any-return]

    def __call__(self, x: jax.Array) -> jax.Array:
        y, weight = rms_normed(x, self.eps), self.weight[...]
        return (y * (1 + weight.astype(y.dtype) if self.add_one else weight)).astype(weight.dtype)


def rms_normed(x: jax.Array, eps: float) -> jax.Array:
    """`x` in float32, with a root mean square of 1 along its last axis."""
    y = x.astype(jnp.float32)
    square = jnp.mean(y * y, axis=-1, keepdims=True)
    # An infinite square would give zeros, which look like any other state.
    return y * jnp.where(square < jnp.inf, jax.lax.rsqrt(square + eps), jnp.nan)


def unit_length(x: jax.Array) -> jax.Array:
    """`x` in float32, with the last axis scaled to a length of 1. An overflow gives NaN."""
    x = x.astype(jnp.float32)
    square = jnp.sum(x * x, axis=-1, keepdims=True)
    return x * jnp.where(square < jnp.inf, jax.lax.rsqrt(square + 1e-6), jnp.nan)


def softcapped(x: jax.Array, cap: ArrayLike | None) -> jax.Array:
    return x if cap is None else jnp.tanh(x / cap) * cap


class MLP(nnx.Module):
    """SwiGLU or GeGLU, with its output in float32."""

    def __init__(
        self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs, width: int | None = None
    ) -> None:
        linear = partial(Linear, bias=config.mlp_bias, dtype=dtype, rngs=rngs)
        hidden, wide = config.hidden_size, width or config.intermediate_size
        self.gate_proj = linear((wide, hidden), ("mlp", None))
        self.up_proj = linear((wide, hidden), ("mlp", None))
        self.down_proj = linear((hidden, wide), (None, "mlp"), float32_output=True)
        self.activation = config.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(self.activate(self.gate_proj(x)) * self.up_proj(x))

    def activate(self, x: jax.Array) -> jax.Array:
        return jax.nn.silu(x) if self.activation == "silu" else jax.nn.gelu(x)

"""The modules that own parameters.

Each parameter is declared once, here, with its shape and logical axes. Loading, converting,
sharding and the memory plan all read those declarations (see `parameters`).
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxloop.model.config import Config
from jaxloop.runtime.backend import on_cpu
from jaxloop.runtime.sharding import Axes

_FEW_ROWS = 128


def contract(
    subscripts: str, a: jax.Array, b: jax.Array, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """An einsum with a result in `dtype`. Float32 inputs keep full precision on a GPU or TPU."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def to_int8(weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A matrix [..., out, in] as integers, and the float32 scale of each of its rows."""
    # In the stored dtype, or XLA would make a float32 copy of the matrix.
    peak = jnp.maximum(weight.max(axis=-1), -weight.min(axis=-1)).astype(jnp.float32)[..., None]
    rounded = jnp.round(weight.astype(jnp.float32) * 127 / jnp.where(peak == 0, 1, peak))
    return rounded.astype(jnp.int8), peak[..., 0] / 127


class Linear(nnx.Module):
    """A matrix stored as [out, in], as checkpoints store it, in a float dtype or in int8.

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
        self.scale: nnx.Param[jax.Array] | None = nnx.data(None)  # of each row of an int8 weight
        self.float32_output = float32_output

    def quantize(self) -> None:
        (weight, scale), axes = to_int8(self.weight[...]), self.weight.axes
        self.weight, self.scale = nnx.Param(weight, axes=axes), nnx.Param(scale, axes=axes[:-1])

    def rows(self, ids: jax.Array) -> jax.Array:
        """The embedding lookup, in float32. An id out of range gives NaN, not another's row."""

        def take(table: nnx.Param[jax.Array]) -> jax.Array:
            return table[...].at[ids].get(mode="fill", wrap_negative_indices=False)

        rows = take(self.weight).astype(jnp.float32)
        return rows if self.scale is None else rows * take(self.scale)[..., None]

    def __call__(self, x: jax.Array) -> jax.Array:
        """The product with `x`, in the dtype of `x` unless `float32_output` is set."""
        dtype = jnp.float32 if self.float32_output else x.dtype
        # int8 converts exactly. Its scales multiply the product, which is far smaller than it.
        weight = self.weight[...].astype(x.dtype)
        if on_cpu() and 1 < x.size // x.shape[-1] <= _FEW_ROWS:
            # XLA's CPU matmul repacks its right operand, so the few rows go on the right. The
            # optimisation barrier keeps XLA from swapping the operands back.
            product = contract("oi,mi->om", weight, x.reshape(-1, x.shape[-1]))
            product = jax.lax.optimization_barrier(product)
            y: jax.Array = product.T.reshape(*x.shape[:-1], -1)
        else:
            # A CPU is fastest with a float32 result. An accelerator needs one only to add a bias.
            wide = on_cpu() or self.bias is not None
            y = contract("...i,oi->...o", x, weight, jnp.float32 if wide else dtype)
        if self.scale is not None:
            y *= self.scale[...]
        if self.bias is not None:
            y += self.bias[...]
        return y.astype(dtype)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, *, dtype: DTypeLike, add_one: bool = False) -> None:
        self.weight = nnx.Param(jnp.full(size, 0 if add_one else 1, dtype), axes=(None,))
        self.eps, self.add_one = eps, add_one

    @classmethod
    def of(cls, config: Config, dtype: DTypeLike, size: int | None = None) -> "RMSNorm":
        """As this model has them; by default, of the residual stream."""
        size = size or config.hidden_size
        return cls(size, config.norm_eps, dtype=dtype, add_one=config.norms_add_one)

    def __call__(self, x: jax.Array) -> jax.Array:
        y, weight = x.astype(jnp.float32), self.weight[...]
        square = jnp.mean(y * y, axis=-1, keepdims=True)
        # An infinite square would give zeros, which look like any other state.
        y *= jnp.where(square < jnp.inf, jax.lax.rsqrt(square + self.eps), jnp.nan)
        return (y * (1 + weight.astype(y.dtype) if self.add_one else weight)).astype(weight.dtype)


def softcapped(x: jax.Array, cap: ArrayLike | None) -> jax.Array:
    return x if cap is None else jnp.tanh(x / cap) * cap

"""The modules that own parameters.

Each parameter is declared once, here, with its shape and logical axes. Loading, converting,
sharding and the memory plan all read those declarations (see `parameters`).
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxloop.sharding import Axes


def contract(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum with a float32 result, whose float32 inputs no GPU or TPU may round."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


class Linear(nnx.Module):
    """A matrix stored as [out, in], as checkpoints store it. Every weight matmul is here."""

    def __init__(
        self,
        shape: tuple[int, int],
        axes: Axes,
        *,
        bias: bool = False,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        weight = jax.random.normal(rngs.params(), shape, dtype) * shape[1] ** -0.5
        self.weight = nnx.Param(weight, axes=axes)
        self.bias = nnx.Param(jnp.zeros(shape[0], dtype), axes=axes[:1]) if bias else None

    def __call__(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """The product, in `dtype` or else in the weight's."""
        weight = self.weight[...]
        y = contract("...i,oi->...o", x.astype(weight.dtype), weight)
        if self.bias is not None:
            y += self.bias[...]
        return y.astype(dtype or weight.dtype)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, *, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.ones(size, dtype), axes=(None,))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x.astype(jnp.float32)
        y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.eps)
        return (y * self.weight[...]).astype(self.weight.dtype)

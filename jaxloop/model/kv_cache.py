"""The KV cache: pages of keys and values, for each step of the schedule that makes them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxloop.devices import backend
from jaxloop.devices.sharding import constrain
from jaxloop.model.config import Config
from jaxloop.utils.sizes import round_up

CACHE_AXES = ("batch", "heads", None, None, None)

KV = tuple[jax.Array, jax.Array]  # keys and values, each [batch, kv_heads, tokens, head_dim]


def cache_shape(config: Config, replicas: int, pages: int, page: int) -> tuple[int, ...]:
    head_dim = round_up(config.head_dim, backend.hardware().head_dim_multiple)
    return replicas, config.num_kv_heads, pages, page, head_dim


class KVCache(NamedTuple):
    """The pages of one slot. It is storage alone: block tables say which tokens are where.

    `take` and `put` run on one device, whose share of the cache has one replica.
    """

    keys: jax.Array  # [replicas, kv_heads, pages, page, head_dim]
    values: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: DTypeLike) -> KVCache:
        """Pages of zeros. `dtype` is how they are stored, as `backend.cache_dtype` chooses."""
        # Zeros, because a masked NaN would still poison the product with the values.
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @property
    def pages(self) -> int:
        return self.keys.shape[2]

    @property
    def page(self) -> int:
        """The number of tokens in a page."""
        return self.keys.shape[3]

    def sharded(self, mesh: Mesh | None) -> KVCache:
        return KVCache(*(constrain(x, mesh, CACHE_AXES) for x in self))

    def grown(self, pages: int) -> KVCache:
        widths = (0, 0), (0, 0), (0, pages - self.pages), (0, 0), (0, 0)
        return KVCache(*(jnp.pad(x, widths) for x in self))

    def take(self, pages: jax.Array | None, head_dim: int) -> KV:
        """These pages, or all of them: each [kv_heads, pages, page, head_dim]."""

        def taken(array: jax.Array) -> jax.Array:
            if pages is None:
                return _as_float(array[0])
            selected = array.at[0, jnp.arange(array.shape[1])[:, None], pages]
            return _as_float(selected.get(mode="clip", wrap_negative_indices=False))

        return taken(self.keys)[..., :head_dim], taken(self.values)[..., :head_dim]

    def as_one_list(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The keys and the values, each as one list [pages, page, head_dim], with no copy.

        The third array has the index in that list of each head's first page.
        """
        shape = -1, *self.keys.shape[-2:]
        first_pages = jnp.arange(self.keys.shape[1]) * self.pages
        return self.keys.reshape(shape), self.values.reshape(shape), first_pages

    def put(self, pages: jax.Array, new: KV, offsets: Any = ...) -> KVCache:
        """Write whole pages in place or, with `offsets`, a token in each. Page -1 is dropped.

        `new` is [kv_heads, pages, page, head_dim], or has no axis of tokens in a page.
        """

        def written(array: jax.Array, x: jax.Array) -> jax.Array:
            # Every leading axis has an index, or XLA would transpose the cache to scatter into it.
            selected = array.at[0, jnp.arange(array.shape[1])[:, None], pages, offsets]
            return selected.set(_like(array, x), mode="drop", wrap_negative_indices=False)

        return KVCache(*map(written, self, new))


def _as_float(stored: jax.Array) -> jax.Array:
    return stored.view(jnp.bfloat16) if stored.dtype == jnp.uint16 else stored


def _like(stored: jax.Array, x: jax.Array) -> jax.Array:
    """`x` with the padded head_dim and the dtype of `stored`."""
    x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, stored.shape[-1] - x.shape[-1])])
    return x.view(stored.dtype) if stored.dtype == jnp.uint16 else x.astype(stored.dtype)

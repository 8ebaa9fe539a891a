"""The choice of the next token."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.errors import InputError, require_integer, require_list
from jaxloop.utils.options import check_sampling


@jax.tree_util.register_static
@dataclass(frozen=True)
class Sampler:
    """Pure argmax at temperature 0. Otherwise temperature, then `top_k`, then `top_p`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def of(cls, temperature: float | None, top_k: int | None, top_p: float | None) -> Sampler:
        check_sampling(temperature, top_k, top_p)
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        return cls(temperature, None if top_k is None else int(top_k), top_p)

    def choose(self, logits: jax.Array, keys: ArrayLike, numbers: ArrayLike) -> jax.Array:
        """Each row's token of that number, from `logits` [replicas, rows, vocab] and its key."""
        if self.temperature == 0:
            return jnp.argmax(logits, axis=-1).astype(jnp.int32)

        def draw(data: ArrayLike, number: ArrayLike, logits: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")
            return jax.random.categorical(jax.random.fold_in(key, number), logits)

        return jax.vmap(jax.vmap(draw))(keys, numbers, self.filtered(logits)).astype(jnp.int32)

    def filtered(self, logits: jax.Array) -> jax.Array:
        """The logits to draw from, minus infinity for the tokens that are ruled out."""
        logits = (logits - logits.max(axis=-1, keepdims=True)) / self.temperature
        if self.top_k is None and self.top_p is None:
            return logits
        vocab = logits.shape[-1]
        best = jax.lax.top_k(logits, min(self.top_k or vocab, vocab))[0]
        if self.top_p is not None and self.top_p < 1:
            probabilities = jax.nn.softmax(best)
            mass_before = jnp.cumsum(probabilities, axis=-1) - probabilities
            best = jnp.where(mass_before < self.top_p, best, jnp.inf)
        return jnp.where(logits >= best.min(axis=-1, keepdims=True), logits, -jnp.inf)


def prompt_keys(prompts: Sequence[np.ndarray], seed: int | Sequence[int]) -> np.ndarray:
    """Key data, uint32 [prompts, 2], from each prompt's seed and its own tokens.

    Neither the batch nor the order changes a sample, and copies of a prompt get different ones.
    """
    seeds = require_list("seed", seed) if np.ndim(seed) else [seed] * len(prompts)
    if len(seeds) != len(prompts):
        raise InputError(f"There are {len(prompts)} prompts but {len(seeds)} seeds.")
    copies: Counter[tuple[int, bytes]] = Counter()
    digests = []
    for prompt, given in zip(prompts, seeds, strict=True):
        own, tokens = require_integer("seed", given, least=0), prompt.astype("<i4").tobytes()
        copies[own, tokens] += 1
        digests.append(hashlib.sha256(f"{own}/{copies[own, tokens]}/".encode() + tokens).digest())
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<u4").reshape(-1, 2)

"""The choice of the next token."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxloop.engine.requests import ReplyRequest
from jaxloop.errors import InputError, require_integer, require_list
from jaxloop.utils.sizes import padded


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SamplingBatch:
    """How each row of a batch chooses its next token. Each array is [replicas, rows]."""

    temperatures: Any  # 0 for pure argmax
    top_k: Any
    top_p: Any
    keys: Any  # uint32 [replicas, rows, 2]
    numbers: Any  # the length of each reply so far, which is folded into its key
    # Whether any row uses each feature. These are static, so a batch pays only for what it uses.
    samples: bool = field(metadata={"static": True})
    uses_top_k: bool = field(metadata={"static": True})
    uses_top_p: bool = field(metadata={"static": True})
    is_scored: bool = field(metadata={"static": True})

    @classmethod
    def of(
        cls, rows: Sequence[Sequence[tuple[ReplyRequest, int]]], size: int, vocab: int
    ) -> SamplingBatch:
        """The settings of `size` rows a replica, from each row's request and its reply's length."""
        requests = [[request for request, _ in replica] for replica in rows]
        lengths = [[length for _, length in replica] for replica in rows]

        def column(value: Callable[[ReplyRequest], Any], fill: Any, dtype: Any) -> np.ndarray:
            return padded([list(map(value, replica)) for replica in requests], size, fill, dtype)

        temperatures = column(lambda request: request.sampler.temperature, 0, np.float32)
        top_k = column(lambda request: min(request.sampler.top_k or vocab, vocab), vocab, np.int32)
        top_p = column(lambda request: request.sampler.top_p or 1, 1, np.float32)
        return cls(
            temperatures,
            top_k,
            top_p,
            keys=column(lambda request: request.key, (0, 0), np.uint32),
            numbers=padded(lengths, size, 0),
            samples=bool(temperatures.any()),
            uses_top_k=bool((top_k[temperatures > 0] < vocab).any()),
            uses_top_p=bool((top_p[temperatures > 0] < 1).any()),
            is_scored=any(request.scores_reply for replica in requests for request in replica),
        )

    def choose(self, logits: jax.Array, step: ArrayLike = 0) -> jax.Array:
        """Each row's token at this decoding step, from `logits` [replicas, rows, vocab]."""
        greedy = jnp.argmax(logits, axis=-1).astype(jnp.int32)
        if not self.samples:
            return greedy

        def draw(data: ArrayLike, number: ArrayLike, logits: jax.Array) -> jax.Array:
            key = jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")
            return jax.random.categorical(jax.random.fold_in(key, number), logits)

        drawn = jax.vmap(jax.vmap(draw))(self.keys, self.numbers + step, self.filtered(logits))
        return jnp.where(self.temperatures > 0, drawn.astype(jnp.int32), greedy)

    def filtered(self, logits: jax.Array) -> jax.Array:
        """The logits to draw from, minus infinity for the tokens that are ruled out."""
        temperatures = jnp.where(self.temperatures > 0, self.temperatures, 1)[..., None]
        logits = (logits - logits.max(axis=-1, keepdims=True)) / temperatures
        if self.uses_top_k:
            logits = _top_tokens(logits, 1.0, self.top_k)
        if self.uses_top_p:
            weights = jnp.exp(logits)
            wanted = jnp.where(self.top_p < 1, self.top_p * weights.sum(axis=-1), jnp.inf)
            logits = _top_tokens(logits, weights, wanted)
        return logits


def _top_tokens(logits: jax.Array, weights: ArrayLike, wanted: jax.Array) -> jax.Array:
    """Keep the fewest likeliest tokens whose weights add up to `wanted`, and any that tie.

    In place of a sort, it finds the least logit to keep one bit at a time. No logit is above 0,
    and the bits of a float's magnitude, read as an integer, are in the order of that magnitude.
    """
    depths = jnp.abs(logits).view(jnp.int32)

    def with_next_bit(step: jax.Array, deepest: jax.Array) -> jax.Array:
        trial = deepest | (2**30 >> step)
        above = jnp.where(depths < trial[..., None], weights, 0).sum(axis=-1)
        return jnp.where(above < wanted, trial, deepest)

    deepest = jax.lax.fori_loop(0, 31, with_next_bit, jnp.zeros(logits.shape[:-1], jnp.int32))
    return jnp.where(depths <= deepest[..., None], logits, -jnp.inf)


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
        prompt_seed = require_integer("seed", given, least=0)
        tokens = prompt.astype("<i4").tobytes()
        copies[prompt_seed, tokens] += 1
        label = f"{prompt_seed}/{copies[prompt_seed, tokens]}/"
        digests.append(hashlib.sha256(label.encode() + tokens).digest())
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<u4").reshape(-1, 2)

"""The whole model: the embedding, the layers in a schedule's order, the final norm and the head."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxloop.model.attention_kernels import Kernel
from jaxloop.model.block import Block
from jaxloop.model.config import Config
from jaxloop.model.inputs import as_ids_and_mask
from jaxloop.model.kv_cache import Cache
from jaxloop.model.layers import Linear, RMSNorm
from jaxloop.model.positions import Positions
from jaxloop.model.recurrence import (
    Layers,
    Setting,
    Steps,
    Stream,
    Unrolled,
    each_hidden,
    run_steps,
)
from jaxloop.runtime.sharding import constrain, for_caller, on_mesh, sharding_for
from jaxloop.schedule import Schedule


class Model(nnx.Module):
    """A Qwen, Llama or Mistral decoder that runs its layers in any order.

    The constructor draws random weights; `jaxloop.load` gives trained ones, on a mesh.
    """

    def __init__(self, config: Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        table = partial(
            Linear, (config.vocab_size, config.hidden_size), ("vocab", None), dtype=dtype, rngs=rngs
        )
        keys = jax.random.split(rngs.params(), config.num_layers)
        self.config = config
        self.mesh: Mesh | None = None
        self.embed_tokens = table()
        self.layers: Layers = nnx.vmap(lambda key: Block(config, rngs=nnx.Rngs(key), dtype=dtype))(
            keys
        )
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, dtype=dtype)
        self.lm_head = None if config.tied_head else table()

    @property
    def dtype(self) -> np.dtype:
        return self.norm.weight[...].dtype

    @property
    def layout(self) -> str:
        return "stacked" if isinstance(self.layers, Block) else "separate"

    @property
    def quantize(self) -> str | None:
        return None if self.embed_tokens.scale is None else "int8"

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        schedule: str | Schedule | None = None,
    ) -> jax.Array:
        """The logits, float32 [batch, time, vocab]. Padding on either side changes nothing."""
        return _run(_logits, self, input_ids, attention_mask, schedule)

    def hidden_states(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        schedule: str | Schedule | None = None,
    ) -> jax.Array:
        """Float32 [steps + 1, batch, time, hidden]: the embeddings, then each step's output."""
        return _run(_hidden_states, self, input_ids, attention_mask, schedule)


def steps_for(model: Model, schedule: str | Schedule | None) -> Steps:
    return Steps.of(Schedule.parse(schedule, model.config.num_layers))


def embed(model: Model, ids: jax.Array, mask: jax.Array) -> jax.Array:
    hidden = model.embed_tokens.rows(jnp.where(mask, ids, 0))  # padding may hold any id
    return constrain(hidden, model.mesh, ("batch", None, None))


def head(model: Model, hidden: jax.Array) -> jax.Array:
    """Float32 logits from hidden states [batch, time, hidden]."""
    table = model.embed_tokens if model.lm_head is None else model.lm_head
    return constrain(table(model.norm(hidden), jnp.float32), model.mesh, ("batch", None, "vocab"))


def begin(
    model: Model,
    prefix: Cache | None,
    ids: jax.Array,
    mask: jax.Array,
    steps: Steps,
    kernel: Kernel | None = None,
) -> tuple[jax.Array, Cache]:
    """The logits [batch, vocab] after each prompt, and a cache that just holds the prompts.

    `prefix` is such a cache of one row: the tokens that come before `ids` in every prompt.
    """
    batch, time = ids.shape
    whole = mask if prefix is None else jnp.hstack([jnp.repeat(prefix.mask, batch, axis=0), mask])
    width = whole.shape[1]
    cache = Cache.empty(model.config, steps.size, batch, width, model.dtype).marked(whole)
    positions = Positions.of(model.config, whole, width - time, time)
    setting = Setting(model.layers, positions, model.mesh, prefix, kernel)
    return _cached_pass(model, setting, steps, embed(model, ids, mask), cache)


def extend(
    model: Model, cache: Cache, ids: jax.Array, steps: Steps | Unrolled
) -> tuple[jax.Array, Cache]:
    """Append tokens to the cache; return the logits [batch, vocab] after the last, and the cache.

    The caller sees to it that they fit.
    """
    mask = jnp.ones(ids.shape, bool)
    cache = cache.marked(mask)
    positions = Positions.of(model.config, cache.mask, cache.filled, ids.shape[1])
    setting = Setting(model.layers, positions, model.mesh)
    return _cached_pass(model, setting, steps, embed(model, ids, mask), cache)


def _cached_pass(
    model: Model, setting: Setting, steps: Steps | Unrolled, hidden: jax.Array, cache: Cache
) -> tuple[jax.Array, Cache]:
    hidden, written, _ = run_steps(
        setting, steps, Stream.start(hidden, steps, cache.sharded(model.mesh))
    )
    assert written is not None
    filled = (setting.positions.columns[-1] + 1).astype(jnp.int32)
    return head(model, hidden[:, -1:])[:, 0], written._replace(filled=filled)


def _whole(model: Model, mask: jax.Array) -> Setting:
    return Setting(model.layers, Positions.of(model.config, mask, 0, mask.shape[1]), model.mesh)


def _run(
    program: Callable[[Model, jax.Array, jax.Array, Steps], jax.Array],
    model: Model,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None,
    schedule: str | Schedule | None,
) -> jax.Array:
    steps = steps_for(model, schedule)
    ids, mask = as_ids_and_mask(input_ids, attention_mask, model.config)
    if model.mesh is not None:  # they may be on the caller's own, unfactored mesh
        ids, mask = jax.device_put(
            (ids, mask), sharding_for(model.mesh, ids.shape, ("batch", None))
        )
    with on_mesh(model.mesh):
        result = program(model, ids, mask, steps)
    return for_caller(result)


@jax.jit
def _logits(model: Model, ids: jax.Array, mask: jax.Array, steps: Steps) -> jax.Array:
    first = Stream.start(embed(model, ids, mask), steps)
    return head(model, run_steps(_whole(model, mask), steps, first).hidden)


@jax.jit
def _hidden_states(model: Model, ids: jax.Array, mask: jax.Array, steps: Steps) -> jax.Array:
    first = Stream.start(embed(model, ids, mask), steps)
    return jnp.concatenate([first.hidden[None], each_hidden(_whole(model, mask), steps, first)])

"""The whole model: the embedding, the layers in a schedule's order, the final norm and the head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxloop.devices.sharding import for_caller, on_mesh, sharding_for
from jaxloop.errors import InputError, require_integer
from jaxloop.model import extending, forward
from jaxloop.model.block import Block
from jaxloop.model.config import Config
from jaxloop.model.inputs import as_both_ways, as_inputs_and_mask, as_scales
from jaxloop.model.kinds import layer_classes, loop_class
from jaxloop.model.layers import Linear, RMSNorm
from jaxloop.model.layouts import Layers, abstract_layers, layer_at
from jaxloop.model.step_table import StepTable
from jaxloop.model.subclasses import new_layer, traced_layer
from jaxloop.model.tokenwise import require_tokenwise
from jaxloop.schedule import Schedule


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model was loaded from, if any. Read it with `source_of`.

    All origins compare equal, so that two checkpoints of one shape have one pytree structure. They
    then share compiled programs, and `jax.tree.map` can combine their weights.
    """

    source: Any = field(default=None, compare=False)  # a `checkpoint.source.Source`
    # From a model, the fingerprints of the checkpoints that it may have come from.
    fingerprints: Callable[[Any], frozenset[str]] | None = field(default=None, compare=False)


class Model(nnx.Module):
    """A decoder that runs its layers in any order.

    The constructor draws random weights; `jaxloop.load` gives trained ones, on a mesh.

    Args:
        config: The model's shape.
        rngs: SamplingBatch the weights.
        dtype: The weights' dtype: float32 or bfloat16.
        block: The class of its layers: `Block`, or a subclass of it.

    Example:
        >>> random = jaxloop.Model(model.config, rngs=nnx.Rngs(0))
        >>> random.layout
        'stacked'
    """

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        block: type[Block] = Block,
    ) -> None:
        shape = config.vocab_size, config.hidden_size
        axes = "vocab", None
        table = partial(Linear, shape, axes, float32_output=True, dtype=dtype, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.num_layers)
        self.config = config
        self.mesh: Mesh | None = None
        self.origin = Origin()
        self.quantize: str | None = None  # `int8`, `int4` or `fp8`, if `load` gave it such weights
        self.embed_tokens = table()
        kinds = layer_classes(config, block)
        if config.hybrid:  # its two kinds of layer cannot be stacked
            pairs = zip(kinds, keys, strict=True)
            self.layers: Layers = nnx.List(
                new_layer(kind, config, key, dtype) for kind, key in pairs
            )
        else:
            self.layers = nnx.vmap(lambda key: new_layer(kinds[0], config, key, dtype))(keys)
        loop = loop_class(config)
        self.norm: Any = (
            RMSNorm.of(config, dtype) if loop is None else loop.final_norm(config, dtype)
        )
        self.own_loop = None if loop is None else loop(config, dtype=dtype, rngs=rngs)
        self.lm_head = None if config.tied_head else table()
        if block is not Block:
            traced_layer(abstract_layers(self.layers, config.num_layers)[0])

    @property
    def dtype(self) -> np.dtype:
        dtype: np.dtype = self.norm.weight.dtype if self.own_loop is None else self.norm.dtype
        return dtype

    @property
    def layout(self) -> str:
        return "stacked" if isinstance(self.layers, Block) else "separate"

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        schedule: str | Schedule | None = None,
        inputs_embeds: ArrayLike | None = None,
        scales: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """Run a schedule on whole sequences. Every token counts as part of a prompt.

        Args:
            input_ids: Integers [batch, time].
            attention_mask: [batch, time], with 0 for padding, which may stand anywhere.
            schedule: The order of the layers; by default the plain model.
            inputs_embeds: Embeddings [batch, time, hidden], in place of `input_ids`.
            scales: [steps, 2]: what multiplies the outputs of attention and the MLP at each step,
                in place of the schedule's own scales. `jax.grad` reaches them.
            token_type_ids: [batch, time], with 1 for a prompt of HRM-Text to attend both ways.

        Returns:
            The logits, float32 [batch, time, vocab].

        Example:
            >>> schedule = jaxloop.Schedule.parse("block:1:3x2", model.config.num_layers)
            >>> def logit(scales):
            ...     return model([[1, 2, 3]], schedule=schedule, scales=scales)[0, -1, 4]
            >>> scales = jnp.ones((len(schedule.path), 2))
            >>> jax.grad(logit)(scales).shape == scales.shape
            True
        """
        inputs = self._inputs(input_ids, inputs_embeds, attention_mask, token_type_ids)
        return self._run(forward.forward, inputs, self._table(schedule, scales, with_branch=True))

    def hidden_states(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        schedule: str | Schedule | None = None,
        inputs_embeds: ArrayLike | None = None,
        scales: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """The residual stream at every step of a schedule.

        Args:
            input_ids: This and the other arguments are those of calling the model.

        Returns:
            Float32 [steps + 1, batch, time, hidden]: the embeddings, and then each step's output,
            after any update rule and before the final norm.

        Example:
            >>> states = model.hidden_states([[1, 2, 3]], schedule="layer:0:1x3")
            >>> len(states) - model.config.num_layers
            3
        """
        inputs = self._inputs(input_ids, inputs_embeds, attention_mask, token_type_ids)
        return self._run(forward.hidden_states, inputs, self._table(schedule, scales))

    def readouts(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        schedule: str | Schedule | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """The logits if the schedule's one repeated unit stopped after each of its passes.

        Args:
            input_ids: This and the other arguments are those of calling the model.

        Returns:
            Float32 [passes, batch, time, vocab]. The last are the schedule's, before any contrast.

        Example:
            >>> model.readouts([[1, 2, 3]], schedule="block:1:3x4").shape[:3]
            (4, 1, 3)
        """
        parsed = schedule_for(self, schedule)
        if (unit := parsed.repeated_unit) is None:
            raise InputError(f"Readouts need one repeated unit, as in block:1:3x2, not {parsed}.")
        inputs = self._inputs(input_ids, None, attention_mask, token_type_ids)
        return self._run(forward.readouts, inputs, self._table(parsed), unit)

    def attention_weights(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        schedule: str | Schedule | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """How much each query takes from each key, at every step of a schedule.

        Args:
            input_ids: This and the other arguments are those of calling the model.

        Returns:
            Float32 [steps, batch, heads, time, time], with 0 for padding as a query or a key. A
            step of linear attention has no such weights, and gives NaN.

        Example:
            >>> weights = model.attention_weights([[1, 2, 3]], schedule="layer:0:1x3")
            >>> bool(jnp.allclose(weights.sum(axis=-1), 1))
            True
        """
        inputs = self._inputs(input_ids, None, attention_mask, token_type_ids)
        return self._run(forward.attention_maps, inputs, self._table(schedule))

    def new_cache(
        self, batch: int, length: int, *, schedule: str | Schedule | None = None
    ) -> extending.Cache:
        """An empty cache for `extend`.

        Args:
            batch: The number of sequences.
            length: The most tokens in each.
            schedule: The order of the layers, for all the tokens that the cache will take.

        Returns:
            A pytree, with `lengths` [batch]: the tokens that each sequence has so far.

        Example:
            >>> model.new_cache(2, 64, schedule="block:1:3x2").lengths.tolist()
            [0, 0]
        """
        parsed = schedule_for(self, schedule)
        require_tokenwise(self, parsed)
        sizes = require_integer("batch", batch), require_integer("length", length)
        with on_mesh(self.mesh):
            cache: extending.Cache = extending.new_cache(self, *sizes, parsed)
        return cache

    def extend(
        self, input_ids: ArrayLike, cache: extending.Cache, attention_mask: ArrayLike | None = None
    ) -> tuple[jax.Array, extending.Cache]:
        """Append tokens to each sequence of a cache. It is pure, so it works under `lax.scan`.

        Args:
            input_ids: Integers [batch, time].
            cache: From `new_cache`, or from an earlier call.
            attention_mask: [batch, time], with 0 for padding, which is not appended.

        Returns:
            The logits, float32 [batch, time, vocab], and the new cache. Past the cache's length,
            the logits are NaN.

        Example:
            >>> _, cache = model.extend([[1, 2]], model.new_cache(1, 8))
            >>> logits, cache = model.extend([[3]], cache)
            >>> bool(jnp.allclose(logits[0, 0], model([[1, 2, 3]])[0, 2], atol=1e-3))
            True
        """
        ids, mask, _ = self._inputs(input_ids, None, attention_mask, None)
        if not isinstance(cache, extending.Cache):
            raise InputError("The cache must come from model.new_cache, or from model.extend.")
        schedule_for(self, cache.schedule)  # which refuses one that was made for another model
        if len(ids) != len(cache.lengths):
            raise InputError(f"The cache has {len(cache.lengths)} rows, and input_ids {len(ids)}.")
        with on_mesh(self.mesh):
            logits, cache = extending.extend(self, ids, mask, cache)
        return for_caller(logits), cache

    def layer(self, index: int) -> Block:
        """One layer, in either layout, to read or to call.

        Args:
            index: From 0, or negative to count from the end.

        Returns:
            A `Block`. A change to it that would not reach the model raises an `InputError`. Write
            to `model.layers`, or to `nnx.clone` of the block for a copy.

        Example:
            >>> model.layer(-1).input_layernorm.weight.shape == (model.config.hidden_size,)
            True
        """
        depth = self.config.num_layers
        return layer_at(self.layers, require_integer("The layer", index, -depth, depth - 1) % depth)

    def _table(
        self,
        schedule: str | Schedule | None,
        scales: ArrayLike | None = None,
        *,
        with_branch: bool = False,
    ) -> StepTable:
        parsed = schedule_for(self, schedule)
        table, steps = StepTable.of(parsed), len(parsed.path)
        if scales is not None:
            table = table.with_scales(as_scales(scales, steps))
        return table if with_branch else table.path(steps)

    def _inputs(self, ids: Any, embeds: Any, attention_mask: Any, types: Any) -> forward.Inputs:
        tokens, mask = as_inputs_and_mask(ids, embeds, attention_mask, self.config)
        inputs = forward.Inputs(tokens, mask, as_both_ways(types, mask, self.config))
        if self.mesh is not None:  # the inputs may be on the caller's own mesh, whose axes differ
            inputs = jax.device_put(inputs, sharding_for(self.mesh, mask.shape, ("batch", None)))
        return inputs

    def _run(self, function: Any, *arguments: Any) -> jax.Array:
        with on_mesh(self.mesh):
            result = function(self, *arguments)
        return for_caller(result)


def schedule_for(model: Model, schedule: str | Schedule | None) -> Schedule:
    """The parsed schedule, unless it has weights that were trained on another model."""
    parsed = Schedule.parse(schedule, model.config)
    find = model.origin.fingerprints
    parsed.require_its_model(lambda: find(model) if find else ())
    return parsed

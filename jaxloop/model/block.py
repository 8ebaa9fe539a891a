"""One decoder layer with its attention's weights, and the contract that a subclass may rely on."""

from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxloop.model import rope
from jaxloop.model.attention_kernels import QKV, TreeMask, attend
from jaxloop.model.config import Config
from jaxloop.model.experts import MixtureOfExperts
from jaxloop.model.inputs import as_mask
from jaxloop.model.layers import MLP, Linear, RMSNorm, is_variable, matrix_elements
from jaxloop.model.positions import AttentionSpec, Positions

Scales = tuple[ArrayLike, ArrayLike] | jax.Array  # multiply attention's branch and the MLP's


class Attention(nnx.Module):
    """The weights of grouped-query self-attention. `attention_kernels` has the softmax."""

    def __init__(self, config: Config, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        linear = partial(Linear, dtype=dtype, rngs=rngs, float32_output=True)
        hidden = config.hidden_size
        q_size = config.num_heads * config.head_dim
        kv_size = config.num_kv_heads * config.head_dim
        self.q_proj = linear((q_size, hidden), ("heads", None), bias=config.qkv_bias)
        self.k_proj = linear((kv_size, hidden), ("heads", None), bias=config.qkv_bias)
        self.v_proj = linear((kv_size, hidden), ("heads", None), bias=config.qkv_bias)
        self.o_proj = linear((hidden, q_size), (None, "heads"), bias=config.output_bias)
        sizes = (q_size, kv_size) if config.qk_norm_across_heads else (config.head_dim,) * 2
        self.q_norm, self.k_norm = (
            RMSNorm.of(config, dtype, size) if config.qk_norm else None for size in sizes
        )
        self.head_dim = config.head_dim
        # The kernels scale the scores by head_dim ** -0.5, so the queries carry any difference.
        self.query_scale = config.attention_scale and config.attention_scale * config.head_dim**0.5
        self.rope_scaling = config.rope_scaling

    def project_qkv(self, x: jax.Array, positions: Positions) -> QKV:
        """The queries, keys and values of `x` [batch, time, hidden]."""
        batch, time, _ = x.shape

        def heads(projection: Linear, norm: RMSNorm | None = None) -> jax.Array:
            # Still in float32: Qwen's large q and k biases should be rounded once, after RoPE.
            y = projection(x)
            y = y if norm is None else norm(y.reshape(batch, time, -1, norm.weight.shape[-1]))
            return y.reshape(batch, time, -1, self.head_dim).swapaxes(1, 2)

        queries = positions.rotate(heads(self.q_proj, self.q_norm))
        scaling = self.rope_scaling
        if scaling and scaling.query_growth:
            stretch = 1 + positions.position_ids[:, None, :, None] // scaling.original_context
            queries *= 1 + scaling.query_growth * jnp.log(jnp.maximum(stretch, 1))
        return QKV(
            (self.query_scale * queries if self.query_scale else queries).astype(x.dtype),
            positions.rotate(heads(self.k_proj, self.k_norm)).astype(x.dtype).mT,
            heads(self.v_proj).astype(x.dtype),
        )

    def project_output(self, attn_output: jax.Array) -> jax.Array:
        """Float32 [batch, time, hidden] from attention's output [batch, heads, time, head_dim]."""
        batch, _, time, _ = attn_output.shape
        return self.o_proj(attn_output.swapaxes(1, 2).reshape(batch, time, -1))


class Block(nnx.Module):
    """One decoder layer. Its attributes have the names that checkpoints give their tensors.

    A model runs a layer in two halves, `project_qkv` and `finish`, and between them writes the KV
    cache and attends. A subclass may override any method but `__call__`, and may add or replace
    parameters and submodules in `__init__`. An override must treat each token on its own, because
    decoding gives it one token at a time, and can keep no state between calls. It finds its own
    layer in `self.layer_index`, which JAX traces.

    Args:
        config: The model's shape.
        rngs: SamplingBatch the random weights.
        dtype: The weights' dtype. The residual stream is float32 in any model, because rounding it
            at each step would lose the most where a loop is deepest.

    Example:
        >>> class HalfMLP(jaxloop.Block):
        ...     def mlp_branch(self, x):
        ...         return 0.5 * super().mlp_branch(x)
        >>> changed = jaxloop.load("HuggingFaceTB/SmolLM2-135M-Instruct", block=HalfMLP)
        >>> type(changed.layer(0)).__name__
        'HalfMLP'
    """

    layer_index: Any = 0  # which layer this is. Inside a model it is traced
    is_recurrent: ClassVar[bool] = False  # whether it keeps a state, in place of keys and values
    lacks: ClassVar[tuple[str, ...]] = ()  # the modules that only the model's other layers have

    def __init__(self, config: Config, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32) -> None:
        self.config = config
        norm = partial(RMSNorm.of, config, dtype)
        self.self_attn = Attention(config, dtype=dtype, rngs=rngs)
        mlp = MLP if config.num_experts is None else MixtureOfExperts
        self.mlp: MLP | MixtureOfExperts = mlp(config, dtype=dtype, rngs=rngs)
        # This norm is on the MLP's input if `norms` is "before", and else on attention's output.
        self.post_attention_layernorm = norm()
        if config.norms != "after":
            self.input_layernorm = norm()
        if config.norms == "both":
            self.pre_feedforward_layernorm = norm()
        if config.norms != "before":
            self.post_feedforward_layernorm = norm()

    def __call__(
        self, x: ArrayLike, attention_mask: ArrayLike | None = None, *, layer: int | None = None
    ) -> jax.Array:
        """Run this layer alone, causally and with no KV cache. A model never calls this.

        Args:
            x: Hidden states [batch, time, hidden].
            attention_mask: [batch, time], with 0 for padding.
            layer: The layer whose window and RoPE to use. By default, the one that
                `model.layer(i)` was asked for, or else the first.

        Returns:
            The new hidden states, in the shape and dtype of `x`.

        Example:
            >>> states = model.hidden_states([[1, 2, 3]])
            >>> bool(jnp.allclose(model.layer(0)(states[0]), states[1], atol=1e-4))
            True
        """
        x = jnp.asarray(x)
        block = self if layer is None else as_layer(self, layer)
        attn_output = block.attend_alone(x, as_mask(attention_mask, x.shape[:2]))
        return block.finish(x, attn_output, (1, 1)).astype(x.dtype)

    def project_qkv(self, x: jax.Array, positions: Positions) -> QKV:
        """The first half: the queries, keys and values of `x` [batch, time, hidden], after RoPE.

        `positions` has `rotate`, which applies RoPE, and the tokens' `position_ids`.
        """
        x = self._unnormed(x) if self.config.norms == "after" else self.input_layernorm(x)
        return self.self_attn.project_qkv(x, positions)

    def finish(self, x: jax.Array, attn_output: jax.Array, scales: Scales = (1, 1)) -> jax.Array:
        """The second half: the layer's input `x`, with each branch added at its scale."""
        x += scales[0] * self.attention_branch(attn_output)
        return x + scales[1] * self.mlp_branch(x)

    def attention_branch(self, attn_output: jax.Array) -> jax.Array:
        """What attention adds to the residual stream, from [batch, heads, time, head_dim]."""
        y = self.self_attn.project_output(attn_output)
        if self.config.norms != "before":
            y = self.post_attention_layernorm(y).astype(y.dtype)
        return self.config.residual_scale * y

    def mlp_branch(self, x: jax.Array) -> jax.Array:
        """What the MLP adds to the residual stream `x` [batch, time, hidden]."""
        norms = self.config.norms
        if norms == "before":
            return self.config.residual_scale * self.mlp(self.post_attention_layernorm(x))
        y = self.mlp(self._unnormed(x) if norms == "after" else self.pre_feedforward_layernorm(x))
        return self.config.residual_scale * self.post_feedforward_layernorm(y).astype(y.dtype)

    def attend_alone(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        """Attention's output for whole sequences `x`, when this layer runs alone with no cache."""
        specs = [self.attention_spec(layer) for layer in range(self.config.num_layers)]
        tree = TreeMask.causal(mask)
        positions = Positions.of_whole(specs, mask, self.config)._replace(layer=self.layer_index)
        qkv = QKV(*self.project_qkv(x, positions))
        return attend(qkv.queries, qkv.kv, tree, positions.window, positions.softcap)

    def attention_spec(self, layer: int) -> AttentionSpec:
        """The RoPE, window and soft cap of the layer at index `layer`, which is not traced."""
        config = self.config
        slides = layer in config.sliding_layers
        theta, scaling = config.rope_theta, config.rope_scaling
        if slides and config.sliding_rope_theta:
            theta, scaling = config.sliding_rope_theta, None
        layer_rope = rope.frequencies(config.rotary_dim or config.head_dim, theta, scaling)
        return AttentionSpec(
            None if layer in config.no_rope_layers else layer_rope,
            config.sliding_window if slides else None,
            config.attention_softcap,
        )

    def flops_per_token(self) -> int:
        """The FLOPs of its weights' matmuls. Of experts, only those that a token uses count."""
        unused = 0
        for _, module in nnx.iter_modules(self):
            if isinstance(module, MixtureOfExperts):
                unused += module.unchosen_weights
        return 2 * (matrix_elements(self) - unused)

    def kv_flops_per_token(self) -> int:
        """The FLOPs of the key and value projections, which `@cache=first` saves."""
        return 2 * matrix_elements([self.self_attn.k_proj, self.self_attn.v_proj])

    def _unnormed(self, x: jax.Array) -> jax.Array:
        """`x` cast to the weights' dtype, as a norm would leave it."""
        return x.astype(self.post_attention_layernorm.weight.dtype)


def as_layer(block: Block, index: ArrayLike) -> Block:
    """A Block that shares the parameters of `block`, with its `layer_index` set to `index`."""
    copy: Block = jax.tree.map(lambda leaf: leaf, block, is_leaf=is_variable)
    copy.layer_index = index if isinstance(index, int) else nnx.data(index)
    return copy

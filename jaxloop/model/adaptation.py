"""How a step applies a schedule's learned weights. The model's own stay as they are."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxloop.devices.sharding import constrain, mesh_in_force
from jaxloop.errors import InputError
from jaxloop.model.block import Block
from jaxloop.model.layers import contract, is_variable
from jaxloop.schedule.learned import LAYERS, LORA, PASS_LORA
from jaxloop.schedule.steps import Step

T = TypeVar("T")
Arrays = Mapping[str, jax.Array]


class Row(NamedTuple):
    """A step's row of some `LearnedWeights`. If it uses none, the arrays must change nothing."""

    arrays: Arrays
    is_used: ArrayLike

    @classmethod
    def of(cls, weights: Mapping[str, Any], kind: str, step: Step) -> "Row":
        number = step.row(kind)
        index = jnp.maximum(number - 1, 0)
        return cls({name: jnp.asarray(x)[index] for name, x in weights[kind].items()}, number > 0)


def layer_rows(weights: Mapping[str, Any], step: Step) -> dict[str, Row]:
    """A step's rows of the weights that act within its layer, by kind."""
    kinds = (LAYERS, LORA, PASS_LORA)
    return {kind: Row.of(weights, kind, step) for kind in kinds if kind in weights}


def mapped(row: Row, x: jax.Array) -> jax.Array:
    """`x` after a learned map: s x + rms(x) B A (x / rms(x)), in which the two norms cancel."""
    arrays = row.arrays
    _require_width(arrays["A"].shape[-1], x.shape[-1])
    return jnp.where(row.is_used, arrays["s"] * x + _low_rank(arrays["A"], arrays["B"], x), x)


def injected(row: Row, x: jax.Array, first: jax.Array) -> jax.Array:
    """A later pass's input, from the state `x` and the input of the `first` pass."""
    arrays = row.arrays
    _require_width(len(arrays["gate"]), x.shape[-1])
    both = jnp.concatenate([x, first], axis=-1)
    change = arrays["gate"] * (x - first) + _low_rank(arrays["A"], arrays["B"], both)
    return jnp.where(row.is_used, first + change, x)


@cache  # so that `with_layer` traces each function once
def adapted(function: Callable[..., T], dtype: DTypeLike) -> Callable[..., T]:
    """Wrap `function(block, ...)` to take `(block, rows, ...)`, and apply those `layer_rows`."""

    def with_rows(block: Block, rows: Mapping[str, Row], *inputs: Any) -> T:
        if LAYERS in rows:
            block = with_whole_weights(block, rows[LAYERS], dtype)
        for kind in (LORA, PASS_LORA):
            if kind in rows:
                block = _with_lora(block, rows[kind])
        return function(block, *inputs)

    return with_rows


def with_whole_weights(block: Block, row: Row, dtype: DTypeLike) -> Block:
    """A block with learned weights in the place of its own, for a model that runs in `dtype`."""
    unused = {name for name in row.arrays if not name.startswith(block.lacks)}

    def replaced(path: Any, variable: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name not in row.arrays:
            return variable
        old, new = variable[...], row.arrays[name]
        if old.dtype.itemsize == 1:
            raise InputError("Whole layers that were learned need a model that is not quantised.")
        _require_width(new.size, old.size)
        unused.discard(name)
        new = jnp.where(row.is_used, new, old).astype(jnp.promote_types(old.dtype, dtype))
        new = constrain(new, mesh_in_force(), getattr(variable, "axes", ()))
        return jax.tree.map(lambda _: new, variable)

    trained: Block = jax.tree.map_with_path(replaced, block, is_leaf=is_variable)
    _require_all_used(unused)
    return trained


def _with_lora(block: Block, row: Row) -> Block:
    unused = {name for name in row.arrays if not name.startswith(block.lacks)}

    def visit(path: tuple[Any, ...], module: Any) -> Any:
        name = ".".join(map(str, path))
        if f"{name}.A" not in row.arrays:
            return module
        unused.difference_update({f"{name}.A", f"{name}.B"})
        up = jnp.where(row.is_used, row.arrays[f"{name}.B"], 0)
        return _WithLoRA(module, row.arrays[f"{name}.A"], up)

    block = nnx.recursive_map(visit, block)
    _require_all_used(unused)
    return block


class _WithLoRA(nnx.Module):
    def __init__(self, base_module: nnx.Module, down: jax.Array, up: jax.Array) -> None:
        self.base_module: Any = base_module
        self.down, self.up = nnx.data(down), nnx.data(up)

    def __call__(self, x: jax.Array) -> jax.Array:
        y: jax.Array = self.base_module(x)
        _require_width(self.down.shape[-1], x.shape[-1])
        _require_width(len(self.up), y.shape[-1])
        return (y + _low_rank(self.down, self.up, x)).astype(y.dtype)


def _low_rank(down: jax.Array, up: jax.Array, x: jax.Array) -> jax.Array:
    """`up @ down @ x` in float32, since an update is far smaller than what it is added to."""
    return contract("...r,or->...o", contract("...i,ri->...r", x.astype(jnp.float32), down), up)


def _require_all_used(unused: set[str]) -> None:
    if unused:
        name = min(unused)
        raise InputError(f"The schedule's weights have {name}, which this model's layers lack.")


def _require_width(learned: int, actual: int) -> None:
    if learned != actual:
        raise InputError(
            f"The schedule's learned weights are {learned} wide where this model is {actual}. They "
            "are for another model."
        )

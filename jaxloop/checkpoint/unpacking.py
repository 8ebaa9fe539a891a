"""The tensors of an AWQ, GPTQ or FP8 checkpoint -> those of a `GroupedLinear`, with equal values.

AWQ and GPTQ store a matrix as [in, out], with eight 4-bit numbers in each int32. They count from
0 to 15, and the model from -8 to 7, which changes no difference between a weight and its zero.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxloop.checkpoint.store import Derived, DerivedStore, Store
from jaxloop.errors import InputError
from jaxloop.model.config import Config, Quantization
from jaxloop.model.parameters import parameters

_IN_ORDER = np.arange(0, 32, 4, dtype=np.uint32)  # where a word has each of its eight numbers
_INTERLEAVED = _IN_ORDER[[0, 4, 1, 5, 2, 6, 3, 7]]  # the same for AWQ
_ONE_IN_EACH = np.uint32(0x11111111)


def unpacked(store: Store, config: Config) -> Store:
    if (quantization := config.quantization) is None:
        return store
    kind = _Float8 if quantization.kind == "fp8" else _FourBit
    derived: dict[str, Derived] = {}
    dropped = []
    for name in store.tensors:
        module, _, part = name.rpartition(".")
        if part == "weight_scale":
            raise InputError(
                f"The tensor {name} is from a variant of FP8 that is not supported. Use a release "
                "whose scales are named weight_scale_inv, or the unquantised one."
            )
        if part == kind.parts[0]:
            arrays = kind(store, module, quantization).arrays()
            derived |= {f"{module}.{ours}": array for ours, array in arrays.items()}
            dropped += [f"{module}.{theirs}" for theirs in kind.parts]
            dropped += _placeholder_bias(store, module, config)
    return DerivedStore(store, derived, dropped)


def _placeholder_bias(store: Store, module: str, config: Config) -> list[str]:
    """The name, if any, of the bias of zeros that AutoGPTQ writes for a matrix that has none."""
    name = f"{module}.bias"
    ending = f".{module.rpartition('.')[2]}.bias"
    if name not in store.tensors or any(
        param.name.endswith(ending) for param in parameters(config)
    ):
        return []
    return [] if store.read_whole(name).any() else [name]


def with_groups_cut(store: Store, shapes: dict[str, tuple[int, ...]]) -> Store:
    """The store with each scale and zero repeated to these shapes, where the mesh cuts a group."""

    def repeated(name: str) -> np.ndarray:
        stored = store.read_whole(name)
        return stored.repeat(shapes[name][-1] // stored.shape[-1], axis=-1)

    derived = {
        name: _derived(shape, store.tensors[name].dtype, partial(repeated, name))
        for name, shape in shapes.items()
        if store.tensors[name].shape != shape
    }
    return DerivedStore(store, derived) if derived else store


class _Matrix:
    """One module's stored tensors. Making it checks their shapes, and reads no weights."""

    parts: tuple[str, ...]  # the ends of their names; every such module has the first

    def __init__(self, store: Store, module: str, quantization: Quantization) -> None:
        self._store, self._module, self._quantization = store, module, quantization
        self.outputs, self.inputs = self._size()
        self.group = quantization.group or self.inputs
        self.groups = -(-self.inputs // self.group)
        # If the last group is short, the model has smaller ones that are all equal.
        firsts = np.arange(0, self.inputs, math.gcd(self.group, self.inputs))
        self.group_of_each = firsts // self.group

    def _size(self) -> tuple[int, int]:
        raise NotImplementedError

    def _shape(self, part: str, dimensions: int = 2) -> tuple[int, ...]:
        name = f"{self._module}.{part}"
        if (stored := self._store.tensors.get(name)) is None:
            raise InputError(f"The quantised tensor {name} is missing.")
        if stored.ndim != dimensions:
            raise InputError(f"The tensor {name} has shape {stored.shape}, which is not supported.")
        return tuple(stored.shape)

    def _require(self, part: str, shape: tuple[int, ...], dtype: DTypeLike = jnp.floating) -> None:
        name = f"{self._module}.{part}"
        actual = self._shape(part, len(shape))
        if actual != shape or not jnp.issubdtype(self._store.tensors[name].dtype, dtype):
            raise InputError(
                f"The tensor {name} is {self._store.tensors[name].dtype} of shape {actual}, which "
                f"does not fit its quantization_config. That implies the shape {shape}."
            )

    def _read(self, part: str) -> np.ndarray:
        return self._store.read_whole(f"{self._module}.{part}")


class _Float8(_Matrix):
    # Despite its name, the first multiplies the weight. The second is for rounding activations.
    parts = ("weight_scale_inv", "activation_scale")

    def _size(self) -> tuple[int, int]:
        outputs, inputs = self._shape("weight")
        return outputs, inputs

    def arrays(self) -> dict[str, Derived]:
        rows = self._quantization.block_rows or self.outputs
        blocks = -(-self.outputs // rows), self.groups
        stored = self._store.tensors[f"{self._module}.weight_scale_inv"]
        is_single = stored.size == math.prod(blocks) == 1  # which may be stored as a scalar
        self._require("weight", (self.outputs, self.inputs), jnp.float8_e4m3fn)
        self._require("weight_scale_inv", stored.shape if is_single else blocks)

        def scale() -> np.ndarray:
            by_block = self._read("weight_scale_inv").astype(np.float32).reshape(blocks)
            return by_block[np.ix_(np.arange(self.outputs) // rows, self.group_of_each)]

        return {"scale": _derived((self.outputs, len(self.group_of_each)), np.float32, scale)}


class _FourBit(_Matrix):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def _size(self) -> tuple[int, int]:
        rows, columns = self._shape("qweight")
        return (8 * columns, rows) if self._quantization.method == "awq" else (columns, 8 * rows)

    def arrays(self) -> dict[str, Derived]:
        self._require("qweight", self._shape("qweight"), jnp.int32)
        self._require("qzeros", (self.groups, self.outputs // 8), jnp.int32)
        self._require("scales", (self.groups, self.outputs))
        by_group = self.outputs, len(self.group_of_each)
        arrays = {
            "weight": _derived((self.outputs, self.inputs), jnp.int4, self._weight),
            "zero": _derived(by_group, jnp.int4, self._zero),
            "scale": _derived(by_group, np.float32, self._scale),
        }
        if self._quantization.reordered:
            self._require("g_idx", (self.inputs,), jnp.int32)
            arrays["order"] = _derived((self.inputs,), np.int32, self._order)
        return arrays

    def _weight(self) -> np.ndarray:
        words = self._read("qweight").view(np.uint32)
        if self._quantization.method == "awq":
            return _numbers(words.T, _INTERLEAVED)
        numbers = _numbers(words, _IN_ORDER).T
        order = self._order()  # which checks g_idx, even if the inputs are not reordered
        return numbers[:, order] if self._quantization.reordered else numbers

    def _zero(self) -> np.ndarray:
        words = self._read("qzeros").view(np.uint32).T[:, self.group_of_each]
        if self._quantization.method == "awq":
            return _numbers(words, _INTERLEAVED)
        return _numbers(words + _ONE_IN_EACH, _IN_ORDER)  # GPTQ stores each zero minus one

    def _scale(self) -> np.ndarray:
        return self._read("scales").astype(np.float32).T[:, self.group_of_each]

    def _order(self) -> np.ndarray:
        """GPTQ's inputs, sorted by their groups."""
        in_order = np.arange(self.inputs) // self.group
        has_groups = f"{self._module}.g_idx" in self._store.tensors
        groups = self._read("g_idx") if has_groups else in_order
        expected = np.sort(groups) if self._quantization.reordered else groups
        if not np.array_equal(expected, in_order):
            raise InputError(
                f"The groups in {self._module}.g_idx do not fit the group_size and desc_act of "
                "its quantization_config."
            )
        return np.argsort(groups, kind="stable").astype(np.int32)


def _numbers(words: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """int4 [8 * rows, columns], from words [rows, columns] that each hold eight rows."""
    words = np.ascontiguousarray(words)
    numbers = np.empty((len(words), 8, words.shape[1]), np.int8)
    for index, shift in enumerate(shifts):
        numbers[:, index] = words >> shift & 15
    numbers -= 8
    return numbers.reshape(-1, words.shape[1]).astype(jnp.int4)


def _derived(
    shape: tuple[int, ...], dtype: DTypeLike, compute: Callable[[], np.ndarray]
) -> Derived:
    return Derived(jax.ShapeDtypeStruct(shape, dtype), compute)

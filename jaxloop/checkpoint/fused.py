"""Tensors as a family stores them, fused or one for each expert <-> the model's own."""

from functools import partial
from itertools import accumulate, pairwise

import jax
import numpy as np

from jaxloop.checkpoint.families.llama import ExpertNames, Family
from jaxloop.checkpoint.store import Derived, DerivedStore, Store
from jaxloop.checkpoint.unpacking import unpacked
from jaxloop.errors import InputError
from jaxloop.model.config import Config
from jaxloop.model.parameters import beside, parameters

_OURS = ExpertNames(
    "mlp.gate.weight",
    "mlp.experts.gate_proj.weight",
    "mlp.experts.up_proj.weight",
    "mlp.experts.down_proj.weight",
)
_HALVES = ("gate_proj", "up_proj")


def split(store: Store, family: Family, config: Config) -> Store:
    """The tensors as the model has them: unpacked, with experts stacked, and none fused."""
    store = unpacked(store, config)
    if family.expert_names:
        store = _with_stacked_experts(store, family.expert_names, config)
    derived: dict[str, Derived] = {}
    dropped = []
    for name, stored in store.tensors.items():
        module = _module(name)
        parts = family.fused.get(module)
        if not parts or name.replace(module, parts[-1]) in store.tensors:  # a converted folder
            continue
        dropped.append(name)
        if name.endswith(".order"):  # of the inputs, which the parts share
            whole = Derived(stored, partial(store.read_whole, name))
            derived |= {name.replace(module, part): whole for part in parts}
            continue
        rows = {_module(param.name): param.tensor_shape[0] for param in parameters(config)}
        total = sum(rows[part] for part in parts)
        if stored.shape[:1] != (total,):
            raise InputError(
                f"The tensor {name} has shape {stored.shape}, and config.json implies {total} rows."
            )
        groups = family.fused_groups(config, module)
        ends = accumulate((rows[part] // groups for part in parts), initial=0)
        for part, (start, stop) in zip(parts, pairwise(ends), strict=True):
            shape = jax.ShapeDtypeStruct((rows[part], *stored.shape[1:]), stored.dtype)
            read = partial(_rows_of, store, name, groups, slice(start, stop))
            derived[name.replace(module, part)] = Derived(shape, read)
    return DerivedStore(store, derived, dropped) if derived else store


def joined(tensors: dict[str, np.ndarray], family: Family, config: Config) -> dict[str, np.ndarray]:
    """These tensors as the family stores and names them. It empties the dict."""
    for whole, parts in family.fused.items():
        groups = family.fused_groups(config, whole)
        for name in [name for name in tensors if _module(name) == parts[0]]:
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            by_group = np.concatenate(
                [piece.reshape(groups, -1, *piece.shape[1:]) for piece in pieces], axis=1
            )
            tensors[name.replace(parts[0], whole)] = by_group.reshape(-1, *pieces[0].shape[1:])
    if family.expert_names:
        _with_stored_experts(tensors, family.expert_names)
    return {family.stored_name(name): tensors.pop(name) for name in list(tensors)}


def _rows_of(store: Store, name: str, groups: int, rows: slice) -> np.ndarray:
    """Cut a tensor's rows into `groups`, and take these `rows` of each group."""
    tensor = store.read_whole(name)
    return tensor.reshape(groups, -1, *tensor.shape[1:])[:, rows].reshape(-1, *tensor.shape[1:])


def _module(name: str) -> str:
    return name.split(".")[-2]


def _with_stacked_experts(store: Store, names: ExpertNames, config: Config) -> Store:
    """The store with each layer's experts stacked, under the model's names.

    It may have the family's names, or those that transformers 5 has in memory and trainers save.
    """
    derived, dropped = {}, set()
    for layer in (f"model.layers.{index}." for index in range(config.num_layers)):
        if layer + _OURS.down_proj in store.tensors:  # a converted folder
            continue
        forms = _in_memory("mlp.gate"), _in_memory("block_sparse_moe.router"), names
        form = next((form for form in forms if layer + form.down_proj in store.tensors), names)
        for part, ours, theirs in zip(form._fields, _OURS, form, strict=True):
            count = config.num_experts if "{}" in theirs else 1
            stored = [layer + theirs.format(expert) for expert in range(count or 1)]
            for array in ("weight", *_of_quantised(store, stored[0])):
                sources = stored if array == "weight" else [beside(name, array) for name in stored]
                derived[layer + beside(ours, array)] = _derived(store, form, part, sources)
                dropped.update(sources)
    return DerivedStore(store, derived, dropped)


def _with_stored_experts(
    tensors: dict[str, np.ndarray], names: ExpertNames
) -> dict[str, np.ndarray]:
    """These tensors as the family stores them. It changes the dict in place."""
    for layer in [name.removesuffix(_OURS.router) for name in tensors if _OURS.router in name]:
        for ours, theirs in zip(_OURS, names, strict=True):
            tensor = tensors.pop(layer + ours)
            if "{}" in theirs:
                for expert, matrix in enumerate(tensor):
                    tensors[layer + theirs.format(expert)] = matrix
            elif layer + theirs in tensors:  # the up projection's rows follow the gate's
                tensors[layer + theirs] = np.concatenate([tensors[layer + theirs], tensor], axis=1)
            else:
                tensors[layer + theirs] = tensor
    return tensors


def _of_quantised(store: Store, weight: str) -> list[str]:
    """The other arrays of the `GroupedLinear` that has this weight, if it is one."""
    return [name for name in ("scale", "zero", "order") if beside(weight, name) in store.tensors]


def _in_memory(router: str) -> ExpertNames:
    """The names that transformers 5 has in memory, in a family whose router has this name."""
    experts = f"{router.partition('.')[0]}.experts"
    both = f"{experts}.gate_up_proj"
    return ExpertNames(f"{router}.weight", both, both, f"{experts}.down_proj")


def _derived(store: Store, form: ExpertNames, part: str, stored: list[str]) -> Derived:
    """One of the model's tensors: a stack of the `stored` ones, or the only one, or half of it."""
    for name in stored:
        if name not in store.tensors:
            raise InputError(f"The tensor {name} is missing. The weights do not match config.json.")
        if (shape := store.tensors[name].shape) != store.tensors[stored[0]].shape:
            raise InputError(f"The tensor {name} has shape {shape}, unlike {stored[0]}.")
    first = store.tensors[stored[0]]
    if "{}" in getattr(form, part):
        whole = jax.ShapeDtypeStruct((len(stored), *first.shape), first.dtype)
        return Derived(whole, lambda: np.stack(list(map(store.read_whole, stored))))
    read = partial(store.read_whole, stored[0])
    if part not in _HALVES or len(first.shape) != 3:
        return Derived(first, read)
    experts, rows, columns = first.shape
    half = jax.ShapeDtypeStruct((experts, rows // 2, columns), first.dtype)
    return Derived(half, lambda: np.array_split(read(), 2, axis=1)[_HALVES.index(part)])

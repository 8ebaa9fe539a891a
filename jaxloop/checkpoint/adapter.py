"""A PEFT LoRA adapter, merged into its base model's tensors as they are read."""

import hashlib
import math
import re
from collections import defaultdict
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxloop.checkpoint.families.llama import Family
from jaxloop.checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from jaxloop.checkpoint.store import EMBEDDING, HEAD, Derived, DerivedStore, Store, plain_name
from jaxloop.checkpoint.tensor_file import TensorFile
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import read_json

# Config keys that make an adapter more than a change to each matrix of its base.
_NOT_MERGED = """alora_invocation_tokens arrow_config kasa_config monteclora_config
trainable_token_indices use_bdlora use_qalora""".split()
# The values of init_lora_weights that leave the base as it is.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
_PLACING = ("layer_replication", "target_parameters")
_NAME = re.compile(r"(.*?)\.(?:base_layer\.)?(lora_.*|weight|bias)")
# PEFT wraps a module once for each of its parameters that `target_parameters` names. The wrapper of
# the module's first parameter is innermost.
_ON_EXPERTS = re.compile(
    r"(?P<wrapper>model\.layers\.\d+\.\w+\.(gate|router|experts(\.base_layer)?))"
    r"\.(?P<part>lora_[AB]\.weight)"
)
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_A, _B, _MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"
_TABLE_A, _TABLE_B, _B_BIAS = "lora_embedding_A", "lora_embedding_B", "lora_B.bias"
# The sets of LoRA tensors that one module may have.
_UPDATES = [set(), {_A, _B}, {_A, _B, _MAGNITUDE}, {_A, _B, _B_BIAS}, {_TABLE_A, _TABLE_B}]
# A parameter of a mixture in transformers -> our matrices, whose rows it holds in this order.
_MATRICES = {
    "gate_up_proj": ("experts.gate_proj", "experts.up_proj"),
    "down_proj": ("experts.down_proj",),
    "weight": ("gate",),
}

Parts = dict[str, str]  # the tensors of one module: the end of each name -> the whole stored name


class Adapter:
    """A LoRA adapter's files. The constructor checks its config and names, and reads no weights."""

    def __init__(self, source: Source, family: Family) -> None:
        self._name, self._path = source.name, source.folder / ADAPTER_WEIGHTS
        self._config = read_json(source.folder / ADAPTER_CONFIG)
        self._check_config()
        source.fetch([ADAPTER_WEIGHTS])
        if not self._path.is_file():
            raise source.lacks(ADAPTER_WEIGHTS)
        self._file = TensorFile(self._path)
        self._shapes = {name: entry.shape for name, entry in self._file.entries.items()}
        self.unused: list[str] = []
        self._modules: defaultdict[str, Parts] = defaultdict(dict)
        self._on_experts: defaultdict[str, Parts] = defaultdict(dict)  # by PEFT's wrapper
        for stored in self._shapes:
            if _SPARE_COPY.search(stored):  # PEFT may save three copies of a table trained whole
                continue
            if (name := plain_name(_in_the_base(stored), family)) is None:
                self.unused.append(_in_the_base(stored))
            elif self._config.get("target_parameters") and (match := _ON_EXPERTS.fullmatch(name)):
                self._on_experts[match["wrapper"]][match["part"]] = stored
            elif match := _NAME.fullmatch(name):
                self._modules[match[1]][match[2]] = stored
            else:
                raise self._refusal(f"its tensor {stored} is unknown")
        if not (self._modules or self._on_experts):
            raise self._refusal("none of its tensors belongs to the language model")

    @property
    def digest(self) -> str:
        """A hash of the weights, followed by the settings that affect the merge."""
        with self._path.open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").hexdigest()
        placing = [self._config[key] for key in _PLACING if self._config.get(key)]
        return f"{weights}{[self._config.get(key) for key in _SCALING] + placing}"

    def merged_into(self, base: Store, *, tied_head: bool) -> Store:
        """`base` with the modules' updates merged in. Each changed tensor is in float32."""
        derived = {}
        for module, parts in self._modules.items():
            if (update := parts.keys() - {"weight", "bias"}) not in _UPDATES:
                raise self._refusal(f"{module} has {', '.join(sorted(update))}")
            changed = {"weight": bool(update), "bias": _B_BIAS in update}
            for kind, has_update in changed.items():
                if kind not in parts and not has_update:
                    continue
                name = f"{module}.{kind}"
                if tied_head and name in (EMBEDDING, HEAD):
                    self._check_tied(name, has_update)
                stored = base.tensors.get(EMBEDDING if tied_head and name == HEAD else name)
                if stored is None:
                    raise self._refusal(f"the base model has no {name}")
                self._require_shapes(parts, self._expected_shapes(parts, kind, stored.shape))
                merge = partial(self._merged, base, module, kind)
                derived[name] = Derived(jax.ShapeDtypeStruct(stored.shape, np.float32), merge)
        return DerivedStore(base, derived)

    def merged_into_experts(self, base: Store) -> Store:
        """`base`, whose experts are stacked, with the updates of `target_parameters` merged in."""
        derived = {}
        for wrapper, parts in self._on_experts.items():
            parameter = self._parameter_of(wrapper)
            mlp = re.sub(r"(?<=\d)\..*", ".mlp.", wrapper, count=1)  # as in model.layers.3.mlp.
            names = [f"{mlp}{matrix}.weight" for matrix in _MATRICES[parameter]]
            if names[0] not in base.tensors or parts.keys() != {_A, _B}:
                raise self._refusal(f"{wrapper} does not fit the base model's experts")
            shape = base.tensors[names[0]].shape
            experts = math.prod(shape[:-2])  # 1 for a router
            rows, columns = shape[-2], shape[-1]
            rank = self._shapes[parts[_A]][0] // experts
            self._check_expert_shapes(parts, experts * rank, len(names) * rows, columns)
            scale = self._scale_of(f"{self._wrapped_module(wrapper)}.{parameter}", rank)
            for index, name in enumerate(names):
                matrix_rows = slice(index * rows, (index + 1) * rows)
                merge = partial(self._merged_experts, base, name, parts, matrix_rows, rank, scale)
                derived[name] = Derived(jax.ShapeDtypeStruct(shape, np.float32), merge)
        return DerivedStore(base, derived)

    def _wrapped_module(self, wrapper: str) -> str:
        """The module's name as PEFT knew it, which is what its config's patterns match."""
        stored = next(iter(self._on_experts[wrapper].values()))
        return _in_the_base(stored).partition(".lora_")[0].removesuffix(".base_layer")

    def _parameter_of(self, wrapper: str) -> str:
        """The parameter that one of PEFT's wrappers adapts. Its tensors' names do not say."""
        module = wrapper.removesuffix(".base_layer")
        if not module.endswith(".experts"):
            return "weight"
        targets = self._config["target_parameters"]
        stored = self._wrapped_module(wrapper)
        targeted = [
            name
            for name in ("gate_up_proj", "down_proj")
            if any(f".{stored}.{name}".endswith(f".{target}") for target in targets)
        ]
        wrappers = 2 if f"{module}.base_layer" in self._on_experts else 1
        if len(targeted) != wrappers:
            raise self._refusal(f"its target_parameters do not account for {wrapper}")
        is_outermost = wrapper == module
        return targeted[-1] if is_outermost else targeted[0]

    def _require_shapes(self, parts: Parts, expected: dict[str, Any]) -> None:
        for part, shape in expected.items():
            if (actual := self._shapes[parts[part]]) != shape:
                raise self._refusal(f"{parts[part]} has shape {actual}, and not {shape}")

    def _check_expert_shapes(self, parts: Parts, ranks: int, rows: int, columns: int) -> None:
        """Refuse two factors that do not fit the matrix, or that may be swapped.

        Older releases of PEFT swap them, and for a square matrix their shapes do not show that.
        """
        self._require_shapes(parts, {_A: (ranks, columns), _B: (rows, ranks)})
        version = tuple(map(int, re.findall(r"\d+", str(self._config.get("peft_version")))[:2]))
        if rows == columns and ".experts." in parts[_A] and version < (0, 22):
            raise self._refusal("before PEFT 0.22, its square experts may be stored transposed")

    def _merged_experts(
        self, base: Store, name: str, parts: Parts, rows: slice, rank: int, scale: float
    ) -> np.ndarray:
        down, up = (self._file.read(parts[part], dtype=np.float32) for part in (_A, _B))
        down = down.reshape(-1, rank, down.shape[-1])  # [experts, rank, in]
        up = up.reshape(len(up), rank, -1)[rows].transpose(2, 0, 1)  # [experts, out, rank]
        tensor = base.read_whole(name).astype(np.float32)
        return np.asarray(tensor + scale * (up @ down).reshape(tensor.shape))

    def _merged(self, base: Store, module: str, kind: str) -> np.ndarray:
        stored = self._modules[module].items()
        arrays = {part: self._file.read(name, dtype=np.float32) for part, name in stored}
        tensor = arrays[kind] if kind in arrays else base.read_whole(f"{module}.{kind}")
        tensor = tensor.astype(np.float32)
        if kind == "bias":
            tensor += self._scale(module) * arrays[_B_BIAS] if _B_BIAS in arrays else 0
        elif _A in arrays:
            tensor += self._scale(module) * (arrays[_B] @ arrays[_A])
        elif _TABLE_A in arrays:
            tensor += self._scale(module) * (arrays[_TABLE_B] @ arrays[_TABLE_A]).T
        if kind == "weight" and _MAGNITUDE in arrays:  # DoRA
            tensor *= (arrays[_MAGNITUDE] / np.linalg.norm(tensor, axis=1))[:, None]
        return np.asarray(tensor)

    def _scale(self, module: str) -> float:
        parts = self._modules[module]
        stored = parts.get(_A) or parts[_TABLE_A]
        name = _in_the_base(stored).partition(".lora_")[0]
        return self._scale_of(name, rank=self._shapes[stored][0])

    def _scale_of(self, name: str, rank: int) -> float:
        """Alpha over the rank or its root. Alpha is that of the first pattern that matches."""
        matching = (alpha for pattern, alpha in self._alphas if pattern.fullmatch(name))
        alpha = next(matching, self._config.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    @cached_property  # there may be a pattern for each module, which is more than `re` keeps
    def _alphas(self) -> list[tuple[re.Pattern[str], float]]:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        return [(re.compile(rf"(.*\.)?({key})"), alpha) for key, alpha in patterns]

    def _expected_shapes(self, parts: Parts, kind: str, shape: tuple[int, ...]) -> dict[str, Any]:
        expected = {kind: shape, _B_BIAS: shape[:1], _MAGNITUDE: shape[:1]}
        if kind == "weight" and (first := parts.get(_A) or parts.get(_TABLE_A)):
            rank = self._shapes[first][0]
            rows, columns = shape[0], shape[-1]
            expected |= {_A: (rank, columns), _B: (rows, rank)}
            expected |= {_TABLE_A: (rank, rows), _TABLE_B: (columns, rank)}
        return {part: expected[part] for part in expected if part in parts}

    def _check_tied(self, name: str, has_update: bool) -> None:
        """Refuse a change to a tied table: PEFT trains it alone, but a merge would change both."""
        if has_update or (name == EMBEDDING and "lm_head" not in self._modules):
            raise self._refusal(f"it changes {name}, which the base ties to its other table")

    def _check_config(self) -> None:
        config = self._config
        if (kind := config.get("peft_type")) != "LORA":
            raise self._refusal(f"its peft_type is {quote(kind)}, and only LORA can be")
        for key in _NOT_MERGED:
            if config.get(key):
                raise self._refusal(f"it uses {key}")
        if (start := config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            raise self._refusal(f"init_lora_weights {quote(start)} changes the base's own weights")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"The adapter {self._name} cannot be merged: {cause}. Check that this is its base "
            "model, or give the folder that peft's merge_and_unload and save_pretrained write."
        )


def _in_the_base(stored: str) -> str:
    """A tensor's name without the prefix that PEFT adds."""
    return stored.replace("base_model.model.", "", 1)

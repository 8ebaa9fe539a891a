"""A PEFT LoRA adapter, merged into its base model's tensors as they are read."""

import hashlib
import itertools
import math
import re
from collections import defaultdict
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxloop.checkpoint.safetensors_store import open_tensors
from jaxloop.checkpoint.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from jaxloop.checkpoint.store import EMBEDDING, HEAD, Derived, DerivedStore, Store
from jaxloop.checkpoint.tensor_names import plain_name
from jaxloop.errors import InputError, quote
from jaxloop.utils.files import read_json

# With one of these, an adapter is more than a change to each matrix of its base.
_NOT_MERGED = """alora_invocation_tokens arrow_config kasa_config layer_replication
monteclora_config target_parameters trainable_token_indices use_bdlora use_qalora""".split()
# The values of init_lora_weights that leave the base as it is.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
_NAME = re.compile(r"(.*?)\.(?:base_layer\.)?(lora_.*|weight|bias)")
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_A, _B, _MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_magnitude_vector"
_TABLE_A, _TABLE_B, _B_BIAS = "lora_embedding_A", "lora_embedding_B", "lora_B.bias"
_UPDATES = [set(), {_A, _B}, {_A, _B, _MAGNITUDE}, {_A, _B, _B_BIAS}, {_TABLE_A, _TABLE_B}]

Parts = dict[str, str]  # the tensors of one module: the end of each name -> the whole stored name


class Adapter:
    """Opening it checks its config and its tensors' names, and reads no weights."""

    def __init__(self, source: Source) -> None:
        self._name, self._path = source.name, source.folder / ADAPTER_WEIGHTS
        self._config = read_json(source.folder / ADAPTER_CONFIG)
        self._check_config()
        source.fetch([ADAPTER_WEIGHTS])
        if not self._path.is_file():
            raise source.lacks(ADAPTER_WEIGHTS)
        with open_tensors(self._path) as file:
            self._shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        self.unused: list[str] = []
        self._modules: defaultdict[str, Parts] = defaultdict(dict)
        # PEFT may save a table that it trained whole three times over.
        for stored in itertools.filterfalse(_SPARE_COPY.search, self._shapes):
            if (name := plain_name(_in_the_base(stored))) is None:
                self.unused.append(_in_the_base(stored))
            elif match := _NAME.fullmatch(name):
                self._modules[match[1]][match[2]] = stored
            else:
                raise self._refusal(f"its tensor {stored} is unknown")
        if not self._modules:
            raise self._refusal("none of its tensors belongs to the language model")

    @property
    def digest(self) -> str:
        """Of all that the merge takes from it."""
        with self._path.open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{weights}{[self._config.get(key) for key in _SCALING]}"

    def merged_into(self, base: Store, *, tied_head: bool) -> Store:
        """A tensor that it changes is in float32."""
        derived = {}
        for module, parts in self._modules.items():
            if (update := parts.keys() - {"weight", "bias"}) not in _UPDATES:
                raise self._refusal(f"{module} has {', '.join(sorted(update))}")
            changed = {"weight": bool(update), "bias": _B_BIAS in update}
            for kind in (kind for kind in changed if kind in parts or changed[kind]):
                name = f"{module}.{kind}"
                if tied_head and name in (EMBEDDING, HEAD):
                    self._check_tied(name, changed[kind])
                if (
                    stored := base.tensors.get(EMBEDDING if tied_head and name == HEAD else name)
                ) is None:
                    raise self._refusal(f"the base model has no {name}")
                for part, shape in self._expected_shapes(parts, kind, stored.shape).items():
                    if (found := self._shapes[parts[part]]) != shape:
                        raise self._refusal(f"{parts[part]} has shape {found}, and not {shape}")
                merge = partial(self._merged, base, module, kind)
                derived[name] = Derived(jax.ShapeDtypeStruct(stored.shape, np.float32), merge)
        return DerivedStore(base, derived)

    def _merged(self, base: Store, module: str, kind: str) -> np.ndarray:
        with open_tensors(self._path) as file:
            stored = self._modules[module].items()
            own = {part: file.get_tensor(name).astype(np.float32) for part, name in stored}
        tensor = own[kind] if kind in own else base.read_whole(f"{module}.{kind}")
        tensor = tensor.astype(np.float32)
        if kind == "bias":
            tensor += self._scale(module) * own[_B_BIAS] if _B_BIAS in own else 0
        elif _A in own:
            tensor += self._scale(module) * (own[_B] @ own[_A])
        elif _TABLE_A in own:
            tensor += self._scale(module) * (own[_TABLE_B] @ own[_TABLE_A]).T
        if kind == "weight" and _MAGNITUDE in own:  # DoRA
            tensor *= (own[_MAGNITUDE] / np.linalg.norm(tensor, axis=1))[:, None]
        return np.asarray(tensor)

    def _scale(self, module: str) -> float:
        """Alpha over the rank or its root. Alpha is that of the first pattern that matches."""
        parts = self._modules[module]
        stored = parts.get(_A) or parts[_TABLE_A]
        rank, own_name = self._shapes[stored][0], _in_the_base(stored).partition(".lora_")[0]
        patterns = (self._config.get("alpha_pattern") or {}).items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", own_name))
        alpha = next(matching, self._config.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _expected_shapes(self, parts: Parts, kind: str, shape: tuple[int, ...]) -> dict[str, Any]:
        expected = {kind: shape, _B_BIAS: shape[:1], _MAGNITUDE: shape[:1]}
        if kind == "weight" and (first := parts.get(_A) or parts.get(_TABLE_A)):
            rank, rows, columns = self._shapes[first][0], shape[0], shape[-1]
            expected |= {_A: (rank, columns), _B: (rows, rank)}
            expected |= {_TABLE_A: (rank, rows), _TABLE_B: (columns, rank)}
        return {part: each for part, each in expected.items() if part in parts}

    def _check_tied(self, name: str, has_update: bool) -> None:
        """PEFT trains such a table as one of two, and its merge would change both."""
        if has_update or (name == EMBEDDING and "lm_head" not in self._modules):
            raise self._refusal(f"it changes {name}, which the base ties to its other table")

    def _check_config(self) -> None:
        config = self._config
        if (kind := config.get("peft_type")) != "LORA":
            raise self._refusal(f"its peft_type is {quote(kind)}, and only LORA can be")
        for key in filter(config.get, _NOT_MERGED):
            raise self._refusal(f"it uses {key}")
        if (start := config.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            raise self._refusal(f"init_lora_weights {quote(start)} changes the base's own weights")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"The adapter {self._name} cannot be merged: {cause}. Check that this is its base "
            "model, or give the folder that peft's merge_and_unload and save_pretrained write."
        )


def _in_the_base(stored: str) -> str:
    return stored.replace("base_model.model.", "", 1)

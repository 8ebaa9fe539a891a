"""The weights that were trained through a loop, and their files."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxloop.errors import InputError, quote
from jaxloop.utils.files import read_json, write_json, write_whole

if TYPE_CHECKING:  # NumPy is imported late, so that a schedule's text is parsed at once
    import numpy as np

# What a training may learn.
SCALES, LORA, PASS_LORA, MAP, INJECT, LAYERS = KINDS = (
    "scales",
    "lora",
    "pass-lora",
    "map",
    "inject",
    "layers",
)
WEIGHT_KINDS = KINDS[1:]
RANK = 16
# The file or folder of each kind, beside a schedule.json.
WEIGHT_FILES = {kind: f"{kind}.safetensors" for kind in WEIGHT_KINDS}
WEIGHT_FILES |= {LORA: "adapter", MAP: "maps.safetensors"}
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_NAME = re.compile(
    r"base_model\.model\.model\.layers\.(?P<layer>\d+)\.(?P<module>\w+\.\w+)"
    r"\.lora_(?P<factor>[AB])\.weight"
)
_NOT_PLAIN_LORA = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication")


class TrainedOn(NamedTuple):
    """The model that weights were trained on. The metadata of their safetensors file holds it."""

    model: str  # a hub id or a folder
    revision: str | None
    adapter: str | None
    fingerprints: list[str]  # of the two together, in each dtype that they may be stored in

    def require_among(self, fingerprints: Collection[str], name: str) -> None:
        """Refuse to run the weights of this `name` on a model with other fingerprints."""
        if not any(fingerprint in fingerprints for fingerprint in self.fingerprints):
            revision = f" at revision {self.revision}" if self.revision else ""
            adapter = f"the adapter {self.adapter}" if self.adapter else "no adapter"
            raise InputError(
                f"{name} was trained on another model: {self.model}{revision}, with {adapter}. "
                "Give its schedule file to --loop on that model, or train again on this one."
            )

    @classmethod
    def read(cls, path: Path) -> TrainedOn | None:
        with _opened(path) as file:
            stored = (file.metadata() or {}).get("trained_on")
        try:
            return None if stored is None else cls(**json.loads(stored))
        except (TypeError, ValueError):
            raise InputError(f"{path} has a damaged record of its model. Copy it again") from None


@dataclass(frozen=True, eq=False)
class LearnedWeights:
    """Float32 arrays, each with a leading axis of rows. A step uses one row, or none.

    A LoRA has a row for each of `layers`, and arrays such as `mlp.up_proj.A` [rows, rank, in] and
    `mlp.up_proj.B` [rows, out, rank]. Both are zero for a layer of a hybrid that lacks the module.

    Maps have two rows of `s`, `A` and `B`. They stand before a span and between its passes or, in a
    schedule with no span, before the two `layers`.

    A LoRA for each pass has the rows of the first pass, then those of the second, and so on.

    An injection has a row of `gate`, `A` and `B` for each unit, whose first layers are `layers`.

    Whole layers have a row for each of `layers`, and arrays such as `mlp.up_proj.weight`.
    """

    kind: str
    layers: tuple[int, ...]
    arrays: Mapping[str, np.ndarray]
    trained_on: TrainedOn | None = None

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.kind}{self.layers}".encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    @cached_property
    def parameters(self) -> int:
        return sum(array[0].size * len(self.rows_with(name)) for name, array in self.arrays.items())

    def rows_with(self, name: str) -> list[int]:
        """The rows whose layers have this array's module. Unless it is a LoRA, all the rows."""
        rows = range(len(self.arrays[name]))
        if self.kind not in (LORA, PASS_LORA):
            return list(rows)
        down = self.arrays[name.removesuffix("B").removesuffix("A") + "A"]
        return [row for row in rows if down[row].any()]

    @property
    def rows(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def flops_per_step(self) -> int:
        """The FLOPs of these weights for one token, in the average step that uses a row."""
        return 2 * self.parameters // self.rows

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LearnedWeights) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def write(self, schedule_file: Path, base_model: str | None) -> str:
        """Write the weights beside a schedule's file, and return their file's or folder's name.

        An adapter names `base_model` as its base, unless it knows what it was trained on.
        """
        prefix = "" if schedule_file.stem == "schedule" else f"{schedule_file.stem}-"
        origin = self.trained_on
        metadata = {"trained_on": json.dumps(origin._asdict())} if origin else {}
        path = schedule_file.with_name(prefix + WEIGHT_FILES[self.kind])
        if self.kind != LORA:
            metadata["layers"] = " ".join(map(str, self.layers))
            metadata |= {} if self.kind == MAP else {"kind": self.kind}
            _write_tensors(path, dict(self.arrays), metadata)
            return path.name
        tensors = {}
        for name, array in self.arrays.items():
            module, _, factor = name.rpartition(".")
            for row in self.rows_with(name):
                layer = f"base_model.model.model.layers.{self.layers[row]}"
                tensors[f"{layer}.{module}.lora_{factor}.weight"] = array[row]
        rank = next(array.shape[1] for name, array in self.arrays.items() if name.endswith(".A"))
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
        config["target_modules"] = sorted({name.split(".")[1] for name in self.arrays})
        config |= {"layers_to_transform": self.layers, "base_model_name_or_path": base_model}
        if origin:
            config |= {"base_model_name_or_path": origin.model, "revision": origin.revision}
        path.mkdir(exist_ok=True)
        _write_tensors(path / _ADAPTER_WEIGHTS, tensors, metadata | {"format": "pt"})
        write_json(path / _ADAPTER_CONFIG, config)
        return path.name

    @classmethod
    def read(cls, schedule_file: Path, name: object) -> LearnedWeights:
        if not isinstance(name, str) or Path(name).name != name or name in ("", ".."):
            raise InputError(f"weights must name a file or folder beside it, not {quote(name)}")
        path = schedule_file.with_name(name)
        if not path.exists():
            raise InputError(f"its weights, {path}, are missing. Copy them with it")
        return _read_adapter(path) if path.is_dir() else _read_rows(path)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing or damaged ({error})") from error


def _tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A safetensors file's tensors, in float32, and its metadata."""
    with _opened(path) as file:
        tensors = {name: file.get_tensor(name).astype("float32") for name in file.keys()}  # noqa: SIM118
        return tensors, file.metadata() or {}


def _write_tensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write a safetensors file, unless it holds just this: its metadata has no fixed order."""
    from safetensors.numpy import save

    with suppress(InputError):
        stored, stored_metadata = _tensors(path)
        if stored_metadata == metadata and save(stored) == save(tensors):
            return
    write_whole(path, save(tensors, metadata))


def _read_rows(path: Path) -> LearnedWeights:
    """The weights of any kind but a LoRA, which is in PEFT's format."""
    arrays, metadata = _tensors(path)
    kind = metadata.get("kind", MAP)
    layers = tuple(map(int, re.findall(r"\d+", metadata.get("layers", ""))))
    counts = {array.shape[0] if array.ndim else 0 for array in arrays.values()}
    rows = counts.pop() if len(counts) == 1 else 0
    factors = {f"{name[:-2]}.{factor}" for name in arrays for factor in "AB"}
    is_whole = {
        MAP: arrays.keys() == {"s", "A", "B"} and rows == 2,
        INJECT: arrays.keys() == {"gate", "A", "B"} and rows == len(layers),
        PASS_LORA: arrays.keys() == factors and bool(layers) and rows % len(layers) == 0,
        LAYERS: rows == len(layers),
    }
    if not (rows and is_whole.get(kind)):
        raise InputError(f"{path} does not hold the weights of --learn {quote(kind)}")
    return LearnedWeights(kind, layers, arrays, TrainedOn.read(path))


def _read_adapter(folder: Path) -> LearnedWeights:
    import numpy as np

    config = read_json(folder / _ADAPTER_CONFIG)
    tensors, _ = _tensors(folder / _ADAPTER_WEIGHTS)
    factors: dict[str, dict[int, np.ndarray]] = {}  # a name such as mlp.up_proj.A -> by layer
    for name, tensor in tensors.items():
        if match := _PEFT_NAME.fullmatch(name):
            by_layer = factors.setdefault(f"{match['module']}.{match['factor']}", {})
            by_layer[int(match["layer"])] = tensor
    layers = tuple(sorted({layer for by_layer in factors.values() for layer in by_layer}))
    modules = {name.rpartition(".")[0] for name in factors}
    is_paired = all(
        factors.get(f"{module}.A", {}).keys() == factors.get(f"{module}.B", {}).keys()
        for module in modules
    )
    recognised = sum(map(len, factors.values()))
    is_whole = is_paired and recognised > 0 and recognised == len(tensors)
    if not is_whole or any(map(config.get, _NOT_PLAIN_LORA)):
        raise InputError(
            f"{folder} is not a plain LoRA of its layers' projections. Give it to --adapter instead"
        )
    arrays = {}
    for name, by_layer in factors.items():
        absent = np.zeros_like(next(iter(by_layer.values())))
        arrays[name] = np.stack([by_layer.get(layer, absent) for layer in layers])
    for name in arrays:
        if name.endswith(".B"):
            rank = arrays[name].shape[-1]
            divisor = math.sqrt(rank) if config.get("use_rslora") else rank
            arrays[name] *= config.get("lora_alpha", 8) / divisor
    return LearnedWeights(LORA, layers, arrays, TrainedOn.read(folder / _ADAPTER_WEIGHTS))

"""A schedule as a recipe from which mergekit builds the same model."""

import logging
from dataclasses import dataclass
from typing import Any

import yaml

from jaxloop.checkpoint import manifest
from jaxloop.checkpoint.families.llama import WithVision
from jaxloop.checkpoint.hf_config import family_of
from jaxloop.checkpoint.safetensors_store import SafetensorsStore
from jaxloop.checkpoint.source import Source
from jaxloop.model.config import Config
from jaxloop.schedule import Schedule

logger = logging.getLogger(__name__)

RECIPE = "mergekit_config.yml"


@dataclass
class _Slice:
    """A run of consecutive layers, half-open, that have the same scales."""

    start: int
    stop: int
    scales: tuple[float, float]


def recipe(
    schedule: Schedule, checkpoint: Source, source: manifest.Identity, config: Config, dtype: str
) -> str | None:
    """The recipe as YAML, or None with a warning if mergekit cannot build this model."""
    folder = checkpoint.folder
    converted = manifest.read(folder) if manifest.is_converted(folder) else None
    is_renamed = not converted and SafetensorsStore(checkpoint).is_renamed
    adapter = schedule.weights or checkpoint.adapter or (converted and converted.adapter)
    obstacles = {
        "merges an adapter or learned weights": adapter,
        "scales norms that add one to their weights": config.norms_add_one and schedule.scaled,
        "leaves out a vision tower": isinstance(family_of(checkpoint), WithVision),
        "has linear attention or a loop of its own": config.variant is not None,
        "has experts": config.num_experts is not None,
        "renames the source's tensors": is_renamed,
        "rearranges layers of several types": _changes_layer_types(schedule, config),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            logger.warning("There is no recipe for mergekit, because this export %s.", obstacle)
            return None
    model: Any = "@".join(filter(None, (source.name, source.revision)))
    if {"@", "+"} & set(source.name):  # which mergekit would take for a revision, or an adapter
        model = {"model": {"path": source.name, "revision": source.revision}}
    slices = []
    for run in _slices(schedule):
        layers: dict[str, Any] = {"model": model, "layer_range": [run.start, run.stop]}
        slices.append({"sources": [layers | _parameters(config, run.scales)]})
    content = {"merge_method": "passthrough", "dtype": dtype, "slices": slices}
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None)
    return f"# jaxloop's {schedule}\n{text}"


def _slices(schedule: Schedule) -> list[_Slice]:
    slices: list[_Slice] = []
    for step in schedule.steps:
        if slices and slices[-1].stop == step.layer and slices[-1].scales == step.scales:
            slices[-1].stop += 1
        else:
            slices.append(_Slice(step.layer, step.layer + 1, step.scales))
    return slices


def _changes_layer_types(schedule: Schedule, config: Config) -> bool:
    """Whether a layer would get another's window or RoPE, as mergekit keeps the source's config."""
    layers = range(config.num_layers)
    types = [(layer in config.sliding_layers, layer in config.no_rope_layers) for layer in layers]
    return len(set(types)) > 1 and [types[layer] for layer in schedule.path] != types


def _parameters(config: Config, scales: tuple[float, float]) -> dict[str, Any]:
    by_end = zip(config.branch_ends, scales, strict=True)
    scaled = [{"filter": end, "value": scale} for end, scale in by_end]
    return {} if scales == (1, 1) else {"parameters": {"scale": [*scaled, {"value": 1.0}]}}

"""A schedule as a recipe from which mergekit builds the same model."""

from typing import Any

import yaml

from jaxloop.checkpoint.manifest import Identity
from jaxloop.model.block import Block
from jaxloop.schedule import Schedule


def recipe(schedule: Schedule, source: Identity, dtype: str) -> str:
    """A slice for each run of consecutive layers that have the same scales."""
    model: Any = "@".join(filter(None, (source.name, source.revision)))
    if {"@", "+"} & set(source.name):  # which mergekit would take for a revision, or an adapter
        model = {"model": {"path": source.name, "revision": source.revision}}
    runs: list[tuple[list[int], tuple[float, float]]] = []
    for step in schedule.steps:
        if runs and (runs[-1][0][1], runs[-1][1]) == (step.layer, step.scales):
            runs[-1][0][1] += 1
        else:
            runs.append(([step.layer, step.layer + 1], step.scales))
    slices = [
        {"sources": [{"model": model, "layer_range": layers} | _parameters(scales)]}
        for layers, scales in runs
    ]
    content = {"merge_method": "passthrough", "dtype": dtype, "slices": slices}
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None)
    return f"# jaxloop's {schedule}\n{text}"


def _parameters(scales: tuple[float, float]) -> dict[str, Any]:
    by_end = zip(Block.branch_ends, scales, strict=True)
    scaled = [{"filter": end, "value": by} for end, by in by_end]
    return {} if scales == (1, 1) else {"parameters": {"scale": [*scaled, {"value": 1.0}]}}

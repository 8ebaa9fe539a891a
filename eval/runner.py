"""The one runner: an experiment in, a run folder out."""

import logging
import os
import platform
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from eval.experiment import Cell, Experiment
from eval.run_folder import Record, RunFolder, Timing
from eval.summary import Row, summarise
from eval.tasks import Item
from jaxloop import Model, __version__, generate, load
from jaxloop.backend import choose_layout, compute_dtype
from jaxloop.checkpoint.loading import identify
from jaxloop.errors import require_integer
from jaxloop.files import claimed
from jaxloop.footprint import Footprint, Workload, resolve_mesh
from jaxloop.generation.stopwatch import Stopwatch
from jaxloop.sharding import mesh_text
from jaxloop.terminal import progress_bar

logger = logging.getLogger(__name__)

_LIBRARIES = ("jax", "jaxlib", "flax", "orbax-checkpoint", "transformers", "tokenizers")


def run(
    experiment: Experiment,
    out: str | os.PathLike[str] | None = None,
    *,
    dtype: DTypeLike | None = None,
    mesh: str | Mesh | None = None,
    layout: str | None = None,
    batch_size: int | None = None,
) -> tuple[Path, list[Row]]:
    """Compute the records that the folder lacks. Return the folder and its summary."""
    if batch_size is not None:
        batch_size = require_integer("batch_size", batch_size)
    config, dtype, layout = experiment.config, compute_dtype(dtype), choose_layout(layout)
    # What cannot fit is refused before any download.
    footprint = Footprint(config, dtype, resolve_mesh(mesh, config, dtype))
    sizes = {
        cell: footprint.batch_size(_workload(cell), cell.items, batch_size, loaded=False)
        for cell in experiment.cells
    }
    settings = _settings(experiment, dtype)
    folder = RunFolder(RunFolder.default_path(settings) if out is None else Path(out))
    with claimed(folder.path):
        folder.check(settings)
        done = {(record.method, record.id) for record in folder.records()}
        total = sum(cell.items for cell in experiment.cells)
        if done:
            logger.info("%s already holds %d of the %d records.", folder.path, len(done), total)
        if len(done) < total:
            logger.info("Loading %s in %s", experiment.source.name, settings["dtype"])
            model = load(experiment.source, dtype=dtype, mesh=mesh, layout=layout)
            logger.info("Running on %(devices)d x %(device_kind)s, %(mesh)s", _hardware(model))
            folder.begin(settings, _details(experiment, model, batch_size))
            with progress_bar("Replies", total) as advance:
                advance(len(done))
                for cell, items in _batches(experiment, sizes, done):
                    records, timing = _answer(experiment, model, cell, items, sizes[cell])
                    folder.append(records, timing)
                    done.update((record.method, record.id) for record in records)
                    advance(len(records))
                    logger.info("[%d/%d] %s", len(done), total, _describe(timing))
        rows = summarise(folder.records(), folder.timings(), experiment.task.constant)
        folder.write_summary([asdict(row) for row in rows])
    return folder.path, rows


def _workload(cell: Cell) -> Workload:
    return Workload(len(cell.method.schedule.path), cell.prompt_tokens, cell.budget)


def _batches(
    experiment: Experiment, sizes: dict[Cell, int], done: set[tuple[str, str]]
) -> Iterator[tuple[Cell, list[Item]]]:
    for cell, size in sizes.items():
        items = experiment.task.items(cell.length)
        waiting = (item for item in items if (cell.method.name, item.id) not in done)
        while batch := list(islice(waiting, size)):
            yield cell, batch


def _answer(
    experiment: Experiment, model: Model, cell: Cell, items: list[Item], batch_size: int
) -> tuple[list[Record], Timing]:
    """Each batch reads its own shared prefix, so no method is timed on another's work."""
    method, chat, stopwatch = cell.method, experiment.chat, Stopwatch()
    prompts = [experiment.prompt(cell, item) for item in items]
    replies = generate(
        model,
        [chat.encode(prompt) for prompt in prompts],
        schedule=method.schedule,
        max_new_tokens=cell.budget,
        batch_size=batch_size,
        stopwatch=stopwatch,
    )
    records = []
    for item, prompt, ids in zip(items, prompts, replies, strict=True):
        reply, cut_off = chat.decode(ids), len(ids) == cell.budget
        records.append(
            Record(
                **item._asdict(),
                method=method.name,
                prompt=prompt,
                reply=reply,
                prediction=experiment.task.read(reply, reasoning=method.reasoning, cut_off=cut_off),
                new_tokens=len(ids),
                finish="length" if cut_off else "stop",
            )
        )
    seconds = stopwatch.compile_seconds, stopwatch.run_seconds
    timing = Timing(method.name, cell.length, len(items), *seconds, **_hardware(model))
    return records, timing


def _describe(timing: Timing) -> str:
    return (
        f"{timing.method}, length {timing.length}: a batch of {timing.size} in "
        f"{timing.run_seconds:.1f} s, after {timing.compile_seconds:.1f} s of compilation"
    )


def _hardware(model: Model) -> dict[str, Any]:
    assert model.mesh is not None
    kind = model.mesh.devices.flat[0].device_kind
    return {"devices": model.mesh.size, "device_kind": kind, "mesh": mesh_text(model.mesh)}


def _settings(experiment: Experiment, dtype: DTypeLike | None) -> dict[str, Any]:
    """What `run.json` records that must stay the same when a run is carried on."""
    dtype_name = compute_dtype(dtype).name
    weights = identify(experiment.source)
    return {
        "model": weights.name,
        "revision": weights.revision,
        "fingerprint": weights.fingerprint,
        "dtype": dtype_name,
        **experiment.settings,
    }


def _details(experiment: Experiment, model: Model, batch_size: int | None) -> dict[str, Any]:
    """What `run.json` records that may change when a run is carried on."""
    versions = {"python": platform.python_version(), "jaxloop": __version__}
    versions |= {library: metadata.version(library) for library in _LIBRARIES}
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "loaded_from": experiment.source.name,
        "batch_size": batch_size,
        "layout": model.layout,
        **_hardware(model),
        "versions": versions,
    }
